"""CUDA's autocast. Without a GPU, eager's fake CUDA tensors tell which casts it makes."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree

import torch_kiln
from e2e_testing.harness.matching import assert_matches
from torch_kiln._frontend.capture import autocast, first_run


@pytest.fixture(autouse=True)
def as_if_on_cuda(monkeypatch):
    monkeypatch.setattr(first_run, "is_on_gpu", lambda _: True)


def casting(dtype=torch.float16, enabled=True):
    """torch.autocast turns itself off without a GPU."""
    return autocast._in_state("cuda", (enabled, dtype))


def every_rule(x, labels):
    half, batch = x @ x.T, x.unsqueeze(0)
    return (
        *(
            half,
            F.linear(x, x, x.select(0, 0)),
            torch.einsum("ab,cb->ac", x, x),
            F.conv1d(batch, x.unsqueeze(2)),
        ),
        *(F.scaled_dot_product_attention(batch, batch, batch), x.double() @ x.double(), half + half),
        *(half.exp(), half**2, F.layer_norm(half, (4,)), F.mse_loss(half, x), F.cross_entropy(half, labels)),
        *(
            half.softmax(1),
            half.softmax(1, half.dtype),
            half.sum(),
            half.cumsum(0),
            half.norm(),
            labels.sum(),
        ),
        *(half.addcmul(half, half), half.addcmul(half, x), half.index_put((labels,), x), half.mean()),
        # The CPU's autocast would compute these in float32.
        *(F.avg_pool3d(half.view(1, 1, 4, 4), 1), F.pad(half, (1, 1), "reflect"), half.trace()),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_each_result_has_eagers_dtype(dtype):
    inputs = torch.randn(4, 4) / 2, torch.tensor([3, 0, 1, 2])
    with casting(dtype), FakeTensorMode():
        expected = every_rule(*(torch.empty(x.shape, dtype=x.dtype, device="cuda") for x in inputs))
    with casting(dtype):
        actual = torch_kiln.compile(every_rule, inputs, backend="reference")(*inputs)
    assert [x.dtype for x in actual] == [x.dtype for x in expected]


def test_values_are_those_of_the_casts():
    model, x = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 4)), torch.randn(3, 8)
    compiled, narrow = torch_kiln.compile(model, (x,)), copy.deepcopy(model).half()
    with casting():
        actual = compiled(x)
    with torch.no_grad():
        assert_matches(actual, narrow[2](model[1](narrow[0](x.half()).float()).half()))
        assert_matches(compiled(x), model(x))


@pytest.mark.parametrize("is_on", [False, True])
def test_the_model_switches_it_by_either_name(is_on):
    def model(x):
        with torch.autocast(x.device.type, enabled=not is_on):
            by_device = x @ x
        with casting(enabled=not is_on):
            return by_device, x @ x

    with casting() if is_on else contextlib.nullcontext():
        results = torch_kiln.compile(lambda x: (*model(x), x @ x), backend="reference")(torch.ones(2, 2))
    inside, outside = (torch.float32, torch.float16) if is_on else (torch.float16, torch.float32)
    assert pytree.tree_map(lambda x: x.dtype, results) == (inside, inside, outside)


def test_the_lists_name_ops_that_have_a_rule():
    listed = {*autocast._NARROWED, *autocast._TO_WIDEST, *autocast._UNLESS_GIVEN_DTYPE}
    assert listed <= {op.overloadpacket.__name__ for op in autocast._kernels()}


def test_what_it_cannot_follow_is_refused(monkeypatch):
    with casting():
        with pytest.raises(torch_kiln.CaptureError, match="recurrent layer"):
            torch_kiln.compile(nn.LSTM(2, 2), (torch.ones(3, 2),))
        monkeypatch.setattr(first_run, "is_on_gpu", lambda _: False)
        with pytest.raises(torch_kiln.CaptureError, match="is on CUDA"):
            torch_kiln.compile(torch.mm, (torch.ones(2, 2),) * 2)
