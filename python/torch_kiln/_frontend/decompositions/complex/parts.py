"""The real and imaginary parts that formulas are written with, and the table of those formulas."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils import _pytree as pytree

from ..registry import Table


@dataclass(frozen=True, eq=False)
class Complex:
    """The parts have one shape and dtype. A real operand of `*` or `/` only scales them."""

    real: torch.Tensor
    imag: torch.Tensor

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Complex":
        return Complex(function(self.real), function(self.imag))

    def joined(self) -> torch.Tensor:
        return torch.complex(self.real, self.imag)

    def times_i(self) -> "Complex":
        return Complex(-self.imag, self.real)

    def over_i(self) -> "Complex":
        return Complex(self.imag, -self.real)

    def plus_real(self, number: float) -> "Complex":
        return Complex(self.real + number, self.imag)

    def __abs__(self) -> torch.Tensor:
        return torch.hypot(self.real, self.imag)

    def __neg__(self) -> "Complex":
        return self.map(torch.neg)

    def __mul__(self, other: Any) -> "Complex":
        if isinstance(other, Complex):
            return parts(self.joined() * other.joined())
        return self.map(lambda part: part * other)

    def __truediv__(self, other: Any) -> "Complex":
        if not isinstance(other, Complex):
            return self.map(lambda part: part / other)
        # Smith's method never squares the divisor, which could overflow.
        is_flat = other.real.abs() >= other.imag.abs()
        top, bottom = where(is_flat, self, self.over_i()), where(is_flat, other, other.over_i())
        is_zero = (other.real == 0) & (other.imag == 0)
        slope = bottom.imag / bottom.real
        scale = 1 / (bottom.real + bottom.imag * slope)
        quotient = Complex(top.real + top.imag * slope, top.imag - top.real * slope) * scale
        return where(is_zero, self / bottom.real.abs(), quotient)


def where(condition: torch.Tensor, chosen: Complex, other: Complex) -> Complex:
    return Complex(
        torch.where(condition, chosen.real, other.real), torch.where(condition, chosen.imag, other.imag)
    )


def parts(value: Any, dtype: torch.dtype | None = None) -> Complex:
    """Of a tensor or a number, converted to the complex dtype that eager computes `dtype` in."""
    dtype = torch.promote_types(dtype or value.dtype, torch.complex64)
    z = value.to(dtype) if isinstance(value, torch.Tensor) else torch.scalar_tensor(value, dtype=dtype)
    return Complex(z.real, z.imag)


def promoted(*operands: Any) -> list[Complex]:
    """One or two."""
    return [parts(x, torch.result_type(operands[0], operands[-1])) for x in operands]


def _like(result: Any, eagers: torch.Tensor) -> torch.Tensor:
    """With eager's dtype, and its order in memory, on which later views rely."""
    tensor = (result.joined() if isinstance(result, Complex) else result).to(eagers.dtype)
    if (order := eagers.dim_order()) == tensor.dim_order():
        return tensor
    return tensor.permute(order).contiguous().movedim(tuple(range(len(order))), order)


def decompose(op: OpOverload, formula: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A formula takes the op's operands, and may give a Complex for a tensor."""
    if (results := formula(*args, **kwargs)) is NotImplemented:
        return results
    with disable_proxy_modes_tracing():
        eagers = op(*args, **kwargs)
    return pytree.tree_map(_like, results, eagers)


def overloads(*ops: Any) -> list[OpOverload]:
    """An op without its overload's name stands for all that change no operand."""
    forms = [x for op in ops for x in (op.op_overloads() if isinstance(op, OpOverloadPacket) else [op])]
    return [op for op in forms if not op._schema.is_mutable]


COMPLEX: Table = {}


def computes(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers the formula for calls that have a complex operand or `dtype`."""

    def register(formula: Callable[..., Any]) -> Callable[..., Any]:
        COMPLEX.update({op: functools.partial(decompose, op, formula) for op in overloads(*ops)})
        return formula

    return register
