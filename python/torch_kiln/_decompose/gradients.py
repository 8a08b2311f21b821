"""The backward ops of convolution and pooling."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from .pooling import adaptive_windows
from .registry import aten, decomposes, widened


def _for_each(values: Sequence[Any], rank: int) -> list[Any]:
    return list(values) * (rank if len(values) == 1 else 1)


def _fitted(x: Tensor, sizes: Sequence[Any], skipped: Sequence[int] = ()) -> Tensor:
    """Crops or pads the last dimensions to `sizes`, after dropping `skipped` from their starts."""
    ends = zip(x.shape[-len(sizes) :], sizes, skipped or [0] * len(sizes), strict=True)
    pads = [pad for old, new, skip in reversed(list(ends)) for pad in (-skip, new + skip - old)]
    return aten.constant_pad_nd(x, pads)


def _like(gradient: Tensor, x: Tensor) -> Tensor:
    return gradient.to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


@decomposes(aten.convolution_backward.default)
def _convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    rank = x.dim() - 2
    stride, padding, dilation = (_for_each(values, rank) for values in (stride, padding, dilation))
    zeros = [0] * rank

    def of_input() -> Tensor:
        # The largest output padding covers every input; what lies beyond is cropped.
        extra = zeros if transposed else [step - 1 for step in stride]
        spread = aten.convolution(
            grad, weight, None, stride, padding, dilation, not transposed, extra, groups
        )
        return _like(_fitted(spread, x.shape[2:]), x)

    def of_weight() -> Tensor:
        """A convolution in which the batch is the channels, and stride and dilation change places."""
        image, filters = (grad, x) if transposed else (x, grad)
        image = image.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
        sums = aten.convolution(
            image, filters.transpose(0, 1), None, dilation, padding, stride, False, zeros, groups
        )
        return _like(_fitted(sums.transpose(0, 1), weight.shape[2:]), weight)

    def of_bias() -> Tensor:
        return grad.sum([0, *range(2, grad.dim())])

    return tuple(
        f() if asked else None for f, asked in zip((of_input, of_weight, of_bias), wanted, strict=True)
    )


def _gathered_at_maxima(grad: Tensor, x: Tensor, indices: Tensor, rank: int) -> Tensor:
    zeros = torch.zeros_like(widened(x).flatten(-rank))
    return _like(zeros.scatter_add(-1, indices.flatten(-rank), widened(grad).flatten(-rank)).view(x.shape), x)


def _average_pool_backward(
    pool: Any, rank: int, grad: Tensor, x: Tensor, kernel: Any, stride: Any, padding: Any, *options: Any
) -> Tensor:
    kernel, stride, padding = (_for_each(values, rank) for values in (kernel, stride or kernel, padding))
    wide = widened(grad)
    ones = wide.new_ones(1, *x.shape[-rank:])
    counts = pool(ones, kernel, stride, padding, options[0], True, 1)
    divisors = (counts / pool(ones, kernel, stride, padding, *options)).round()
    shares, zeros = (wide / divisors).reshape(-1, 1, *grad.shape[-rank:]), [0] * rank
    spread = aten.convolution(
        shares, wide.new_ones(1, 1, *kernel), None, stride, zeros, [1] * rank, True, zeros, 1
    )
    return _like(_fitted(spread, x.shape[-rank:], padding).view(x.shape), x)


def _adaptive_average_pool_backward(grad: Tensor, x: Tensor, rank: int) -> Tensor:
    grad = widened(grad)
    for dim in range(x.dim() - rank, x.dim()):
        trailing = (..., *[None] * (x.dim() - dim - 1))
        pooled = adaptive_windows(x.size(dim), grad.size(dim))
        shares = grad / (pooled[:, -1] - pooled[:, 0] + 1)[trailing]
        # The outputs that an input is in are a window of the opposite pooling.
        readers = adaptive_windows(grad.size(dim), x.size(dim))
        is_new = readers == readers[:, :1] + torch.arange(readers.size(1))
        grad = torch.where(is_new[trailing], aten._unsafe_index(shares, [*[None] * dim, readers]), 0).sum(
            dim + 1
        )
    return _like(grad, x)


def _add_pools(rank: int) -> None:
    def op(name: str) -> Any:
        return getattr(aten, name.format(rank)).default

    decomposes(op("max_pool{}d_with_indices_backward"), op("adaptive_max_pool{}d_backward"))(
        lambda grad, x, *rest: _gathered_at_maxima(grad, x, rest[-1], rank)
    )
    decomposes(op("avg_pool{}d_backward"))(
        lambda *args: _average_pool_backward(op("avg_pool{}d"), rank, *args)
    )
    decomposes(op("_adaptive_avg_pool{}d_backward"))(
        lambda grad, x: _adaptive_average_pool_backward(grad, x, rank)
    )


_add_pools(2)
_add_pools(3)
