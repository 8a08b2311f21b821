"""Models of unrelated matmuls, convolutions or attention, on which each of a GPU's tiles is timed."""

import math
from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention as attend

# Batch, rows, columns and K, as in transformers and in convolutions of 1 by 1.
MATMULS = [
    *[(1, 128, 384, 384), (1, 128, 1536, 384), (1, 128, 384, 1536), (1, 128, 768, 768), (1, 128, 2304, 768)],
    *[(1, 128, 768, 3072), (1, 197, 768, 768), (1, 197, 3072, 768), (1, 128, 16384, 768), (1, 1, 1000, 2048)],
    *[(1, 3136, 64, 256), (1, 3136, 256, 64), (1, 784, 512, 128), (1, 196, 256, 1024), (1, 49, 2048, 512)],
    *[(1, 49, 512, 2048), (1, 12544, 96, 16), (1, 1024, 1024, 1024), (1, 2048, 2048, 2048)],
    *[(12, 197, 197, 64), (12, 197, 64, 197)],
]
# The side of the result and the channels, for filters of 3 by 3.
CONVOLUTIONS = [(56, 64), (28, 128), (14, 256), (7, 512)]
# Heads of the queries and of the keys, queries, keys, features, and whether it is causal.
ATTENTIONS = [
    *[(12, 12, 128, 128, 32, False), (12, 12, 197, 197, 64, False), (12, 12, 128, 128, 64, True)],
    *[(16, 16, 1024, 1024, 64, False), (8, 8, 2048, 2048, 128, True)],
    *[(9, 3, 1, 2048, 64, False), (32, 8, 1, 4096, 128, False)],
]


def _operands(seed: torch.Tensor) -> Callable[..., torch.Tensor]:
    """Gives tensors of any shape. The kit would have to store an argument of their size."""
    numbers = (seed[:, None] * seed).flatten()
    return lambda *shape: numbers[: math.prod(shape)].view(shape)


def _sample(results: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([x.flatten()[::97] for x in results])


class Attentions(torch.nn.Module):
    def forward(self, seed: torch.Tensor) -> torch.Tensor:
        makers, results = [_operands(seed.roll(shift) / 2) for shift in range(3)], []
        for heads, shared, queries, keys, depth, is_causal in ATTENTIONS:
            k, v = (make(1, shared, keys, depth) for make in makers[1:])
            q = makers[0](1, heads, queries, depth)
            results.append(attend(q, k, v, is_causal=is_causal, enable_gqa=True).transpose(1, 2))
        return _sample(results)


class Contractions(torch.nn.Module):
    """Its kernels are numbered from the last convolution to the first matmul."""

    def __init__(self) -> None:
        super().__init__()
        shapes = [(batch, columns, k) for batch, _, columns, k in MATMULS]
        shapes += [(channels, channels, 3, 3) for _, channels in CONVOLUTIONS]
        self.weights = torch.nn.ParameterList(torch.randn(shape) / 32 for shape in shapes)

    def forward(self, seed: torch.Tensor) -> torch.Tensor:
        operand, weights = _operands(seed), iter(self.weights)
        results = [operand(batch, rows, k) @ next(weights).mT for batch, rows, _, k in MATMULS]
        for side, channels in CONVOLUTIONS:
            image = operand(1, side + 2, side + 2, channels).permute(0, 3, 1, 2)
            results.append(torch.conv2d(image, next(weights)).permute(0, 2, 3, 1))
        return _sample(results)


def draw_seed() -> torch.Tensor:
    return torch.randn(2048)
