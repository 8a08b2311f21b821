"""`compile_step` against `torch.optim`, and the graphs that `lower` emits for training."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW

import torch_kiln
from e2e_testing.harness.matching import assert_matches
from torch_kiln._compiler.backend.reference import ReferenceCode
from torch_kiln._compiler.backend.targets import toolchain_for
from torch_kiln._runtime import arrays


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(70, 67, bias=False), nn.BatchNorm1d(67), nn.Tanh(), nn.Linear(67, 5)
        )
        self.unused = nn.Parameter(torch.ones(3))

    def forward(self, x, labels):
        logits = self.layers(x)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def batch(size=8):
    return torch.randn(size, 70), torch.randint(5, (size,))


class Twins:
    """One model that trains compiled, and its copy in eager."""

    def __init__(self, make_optimizer, **options):
        torch.manual_seed(0)
        self.models = [model := Classifier(), copy.deepcopy(model)]
        self.optimizers = [make_optimizer(x.parameters()) for x in self.models]
        self.step = torch_kiln.compile_step(model, self.optimizers[0], **options)
        self.largest_norm = options.get("max_grad_norm")

    def train(self, steps=3, size=8):
        for _ in range(steps):
            inputs = batch(size)
            self.optimizers[1].zero_grad()
            expected = self.models[1](*inputs)
            expected["loss"].backward()
            if self.largest_norm:
                nn.utils.clip_grad_norm_(self.models[1].parameters(), self.largest_norm)
            self.optimizers[1].step()
            assert_matches(self.step(*inputs), expected)
        self.assert_same()

    def assert_same(self):
        assert_matches(*(x.state_dict() for x in self.models))
        torch.testing.assert_close(*(x.state_dict()["state"] for x in self.optimizers), rtol=1e-5, atol=1e-5)


OPTIMIZERS = {
    "sgd": functools.partial(SGD, lr=0.1),
    "nesterov": functools.partial(SGD, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampened": functools.partial(SGD, lr=0.01, momentum=0.5, dampening=0.3, weight_decay=0.1, maximize=True),
    "amsgrad": functools.partial(Adam, betas=(0.8, 0.5), eps=1e-5, weight_decay=0.1, amsgrad=True),
    "adamw": functools.partial(AdamW, lr=torch.tensor(0.003), eps=1e-5, weight_decay=0.5),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_step_follows_the_optimizer_without_copying_its_state(name, monkeypatch):
    twins = Twins(OPTIMIZERS[name])
    twins.train(1)
    monkeypatch.setattr(arrays, "assign", assign := mock.Mock(wraps=arrays.assign))
    twins.train(3)
    assert [call.args[0].shape for call in assign.call_args_list if call.args[0].dim() > 1] == []


@pytest.mark.parametrize("backend", ["cpu", "vulkan", "reference"])
def test_clipping(backend):
    Twins(OPTIMIZERS["nesterov"], max_grad_norm=0.5, backend=backend).train()


@pytest.mark.filterwarnings("error::UserWarning")
def test_schedulers_and_new_sizes_need_no_new_program(tmp_path):
    rows = {0: torch.export.Dim("rows", min=2)}
    twins = Twins(OPTIMIZERS["adamw"], dynamic_shapes=(rows, rows), keep_ir=tmp_path)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(x, 0.005, total_steps=8) for x in twins.optimizers]
    for size in range(8, 13):
        twins.train(1, size)
        for scheduler in schedulers:
            scheduler.step()
    assert len(list(tmp_path.rglob("*forward.mlir"))) == 1


def test_checkpoints_eager_steps_and_frozen_layers():
    twins = Twins(OPTIMIZERS["adamw"])
    twins.train(2)
    checkpoint = copy.deepcopy((twins.models[0].state_dict(), twins.optimizers[0].state_dict()))
    twins.train(2)
    inputs = batch()
    for model, optimizer in zip(twins.models, twins.optimizers, strict=True):
        model.load_state_dict(checkpoint[0])
        optimizer.load_state_dict(copy.deepcopy(checkpoint[1]))
        optimizer.zero_grad()
        model(*inputs)["loss"].backward()
        optimizer.step()
    twins.train(2)
    for change in (lambda x: x.requires_grad_(False), lambda x: x.data.mul_(2)):
        for model in twins.models:
            change(model.layers[3].weight)
        twins.train(1)
    for optimizer in twins.optimizers:
        optimizer.state.clear()
    twins.train(2)


def test_failed_step_changes_nothing():
    twins = Twins(OPTIMIZERS["adamw"])
    for _ in range(2):
        with pytest.raises(torch_kiln.ExecutionError):
            twins.step(batch()[0], torch.full([8], 5))
        twins.assert_same()
        twins.train(1)


def test_parameters_in_any_layout_and_their_old_values():
    def train(compiles):
        torch.manual_seed(0)
        square, shifted = nn.Parameter(torch.randn(6, 6).t()), nn.Parameter(torch.randn(7)[1:])
        plain = nn.Parameter(torch.randn(6, 6))
        optimizer = SGD([square, shifted, plain], lr=0.1, momentum=0.5)

        def loss():
            return (square @ shifted + (plain * plain.t()).sum(0)).sin().sum(), plain.clone()

        def eager_step():
            optimizer.zero_grad()
            (result := loss())[0].backward()
            optimizer.step()
            return result

        step = torch_kiln.compile_step(loss, optimizer) if compiles else eager_step
        return [step(), step(), square, shifted, plain]

    assert_matches(train(True), train(False))


def test_autograd_learns_of_the_update():
    twins = Twins(OPTIMIZERS["sgd"])
    twins.train(1)
    loss = twins.models[0].layers[3].weight.square().sum()
    twins.step(*batch())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_refusals():
    model = nn.Linear(2, 2)
    optimizer, x = SGD(model.parameters()), torch.ones(2)
    with pytest.raises(torch_kiln.ArgumentError, match="not RMSprop"):
        torch_kiln.compile_step(model, torch.optim.RMSprop(model.parameters()))
    with pytest.raises(torch_kiln.ArgumentError, match="positive"):
        torch_kiln.compile_step(model, optimizer, max_grad_norm=0)
    with pytest.raises(torch_kiln.CaptureError, match=r"has the shape \[2\]"):
        torch_kiln.compile_step(model, optimizer)(x)
    with pytest.raises(torch_kiln.CaptureError, match="needs a gradient"):
        torch_kiln.compile_step(lambda x: x.sum(), optimizer)(x)
    other = nn.Linear(2, 1)
    with pytest.raises(torch_kiln.CaptureError, match="none of the optimiser's"):
        torch_kiln.compile_step(other, optimizer)(x)
    optimizer.register_step_post_hook(print)
    with pytest.raises(torch_kiln.ArgumentError, match="hooks"):
        torch_kiln.compile_step(model, optimizer)


def run_linalg(module, *tensors):
    function = module.body.operations[0]
    outputs = [None] * len(function.type.results)
    text = module.operation.get_asm(print_generic_op_form=True)
    ReferenceCode(toolchain_for("reference").target, text)([x.detach() for x in tensors], outputs)
    return [torch.from_numpy(x.copy()) for x in outputs]


def test_lowered_graphs_give_eagers_gradients():
    model, (x, labels) = Classifier(), batch()
    graphs = {
        name: torch_kiln.lower(model, (x.requires_grad_(), labels), output_type="linalg", graph=name)
        for name in ("forward", "backward", "joint")
    }
    tensors, grad = [x, labels, *model.parameters(), *model.buffers()], torch.tensor(0.5)
    forward, joint = run_linalg(graphs["forward"], *tensors), run_linalg(graphs["joint"], *tensors, grad)
    results = [*model(x, labels).values(), *model.buffers()]
    grads = list(torch.autograd.grad(results[0], [x, *model.parameters()], grad, materialize_grads=True))
    assert_matches(forward[: len(results)], results)
    assert_matches(run_linalg(graphs["backward"], *forward[len(results) :], grad), grads)
    assert_matches(joint, results + grads)
    with pytest.raises(torch_kiln.ArgumentError, match="unknown graph 'both'"):
        torch_kiln.lower(model, (x, labels), graph="both")
