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


def test_results_straight_from_many_large_loops():
    def model(a):
        return (
            *(torch.linalg.inv(a), torch.linalg.solve(a, a[0]), torch.linalg.cholesky(a @ a.mT)),
            *(
                *torch.linalg.qr(a),
                torch.linalg.slogdet(a)[1],
                torch.linalg.svdvals(a),
                torch.linalg.eigvalsh(a),
            ),
        )

    a = torch.diag(torch.linspace(1, 2, 200))
    torch.testing.assert_close(torch_kiln.compile(model)(a), model(a))


def test_least_squares():
    a, b = torch.eye(5, 3) + torch.arange(15.0).view(5, 3).sin() / 4, torch.arange(10.0).view(5, 2)
    compiled = torch_kiln.compile(lambda a, b: torch.linalg.lstsq(a, b).solution)
    torch.testing.assert_close(compiled(a, b), torch.linalg.lstsq(a, b).solution)
