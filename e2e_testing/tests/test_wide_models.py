"""The models of the wide benchmark that the tests' own libraries can build."""

import pytest

import torch_kiln

from ..harness.matching import relative_error
from ..models.wide import MODELS
from ..models.workloads import WORKLOADS

QUICK = ["lstm", "gru", "dlrm", "graphsage", "edsr", "mlp"]
OTHERS = sorted(MODELS.keys() - {*WORKLOADS, *QUICK, "diffusion_unet", "vae_decoder"})


@pytest.mark.usefixtures("seeded_without_gradients")
@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in OTHERS)])
def test_model(name):
    model, draw = MODELS[name].load(), MODELS[name].draw_input
    compiled, batch = torch_kiln.compile(model, (draw(),)), draw()
    assert relative_error(compiled(batch), model(batch)) < 1e-4
