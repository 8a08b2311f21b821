"""How close a result must be to eager's."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

# Relative and absolute. Sums may be taken in another order than eager's.
TOLERANCES = {
    torch.float16: (2e-3, 1e-3),
    torch.bfloat16: (1.6e-2, 1e-2),
    torch.float32: (1e-5, 1e-5),
    torch.float64: (1e-12, 1e-12),
}


def assert_matches(actual: Any, expected: Any) -> None:
    """The same structure, dtypes and shapes; equal integers, and floats within TOLERANCES."""
    (actual_leaves, actual_structure), (leaves, structure) = map(pytree.tree_flatten, (actual, expected))
    assert actual_structure == structure
    for got, wanted in zip(actual_leaves, leaves, strict=True):
        if isinstance(wanted, torch.Tensor):
            rtol, atol = TOLERANCES.get(wanted.dtype.to_real(), (0, 0))
            torch.testing.assert_close(got, wanted, rtol=rtol, atol=atol, equal_nan=True)
        else:
            assert type(got) is type(wanted) and got == wanted


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest error, as a share of the largest expected value."""
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    return float((actual - expected).abs().max() / expected.abs().max())
