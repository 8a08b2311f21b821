"""Twenty steps of training beside eager, through `torch.compile` and through `compile_step`."""

import contextlib
import copy
import functools
import os

import pytest
import torch
import torch.distributed as distributed
import torch.nn.functional as F
from torch import nn

import torch_kiln
from torch_kiln._runtime.code import observed_calls

from ..harness.matching import relative_error
from ..harness.ptx import assemble
from ..models.trainees import STEPS, Trainee, WithLoss, gpt2, resnet

_SGD = functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.inputs, self.hidden = nn.Linear(6, 32), nn.Linear(8, 32)

    def forward(self, x, h, c):
        write, keep, new, show = (self.inputs(x) + self.hidden(h)).chunk(4, 1)
        c = keep.sigmoid() * c + write.sigmoid() * new.tanh()
        return show.sigmoid() * c.tanh(), c


def recurrent(build, call):
    def loss(cell, sequence, target):
        state = (torch.zeros(4, 8),) * 2
        for x in sequence:
            state = call(cell, x, state)
        return F.mse_loss(state[0], target)

    return Trainee(lambda: WithLoss(build(), loss), lambda: (torch.randn(3, 4, 6), torch.randn(4, 8)), _SGD)


def normalised_product(*affine):
    def loss(own, target):
        product = F.layer_norm(own["a"] @ own["b"], [9], own.get("weight"), own.get("bias"))
        return F.mse_loss(product, target)

    def build():
        tensors = {"a": torch.randn(5, 7), "b": torch.randn(7, 9), **{x: torch.randn(9) for x in affine}}
        return WithLoss(nn.ParameterDict(tensors), loss)

    return Trainee(build, lambda: (torch.randn(5, 9),), _SGD)


TRAINEES = {
    "resnet": resnet(4, 32, embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1], num_labels=10),
    "gpt2": gpt2(2, 12, 0, n_layer=2, n_embd=32, n_head=2, vocab_size=99, n_positions=16),
    "lstm_cell": recurrent(lambda: nn.LSTMCell(6, 8), lambda cell, x, state: cell(x, state)),
    "scripted_cell": recurrent(lambda: torch.jit.script(Cell()), lambda cell, x, state: cell(x, *state)),
    "lstm": Trainee(
        lambda: WithLoss(nn.LSTM(6, 4, bidirectional=True), lambda f, x, y: F.mse_loss(f(x)[0][-1], y)),
        lambda: (torch.randn(3, 4, 6), torch.randn(4, 8)),
        _SGD,
    ),
    "layer_norm": normalised_product(),
    "layer_norm_weight": normalised_product("weight"),
    "layer_norm_bias": normalised_product("bias"),
    "layer_norm_both": normalised_product("weight", "bias"),
}


def damped(trainee):
    """In float64, at a rate of 1e-4. At 1e-3, the last bit of eager's weights moves its 19th loss by 1."""

    def draw_batch():
        return tuple(x.double() if x.is_floating_point() else x for x in trainee.draw_batch())

    optimizer = functools.partial(trainee.optimizer, lr=1e-4)
    return Trainee(lambda: trainee.build().double(), draw_batch, optimizer)


# Training ResNet-50 magnifies rounding errors: eager's own float32 soon parts from its float64.
FULL_SIZE = {"distilgpt2": gpt2(4, 128, 0), "resnet50": damped(resnet(4, 64))}


def with_float64_loss(trainee):
    """Eager's float32 softmax over 50257 words is 2e-5 off, which AdamW magnifies in small gradients."""

    def loss(model, tokens):
        logits = model(tokens).logits[:, :-1].double()
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).float()

    return Trainee(lambda: WithLoss(trainee.build().inner, loss), trainee.draw_batch, trainee.optimizer)


def train(trainee, engine):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = trainee.build()
    step = STEPS[engine](model, trainee.optimizer(model.parameters()))
    batches = [trainee.draw_batch() for _ in range(20)]
    return torch.stack([step(*batch) for batch in batches]), model.state_dict()


@pytest.mark.sampled(4)
@pytest.mark.parametrize("engine", ["backend", "compile_step"])
@pytest.mark.parametrize(
    "name", [*TRAINEES, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in FULL_SIZE)]
)
@torch._dynamo.config.patch(allow_rnn=True)
def test_training_follows_eager(name, engine):
    trainee = (TRAINEES | FULL_SIZE)[name]
    expected = train(with_float64_loss(trainee) if name == "distilgpt2" else trainee, "eager")
    torch.testing.assert_close(train(trainee, engine), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "trainee",
    [TRAINEES["resnet"], TRAINEES["gpt2"], pytest.param(resnet(128, 224), marks=pytest.mark.exhaustive)],
    ids=["resnet", "gpt2", "resnet50"],
)
def test_step_compiles_for_cuda(trainee):
    model = trainee.build()
    step = torch_kiln.compile_step(
        model, trainee.optimizer(model.parameters()), backend="cuda", target="sm_80"
    )
    with observed_calls() as calls, contextlib.suppress(torch_kiln.DeviceError):
        step(*trainee.draw_batch())
    assert ".entry" in assemble(calls[-1][0])


def _train_one_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    torch.manual_seed(0)
    alone = WithLoss(
        nn.Sequential(nn.Linear(6, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 2)),
        lambda f, x: f(x).square().mean(),
    )
    # Small buckets make Dynamo cut the graph, to overlap the sums with the backward pass.
    shared = nn.parallel.DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=1)
    whole = STEPS["eager"](alone, _SGD(alone.parameters()))
    half = STEPS["backend"](shared, _SGD(shared.parameters()))
    for batch in torch.randn(5, 8, 6):
        whole(batch)
        half(batch.chunk(2)[rank].clone())
    for ours, expected in zip(shared.parameters(), alone.parameters(), strict=True):
        assert relative_error(ours.detach(), expected.detach()) < 1e-5
    with pytest.raises(torch_kiln.CaptureError, match="DistributedDataParallel"):
        STEPS["compile_step"](shared, _SGD(shared.parameters()))(batch)
    distributed.destroy_process_group()


def test_distributed_data_parallel(tmp_path):
    torch.multiprocessing.spawn(_train_one_rank, ((tmp_path / "store").as_uri(),), nprocs=2)
