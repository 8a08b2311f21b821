"""What happens at a call."""

import gc
import os

import pytest
import torch
import torch.nn.functional as F

import torch_kiln
from e2e_testing.harness.matching import assert_matches
from torch_kiln import ArgumentError, ExecutionError
from torch_kiln._runtime import code, hardware
from torch_kiln._runtime.opening import open_device


@pytest.fixture(scope="module")
def affine():
    return torch_kiln.compile(lambda image, shift: image * 2 + shift, (torch.ones(4, 6), torch.ones(6)))


@pytest.mark.parametrize(
    "image",
    [
        torch.randn(6, 4).T,
        torch.randn(4, 12)[:, ::2],
        torch.randn(25)[1:].view(4, 6),
        torch.randn(6).expand(4, 6),
        torch.randn(4, 6, requires_grad=True),
        torch.randn(4, 6)._neg_view(),
    ],
    ids=["transposed", "strided", "misaligned", "broadcast", "requires_grad", "negated"],
)
def test_any_layout_of_input(affine, image):
    assert_matches(affine(image, torch.ones(6)), image * 2 + 1)


@pytest.mark.parametrize("threads", [1, 2, 64])
def test_threads_follow_torch_and_the_affinity(threads, monkeypatch):
    opened, x = [], torch.randn(1000, 1000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(hardware, "allowed_cores", lambda: [0, 1, 2])
    monkeypatch.setattr(code, "open_device", lambda *which: opened.append(which[2]) or open_device(*which))
    for given in (x, x[:100]):
        assert_matches(torch_kiln.compile(torch.neg, (given,))(given), -given)
    assert opened == [min(threads, 3), 1]


def test_a_call_leaves_the_callers_scheduling_policy(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(hardware, "allowed_cores", lambda: [0, 1])
    x, before, changes = torch.randn(1000, 1000), os.sched_getscheduler(0), []
    change = os.sched_setscheduler
    monkeypatch.setattr(os, "sched_setscheduler", lambda *args: changes.append(args[1]) or change(*args))
    assert_matches(torch_kiln.compile(torch.neg, (x,))(x), -x)
    assert os.sched_getscheduler(0) == before
    assert changes == [os.SCHED_BATCH, before] * (before == os.SCHED_OTHER)


def test_aligned_inputs_are_not_copied():
    tensor = torch.zeros(16)
    view = open_device("cpu").view(tensor)
    tensor.fill_(7)
    assert view.map().asarray([16], tensor.numpy().dtype).tolist() == [7] * 16


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (
            (torch.ones(4, 6).double(), torch.ones(6)),
            "'image' must have dtype float32, not float64",
        ),
        ((torch.ones(4, 6), torch.ones(5)), r"'shift' must have shape \[6\], not \[5\]"),
        ((torch.ones(24), torch.ones(6)), r"'image' must have shape \[4, 6\], not \[24\]"),
        ((torch.ones(4, 6), 1.0), "'shift' must be a tensor"),
        ((torch.ones(4, 6),), "missing a required argument: 'shift'"),
        (
            (torch.ones(4, 6), [torch.ones(6)]),
            r"compiled for the arguments: image, shift; but got: image, shift\[0\]",
        ),
        ((torch.ones(4, 6, device="meta"), torch.ones(6)), "'image' is a .* on meta"),
        ((torch.ones(4, 6).to_sparse(), torch.ones(6)), "'image' is a torch.sparse_coo tensor"),
    ],
)
def test_wrong_arguments_are_named(affine, args, message):
    with pytest.raises(ArgumentError, match=message):
        affine(*args)
    assert_matches(affine(torch.ones(4, 6), torch.ones(6)), torch.full((4, 6), 3.0))


def test_results_own_their_memory():
    weight, x = torch.arange(3.0), torch.ones(3)
    compiled = torch_kiln.compile(lambda x: (x.clone(), weight.clone(), x + 1, x + 1), (x,))
    first = compiled(x)
    for result in compiled(x):
        result.fill_(-1)
    assert_matches(compiled(x), first)
    del compiled
    gc.collect()
    assert_matches(first, (torch.ones(3), torch.arange(3.0), torch.full((3,), 2.0), torch.full((3,), 2.0)))


@pytest.mark.parametrize(
    ("layer", "kind"),
    [
        (torch.nn.Dropout(), "dropout"),
        (torch.nn.Dropout(inplace=True), "dropout"),
        (torch.nn.Dropout1d(), "dropout"),
        (torch.nn.AlphaDropout(), "dropout"),
        (torch.nn.TransformerEncoderLayer(4, 1, 4), "dropout"),
        (torch.nn.BatchNorm1d(4), "batch statistics"),
        (torch.nn.BatchNorm1d(4, track_running_stats=False), None),
        (torch.nn.Dropout(0), None),
    ],
)
def test_training_mode_is_warned_of(layer, kind, recwarn):
    def warnings_of(model):
        recwarn.clear()
        torch_kiln.compile(
            lambda x: model(x + 1) + torch.rand(4), (torch.ones(2, 4, 4),), backend="reference"
        )
        return [
            (x.filename, str(x.message).partition(" at ")[0]) for x in recwarn if "eval()" in str(x.message)
        ]

    assert warnings_of(layer.train()) == [(__file__, f"the model is compiled with {kind}")] * bool(kind)
    assert not warnings_of(layer.eval())


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_dropout_between_recurrent_layers(kind):
    """Dropping everything leaves nothing to chance."""
    model, x = kind(4, 5, 3, dropout=1.0, bidirectional=True, batch_first=True), torch.randn(2, 3, 4)
    with torch.no_grad():
        assert_matches(torch_kiln.compile(model, (x,), backend="reference")(x), model(x))
    with pytest.warns(UserWarning, match="compiled with dropout"):
        torch_kiln.compile(kind(4, 5, 2, dropout=0.5), (x,), backend="reference")


def test_batch_statistics_in_a_decomposed_program_are_warned_of():
    program = torch.export.export(torch.nn.BatchNorm1d(4), (torch.randn(3, 4),)).run_decompositions()
    with pytest.warns(UserWarning, match="compiled with batch statistics"):
        torch_kiln.compile(program, backend="reference")


def test_odd_models_and_tensors():
    model, x = torch.nn.Linear(4, 4).requires_grad_(False), torch.randn(3, 4)
    compiled = torch_kiln.compile(torch.compile(model, backend="eager"), (x,))
    for attempt, words in [
        (lambda: torch_kiln.compile(torch.nn.ReLU), "not the class"),
        (lambda: torch_kiln.compile(torch.nn.LazyLinear(3)), "lazy parameters"),
        (lambda: compiled(torch.nested.nested_tensor(list(x))), "a nested tensor"),
        (lambda: compiled(torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)), "a quantised tensor"),
        (lambda: compiled(torch._subclasses.FakeTensorMode().from_tensor(x)), "no memory of its own"),
        (lambda: torch.vmap(compiled)(x[None]), "no memory of its own"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            attempt()
        assert_matches(compiled(x), model(x))


def test_each_check_gives_its_own_message_and_leaves_inputs_unchanged():
    def model(x, i, divisor):
        return x.add_(1)[i] // divisor

    x, zero, one = torch.arange(3), torch.tensor([0]), torch.tensor([1])
    compiled = torch_kiln.compile(model, (x, zero, one))
    with pytest.raises(ExecutionError, match="division by zero"):
        compiled(x, one, zero)
    with pytest.raises(ExecutionError, match="out of range"):
        compiled(x, one * 9, zero)
    assert x.tolist() == [0, 1, 2]


def test_a_mutated_input_must_not_alias_another():
    x = torch.ones(4)
    with pytest.raises(ArgumentError, match="shares memory"):
        torch_kiln.compile(lambda a, b: a.add_(1) + b, (x, x))(x, x)


def test_random_ops_follow_the_seed_and_their_distributions():
    def model(x):
        return torch.rand_like(x), torch.rand(x.shape), torch.randn_like(x), F.dropout(x, 0.25)

    x = torch.ones(200_000)
    compiled = torch_kiln.compile(model, (x,))
    torch.manual_seed(1)
    uniform, second, normal, dropped = first = compiled(x)
    assert not torch.equal(compiled(x)[0], uniform)
    torch.manual_seed(1)
    assert_matches(compiled(x), first)

    assert uniform.min() >= 0 and uniform.max() < 1
    assert torch.allclose(uniform.histc(10, 0, 1) / len(x), torch.tensor(0.1), atol=0.004)
    assert torch.corrcoef(torch.stack([uniform, second, uniform.roll(1)]))[0, 1:].abs().max() < 0.01
    assert abs(normal.mean()) < 0.01 and abs(normal.std() - 1) < 0.01 and abs((normal**4).mean() - 3) < 0.1
    assert abs((dropped == 0).float().mean() - 0.25) < 0.005 and abs(dropped.mean() - 1) < 0.01


def test_autocast_applies_as_in_eager():
    weight, x = torch.nn.Parameter(torch.randn(4, 4)), torch.randn(2, 4)

    def model(x):
        with torch.autocast("cpu", enabled=False):
            exact = x @ weight
        return exact, x @ weight

    compiled = torch_kiln.compile(model, (x,))
    with torch.autocast("cpu"):
        assert_matches(compiled(x), model(x))
    assert_matches(compiled(x), model(x))


def test_the_default_dtype_applies_as_in_eager():
    def model(i):
        return i / 3, i > 0.99999999999

    i = torch.arange(3)
    compiled = torch_kiln.compile(model, (i,))
    torch.set_default_dtype(torch.float64)
    try:
        assert_matches(compiled(i), model(i))
    finally:
        torch.set_default_dtype(torch.float32)
    assert_matches(compiled(i), model(i))


@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
def test_more_checks_than_a_kernel_has_buffers(backend):
    def model(x, indices):
        return [x.nonzero(), *(x[index] for index in indices)]

    x, indices = torch.arange(4.0), [torch.tensor([n % 4]) for n in range(40)]
    compiled = torch_kiln.compile(model, (x, indices), backend=backend)
    assert_matches(compiled(x, indices), model(x, indices))
    for bad in (0, 11, 12, 39):
        with pytest.raises(torch_kiln.ExecutionError, match="index out of range"):
            compiled(x, [index + 9 * (n == bad) for n, index in enumerate(indices)])


@pytest.mark.parametrize("kind", [torch.as_tensor, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_large_result_takes_only_unused_memory(kind, tmp_path):
    torch_kiln.compile(lambda x: x.expand(2048, 1024) + 1, (torch.ones(1024),)).save(tmp_path / "large.kiln")
    loaded = torch_kiln.load(tmp_path / "large.kiln")

    def result(value):
        return torch.as_tensor(loaded(kind(torch.full((1024,), value))))

    row = result(1.0)[0]
    address, later = row.data_ptr(), result(2.0)
    assert later.data_ptr() != address and (row == 2).all() and (later == 3).all()
    del row
    last = result(3.0)
    assert last.data_ptr() == address and (last == 4).all() and (later == 3).all()
