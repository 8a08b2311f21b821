"""A model of unrelated matmuls and convolutions, on which each of a GPU's tiles is timed."""

import math

import torch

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


class Contractions(torch.nn.Module):
    """Its kernels are numbered from the last convolution to the first matmul."""

    def __init__(self) -> None:
        super().__init__()
        shapes = [(batch, columns, k) for batch, _, columns, k in MATMULS]
        shapes += [(channels, channels, 3, 3) for _, channels in CONVOLUTIONS]
        self.weights = torch.nn.ParameterList(torch.randn(shape) / 32 for shape in shapes)

    def forward(self, seed: torch.Tensor) -> torch.Tensor:
        # The kit would have to store an argument of this size.
        numbers = (seed[:, None] * seed).flatten()

        def operand(*shape: int) -> torch.Tensor:
            return numbers[: math.prod(shape)].view(shape)

        weights = iter(self.weights)
        results = [operand(batch, rows, k) @ next(weights).mT for batch, rows, _, k in MATMULS]
        for side, channels in CONVOLUTIONS:
            image = operand(1, side + 2, side + 2, channels).permute(0, 3, 1, 2)
            results.append(torch.conv2d(image, next(weights)).permute(0, 2, 3, 1))
        return torch.cat([x.flatten()[::97] for x in results])


def draw_seed() -> torch.Tensor:
    return torch.randn(2048)
