"""The kinds of model, argument and result that `compile` takes."""

import collections
import dataclasses
import functools

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import torch_kiln
from e2e_testing.harness.framework import randomized
from e2e_testing.harness.matching import assert_matches
from torch_kiln import ArgumentError, CaptureError


def small_cnn():
    layers = [
        nn.Conv2d(2, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 3),
    ]
    return randomized(nn.Sequential(*layers))


def without_overloads(graph):
    for node in graph.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            node.target = node.target.overloadpacket
    graph.recompile()
    return graph


FORMS = {
    "module": lambda model, x: model,
    "function": lambda model, x: lambda image: model(image),
    "method": lambda model, x: model.forward,
    "make_fx": lambda model, x: make_fx(model)(x),
    "make_fx_without_overloads": lambda model, x: without_overloads(make_fx(model)(x)),
    "symbolic_trace": lambda model, x: torch.fx.symbolic_trace(model),
    "script": lambda model, x: torch.jit.script(model),
    "trace": lambda model, x: torch.jit.trace(model, x),
    "export": lambda model, x: torch.export.export(model, (x,)),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_model(form):
    model, example, x = small_cnn(), torch.randn(2, 2, 6, 6), torch.randn(2, 2, 6, 6)
    assert_matches(torch_kiln.compile(FORMS[form](model, example), (example,))(x), model(x))


def test_keyword_nested_and_none_arguments():
    def model(batch, mask=None, *rest, scale, **extra):
        return {"sum": batch["a"] + batch["b"][1] * scale, "rest": [rest[0] - extra["z"], mask]}

    def arguments():
        batch = {"a": torch.randn(3), "b": (None, torch.randn(3))}
        return (batch, None, torch.randn(2)), {"scale": 2.5, "z": torch.randn(2)}

    args, kwargs = arguments()
    assert_matches(torch_kiln.compile(model, *arguments())(*args, **kwargs), model(*args, **kwargs))


def test_an_argument_may_be_passed_either_way():
    x, y = torch.randn(3), torch.randn(3)
    assert_matches(torch_kiln.compile(lambda a, b: a - b, (x, x))(b=x, a=y), y - x)


@dataclasses.dataclass
class Report:
    loss: torch.Tensor
    count: int


Pair = collections.namedtuple("Pair", ["first", "second"])


def test_results_keep_their_classes():
    compiled = torch_kiln.compile(lambda x: Pair(Report(x.sum(), len(x)), x.max(0)), (torch.ones(3),))
    report, best = result = compiled(torch.tensor([1.0, 5.0, 2.0]))
    assert isinstance(result, Pair) and report == Report(torch.tensor(8.0), 3)
    assert (best.values, best.indices) == (5, 1)


def test_hugging_face_output_with_a_cache_and_tied_weights():
    config = transformers.GPT2Config(
        n_layer=2, n_head=2, n_embd=16, vocab_size=50, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    inputs = {
        "input_ids": torch.randint(50, (2, 5)),
        "attention_mask": torch.tensor([[1] * 5, [1, 1, 1, 0, 0]]),
    }
    result, expected = torch_kiln.compile(model, kwargs=inputs)(**inputs), model(**inputs)
    assert type(result) is type(expected) and list(result) == list(expected)
    assert_matches(result.logits, expected.logits)
    assert_matches(result.past_key_values.layers[1].keys, expected.past_key_values.layers[1].keys)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(3), persistent=False)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.register_buffer("previous", torch.zeros(3))
        self.plain = torch.tensor([True, False, True])

    def forward(self, x):
        self.calls += 1
        result = x * self.table.data * self.plain + self.previous * self.calls
        self.previous = x * 2
        self.last_result = result
        return result


def test_buffers_are_read_and_written_back():
    model, reference = Stateful(), Stateful()
    reference.table = model.table
    compiled = torch_kiln.compile(model, (torch.randn(3),))
    assert model.calls == 0 and not hasattr(model, "last_result")
    for x in torch.randn(3, 3):
        assert_matches(compiled(x), reference(x))
    assert_matches(model.state_dict(), reference.state_dict())


def test_batch_norm_in_training_mode_updates_its_statistics():
    model, reference, x = nn.BatchNorm1d(3), nn.BatchNorm1d(3), torch.randn(5, 3)
    assert_matches(torch_kiln.compile(model, (x,))(x), reference(x))
    assert_matches(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize(("example", "changed"), [(2, 3), (2, 2.0), (1, True), (0.0, -0.0), ([1, 2], [1, 3])])
def test_a_changed_constant_is_refused_or_recompiled(example, changed):
    def model(x, constant):
        return 1 / (x * torch.tensor(constant))

    x = torch.ones(2)
    with pytest.raises(ArgumentError, match=r"argument 'constant.*was compiled as the constant"):
        torch_kiln.compile(model, (x, example))(x, changed)
    lazy = torch_kiln.compile(model)
    for constant in (example, changed):
        assert_matches(lazy(x, constant), model(x, constant))


def test_without_examples_each_new_shape_compiles_once():
    traces = []
    lazy = torch_kiln.compile(lambda x: traces.append(x.shape) or x + 1)
    for size in (2, 3, 2, 3):
        assert_matches(lazy(torch.zeros(size)), torch.ones(size))
    assert traces == [(2,), (3,)]


def test_what_cannot_be_guarded_is_refused():
    with pytest.raises(ArgumentError, match="argument 'report' is a Linear"):
        torch_kiln.compile(lambda report: report.weight, (nn.Linear(1, 1),))
    with pytest.raises(ArgumentError, match="must be a module or a function"):
        torch_kiln.compile("resnet50")
    with pytest.raises(ArgumentError, match="unknown backend 'tpu'"):
        torch_kiln.compile(torch.relu, backend="tpu")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda x: x if x.sum() > 0 else -x, "Python code branches.*torch.cond"),
        (lambda x: x if torch.equal(x, -x) else -x, "Python code branches"),
        (lambda x: x if x[x > 0].shape[0] > 1 else -x, "Python code branches"),
        (lambda x: x[x > 0].chunk(2), "PyTorch cannot trace chunk"),
    ],
)
def test_what_needs_a_value_while_tracing_is_named(model, cause):
    with pytest.raises(CaptureError, match=rf"test_models_and_arguments.py:\d+: {cause}"):
        torch_kiln.compile(model, (torch.ones(2),))


def test_exported_program_with_keywords():
    class Model(nn.Module):
        def forward(self, x, a, *, b, k=2):
            return x * k + a - b

    x, a, b = torch.randn(3, 5)
    compiled = torch_kiln.compile(torch.export.export(Model(), (b,), {"b": a, "k": 3, "a": x}))
    assert_matches(compiled(x, a=a, b=b, k=3), x * 3 + a - b)


def test_a_model_under_torch_compile():
    model, x = small_cnn(), torch.randn(2, 2, 6, 6)
    assert_matches(torch_kiln.compile(torch.compile(model), (x,))(x), model(x))


def test_scripted_lists_dicts_and_literals():
    @torch.jit.script
    def model(x):
        sizes, named = [1, 2], {"a": x, "b": x * 2}
        sizes += [x.size(0)]
        sizes.insert(0, 5)
        total = torch.tensor([1.5, 2.1]).sum() * sizes.pop() + sum(sizes)
        for _, value in named.items():
            total = total + value
        return total, torch.tensor([1, 2], dtype=torch.int8), x.dim() in [1, 2]

    x = torch.randn(5)
    compiled = torch_kiln.compile(model, (torch.ones(3),), dynamic_shapes=([torch.export.Dim("n")],))
    assert_matches(compiled(x), model(x))


def test_numpy_numbers_are_constants():
    x, lazy = torch.ones(2), torch_kiln.compile(lambda x, scale: 1 / (x * scale))
    for scale in (np.int64(3), np.float32(0.0), np.float32(-0.0)):
        assert_matches(lazy(x, scale), 1 / (x * scale))


def test_weights_that_python_reads_or_that_share_memory():
    weight, x = torch.randn(3), torch.randn(3)
    negated = weight._neg_view()

    def model(x):
        return x * weight + negated * float(weight.numpy().sum()) + weight.tolist()[0]

    assert_matches(torch_kiln.compile(model, (x,))(x), model(x))


def test_results_inside_other_objects():
    x = torch.randn(2)
    result = torch_kiln.compile(lambda x: Report(collections.deque([x + 1]), 1))(x)
    assert_matches(result.loss[0], x + 1)
    with pytest.raises(CaptureError, match="holds the function <lambda>"):
        torch_kiln.compile(lambda x: lambda: x, (x,))


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.recent = [torch.zeros(3), torch.ones(3)]

    def forward(self, x):
        self.total = self.total + x * self.recent[0]
        self.recent[0] = self.recent[1]
        self.recent[1] = x * 2
        return self.total * 2


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total = self.total + x
        return self.total * 2


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        (Accumulator, lambda model: model),
        (Accumulator, lambda model: lambda x: model(x)),
        (Total, lambda model: functools.partial(model.forward)),
        (Total, torch.jit.script),
    ],
    ids=["list", "closure", "partial", "script"],
)
def test_assigned_state_is_carried_wherever_it_lives(kind, wrap):
    model, reference = wrap(kind()), kind()
    compiled = torch_kiln.compile(model, (torch.randn(3),))
    for x in torch.randn(3, 3):
        assert_matches(compiled(x), reference(x))
    assert_matches(model(x), reference(x))


class Remembering(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.memory, self.count, self.past = step, None, 0, []
        self.weight = nn.Parameter(torch.ones(3))
        self.register_buffer("position", torch.tensor(0))

    def forward(self, x):
        return self.step(self, x)


def count_calls(self, x):
    self.count += 1
    return x * self.count


def start_from_none(self, x):
    self.memory = x if self.memory is None else self.memory + x
    return self.memory * 2


def fill_once(self, x):
    if self.memory is None:
        self.memory = torch.zeros(2, 3)
        self.memory[0] = x
    return self.memory + x


def count_in_a_late_tensor(self, x):
    if self.memory is None:
        self.memory = torch.zeros(3)
    return x * self.memory.add_(1)


def grow_a_list(self, x):
    self.past.append(x * 2)
    return torch.stack(self.past)


def assign_data(self, x):
    self.weight.data = self.weight.data * 2
    return x * self.weight


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (count_calls, "changes 'count', and its next call depends on that"),
        (start_from_none, "changes 'memory'"),
        (fill_once, "changes 'memory'"),
        (count_in_a_late_tensor, "changes 'memory'"),
        (grow_a_list, "changes 'past'"),
        (assign_data, "assigns to 'weight.data'"),
        (lambda self, x: (x[self.position], self.position.add_(1)), "'position'.*as a Python number"),
        (lambda self, x: (self.position.add_(1), x * self.position.tolist()), "'position'.*Python number"),
    ],
)
def test_state_that_cannot_be_carried_is_refused_and_left_as_it_was(step, message):
    model = Remembering(step)
    with pytest.raises(CaptureError, match=message):
        torch_kiln.compile(model, (torch.ones(3),))
    assert (model.memory, model.count, model.past, model.position) == (None, 0, [], 0)
    assert model.weight.tolist() == [1, 1, 1]


def cache_a_table(self, x):
    if self.count < len(x):
        self.count, self.memory = len(x), torch.arange(len(x)).sin()
    return x * self.memory[: len(x)]


def keep_a_log(self, x):
    self.count += 1
    self.past.append(x * 2)
    return x + 1


def index_by_a_copy(self, x):
    result = x[self.position.clone()]
    self.position += 1
    return result


@pytest.mark.parametrize("step", [cache_a_table, keep_a_log, index_by_a_copy])
def test_caches_logs_and_counters_that_work(step):
    model, reference = Remembering(step), Remembering(step)
    compiled = torch_kiln.compile(model, (torch.ones(3),))
    assert (model.memory, model.count, model.past) == (None, 0, [])
    for x in torch.randn(2, 3):
        assert_matches(compiled(x), reference(x))


def test_what_a_call_cannot_do_to_its_arguments_is_refused():
    with pytest.raises(CaptureError, match="stores a tensor in its argument 'cache'"):
        torch_kiln.compile(lambda x, cache: cache.append(x + 1), (torch.ones(2), []))
    with pytest.raises(CaptureError, match="changes the shape of an input"):
        torch_kiln.compile(lambda x: x.unsqueeze_(0), (torch.ones(2),))
