"""Random ops as pure functions of a seed, which an Executable draws anew for each call."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .._decompose import Table
from ..errors import CaptureError

aten = torch.ops.aten


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)


def _mix(state: torch.Tensor) -> torch.Tensor:
    """The output function of the SplitMix64 generator, in wrapping int64 arithmetic."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ ((state >> shift) & ((1 << 64 - shift) - 1))) * _signed(factor)
    return state


class RandomSource:
    def start(self, seed: torch.Tensor) -> None:
        """Call this inside the trace, with its input."""
        self._seed = seed
        self._trace = get_proxy_mode()
        self._draws = 0

    def uniform(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        """In [0, 1), with as many bits as `dtype` holds, so that none rounds up to 1."""
        if get_proxy_mode() is not self._trace:
            raise CaptureError("random ops inside torch.cond or torch.while_loop are not supported")
        dtype = dtype or torch.get_default_dtype()
        bits = 1 - round(math.log2(torch.finfo(dtype).eps))
        self._draws += 1
        counters = torch.arange(math.prod(shape)).reshape(shape) * _signed(0x9E3779B97F4A7C15)
        draws = _mix(counters + _mix(self._seed + self._draws)) & ((1 << bits) - 1)
        return draws.to(dtype) * 2.0**-bits

    def normal(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        radius = torch.sqrt(-2 * torch.log(1 - self.uniform(shape, torch.float32)))
        angle = 2 * math.pi * self.uniform(shape, torch.float32)
        return (radius * torch.cos(angle)).to(dtype or torch.get_default_dtype())

    def decompositions(self) -> Table:
        def bernoulli(x: torch.Tensor, p: Any = None, *, generator: Any = None) -> Any:
            if generator is not None:
                return NotImplemented
            return (self.uniform(x.shape, torch.float32) < (x if p is None else p)).to(x.dtype)

        return {
            aten.rand.default: lambda shape, dtype=None, **_: self.uniform(shape, dtype),
            aten.randn.default: lambda shape, dtype=None, **_: self.normal(shape, dtype),
            aten.rand_like.default: lambda x, dtype=None, **_: self.uniform(x.shape, dtype or x.dtype),
            aten.randn_like.default: lambda x, dtype=None, **_: self.normal(x.shape, dtype or x.dtype),
            aten.bernoulli.default: bernoulli,
            aten.bernoulli.p: bernoulli,
        }
