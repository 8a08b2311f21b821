"""Linear algebra raises where eager does, and refuses what has no one answer."""

import math

import pytest
import torch
from torch import linalg

import torch_kiln

SINGULAR = torch.tensor([[1.0, 2], [2, 4]])


@pytest.mark.parametrize(
    ("function", "bad", "message"),
    [
        (linalg.inv, SINGULAR, "singular"),
        (lambda a: linalg.solve_ex(a, a, check_errors=True)[0], SINGULAR, "singular"),
        (lambda a: (linalg.cholesky(a), a + 1)[1], SINGULAR, "not positive-definite"),
        (linalg.svdvals, SINGULAR * math.nan, "non-finite"),
        (lambda a: linalg.lu_solve(a, a[0].int() + 1, a), SINGULAR, "pivots"),
    ],
    ids=["inv", "solve_ex", "unused_cholesky", "svdvals", "lu_solve"],
)
def test_bad_values_raise(function, bad, message):
    good = torch.eye(2)
    compiled = torch_kiln.compile(function, (good,), backend="reference")
    torch.testing.assert_close(compiled(good), function(good))
    with pytest.raises(RuntimeError):
        function(bad)
    with pytest.raises(torch_kiln.ExecutionError, match=message):
        compiled(bad)


@pytest.mark.parametrize("function", [linalg.svd, linalg.eigh])
def test_vectors_are_refused(function):
    with pytest.raises(torch_kiln.LoweringError, match="no_unique_sign"):
        torch_kiln.compile(function, (SINGULAR,), backend="reference")
