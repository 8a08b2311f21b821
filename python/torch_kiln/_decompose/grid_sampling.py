"""Reading an image or a volume at fractional positions."""

import functools
import itertools
from typing import Any

import torch

from .interpolation import cubic
from .registry import aten, decomposes, refuse, widened

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _folded(at: torch.Tensor, size: torch.Tensor, padding: int, aligns_corners: bool) -> torch.Tensor:
    """Moves a position that lies outside to the one that the padding repeats."""
    if padding == _ZEROS:
        return at
    if padding == _REFLECTION:
        low, period = (0.0, 2 * (size - 1)) if aligns_corners else (-0.5, 2 * size)
        within = (at - low).abs().fmod(period.clamp_min(1))
        at = torch.minimum(within, period - within) + low
    # Eager moves NaN to the start of an image's axis, and to the end of a volume's.
    is_volume = at.dim() == 5
    return torch.minimum(at.clamp_min(0), size - 1).where(~at.isnan(), size - 1 if is_volume else 0)


def _taps(grid: torch.Tensor, length: Any, mode: int, padding: int, aligns_corners: bool) -> list[Any]:
    """Along one axis: the position of each tap, whether it lies inside, and its weight."""
    size = torch.scalar_tensor(length, dtype=grid.dtype)
    at = (grid + 1) * ((size - 1) * 0.5) if aligns_corners else (grid + 1) * (size * 0.5) - 0.5
    if mode == _CUBIC:
        fraction = at - at.floor()
        taps = [
            (_folded(at.floor() + k, size, padding, aligns_corners), cubic(fraction - k) + 0 * fraction)
            for k in range(-1, 3)
        ]
    else:
        at = _folded(at, size, padding, aligns_corners)
        left = at.floor()
        taps = (
            [(at.round(), torch.ones_like(at))]
            if mode == _NEAREST
            else [(left, 1 - (at - left)), (left + 1, at - left)]
        )
    inside = [(position >= 0) & (position < size) for position, _ in taps]
    return [
        (torch.where(ok, at, 0).long(), ok, weight) for (at, weight), ok in zip(taps, inside, strict=True)
    ]


@decomposes(
    aten.grid_sampler_2d.default, aten.grid_sampler_3d.default, aten._grid_sampler_2d_cpu_fallback.default
)
def _grid_sample(x: torch.Tensor, grid: torch.Tensor, mode: int, padding: int, aligns_corners: bool) -> Any:
    rank = x.dim() - 2
    if rank == 3 and mode == _CUBIC:
        refuse("aten.grid_sampler_3d", "bicubic interpolation takes only images")
    coordinates = reversed(widened(grid)[:, None].unbind(-1))
    axes = [
        _taps(at, n, mode, padding, aligns_corners) for at, n in zip(coordinates, x.shape[2:], strict=True)
    ]
    batch = torch.arange(x.size(0)).view(-1, 1, *[1] * rank)
    channel = torch.arange(x.size(1)).view(-1, *[1] * rank)
    terms = []
    for corner in itertools.product(*axes):
        positions, inside, weights = zip(*corner, strict=True)
        value = widened(aten._unsafe_index(x, [batch, channel, *positions]))
        is_inside, weight = functools.reduce(torch.logical_and, inside), functools.reduce(torch.mul, weights)
        # A position of NaN gives NaN in eager's images, and zero in its volumes.
        terms.append(
            torch.where(is_inside, value, 0) * (weight if rank == 2 else torch.where(is_inside, weight, 0))
        )
    return functools.reduce(torch.add, terms).to(x.dtype).contiguous()
