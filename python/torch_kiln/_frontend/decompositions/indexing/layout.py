"""Ops that move elements."""

import math
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..registry import aten, decomposes


def _copies_view(view: Any) -> None:
    def decomposition(*args: Any, **kwargs: Any) -> Any:
        return pytree.tree_map(
            lambda x: x.clone(memory_format=torch.contiguous_format), view(*args, **kwargs)
        )

    copying = getattr(aten, f"{view.__name__}_copy")
    overloads = (getattr(copying, name) for name in copying.overloads() if not name.endswith("out"))
    decomposes(*overloads)(decomposition)


for _name in "detach diagonal narrow permute select slice split unbind unfold".split():
    _copies_view(getattr(aten, _name))
for _view in (aten._conj, aten._neg_view, aten.view_as_complex, aten.view_as_real):
    _copies_view(_view)


@decomposes(aten.view_copy.default, aten.view_copy.dtype)
@decomposes(aten._reshape_copy.default, aten._reshape_alias_copy.default, early=True)
def _view_copy(x: torch.Tensor, like: Any, *_: Any) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format).view(like)


decomposes(aten._stack.default, early=True)(torch.stack)
decomposes(aten._lazy_clone.default)(torch.clone)


@decomposes(aten.resize.default)
def _resize(x: torch.Tensor, size: Any, **_: Any) -> torch.Tensor:
    """Eager leaves new elements uninitialised."""
    return aten.constant_pad_nd(x.flatten(), [0, math.prod(size) - x.numel()]).view(size)


@decomposes(aten.unfold.default)
def _unfold_rank_zero(x: torch.Tensor, dim: int, size: int, step: int) -> Any:
    return x.expand(size) if x.dim() == 0 else NotImplemented


@decomposes(aten.diagonal_scatter.default)
def _diagonal_scatter(
    x: torch.Tensor, source: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> torch.Tensor:
    if not source.numel():
        return x.clone()
    matrices = x.movedim((dim1, dim2), (-2, -1))
    rows, columns = torch.arange(matrices.size(-2))[:, None], torch.arange(matrices.size(-1))
    spread = source.to(x.dtype)[..., (rows + min(offset, 0)).clamp(0, source.size(-1) - 1)]
    return torch.where(columns - rows == offset, spread, matrices).movedim((-2, -1), (dim1, dim2))


@decomposes(aten.view.dtype)
def _reinterpret(x: torch.Tensor, dtype: torch.dtype) -> Any:
    """Between widths, by way of little-endian integers."""
    if x.is_complex() or dtype.is_complex or x.itemsize == dtype.itemsize:
        return (
            x.to(dtype) if torch.bool in (x.dtype, dtype) and x.itemsize == dtype.itemsize else NotImplemented
        )
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    narrow, wide = sorted((x.itemsize, dtype.itemsize))
    bits, shifts = x.view(integers[x.itemsize]).long(), torch.arange(0, 8 * wide, 8 * narrow)
    if x.itemsize == wide:
        bits = (bits[..., None] >> shifts).flatten(-2)
    else:
        bits = ((bits & 256**narrow - 1).unflatten(-1, (-1, wide // narrow)) << shifts).sum(-1)
    return bits.to(integers[dtype.itemsize]).view(dtype)
