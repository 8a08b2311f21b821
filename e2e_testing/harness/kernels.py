"""For tests of which kernels a program gets, and of their sums."""

import zlib
from typing import Any

import torch

import torch_kiln

from .matching import assert_matches


def small_integers(*shape: int, dtype: torch.dtype = torch.float32, most: int = 3) -> torch.Tensor:
    """Their sums are exact in any order."""
    return torch.randint(-most, most + 1, shape).to(dtype)


def checked_source(model: Any, *calls: Any, **options: Any) -> str:
    """Compiles for the first call, compares all with eager, and gives the IR that IREE was given."""
    fast: Any = torch_kiln.compile(model, calls[0], **options)
    for args in calls:
        assert_matches(fast(*args), model(*args))
    return zlib.decompress(fast._main_program().code.source).decode()
