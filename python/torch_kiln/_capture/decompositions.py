"""Rewrites the ops that kiln-opt does not know in terms of those it does."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._ops import OpOverload

from .._native import lowerable_operators

aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]

# Sound decompositions that PyTorch has, but leaves out of its core set.
_ALSO_FROM_PYTORCH = [
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional,
    aten.grid_sampler_2d,
    aten.linalg_vector_norm,
    aten.narrow_copy,
    aten.native_dropout,
    aten.reflection_pad1d,
    aten.reflection_pad2d,
    aten.reflection_pad3d,
    aten.replication_pad1d,
    aten.replication_pad2d,
    aten.replication_pad3d,
    aten.upsample_bicubic2d,
    aten.upsample_bilinear2d,
    aten.upsample_linear1d,
    aten.upsample_nearest1d,
    aten.upsample_nearest2d,
    aten.upsample_nearest3d,
    aten.upsample_trilinear3d,
    aten._upsample_nearest_exact1d,
    aten._upsample_nearest_exact2d,
    aten._upsample_nearest_exact3d,
]

_OURS: Table = {}


def _decomposes(*ops: OpOverload) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decomposition returns NotImplemented to leave an op as it is."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _OURS.update(dict.fromkeys(ops, function))
        return function

    return register


@_decomposes(aten.index_put.default)
def _put_scalar_through_mask(
    x: torch.Tensor, indices: Sequence[torch.Tensor | None], value: torch.Tensor, accumulate: bool = False
) -> Any:
    *skipped, mask = indices
    if any(index is not None for index in skipped) or mask is None or mask.dtype != torch.bool or value.dim():
        return NotImplemented
    mask = mask.reshape(*mask.shape, *[1] * (x.dim() - len(skipped) - mask.dim()))
    return torch.where(mask, x + value if accumulate else value, x).to(x.dtype)


@_decomposes(aten.std.correction)
def _std(x: torch.Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    return torch.var(x, dim, correction=correction, keepdim=keepdim).sqrt()


def operator_name(op: OpOverload) -> str:
    """As the torch dialect spells it, without "torch."."""
    return str(op).removesuffix(".default")


@functools.cache
def _everything() -> Table:
    return {**core_aten_decompositions(), **get_decompositions(_ALSO_FROM_PYTORCH), **_OURS}


def decomposition_table(kept: Collection[str] = ()) -> Table:
    whole = lowerable_operators().union(kept)
    return {op: rule for op, rule in _everything().items() if operator_name(op) not in whole}


def _declared_batch_norm(
    x: torch.Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, training, momentum, eps)
    if training:
        return aten._native_batch_norm_legit(x, weight, bias, mean, variance, training, momentum, eps)
    return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, momentum, eps)


# native_batch_norm updates its statistics without its schema saying so, which would hide
# the update from functionalization.
BEFORE_FUNCTIONALIZATION: Table = {aten.native_batch_norm.default: _declared_batch_norm}
