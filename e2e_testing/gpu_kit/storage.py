"""A job of the kit as a file. Large weights are stored as their seeds, and code without its IR."""

import io
import lzma
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torch_kiln._runtime import arrays
from torch_kiln._runtime.code import Code


@dataclass(frozen=True)
class Seeded:
    """A tensor of normal random numbers."""

    seed: int
    shape: tuple[int, ...]
    mean: float
    deviation: float
    dtype: torch.dtype = torch.float32

    def draw(self) -> torch.Tensor:
        generator = torch.Generator().manual_seed(self.seed)
        return torch.normal(self.mean, self.deviation, self.shape, generator=generator).to(self.dtype)


def _tensor(content: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    result = torch.empty(shape, dtype=dtype)
    arrays.as_bytes(arrays.as_numpy(arrays.as_real(result)))[:] = memoryview(content)
    return result


class _Pickler(pickle.Pickler):
    """PyTorch's own form of a tensor would tie the file to its version."""

    seeded: Mapping[bytes, Seeded]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Code):
            return Code, (value.target, value.binary, b"", value.entry)
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        parts = arrays.as_real(value)
        if recipe := self.seeded.get(arrays.checksum(parts)):
            return Seeded.draw, (recipe,)
        return _tensor, (arrays.as_numpy(parts).tobytes(), value.dtype, tuple(value.shape))


def write_job(path: Path, job: Any, seeded: Mapping[bytes, Seeded]) -> None:
    """`seeded` has the recipes of tensors, by their checksums."""
    pickler = _Pickler(content := io.BytesIO())
    pickler.seeded = seeded
    pickler.dump(job)
    path.write_bytes(lzma.compress(content.getvalue(), preset=3))


def read_job(path: Path) -> Any:
    return pickle.loads(lzma.decompress(path.read_bytes()))
