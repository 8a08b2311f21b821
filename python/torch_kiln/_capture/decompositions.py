"""Rewrites the ops that kiln-opt does not know in terms of those it does."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_bool, statically_known_true

from .._native import lowerable_operators

aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]

# Sound decompositions that PyTorch has, but leaves out of its core set.
_ALSO_FROM_PYTORCH: list[Any] = [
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


@_decomposes(aten.diagonal.default, aten.diagonal_copy.default)
def _diagonal(x: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> torch.Tensor:
    matrices = x.movedim((dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    positions = torch.arange(torch.sym_min(*matrices.shape[-2:]))
    return matrices[..., positions, positions]


@_decomposes(aten.unfold.default, aten.unfold_copy.default)
def _unfold(x: torch.Tensor, dim: int, size: int, step: int) -> torch.Tensor:
    if x.dim() == 0:
        return x.expand(size)
    dim %= x.dim()
    positions = torch.arange((x.size(dim) - size) // step + 1)[:, None] * step + torch.arange(size)
    return aten.index(x, [*[None] * dim, positions]).movedim(dim + 1, -1)


def _select_by_value(x: torch.Tensor, dim: int, index: Any) -> Any:
    """No guard covers an index that comes from a tensor, so it takes the op that checks its range."""
    if not free_unbacked_symbols(index):
        return NotImplemented
    return aten.index(x, [*[None] * (dim % x.dim()), torch.scalar_tensor(index, dtype=torch.int64)])


def operator_name(op: OpOverload) -> str:
    """As the torch dialect spells it, without "torch."."""
    return str(op).removesuffix(".default")


@functools.cache
def _everything() -> Table:
    return {**core_aten_decompositions(), **get_decompositions(_ALSO_FROM_PYTORCH), **_OURS}


def decomposition_table(kept: Collection[str] = ()) -> Table:
    whole = lowerable_operators().difference(map(operator_name, _OURS)).union(kept)
    table = {op: rule for op, rule in _everything().items() if operator_name(op) not in whole}
    return table | {aten.select.int: _select_by_value}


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


def _guard_squeezed_sizes(x: torch.Tensor, dims: int | Sequence[int] | None = None) -> Any:
    for dim in range(x.dim()) if dims is None or x.dim() == 0 else [dims] if isinstance(dims, int) else dims:
        guard_bool(x.size(dim) == 1)
    return NotImplemented


def _restride_single_elements(x: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    """Pooling to one pixel sets the strides of sizes that are 1, which moves no element."""
    if storage_offset is not None or len(size) != x.dim():
        return NotImplemented
    differing = [
        n
        for n, old, new in zip(size, x.stride(), stride, strict=True)
        if not statically_known_true(old == new)
    ]
    is_same_size = all(statically_known_true(old == new) for old, new in zip(x.shape, size, strict=True))
    return x if is_same_size and differing and all(n == 1 for n in differing) else NotImplemented


def _split_dynamic(x: torch.Tensor, size: Any, dim: int = 0) -> Any:
    length = x.size(dim)
    if isinstance(length, int) and isinstance(size, int):
        return NotImplemented
    count = int((length + size - 1) // size)
    return [x.narrow(dim, i * size, size if i < count - 1 else length - i * size) for i in range(count)]


def _compare_in_default_dtype(op: OpOverload, x: torch.Tensor, number: Any) -> Any:
    dtype = torch.result_type(x, number)
    return NotImplemented if dtype in (x.dtype, torch.int64, torch.float32) else op(x.to(dtype), number)


FIRST_TRACE: Table = {
    aten.as_strided.default: _restride_single_elements,
    aten.as_strided_.default: _restride_single_elements,
    aten.split.Tensor: _split_dynamic,
    # The torch dialect takes the default dtype to be float32, and a result of bool cannot say otherwise.
    **{
        op.Scalar: functools.partial(_compare_in_default_dtype, op.Scalar)
        for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
    },
    # This op updates its statistics without its schema saying so, which would hide the
    # update from functionalization.
    aten.native_batch_norm.default: _declared_batch_norm,
    # PyTorch assumes, without a guard, that a dynamic size is not 1 and so stays.
    **{
        getattr(op, form): _guard_squeezed_sizes
        for op in (aten.squeeze, aten.squeeze_)
        for form in ("default", "dim", "dims")
    },
}
