"""IREE compiles the host's part of a large program without the bodies of its kernels."""

import torch
from torch import nn
from torch.export import Dim

import torch_kiln
from e2e_testing.harness.matching import assert_matches
from torch_kiln._compiler.backend import kernel_bodies


def test_bodies_return_to_their_kernels(monkeypatch, tmp_path):
    """With dynamic sizes, a loop, scratch memory, and kernels that differ only in their bodies."""
    layers = nn.Sequential(nn.Linear(8, 8), nn.LSTM(8, 8)).eval()

    def model(x, index):
        (total,) = torch.while_loop(lambda y: y.sum() < 500, lambda y: (y * 2,), (x.abs(),))
        return layers(x)[0], total, x.exp(), x.tanh(), x[index].sort().values

    monkeypatch.setattr(kernel_bodies, "are_large", lambda source: True)
    calls = [(torch.randn(rows, 8), torch.tensor([2, 0])) for rows in (5, 40)]
    with torch.no_grad():
        fast = torch_kiln.compile(model, calls[0], dynamic_shapes=({0: Dim("n")}, None), keep_ir=tmp_path)
        assert_matches([fast(*x) for x in calls], [model(*x) for x in calls])
    assert "kiln.body" in next(tmp_path.glob("*iree-forward/*stream.mlir")).read_text()
