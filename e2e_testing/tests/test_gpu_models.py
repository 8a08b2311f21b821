"""Whole models on GPUs. Without one, Vulkan runs on lavapipe, and CUDA code meets a stand-in."""

import pytest
import torch

import torch_kiln

from ..harness.cuda_stand_in import interpreted, launches
from ..harness.framework import randomized
from ..harness.matching import relative_error
from ..harness.ptx import assemble
from ..models.workloads import WORKLOADS
from .test_models import SLOW, TEXT_SIZES, assert_close, load, slow, small_cnn, small_decoder

GPUS = ["vulkan", pytest.param("cuda", marks=pytest.mark.cuda)]


def small(batch):
    """For lavapipe, which is slow."""
    return batch[..., :64, :64] if batch.is_floating_point() else batch[:, :16]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ["resnet50", "minilm", "distilgpt2", *slow(["mobilenet_v2", "deberta"])])
def test_model_on_vulkan(name):
    model, draw = load(name)
    assert_close(torch_kiln.compile(model, (small(draw()),), backend="vulkan"), model, small(draw()))


@pytest.mark.cuda
@pytest.mark.parametrize("name", WORKLOADS)
def test_model_on_cuda(name):
    model, draw = load(name)
    assert_close(torch_kiln.compile(model, (draw(),), backend="cuda"), model, draw())


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", WORKLOADS)
def test_model_compiles_for_cuda(name):
    model, draw = load(name)
    compiled = torch_kiln.compile(model, (draw(),), backend="cuda", target="sm_80")
    assert ".entry" in assemble(compiled) and launches(compiled, [draw()])


@pytest.mark.parametrize("name", ["mobilenet_v2", *slow(WORKLOADS.keys() - {"mobilenet_v2", "vit"})])
def test_model_as_interpreted_ptx(name):
    model, draw = load(name)
    batch = small(draw())
    compiled = torch_kiln.compile(model, (batch,), backend="cuda", target="sm_80")
    (((result,), _),) = interpreted(compiled, [batch])
    assert relative_error(result, model(batch).detach()) < 1e-4


@pytest.mark.parametrize("backend", [*GPUS, "reference"])
def test_dynamic_decoder(backend):
    model, example = small_decoder()
    compiled = torch_kiln.compile(randomized(model), (example,), backend=backend, dynamic_shapes=TEXT_SIZES)
    for shape in ((3, 14), (2, 33)):
        assert_close(compiled, model, torch.randint(50, shape))


@pytest.mark.parametrize("backend", GPUS)
@pytest.mark.parametrize("build", [small_cnn, pytest.param(small_decoder, marks=SLOW)])
def test_through_tosa(build, backend):
    model, batch = build()
    assert_close(torch_kiln.compile(randomized(model), backend=backend, output_type="tosa"), model, batch)


def test_decoder_on_a_device_with_only_32_bit_types():
    model, batch = small_decoder()
    assert_close(torch_kiln.compile(randomized(model), backend="vulkan", target="baseline"), model, batch)
