"""Reductions and scans."""

from typing import Any

import torch

from .registry import aten, borrow, decomposes

borrow(aten.linalg_vector_norm)


@decomposes(aten.std.correction)
def _std(x: torch.Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    return torch.var(x, dim, correction=correction, keepdim=keepdim).sqrt()
