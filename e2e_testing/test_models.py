"""Whole models against eager, on inputs other than their examples."""

import pytest
import torch
from torch.export import Dim

from .framework import TARGETS, relative_error
from .workloads import WORKLOADS


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", WORKLOADS)
def test_model(name, target):
    torch.manual_seed(0)
    model, draw = WORKLOADS[name].load(), WORKLOADS[name].draw_input
    compiled, batch = TARGETS[target](model, (draw(),), None), draw()
    with torch.no_grad():
        assert relative_error(compiled(batch), model(batch)) < 1e-4


@pytest.mark.parametrize("name", ["minilm", "distilgpt2", "deberta"])
def test_dynamic_batch_and_length(name):
    torch.manual_seed(0)
    model = WORKLOADS[name].load()
    compiled = TARGETS["cpu"](
        model, (WORKLOADS[name].draw_input(),), ([Dim("batch"), Dim("length", max=512)],)
    )
    for shape in ((2, 17), (3, 40)):
        batch = torch.randint(5, 20000, shape)
        with torch.no_grad():
            assert relative_error(compiled(batch), model(batch)) < 1e-4
