"""A model that changes after `compile`."""

import copy
import cProfile
import dataclasses
import gc
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torch_kiln
from e2e_testing.harness.framework import counted, quickly, randomized
from e2e_testing.harness.matching import assert_matches
from torch_kiln._compiler import executable as compiling
from torch_kiln._runtime import arrays
from torch_kiln._support import subprocesses


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def network():
    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LeakyReLU(), nn.Linear(4, 1)
    return randomized(nn.Sequential(*layers))


def swapped(model):
    gc.collect()
    torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.ones(4)))


NEW_VALUES = {
    "in_place": lambda model: model[0].weight.mul_(2),
    "through_data": lambda model: model[0].weight.data.mul_(2),
    "through_numpy": lambda model: model[0].weight.detach().numpy().__imul__(2),
    "single_number": lambda model: model[3].bias.add_(1),
    "buffer": lambda model: model[1].running_mean.add_(1),
    "state_dict": lambda model: model.load_state_dict(network().state_dict()),
    "assigned_state_dict": lambda model: model.load_state_dict(network().state_dict(), assign=True),
    "new_parameter": lambda model: setattr(model[0], "bias", nn.Parameter(torch.randn(4))),
    "new_data": lambda model: setattr(model[0].weight, "data", torch.randn(4, 4)),
    "data_of_another_weight": lambda model: setattr(model[0].bias, "data", model[1].weight.data),
    "transposed_data": lambda model: setattr(model[0].weight, "data", model[0].weight.data.T),
    "swapped": swapped,
}
NEW_CODE = {
    "attribute": lambda model: setattr(model[2], "negative_slope", 0.9),
    "train": lambda model: model.train(),
    "no_bias": lambda model: setattr(model[0], "bias", None),
    "new_layer": lambda model: model.append(nn.Tanh()),
    "other_layer": lambda model: model.__setitem__(2, nn.Tanh()),
    "hook": lambda model: model[2].register_forward_hook(lambda _, given, y: y + 1),
    "class": lambda model: setattr(model[2], "__class__", nn.Tanh),
    "order": lambda model: model._modules.update({"2": model._modules.pop("2")}),
    "forward": lambda model: setattr(model[2], "forward", torch.sin),
}


@pytest.mark.parametrize("change", NEW_VALUES | NEW_CODE)
def test_a_call_follows_the_model(change):
    model, x = network(), torch.randn(3, 4)
    fast = quickly(model, (x,))
    fast(x)
    (NEW_VALUES | NEW_CODE)[change](model)
    assert_matches(fast(x), copy.deepcopy(model)(x))


ROUTES = {
    "cpu": torch_kiln.compile,
    "tosa": lambda model: torch_kiln.compile(model, output_type="tosa"),
    "vulkan": lambda model: torch_kiln.compile(model, backend="vulkan"),
    "dynamo": lambda model: torch.compile(model, backend="kiln"),
}


@pytest.mark.parametrize("route", ROUTES)
def test_new_values_compile_nothing(route, monkeypatch):
    model, x = network(), torch.randn(3, 4)
    fast = ROUTES[route](model)
    fast(x)
    started = counted(monkeypatch, subprocesses, "run")
    for change in ("in_place", "single_number", "state_dict", "new_data", "new_parameter")[
        : 4 + (route != "dynamo")
    ]:
        NEW_VALUES[change](model)
        for _ in range(10):
            assert_matches(fast(x), model(x))
    assert not started


def test_a_model_at_rest_is_neither_traced_nor_read_again(monkeypatch):
    model, x = network(), torch.randn(3, 4)
    fast = quickly(model)
    fast(x), model[0].weight.detach().numpy().sum(), copy.deepcopy(model), fast(x)
    work = counted(monkeypatch, compiling, "capture"), counted(monkeypatch, arrays, "checksum")
    for _ in range(3):
        model.train().eval()
        model[2].negative_slope = float("0.01")
        assert_matches(fast(x), model(x))
    assert work == ([], [])


def test_state_in_bytes_is_no_reason_to_trace_again(monkeypatch):
    total, one = torch.zeros(3, dtype=torch.int8), torch.ones(3, dtype=torch.int8)
    fast, traces = quickly(lambda x: total.add_(x) * 2), counted(monkeypatch, compiling, "capture")
    assert [fast(one)[0] for _ in range(3)] == [2, 4, 6] and len(traces) == 1


def test_both_modes_keep_their_traces(monkeypatch):
    model, x = network(), torch.randn(3, 4)
    twin, fast, traces = copy.deepcopy(model), quickly(model), counted(monkeypatch, compiling, "capture")
    for mode in (False, True) * 3:
        model.train(mode), twin.train(mode)
        assert_matches((fast(x), model.state_dict()), (twin(x), twin.state_dict()))
    assert len(traces) == 2


def test_every_shape_and_the_file_follow_the_model(tmp_path):
    model, calls = network(), [torch.randn(rows, 4) for rows in (3, 5)]
    lazy = torch_kiln.compile(model)
    declared = torch_kiln.compile(model, calls[:1], dynamic_shapes=({0: Dim("n")},))
    list(map(lazy, calls))
    for change in (NEW_VALUES["through_data"], NEW_CODE["attribute"]):
        change(model)
        for fast in (lazy, declared):
            fast.save(tmp_path / "a.kiln")
            assert_matches(list(map(torch_kiln.load(tmp_path / "a.kiln"), calls)), list(map(model, calls)))


def test_values_that_are_part_of_the_code():
    count, scale = torch.tensor(2), torch.tensor(1.0)
    levels = torch.tensor([[0, 0], [0, 0]], dtype=torch.int8)

    def model(x):
        return x[: int(count + 1)].sum() + torch.tensor([scale, scale]) + x[:2] @ levels.float()

    fast, x = torch_kiln.compile(model), torch.randn(4)
    for change in (lambda: None, lambda: count.add_(1), lambda: levels.add_(100), scale.neg_):
        change()
        assert_matches(fast(x), model(x))


def test_replaced_weights_are_freed():
    model, x = network(), torch.randn(3, 4)
    fast, old = quickly(model, (x,)), weakref.ref(model[0].weight)
    model[0].weight = nn.Parameter(torch.ones(4, 4))
    fast(x)
    gc.collect()
    assert old() is None


SCALE = 2
settings = types.ModuleType("settings")


def scaled(x):
    return x * SCALE * settings.scale


def test_settings_are_followed_wherever_they_live(monkeypatch):
    shift = settings.scale = 1

    class Model(nn.Module):
        power = 1

        def __init__(self):
            super().__init__()
            self.config, self.sizes, self.table = types.SimpleNamespace(gain=1), [1], np.ones(3, np.float32)
            self.bias0 = 0

        def forward(self, x):
            terms = self.config.gain * sum(self.sizes) + getattr(self, f"bias{0}") + shift
            return scaled(x) ** self.power * torch.tensor(self.table) + terms

    model, x = Model(), torch.randn(3)
    fast = quickly(model, (x,))
    for change in [
        lambda: monkeypatch.setattr(sys.modules[__name__], "SCALE", 3),
        lambda: setattr(settings, "scale", 5),
        lambda: setattr(Model, "power", 2),
        lambda: setattr(model.config, "gain", 3),
        lambda: model.sizes.append(4),
        lambda: model.table.fill(2),
        lambda: setattr(model, "bias0", 1),
        lambda: setattr(model, "bias0", 2),
    ]:
        change()
        assert_matches(fast(x), model(x))
    shift = 9
    assert_matches(fast(x), model(x))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.LeakyReLU()

    def forward(self, x):
        return torch.cond(x.sum() < 0, lambda: self.inner(x), lambda: -x)


@pytest.mark.parametrize("form", ["script", "cond", "profiled"])
def test_code_that_python_is_not_seen_to_run(form):
    x, model = -torch.ones(3), Branching() if form == "cond" else nn.LeakyReLU()
    if form == "script":
        model = torch.jit.script(nn.BatchNorm1d(3).eval())
        x = torch.randn(2, 3)
    fast = cProfile.Profile().runcall(quickly, model, (x,)) if form == "profiled" else quickly(model, (x,))
    if form == "script":
        model.train()
    else:
        getattr(model, "inner", model).negative_slope = 0.5
    assert_matches(fast(x), model(x))


class Trainer:
    def __init__(self):
        self.model, self.steps_done, self.history = network(), 0, []

    def loss(self, x):
        return F.mse_loss(self.model(x), x[:, :1])


@torch.enable_grad()
def test_a_step_follows_its_model_but_not_what_it_never_reads(monkeypatch):
    trainer, x = Trainer(), torch.randn(8, 4)
    optimizer = torch.optim.SGD(trainer.model.parameters(), 0.1)
    step = torch_kiln.compile_step(trainer.loss, optimizer, backend="reference")
    traces = counted(monkeypatch, compiling, "capture")

    def train(count):
        for _ in range(count):
            expected = copy.deepcopy(trainer).loss(x).detach()
            trainer.history.append(loss := step(x))
            trainer.steps_done, trainer.last_loss = trainer.steps_done + 1, loss
            assert_matches(loss, expected)

    train(5)
    assert len(traces) == 2
    for change in (NEW_CODE["train"], NEW_CODE["attribute"], NEW_VALUES["new_parameter"]):
        change(trainer.model)
        train(2)
    assert len(traces) == 5


def test_an_attribute_that_keeps_changing_is_warned_of():
    model, x = nn.LeakyReLU(), -torch.ones(1)
    fast = quickly(model, (x,))
    with pytest.warns(UserWarning, match="whenever 'negative_slope' changes"):
        for model.negative_slope in range(8):
            assert fast(x) == -model.negative_slope


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float
    total: torch.Tensor


def test_less_usual_holders():
    def build():
        box, weight = Slotted(2.0, torch.zeros(3)), nn.Parameter(torch.ones(3))
        normal, weight.scale = torch.distributions.Normal(torch.zeros(3), 1.0, validate_args=False), 1

        def model(x):
            box.total = box.total + x * box.gain
            return box.total * weight.scale + normal.loc + weight * (2 if weight.requires_grad else 3)

        return model, [
            lambda: setattr(box, "gain", 3.0),
            lambda: setattr(weight, "scale", 5),
            lambda: setattr(normal, "loc", torch.ones(3)),
            lambda: weight.requires_grad_(False),
        ]

    (model, changes), (twin, twins_changes), x = build(), build(), torch.randn(3)
    fast = quickly(model, (x,))
    for ours, eagers in zip(changes, twins_changes, strict=True):
        ours(), eagers()
        assert_matches(fast(x), twin(x))


def test_a_replaced_gradient_is_followed():
    weight = nn.Parameter(torch.ones(3))
    fast = quickly(lambda: weight - weight.grad)
    for weight.grad in torch.randn(2, 3):
        assert_matches(fast(), weight - weight.grad)


def test_a_watched_weight_can_be_resized():
    model, x = network(), torch.randn(3, 4)
    fast, weight = quickly(model, (x,)), model[0].weight
    model[1].running_mean.resize_(100).fill_(2).resize_(4)
    values = weight.clone()
    weight.untyped_storage().resize_(0)
    weight.untyped_storage().resize_(values.nbytes)
    weight.copy_(values * 2)
    assert_matches(fast(x), model(x))


def test_weights_that_another_thread_writes():
    model, x = nn.Linear(64, 64), torch.ones(64)
    fast = quickly(model, (x,))

    def write():
        for _ in range(5000):
            model.bias.data.add_(1)

    (thread := threading.Thread(target=write)).start()
    while thread.is_alive():
        fast(x)
    for _ in range(2):
        assert_matches(fast(x), model(x))
        model.bias.data.zero_()


def mapped_by_torch(model, path):
    torch.save(model.state_dict(), path)
    return torch.load(path, mmap=True)


def mapped_by_safetensors(model, path):
    safetensors.torch.save_file(model.state_dict(), path)
    return safetensors.torch.load_file(path)


@pytest.mark.parametrize("route", ["cpu", "dynamo"])
@pytest.mark.parametrize("load", [mapped_by_torch, mapped_by_safetensors])
def test_numpy_views_of_mapped_weights_stay_views(load, route, tmp_path, monkeypatch):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 4)
    model.load_state_dict(kept := load(model, tmp_path / "weights"), assign=True)
    np.save(tmp_path / "bias.npy", np.ones(4, np.float32))
    views = model[0].weight.detach().numpy(), np.load(tmp_path / "bias.npy", mmap_mode="c")
    model[0].bias = nn.Parameter(torch.from_numpy(views[1]))
    fast = ROUTES[route](model)
    fast(x)
    hashed = counted(monkeypatch, arrays, "checksum")
    fast(x)
    assert len(hashed) == len(views)
    for view in (*views, kept["1.weight"]):
        view[:] = 3
        assert_matches(fast(x), model(x))
    assert all((weight == 3).all() for weight in (model[0].weight, model[0].bias, model[1].weight))


def test_a_dict_with_a_get_of_its_own_is_followed():
    class Table(dict):
        def get(self, key):
            return self[key]

    table, x = Table(scale=2), torch.ones(3)
    fast = torch_kiln.compile(lambda x: x * table.get("scale"), (x,))
    table["scale"] = 3
    assert torch.equal(fast(x), x * 3)
