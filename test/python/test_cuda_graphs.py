"""From the third call with the same shapes, CUDA code is replayed as a graph."""

import pytest
import torch
from torch.export import Dim

import torch_kiln
from e2e_testing.harness.cuda_stand_in import assert_interpreted_match, launches, run_script
from e2e_testing.harness.cuda_tensors import tensors_on_cuda
from e2e_testing.harness.matching import assert_matches


def for_cuda(model, *args, **options):
    return torch_kiln.compile(model, args or None, backend="cuda", target="sm_80", **options)


def chain(x, y):
    product = (x @ y.T).relu()
    return product.softmax(1) @ y, product.sum(0), y.clone(), torch.zeros(5)


def draw(rows):
    return [torch.randn(rows, 8), torch.randn(rows + 1, 8)]


def test_repeated_calls_are_replayed():
    compiled = for_cuda(chain, *draw(3))
    once, often = (launches(compiled, *(draw(3) for _ in range(count))) for count in (1, 4))
    assert [kernel for kernel in often if kernel != "a graph"] == once * 4
    assert often.index("a graph") == 2 * len(once)


def test_a_replay_follows_its_arrays_and_its_workspace():
    """More rows replace all of that memory with larger blocks."""
    compiled = for_cuda(chain, *draw(3), dynamic_shapes=({0: Dim("m")}, {0: Dim("n")}))
    calls = [draw(rows) for rows in (3, 3, 3, 40, 3, 40, 40, 3)]
    assert "a graph" in launches(compiled, *calls)
    assert_interpreted_match(compiled, chain, *calls)


def test_code_that_reads_a_value_on_the_host_is_not_replayed():
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x.exp().sum(0), lambda x: x.amax(0), (x,)) @ x.T

    x = torch.rand(3, 8)
    compiled, calls = for_cuda(model, x), [[x], [x], [x], [-x]]
    assert "a graph" not in launches(compiled, *calls)
    assert_interpreted_match(compiled, model, *calls)


class Totals(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.nn.Buffer(torch.zeros(8))
        self.rows = torch.nn.Buffer(torch.zeros(6, 8))

    def forward(self, x, index):
        self.rows[index] = x.softmax(1)
        self.total.copy_(self.total.flip(0) + x.sum(0))
        return self.rows @ self.total


def test_a_replay_carries_state_on():
    calls = [[torch.randn(2, 8), torch.tensor([step, 5])] for step in range(5)]
    compiled = for_cuda(Totals(), *calls[0])
    assert "a graph" in launches(compiled, *calls)
    assert_interpreted_match(compiled, Totals(), *calls)


def update(table, x, y, index):
    table[index] = (x @ y.T).softmax(1) @ y
    return table.sum(0) + x[0]


def call_with_cuda_tensors():
    compiled, kept = for_cuda(update), []
    for step in range(8):
        x, index = torch.randn(2, 8), torch.tensor([step % 5, 5])
        # It is recorded with one tensor in two places, and later meets a table that is not dense.
        y, table = (
            x if step == 0 else torch.randn(2, 8),
            torch.randn(8, 6).T if step > 5 else torch.randn(6, 8),
        )
        kept += [ours := table.clone(), x]
        with tensors_on_cuda():
            result = compiled(ours, x, y, index)
            with pytest.raises(torch_kiln.ExecutionError, match="index out of range"):
                compiled(ours, x, y, index + 1)
        assert_matches((result, ours), (update(table, x, y, index), table))


def test_a_replay_works_in_torchs_own_tensors():
    assert run_script(__file__).count("launched a graph") >= 12


if __name__ == "__main__":
    call_with_cuda_tensors()
