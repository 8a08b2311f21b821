"""A model with very many weights has them bundled, and prepared in several steps."""

import pytest
import torch
from torch import nn

import torch_kiln
from e2e_testing.harness.framework import TARGETS
from e2e_testing.harness.matching import assert_matches


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(390))
        self.register_buffer("order", torch.randperm(5))
        self.register_buffer("mask", torch.tensor([True, False, True, True, False]))
        self.register_buffer("levels", torch.tensor([0, 255, 3, 128, 9], dtype=torch.uint8))
        self.register_buffer("halves", torch.randn(5).half())

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).relu().clamp(max=1) / 64
        return x[:, self.order], torch.where(self.mask, x, 0), x.byte() * 0 + self.levels, x + self.halves


@pytest.mark.parametrize(
    "route",
    [
        "cpu",
        "vulkan",
        pytest.param("tosa", marks=pytest.mark.exhaustive),
        pytest.param("cuda", marks=pytest.mark.cuda),
    ],
)
@torch.no_grad()
def test_it_matches_eager_and_is_saved_whole(route, tmp_path):
    model, x = Deep(), torch.rand(3, 5)
    compiled, expected = TARGETS[route](model, (x,), None), model(x)
    assert len(compiled._main_program().code.parameters) < 20
    assert_matches(compiled(x), expected)
    for weight in model.parameters():
        weight.neg_()
    assert_matches(compiled(x), expected := model(x))
    compiled.save(tmp_path / "deep.kiln")
    assert_matches(torch_kiln.load(tmp_path / "deep.kiln")(x), expected)
