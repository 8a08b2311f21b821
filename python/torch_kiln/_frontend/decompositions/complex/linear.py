"""Ops on complex tensors that move, add or multiply elements, in the forms that kiln-opt lacks."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import guard_int
from torch.utils import _pytree as pytree

from ..registry import aten, decomposes
from .parts import Complex, computes, overloads


def _with_op(*ops: Any) -> Callable[[Callable[..., Any]], None]:
    """As `computes`, for a formula that takes the op first."""

    def register(formula: Callable[..., Any]) -> None:
        for op in overloads(*ops):
            computes(op)(functools.partial(formula, op))

    return register


@_with_op(aten.split.Tensor, aten.split_with_sizes, aten.unbind.int)
def _pieces(op: OpOverload, z: Tensor, *args: Any) -> list[Complex]:
    return list(map(Complex, op(z.real, *args), op(z.imag, *args)))


@_with_op(aten.rand, aten.rand_like, aten.randn, aten.randn_like)
def _random(op: OpOverload, like: Any, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    dtype = dtype or like.dtype
    like = like.real if isinstance(like, Tensor) else like
    draw = functools.partial(op, like, dtype=dtype.to_real(), **options)
    if not dtype.is_complex:
        return draw()
    return Complex(draw(), draw()) * (
        1 if op.overloadpacket in (aten.rand, aten.rand_like) else math.sqrt(0.5)
    )


@_with_op(aten.any, aten.all, aten.logical_not, aten.logical_and, aten.logical_or, aten.logical_xor)
def _on_truth(op: OpOverload, *args: Any, **kwargs: Any) -> Tensor:
    return op(*pytree.tree_map_only(Tensor, Tensor.bool, args), **kwargs)


@_with_op(aten.prod.default, aten.prod.dim_int, aten.cumprod.default)
def _product(op: OpOverload, x: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Any:
    """kiln-opt needs a complex result, and a static number of factors."""
    if dtype and not dtype.is_complex:
        return op(x.to(dtype), *args, dtype=dtype)
    if x.dim() == 0:
        return x.clone()
    for size in [x.size(args[0])] if args else x.shape:
        guard_int(size)
    return NotImplemented


@computes(aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter_with(z: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str) -> Any:
    source = source if isinstance(source, Tensor) else z.new_full(index.shape, source)
    return z.scatter_add(dim, index, source) if reduce == "add" else NotImplemented


@decomposes(aten.complex.default)
def _check_parts(real: Tensor, imag: Tensor) -> Any:
    torch._check(real.dtype == imag.dtype, lambda: f"the parts differ: {real.dtype} and {imag.dtype}")
    return NotImplemented


@computes(aten.view.dtype)
def _reinterpret(x: Tensor, dtype: torch.dtype) -> Any:
    if x.dtype == dtype:
        return x.clone()
    x = torch.view_as_real(x).flatten(-2) if x.is_complex() else x
    if x.dtype != dtype.to_real():
        x = x.contiguous().view(dtype.to_real())
    if not dtype.is_complex:
        return x
    return torch.view_as_complex(
        x.unflatten(-1, (x.size(-1) // 2, 2)).clone(memory_format=torch.contiguous_format)
    )


computes(aten.vdot)(lambda z, w: z.conj().dot(w))


@_with_op(aten.addmm.default, aten.addmv, aten.baddbmm.default, aten.addbmm)
def _add_product(op: OpOverload, bias: Tensor, z: Tensor, w: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    result = (z @ w).sum(0) if op == aten.addbmm.default else z @ w
    result = result if alpha == 1 else result * alpha
    if beta == 0:
        return result
    # Unlike `+`, this multiplies by no 1, which would turn the part beside an infinite one into NaN.
    bias = bias if beta == 1 else bias * beta
    return Complex(result.real + bias.real, result.imag + bias.imag)


@computes(aten.var_mean.correction)
def _var_mean(z: Tensor, dim: list[int] | None = None, *, keepdim: bool = False, **options: Any) -> Any:
    return aten.var.correction(z, dim, keepdim=keepdim, **options), z.mean(dim, keepdim)
