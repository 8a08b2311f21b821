"""aarch64 code under QEMU, against eager."""

import copy

import pytest
import torch

import torch_kiln

from .. import cases  # noqa: F401
from ..harness.framework import CASES, compile_case, inputs_of, on, randomized
from ..harness.limits import limit_of
from ..harness.matching import assert_matches
from ..harness.other_cpus import HAS_QEMU, QEMU_CPUS, arm_under_qemu
from ..models.generators import model_named
from ..models.quantised import recommended
from .test_quantised import Residual

pytestmark = pytest.mark.skipif(not HAS_QEMU, reason="needs qemu-user, and what tools/setup fetches for it")


@pytest.fixture
def ran():
    with arm_under_qemu() as code, torch.no_grad():
        yield code


@pytest.mark.sampled(32)
@pytest.mark.parametrize("name", [name for name in CASES if not limit_of(name, "cpu")])
def test_op(name, ran):
    model, compiled = compile_case(CASES[name], on("cpu", target="neoverse-v1"))
    for inputs in inputs_of(CASES[name]):
        eager_inputs = copy.deepcopy(inputs)
        assert_matches(compiled(*inputs), model(*eager_inputs))
        assert_matches(inputs, eager_inputs)


def test_a_float32_model(ran):
    torch.manual_seed(0)
    model, x = randomized(Residual()), torch.randn(2, 3, 14, 14)
    assert_matches(torch_kiln.compile(model, (x,), target="aarch64")(x), model(x))
    assert len(ran) == 1


@pytest.mark.parametrize("target", QEMU_CPUS)
def test_an_int8_model(target, ran):
    torch.manual_seed(0)
    model, (example, x) = randomized(Residual()), torch.randn(2, 3, 3, 14, 14)
    narrow = torch_kiln.quantize(model, [example], target=target)
    actual = torch_kiln.compile(narrow, (example,), target=target)(x)
    assert (actual - narrow(x)).norm() < (model(x) - narrow(x)).norm() / 3
    used = {"aarch64": set(), "neoverse-n1": {"asimddp"}, "neoverse-v1": {"i8mm"}}[target]
    assert used <= set(ran[0].target.features)


@pytest.mark.parametrize("bits", [None, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_generation(bits, ran):
    model, prompt = model_named("llama"), torch.tensor([[5, 9, 17, 30]])
    if bits:
        recommended(model, bits)
    compiled = torch_kiln.compile_generator(model, max_length=16, target="neoverse-v1")
    assert torch.equal(compiled.generate(prompt, max_new_tokens=4), model.generate(prompt, max_new_tokens=4))
    assert len(ran) >= 4


def test_a_failed_check_and_subnormals(ran):
    table, x = torch.full((3, 8), 1e-40), torch.tensor([2, 0])
    compiled = torch_kiln.compile(lambda table, x: table[x] * 2, (table, x), target="aarch64")
    assert torch.equal(compiled(table, x), table[x] * 2)
    with pytest.raises(IndexError):
        compiled(table, x + 1)
