"""A size is symbolic exactly when it is declared so."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.export import Dim

import torch_kiln
from e2e_testing.harness.framework import randomized
from e2e_testing.harness.matching import assert_matches
from torch_kiln import ArgumentError, CaptureError

BATCH = {0: Dim("batch")}


def signature(model, args, dynamic_shapes=None):
    module = torch_kiln.lower(model, args, output_type="linalg", dynamic_shapes=dynamic_shapes)
    return str(module.body.operations[0].type)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Linear(8, 3)

    def forward(self, x):
        x = self.norm(self.conv(x)).relu()
        for _ in range(2):
            x = x + x.mean(1, keepdim=True)
        return self.head(x.view(x.size(0) * 2, -1))


@pytest.mark.parametrize("form", ["module", "script", "trace", "export"])
def test_a_batch_of_one_stays_dynamic(form):
    model, example, declared = randomized(Net()), torch.randn(1, 2, 4, 4), (BATCH,)
    given = model
    if form == "export":
        given, declared = (
            torch.export.export(model, (torch.randn(2, 2, 4, 4),), dynamic_shapes=declared),
            None,
        )
    elif form != "module":
        given = torch.jit.script(model) if form == "script" else torch.jit.trace(model, example)
    assert signature(given, (example,), declared) == "(tensor<?x2x4x4xf32>) -> tensor<?x3xf32>"
    compiled = torch_kiln.compile(given, (example,), dynamic_shapes=declared)
    for batch in (1, 5):
        x = torch.randn(batch, 2, 4, 4)
        assert_matches(compiled(x), model(x))


def test_equal_sizes_stay_apart_and_one_compile_serves_them_all():
    traces = []

    def model(x, y):
        traces.append(x.shape)
        return x @ y.T

    x = torch.randn(3, 3)
    compiled = torch_kiln.compile(
        model, (x, x), dynamic_shapes={"x": {0: Dim("rows")}, "y": [Dim("columns"), None]}
    )
    for rows, columns in ((2, 19), (7, 1), (1, 1)):
        x, y = torch.randn(rows, 3), torch.randn(columns, 3)
        assert_matches(compiled(x, y), x @ y.T)
    assert len(traces) == 1


def test_nested_and_derived_sizes():
    def model(pair):
        return pair["short"] + pair["long"][1::2]

    n = Dim("n", max=8)
    example = {"short": torch.ones(2), "long": torch.ones(5)}
    compiled = torch_kiln.compile(model, (example,), dynamic_shapes=({"short": [n], "long": [2 * n + 1]},))
    pair = {"short": torch.randn(4), "long": torch.randn(9)}
    assert_matches(compiled(pair), model(pair))
    for short, long, message in (
        (4, 8, "not of the form"),
        (4, 7, "n is 3 here and 4"),
        (9, 19, r"outside \[0, 8\]"),
    ):
        with pytest.raises(ArgumentError, match=message):
            compiled({"short": torch.ones(short), "long": torch.ones(long)})


def test_sizes_that_take_another_path_are_still_right():
    def model(x, y):
        return (x + y).squeeze() * (2 if x.size(0) > 4 else 3)

    compiled = torch_kiln.compile(
        model, (torch.ones(3), torch.ones(3)), dynamic_shapes=([Dim("a")], [Dim("b")])
    )
    for sizes in ((2, 2), (6, 6), (1, 4), (1, 1), (0, 0)):
        x, y = map(torch.randn, sizes)
        assert_matches(compiled(x, y), model(x, y))


def test_a_size_that_tracing_fixes_is_refused_with_its_line():
    def model(x):
        return x + torch.ones(4)

    line = model.__code__.co_firstlineno + 1
    with pytest.raises(
        CaptureError, match=rf"size 0 of 'x' was declared dynamic.*fixed it to 4.*shapes.py:{line}"
    ):
        torch_kiln.lower(model, (torch.ones(4),), dynamic_shapes=(BATCH,))
    assert signature(model, (torch.ones(4),), ([Dim.AUTO],)) == "(tensor<4xf32>) -> tensor<4xf32>"


@pytest.mark.parametrize(
    "declared", [(BATCH, BATCH), {"y": BATCH}, ({2: Dim("a")},), ({0: "batch"},), ([Dim("a", min=5)],)]
)
def test_a_wrong_declaration_is_refused(declared):
    with pytest.raises(ArgumentError, match="dynamic_shapes"):
        torch_kiln.lower(lambda x: x, (torch.ones(4),), dynamic_shapes=declared)


@pytest.mark.parametrize(
    "model",
    [lambda x: x[1:] + 1, lambda x: x.chunk(2), lambda x: x.split(2)],
    ids=["empty", "chunk", "split"],
)
def test_pieces_of_a_dynamic_size(model):
    compiled = torch_kiln.compile(model, (torch.ones(4),), dynamic_shapes=(BATCH,))
    for x in map(torch.randn, (3, 1, 7)):
        assert_matches(compiled(x), model(x))


def test_an_example_that_broadcasts_a_declared_size():
    x, y = torch.randn(1), torch.randn(3)
    with pytest.raises(CaptureError, match="size 0 of 'a' was declared dynamic, but tracing fixed it to 1"):
        torch_kiln.compile(lambda a, b: a + b, (x, y), dynamic_shapes=([Dim("a")], [Dim("b")]))
    compiled = torch_kiln.compile(lambda a, b: a + b, (x, y), dynamic_shapes=([Dim.AUTO], [Dim.AUTO]))
    assert_matches((compiled(x, y), compiled(y, y)), (x + y, y + y))


def test_traced_arithmetic_on_a_size():
    def model(x):
        length = x.size(0)
        length += 1
        return torch.ones(length % 4 + 1) + x.sum()

    traced, x = torch.jit.trace(model, torch.ones(3)), torch.randn(5)
    assert_matches(torch_kiln.compile(traced, (torch.ones(3),), dynamic_shapes=(BATCH,))(x), model(x))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: torch.cond(x.sum() > 0, lambda: x * 2, lambda: x + 1),
        lambda x: torch.while_loop(lambda n, y: n < 2, lambda n, y: (n + 1, y * 2), (x.new_zeros(()), x))[1],
        lambda x: scan(lambda total, row: (total + row, row * 2), x[0] * 0, x)[1],
    ],
    ids=["cond", "while_loop", "scan"],
)
def test_control_flow_that_eager_has_run_stays_dynamic(model):
    x, other = torch.ones(6, 2), torch.ones(9, 2)
    model(x)
    compiled = torch_kiln.compile(model, (x,), dynamic_shapes=({0: Dim("n")},), backend="reference")
    assert_matches(compiled(other), model(other))


@pytest.mark.parametrize("route", ["linalg", "tosa"])
def test_a_fractional_scale_rounds_as_eager_does(route, tmp_path):
    """90 * 0.7 is just below 63, but 10 * 0.7 is 7."""

    def model(x):
        return [nn.functional.interpolate(x, scale_factor=factor) for factor in (0.7, 1 / 3, 1.1, 0.3 + 0.6)]

    compiled = torch_kiln.compile(
        model, (torch.ones(1, 1, 20),), dynamic_shapes=({2: Dim("n", min=4)},), output_type=route
    )
    if route == "linalg":
        compiled.save(tmp_path / "a.kiln")
        compiled = torch_kiln.load(tmp_path / "a.kiln")
    for length in range(4, 400) if route == "linalg" else [90]:
        x = torch.randn(1, 1, length)
        assert_matches(compiled(x), model(x))
