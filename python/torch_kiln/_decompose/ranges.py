"""Evenly spaced numbers, and lists of places."""

from typing import Any

import torch
from torch._decomp import get_decompositions

from .registry import aten, borrow, decomposes

borrow(aten.tril_indices, aten.triu_indices)
_OF_PYTORCH = get_decompositions([aten.linspace])


def _is_real_number(x: Any) -> bool:
    return not (x.is_complex() or x.dim()) if isinstance(x, torch.Tensor) else not isinstance(x, complex)


@decomposes(*(op for op in _OF_PYTORCH if isinstance(op, torch._ops.OpOverload) and "out" not in str(op)))
def _linspace(start: Any, end: Any, steps: Any, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """Eager converts the ends first, and rounds each operation to the result's dtype."""
    if (dtype and dtype.is_complex) or not (_is_real_number(start) and _is_real_number(end)):
        return _OF_PYTORCH[aten.linspace.default](start, end, steps, dtype=dtype, **options)
    dtype = dtype or torch.get_default_dtype()
    wide = dtype if dtype.is_floating_point else torch.float64
    first, last = (
        (x.to(dtype) if isinstance(x, torch.Tensor) else torch.scalar_tensor(x, dtype=dtype)).to(wide)
        for x in (start, end)
    )
    places = torch.arange(steps)
    step = (last - first) / torch.scalar_tensor(torch.sym_max(steps - 1, 1), dtype=wide)
    rising, falling = first + step * places.to(wide), last - step * (steps - 1 - places).to(wide)
    return torch.where(places < torch.sym_max(steps // 2, 1), rising, falling).to(dtype)
