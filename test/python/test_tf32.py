"""On CUDA, float32 matmuls and convolutions use TF32 where PyTorch's settings let eager use it."""

import contextlib
import re

import pytest
import torch
import torch.nn.functional as F

import torch_kiln
from e2e_testing.harness.cuda_stand_in import assert_interpreted_match, interpreted, launches


@contextlib.contextmanager
def allowing(matmul, convolution):
    torch.set_float32_matmul_precision("high" if matmul else "highest")
    try:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=convolution):
            yield
    finally:
        torch.set_float32_matmul_precision("highest")


def rounded(x):
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def products(x, image, filters):
    return x @ x.T, F.conv2d(image, filters)


def operands():
    return [torch.randn(40, 24), torch.randn(1, 16, 6, 6), torch.randn(20, 16, 1, 1)]


def for_cuda(model, inputs, target="sm_80"):
    return torch_kiln.compile(model, tuple(inputs), backend="cuda", target=target)


def microkernels(compiled, inputs):
    return {found[1] for x in launches(compiled, inputs) if (found := re.match(r"matmul_(\w+?)_\d+x", x))}


@pytest.mark.parametrize("allowed", [(False, True), (True, False)])
def test_each_setting_rounds_its_own_operands(allowed):
    def expected(x, *others):
        return products(rounded(x) if allowed[0] else x, *(rounded(y) if allowed[1] else y for y in others))

    with allowing(*allowed):
        assert_interpreted_match(for_cuda(products, operands()), expected, operands())


def test_a_call_follows_the_settings_of_its_time():
    with allowing(True, True):
        compiled = for_cuda(products, operands())
        assert microkernels(compiled, operands()) == {"mma_tf32"}
    assert microkernels(compiled, operands()) == {"f32"}


def test_the_model_can_forbid_it():
    def model(*inputs):
        with allowing(False, False):
            return products(*inputs)

    with allowing(True, True):
        assert microkernels(for_cuda(model, operands()), operands()) == {"f32"}


@pytest.mark.parametrize(
    ("model", "target"), [(lambda x: x @ x, "sm_61"), (lambda x: torch.fft.rfft(x).abs(), "sm_80")]
)
def test_old_gpus_and_other_ops_keep_float32(model, target):
    with allowing(True, True):
        assert microkernels(for_cuda(model, x := [torch.randn(32, 32)], target), x) == {"f32"}


def test_nan_and_infinity_survive_the_rounding():
    x = torch.ones(32, 32)
    x[0, 0], x[1, 1] = torch.inf, torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    with allowing(True, True):
        (((actual,), _),) = interpreted(for_cuda(lambda x: x @ x.T, [x]), [x])
    torch.testing.assert_close(actual, x @ x.T, equal_nan=True)


def test_folded_and_merged_layers_keep_it():
    layers = torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(3))
    block = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3), torch.nn.BatchNorm2d(16)).eval()

    def model(image):
        pixels = block(image).flatten(2).mT.contiguous()
        return [layer(pixels) for layer in layers]

    with allowing(True, True):
        assert microkernels(for_cuda(model, x := [torch.randn(1, 16, 8, 8)]), x) == {"mma_tf32"}
