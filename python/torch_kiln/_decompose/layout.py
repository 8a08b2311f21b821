"""Ops that move elements."""

import torch

from .registry import aten, borrow, decomposes

borrow(aten.narrow_copy)


@decomposes(aten.diagonal.default, aten.diagonal_copy.default)
def _diagonal(x: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> torch.Tensor:
    matrices = x.movedim((dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    positions = torch.arange(torch.sym_min(*matrices.shape[-2:]))
    return matrices[..., positions, positions]


@decomposes(aten.unfold.default, aten.unfold_copy.default)
def _unfold(x: torch.Tensor, dim: int, size: int, step: int) -> torch.Tensor:
    if x.dim() == 0:
        return x.expand(size)
    dim %= x.dim()
    positions = torch.arange((x.size(dim) - size) // step + 1)[:, None] * step + torch.arange(size)
    return aten.index(x, [*[None] * dim, positions]).movedim(dim + 1, -1)
