"""An index out of range or a division by zero raises on every backend, and the Executable stays usable."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops.while_loop import while_loop
from torch.export import Dim

from e2e_testing.framework import TARGETS, assert_matches
from torch_kiln import ExecutionError

ROUTES = [
    *("cpu", "reference", "tosa"),
    pytest.param("vulkan", marks=pytest.mark.exhaustive),
    pytest.param("cuda", marks=pytest.mark.cuda),
]
# Each takes a matrix of 4 x 4 and two indices.
INDEXING = {
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "gather_expanded": lambda x, i: x.gather(0, i[:, None].expand(2, 4)),
    "index_expanded": lambda x, i: x[i.expand(3, 2)],
    "index_select": lambda x, i: x.index_select(0, i),
    "index": lambda x, i: x[i],
    "index_of_two": lambda x, i: x[i[:1, None], i],
    "one_index": lambda x, i: x[i[1]],
    "take": lambda x, i: x[0].take(i),
    "unused_row": lambda x, i: (x[i] @ x)[0],
    "inside_cond": lambda x, i: torch.cond(x.sum() < 1e9, lambda: x[i], lambda: x[i] + 1),
    "inside_loop": lambda x, i: while_loop(
        lambda n, y: n < 2, lambda n, y: (n + 1, y[i].repeat(2, 1)), (i[0] * 0, x)
    )[1],
    "scatter": lambda x, i: x.scatter(0, i[:, None], x),
    "scatter_number": lambda x, i: x.scatter(1, i[None], 2.0),
    "scatter_add": lambda x, i: x.scatter_add(0, i[:, None], x),
    "scatter_mean": lambda x, i: x.scatter_reduce(0, i[:, None], x, "mean"),
    "index_put": lambda x, i: x.index_put([i], x[:2]),
    "index_put_one": lambda x, i: x.index_put([i[1:]], x[0], accumulate=True),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 1.0),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x[:2], "amax"),
    "put": lambda x, i: x[0].put(i, x[1, :2]),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x[:2], i),
    "max_unpool": lambda x, i: F.max_unpool1d(x[:1, :2], i[None], 2),
}
DIVIDING = {
    "floor_divide": torch.floor_divide,
    "trunc": lambda x, y: x.div(y, rounding_mode="trunc"),
    "remainder": torch.remainder,
    "fmod": torch.fmod,
    "of_a_number": lambda x, y: 7 // y + 7 % y,
}


def assert_raises_as_eager(compiled, model, good, trials):
    raised = 0
    for inputs in trials:
        try:
            expected = model(*inputs)
        except (IndexError, RuntimeError) as error:
            raised += 1
            with pytest.raises(ExecutionError) as caught:
                compiled(*inputs)
            assert isinstance(caught.value, IndexError) or not isinstance(error, IndexError)
        else:
            assert_matches(compiled(*inputs), expected)
        assert_matches(compiled(*good), model(*good))
    assert raised


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", INDEXING)
def test_indices(name, route):
    model, x = INDEXING[name], torch.randn(4, 4)
    good, bad = (x, torch.tensor([0, 3])), [4, -1, -4, -5, 2**31 - 1, 2**32 + 1, 2**63 - 1, -(2**63)]
    trials = [(x, torch.tensor([1, index])) for index in bad]
    assert_raises_as_eager(TARGETS[route](model, good, None), model, good, trials)


@pytest.mark.parametrize("route", ["cpu", "reference", "vulkan"])
@pytest.mark.parametrize("name", ["index", "gather", "scatter_add", "index_put"])
def test_any_index_into_a_tensor_that_the_data_leaves_empty(name, route):
    def model(x, i):
        rows = x[x[:, 0] > 0]
        if name in ("index", "gather"):
            return INDEXING[name](rows, i)
        return rows.scatter_add(0, i[:, None], x) if name == "scatter_add" else rows.index_put([i], x[:2])

    x, i = torch.rand(4, 4) + 1, torch.tensor([0, 1])
    assert_raises_as_eager(TARGETS[route](model, (x, i), None), model, (x, i), [(-x, i)])


def test_vulkan_says_that_it_has_no_empty_tensors():
    x = torch.ones(4)
    compiled = TARGETS["vulkan"](lambda x: x[x > 0] * 2, (x,), None)
    with pytest.raises(ExecutionError, match="leave a tensor empty"):
        compiled(-x)
    assert_matches(compiled(x), x * 2)


@pytest.mark.parametrize("route", ["cpu", "reference"])
def test_a_slice_that_the_data_leaves_empty_is_not_read(route):
    def model(x):
        rows = x[x[:, 0] > 0]
        torch._check(len(x) >= rows.size(0))
        return x.slice_scatter(rows * 2, 0, 0, rows.size(0))

    x = torch.rand(2, 1 << 20) + 1
    compiled = TARGETS[route](model, (x,), None)
    assert_matches([compiled(x), compiled(-x)], [model(x), model(-x)])


@pytest.mark.parametrize("route", ["cpu", "reference", "vulkan"])
def test_the_range_follows_a_dynamic_size(route):
    def model(x, i):
        return x[i], x.index_add(0, i, x[:1].expand(2, -1))

    x, i = torch.randn(9, 2), torch.tensor([0, 5])
    compiled = TARGETS[route](model, (x, i), ({0: Dim("n")}, None))
    assert_raises_as_eager(compiled, model, (x, i), [(x[:rows], i) for rows in (6, 5, 1)])


@pytest.mark.parametrize("route", ["cpu", "reference", "tosa", "vulkan"])
@pytest.mark.parametrize(
    "dtype", [torch.int32, torch.uint8, pytest.param(torch.int64, marks=pytest.mark.exhaustive)]
)
def test_division(dtype, route):
    x = torch.tensor([7, 9], dtype=dtype)
    for model in DIVIDING.values():
        compiled = TARGETS[route](model, (x, x), None)
        assert_raises_as_eager(compiled, model, (x, x), [(x, x * torch.tensor([1, 0], dtype=dtype))])


@pytest.mark.parametrize("route", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_quotient_that_overflows_wraps(dtype, route):
    """The CPU's own instruction would end the process."""

    def model(x, y):
        return [DIVIDING[name](x, y) for name in ("floor_divide", "trunc", "remainder", "fmod")]

    x, y = torch.tensor([torch.iinfo(dtype).min], dtype=dtype), torch.tensor([-1], dtype=dtype)
    assert_matches(TARGETS[route](model, (x, y), None)(x, y), [x, x, x * 0, x * 0])
