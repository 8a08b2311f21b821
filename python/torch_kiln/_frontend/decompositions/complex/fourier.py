"""Fourier transforms, as one of kiln-opt's along each dimension."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_int

from ..registry import aten, decomposes, native, widened
from .parts import Complex, computes, decompose, parts


def _spectrum(real: torch.Tensor, imag: Any, dim: int, sign: int, norm: int, kept: int) -> Any:
    shape = list(real.shape)
    shape[dim] = kept
    return real.new_empty(shape), real.new_empty(shape)


_fft = native(
    "fft(Tensor real, Tensor? imag, int dim, int sign, int norm, int kept) -> (Tensor, Tensor)", _spectrum
)


def _along(real: torch.Tensor, imag: Any, dim: int, sign: int, norm: int, onesided: bool = False) -> Complex:
    """`norm` is the power of the length's square root to divide by. A real signal has no `imag`."""
    length = guard_int(real.size(dim))
    return Complex(*_fft(real, imag, dim, sign, norm, length // 2 + 1 if onesided else length))


def _along_each(z: Complex, dims: Sequence[int], sign: int, norm: int) -> Complex:
    for dim in dims:
        z = _along(z.real, z.imag, dim, sign, norm)
    return z


@computes(aten._fft_c2c.default)
def _complex_to_complex(z: torch.Tensor, dims: Sequence[int], norm: int, forward: bool) -> Complex:
    return _along_each(parts(z), dims, -1 if forward else 1, norm)


def _real_to_complex(x: torch.Tensor, dims: Sequence[int], norm: int, onesided: bool) -> Complex:
    return _along_each(_along(widened(x), None, dims[-1], -1, norm, onesided), dims[:-1], -1, norm)


decomposes(aten._fft_r2c.default)(functools.partial(decompose, aten._fft_r2c.default, _real_to_complex))


@computes(aten._fft_c2r.default)
def _complex_to_real(z: torch.Tensor, dims: Sequence[int], norm: int, length: int) -> torch.Tensor:
    length, dim = guard_int(length), dims[-1]
    half = _along_each(parts(z), dims[:-1], 1, norm).map(lambda part: part.movedim(dim, -1))
    half = half.map(lambda part: part[..., : length // 2 + 1])
    # Each frequency stands for its mirror image too, unless it is its own.
    is_paired = torch.arange(length // 2 + 1) * 2 % length != 0
    doubled = [torch.where(is_paired, 2 * half.real, half.real), torch.where(is_paired, 2 * half.imag, 0)]
    real, imag = [aten.constant_pad_nd(part, [0, (length - 1) // 2]) for part in doubled]
    return _along(real, imag, -1, 1, norm).real.movedim(-1, dim)
