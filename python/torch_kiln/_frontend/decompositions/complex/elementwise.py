"""Elementwise ops on complex tensors. Inverse functions follow Kahan, and so respect signed zeros."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ..registry import aten, decomposes
from .parts import Complex, computes, parts, promoted, where

# Beyond this, 1 is lost beside the square of a number, in every dtype.
_LARGE = 2.0**30


def _elementwise(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """All operands of the formula are Complex."""

    def register(formula: Callable[..., Any]) -> Callable[..., Any]:
        computes(*ops)(lambda *operands: formula(*promoted(*operands)))
        return formula

    return register


computes(aten.div)(lambda z, w, rounding_mode=None: operator.truediv(*promoted(z, w)))
_elementwise(aten.eq)(lambda z, w: (z.real == w.real) & (z.imag == w.imag))
_elementwise(aten.ne)(lambda z, w: (z.real != w.real) | (z.imag != w.imag))
_elementwise(aten.isnan)(lambda z: z.real.isnan() | z.imag.isnan())
computes(aten.nan_to_num)(lambda z, *args: Complex(z.real, z.imag).map(lambda part: part.nan_to_num(*args)))
decomposes(aten._neg_view.default)(torch.neg)


@decomposes(aten.angle.default)
def _angle_of_real(x: torch.Tensor) -> torch.Tensor:
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


def _unit(angle: torch.Tensor) -> Complex:
    return Complex(angle.cos(), angle.sin())


def _times(factor: torch.Tensor, growing: torch.Tensor) -> torch.Tensor:
    """A factor of exactly 0 stays, though the other has overflowed."""
    return torch.where(factor == 0, factor, factor * growing)


def _zero_stays(part: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Whatever the other part is."""
    return torch.where(part == 0, part, result)


def _exceeds(z: Complex, bound: float) -> torch.Tensor:
    return (z.real.abs() > bound) | (z.imag.abs() > bound)


def _without_angle(z: Complex, result: Complex) -> Complex:
    """As C99 has it, an infinite radius shows in the real part even where the angle is unknown."""
    return Complex(torch.where(z.real.isinf() & ~z.imag.isfinite(), math.inf, result.real), result.imag)


@_elementwise(aten.isinf)
def _is_infinite(z: Complex) -> torch.Tensor:
    return z.real.isinf() | z.imag.isinf()


@_elementwise(aten.angle)
def _angle(z: Complex) -> torch.Tensor:
    return torch.atan2(z.imag, z.real)


@_elementwise(aten.sgn)
def _sgn(z: Complex) -> Complex:
    radius = abs(z)
    return z / torch.where(radius == 0, 1, radius)


@_elementwise(aten.reciprocal)
def _reciprocal(z: Complex) -> Complex:
    return parts(1, z.real.dtype) / z


@_elementwise(aten.sqrt)
def _sqrt(z: Complex) -> Complex:
    # Scaled so that the sum neither overflows nor underflows.
    scale = torch.where(_exceeds(z, 1), 0.25, 4.0).to(z.real.dtype)
    scaled = z * scale
    larger = ((abs(scaled) + scaled.real.abs()) / 2).sqrt() / scale.sqrt()
    smaller = torch.where(larger == 0, 0, z.imag.abs() / (2 * larger))
    root = where(z.real < 0, Complex(smaller, larger), Complex(larger, smaller))
    root = where(z.imag.isinf(), Complex(z.imag.abs(), z.imag), root)
    return Complex(root.real, root.imag.copysign(z.imag))


@_elementwise(aten.exp)
def _exp(z: Complex) -> Complex:
    # In halves, since a part may be finite where the radius is not.
    half = (z.real / 2).exp()
    result = _without_angle(z, _unit(z.imag).map(lambda part: _times(_times(part, half), half)))
    return result.map(lambda part: torch.where(z.real == -math.inf, 0, part))


@_elementwise(aten.expm1)
def _expm1(z: Complex) -> Complex:
    real = z.real.expm1() * z.imag.cos() - 2 * (z.imag / 2).sin().square()
    return Complex(real, z.real.exp() * z.imag.sin())


def _log_of_multiple(z: Complex, factor: float) -> torch.Tensor:
    """Of `factor` times the radius, which may itself overflow."""
    is_large = _exceeds(z, _LARGE)
    logarithm = abs(where(is_large, z * 0.5, z)).log() + math.log(factor)
    return torch.where(is_large, logarithm + math.log(2), logarithm)


def _log_radius(z: Complex, real_less_one: torch.Tensor) -> torch.Tensor:
    """Near the unit circle, the radius itself would round the answer away."""
    excess = real_less_one * (z.real + 1) + z.imag.square()
    return torch.where(excess.abs() < 0.5, excess.log1p() / 2, _log_of_multiple(z, 1))


@_elementwise(aten.log)
def _log(z: Complex) -> Complex:
    return Complex(_log_radius(z, z.real - 1), _angle(z))


def _log1p(z: Complex) -> Complex:
    shifted = z.plus_real(1)
    return Complex(_log_radius(shifted, z.real), _angle(shifted))


@_elementwise(aten.log1p)
def _log1p_unless_nan(z: Complex) -> Complex:
    return _log1p(z).map(lambda part: torch.where(z.real.isnan() | z.imag.isnan(), math.nan, part))


def _times_hyperbolic(factor: torch.Tensor, x: torch.Tensor, is_sine: bool) -> torch.Tensor:
    """In halves where the function is one exponential, since the product may be finite where that is not."""
    half = (x.abs() / 2).exp()
    large = _times(_times(factor, half.copysign(x) if is_sine else half) / 2, half)
    product = torch.where(x.abs() > 40, large, _times(factor, x.sinh() if is_sine else x.cosh()))
    return torch.where((x == 0) & factor.isnan(), x, product) if is_sine else product


def _hyperbolic(z: Complex, *, is_sine: bool) -> Complex:
    unit = _unit(z.imag)
    real = _times_hyperbolic(unit.real, z.real, is_sine)
    return _without_angle(z, Complex(real, _times_hyperbolic(unit.imag, z.real, not is_sine)))


_sinh = _elementwise(aten.sinh)(functools.partial(_hyperbolic, is_sine=True))
_cosh = _elementwise(aten.cosh)(functools.partial(_hyperbolic, is_sine=False))


@_elementwise(aten.tanh)
def _tanh(z: Complex) -> Complex:
    # Beyond 40 the result is ±1 in every dtype, and the squares would overflow.
    x, unit = z.real.clamp(-40, 40), _unit(torch.where(z.real.isinf(), 0, z.imag))
    result = Complex(x.sinh() * x.cosh(), unit.real * unit.imag) / (x.sinh().square() + unit.real.square())
    return Complex(_zero_stays(z.real, result.real), _zero_stays(z.imag, result.imag))


def _roots_about_one(z: Complex) -> tuple[torch.Tensor, torch.Tensor]:
    return _sqrt((-z).plus_real(1)).joined(), _sqrt(z.plus_real(1)).joined()


@_elementwise(aten.asin)
def _asin(z: Complex) -> Complex:
    below, above = _roots_about_one(z)
    finite = Complex(torch.atan2(z.real, (below * above).real), (below.conj() * above).imag.asinh())
    large = Complex(torch.atan2(z.real, z.imag.abs()), _log_of_multiple(z, 2).copysign(z.imag))
    result = where(_exceeds(z, _LARGE), large, finite)
    return Complex(_zero_stays(z.real, result.real), result.imag)


@_elementwise(aten.acos)
def _acos(z: Complex) -> Complex:
    below, above = _roots_about_one(z)
    finite = Complex(2 * torch.atan2(below.real, above.real), (above.conj() * below).imag.asinh())
    result = where(
        _exceeds(z, _LARGE), Complex(_angle(z).abs(), -_log_of_multiple(z, 2).copysign(z.imag)), finite
    )
    return Complex(torch.where(z.real == 0, math.pi / 2, result.real), result.imag)


@_elementwise(aten.acosh)
def _acosh(z: Complex) -> Complex:
    angle = _acos(z)
    return Complex(angle.imag.abs(), angle.real.copysign(z.imag))


@_elementwise(aten.atanh)
def _atanh(z: Complex) -> Complex:
    above, below = _log1p(z), _log1p(-z)
    result = Complex(above.real - below.real, above.imag - below.imag) / 2
    real = _zero_stays(z.real, torch.where(_is_infinite(z), 0, result.real))
    return Complex(real, torch.where(z.imag.isinf(), z.imag.sign() * (math.pi / 2), result.imag))


_elementwise(aten.rsqrt)(lambda z: _reciprocal(_sqrt(z)))
_elementwise(aten.exp2)(lambda z: _exp(z * math.log(2)))
_elementwise(aten.log2)(lambda z: _log(z) / math.log(2))
_elementwise(aten.log10)(lambda z: _log(z) / math.log(10))
_elementwise(aten.sigmoid)(lambda z: _reciprocal(_exp(-z).plus_real(1)))
_elementwise(aten.sin)(lambda z: _sinh(z.over_i()).times_i())
_elementwise(aten.cos)(lambda z: _cosh(z.times_i()))
_elementwise(aten.tan)(lambda z: _tanh(z.times_i()).over_i())
_elementwise(aten.asinh)(lambda z: _asin(z.times_i()).over_i())
_elementwise(aten.atan)(lambda z: _atanh(z.times_i()).over_i())

# Eager has these forms too, for an exponent that is a Python number.
_POWERS: dict[complex, Callable[[Complex], Any]] = {
    0: lambda z: torch.ones_like(z.real),
    1: lambda z: z,
    2: lambda z: z * z,
    3: lambda z: z * z * z,
    0.5: _sqrt,
    -0.5: lambda z: _reciprocal(_sqrt(z)),
    -1: _reciprocal,
    -2: lambda z: _reciprocal(z * z),
}


def _direction(z: Complex) -> Complex:
    """Of an infinite number, with parts of 0 or ±1. Any other only loses its NaNs."""
    return z.map(
        lambda part: torch.where(
            _is_infinite(z), part.isinf().to(part.dtype).copysign(part), part.nan_to_num(0)
        )
    )


def _c99_product(z: Complex, w: Complex) -> Complex:
    """Where the plain formula gives two NaNs, it finds the infinity again."""
    plain = z * w
    overflows = torch.stack([(a * b).isinf() for a in (z.real, z.imag) for b in (w.real, w.imag)]).any(0)
    is_lost = plain.real.isnan() & plain.imag.isnan() & (_is_infinite(z) | _is_infinite(w) | overflows)
    return where(is_lost, _direction(z) * _direction(w) * math.inf, plain)


@computes(aten.pow)
def _pow(base: Any, exponent: Any) -> Any:
    z, w = promoted(base, exponent)
    if isinstance(exponent, int | float | complex) and exponent in _POWERS:
        return _POWERS[exponent](z)
    if isinstance(base, int | float | complex) and base == 1:
        return torch.ones_like(w.real)
    return _exp(_c99_product(w, _log(z)))


@computes(aten.ldexp.Tensor)
def _ldexp(x: torch.Tensor, exponent: torch.Tensor) -> Complex:
    z, w = promoted(x, exponent)
    return z * _pow(2, w.joined()) if exponent.is_complex() else z.map(lambda part: part.ldexp(exponent))
