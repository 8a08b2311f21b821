"""An index out of range or a division by zero raises on every backend, and the Executable stays usable."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops.while_loop import while_loop
from torch.export import Dim

import torch_kiln
from e2e_testing.harness.framework import TARGETS
from e2e_testing.harness.matching import assert_matches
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


def assert_raises_as_eager(compiled, model, good, trials, keeps_index_error=True):
    raised = 0
    for inputs in trials:
        try:
            expected = model(*inputs)
        except (IndexError, RuntimeError, ZeroDivisionError) as error:
            raised += 1
            with pytest.raises(ExecutionError) as caught:
                compiled(*inputs)
            if keeps_index_error and isinstance(error, IndexError):
                assert isinstance(caught.value, IndexError)
        else:
            assert_matches(compiled(*inputs), expected)
        assert_matches(compiled(*good), model(*good))
    assert raised


@pytest.mark.sampled(3)
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", INDEXING)
def test_indices(name, route):
    model, x = INDEXING[name], torch.randn(4, 4)
    good, bad = (x, torch.tensor([0, 3])), [4, -1, -4, -5, 2**31 - 1, 2**32 + 1, 2**63 - 1, -(2**63)]
    trials = [(x, torch.tensor([1, index])) for index in bad]
    assert_raises_as_eager(TARGETS[route](model, good, None), model, good, trials)


@pytest.mark.sampled(3)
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


def checked(x, n, condition):
    torch._check(condition(n))
    return x * n


def first(x, n):
    """Its size depends on the data."""
    return x[torch.arange(x.size(0)) < n]


# Each takes 6 numbers and a count, and holds for a count of 4.
SIZED = {
    "add": lambda x, n: x[:4] + first(x, n * 2 - 4),
    "add_two": lambda x, n: first(x, n * 2 - 4) * x[torch.arange(x.size(0)) >= x.size(0) - 4],
    "add_slice": lambda x, n: x[:4] + x[: (n * 2 - 4).item()],
    "add_strided_slice": lambda x, n: x[:2] + x[-6 : n.abs().clamp(min=3).item() : 2],
    "adaptive_pool": lambda x, n: F.adaptive_avg_pool1d(first(x, n)[None], 2),
    "classes": lambda x, n: F.one_hot(torch.stack([n, n + 1])),
    "no_classes": lambda x, n: F.one_hot(first(x, n).abs().long()),
    "element": lambda x, n: first(x, n)[2],
    "last": lambda x, n: first(x, n)[-1],
    "select": lambda x, n: x.select(0, n.item()),
    "max": lambda x, n: first(x, n).max(),
    "argmax": lambda x, n: first(x, n).argmax(),
    "view": lambda x, n: first(x, n).view(2, 2),
    "view_rest": lambda x, n: first(x, n).view(2, -1).sum(1),
    "view_by_number": lambda x, n: x[:4].view(n.abs().item(), 1),
    "split": lambda x, n: first(x, n).split([2, 2])[1],
    "split_by_number": lambda x, n: x.split([n.item(), x.size(0) - 4])[1],
    "narrow": lambda x, n: x.narrow(0, n.item(), 2),
    "narrow_length": lambda x, n: x.narrow(0, 2, n.item()),
    "write": lambda x, n: ((y := x.clone()).narrow(0, n.item(), 2).fill_(1), y)[1],
    "masked_write": lambda x, n: x.index_put([torch.arange(x.size(0)) < n], x[:4]),
    "topk": lambda x, n: first(x, n).topk(3)[0],
    "topk_of_number": lambda x, n: x.topk(n.item())[0],
    "topk_of_share": lambda x, n: x.topk(torch.sym_int(n.item() * 0.9))[0],
    "quotient": lambda x, n: x * (6 / n.item()),
    "quotient_of_floats": lambda x, n: x * (1.5 / (n / 2).item()),
    "quotient_by_size": lambda x, n: x * (1 / first(x, n).size(0)),
    "ones": lambda x, n: torch.ones(n.item()).sum() + x,
    "check": lambda x, n: checked(x, n.item(), lambda n: n < x.size(0)),
    "check_of_bool": lambda x, n: checked(x, (n > 2).item(), lambda n: n),
    "check_of_float": lambda x, n: checked(x, (n / 2).item(), lambda n: n < 2.25),
    "assert": lambda x, n: (torch._assert_async(n > 2), x + 1)[1],
    "inside_cond": lambda x, n: torch.cond(x.sum() < 1e9, lambda: first(x, n)[2] * 2, lambda: x.sum()),
}


@pytest.mark.sampled(6)
@pytest.mark.parametrize("route", ["cpu", "dynamic", "reference"])
@pytest.mark.parametrize("name", SIZED)
def test_sizes_that_depend_on_data(name, route):
    model, x = SIZED[name], torch.randn(6)
    good, counts = (x, torch.tensor(4)), [9, 6, 5, 3, 2, 0, -2, -9]
    shapes = ({0: 2 * Dim("half", min=3) if name == "check" else Dim("n", min=6)}, None)
    compiled = (
        TARGETS["cpu"](model, good, shapes) if route == "dynamic" else TARGETS[route](model, good, None)
    )
    trials = [(x, torch.tensor(count)) for count in counts]
    assert_raises_as_eager(compiled, model, good, trials, keeps_index_error=False)


@pytest.mark.parametrize("compiler", ["compile", "export", "dynamo"])
def test_a_size_that_the_data_makes_1(compiler):
    """A graph of PyTorch's own asserts that it is not."""

    class Model(torch.nn.Module):
        def forward(self, x, mask):
            return x + x[mask]

    model, x, mask = Model(), torch.arange(4.0), torch.ones(4, dtype=torch.bool)
    if compiler == "dynamo":
        compiled = torch.compile(model, backend="kiln", fullgraph=True, options={"fallback": False})
    else:
        compiled = torch_kiln.compile(
            torch.export.export(model, (x, mask)) if compiler == "export" else model
        )
    assert_matches(compiled(x, mask), x * 2)
    if compiler == "compile":
        assert_matches(compiled(x, x == 2), x + 2)
    with pytest.raises(ExecutionError):
        compiled(x, x >= 2 if compiler == "compile" else x == 2)


def test_an_expanded_selection_stays_a_view():
    def model(x):
        chosen = x[x > 0]
        view = chosen.expand(2, 3)
        chosen.mul_(2)
        return view + 1

    x = torch.rand(3) + 1
    assert_matches(TARGETS["reference"](model, (x,), None)(x), model(x))


def test_a_size_that_a_branch_gives_is_checked_where_it_broadcasts():
    def model(x):
        return x[:4] + torch.cond(x.sum() > 0, lambda: x[:4] * 2, lambda: x[:3] * 2)

    x = torch.ones(6)
    assert_raises_as_eager(TARGETS["reference"](model, (x,), None), model, (x,), [(-x,)])


def test_a_size_that_a_branch_gives_is_not_assumed():
    def model(x):
        return torch.stack([x[:4], torch.cond(x.sum() > 0, lambda: x[:4] * 2, lambda: x[:3] * 2)])

    with pytest.raises(torch_kiln.CaptureError, match="cannot be checked across a branch"):
        torch_kiln.compile(model, (torch.ones(6),))


@pytest.mark.parametrize("route", ["cpu", "reference", "vulkan"])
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


@pytest.mark.sampled(3)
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
