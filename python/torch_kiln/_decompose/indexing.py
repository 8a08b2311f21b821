"""Reading and writing at computed positions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .registry import aten, decomposes


@decomposes(aten.index_put.default)
def _put_scalar_through_mask(
    x: torch.Tensor, indices: Sequence[torch.Tensor | None], value: torch.Tensor, accumulate: bool = False
) -> Any:
    *skipped, mask = indices
    if any(index is not None for index in skipped) or mask is None or mask.dtype != torch.bool or value.dim():
        return NotImplemented
    mask = mask.reshape(*mask.shape, *[1] * (x.dim() - len(skipped) - mask.dim()))
    return torch.where(mask, x + value if accumulate else value, x).to(x.dtype)


def select_by_value(x: torch.Tensor, dim: int, index: Any) -> Any:
    """No guard covers an index that comes from a tensor, so it takes the op that checks its range."""
    if not free_unbacked_symbols(index):
        return NotImplemented
    return aten.index(x, [*[None] * (dim % x.dim()), torch.scalar_tensor(index, dtype=torch.int64)])
