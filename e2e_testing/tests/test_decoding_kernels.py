"""The kernels of a step of text generation: joined matmuls, and sums of int8 activations."""

import re
import zlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torchao import quantization as ao

import torch_kiln

from ..harness.matching import assert_matches, relative_error

ASYMMETRIC, SYMMETRIC = ao.MappingType.ASYMMETRIC, ao.MappingType.SYMMETRIC


def _source(compiled):
    return zlib.decompress(compiled._main_program().code.source).decode()


def _dispatches(compiled):
    return re.findall(r"entry_points = \[@([a-z_]+?)_[\dD]", _source(compiled))


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norms = nn.ModuleList([nn.RMSNorm(width), nn.LayerNorm(width)])
        self.q, self.k = nn.Linear(width, 96), nn.Linear(width, 40, bias=False)
        self.gate, self.up = nn.Linear(width, hidden), nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        normed = self.norms[0](x)
        q, k = self.q(normed), self.k(normed)
        normed = self.norms[1](x * 2)
        return q, k, x + self.down(F.silu(self.gate(normed)) * self.up(normed))


@pytest.mark.parametrize(("rows", "width", "hidden"), [(1, 64, 200), (3, 100, 1111)])
def test_projections_share_a_kernel_with_their_norm(rows, width, hidden):
    model, x = Block(width, hidden), torch.randn(1, rows, width)
    compiled = torch_kiln.compile(model, (x,))
    assert_matches(compiled(x), model(x))
    kernels = _dispatches(compiled)
    assert kernels.count("projections") == 2 and kernels.count("contract") == 1
    assert "row_reduction" not in kernels


def test_a_rotary_embedding_is_one_kernel():
    def model(x, cos, sin):
        return x * cos + torch.cat([-x[..., 10:], x[..., :10]], -1) * sin

    inputs = torch.randn(2, 3, 5, 20), *torch.randn(2, 5, 20)
    compiled = torch_kiln.compile(model, inputs)
    assert_matches(compiled(*inputs), model(*inputs))
    assert _dispatches(compiled) == ["map"]


@pytest.mark.parametrize(
    ("dtype", "group", "mapping", "scales", "depth", "microkernel"),
    [
        (torch.int4, 32, ASYMMETRIC, torch.float16, 192, "i16_i4"),
        (torch.int8, None, SYMMETRIC, None, 1030, "i16_i8"),
        (torch.int8, 2, ASYMMETRIC, None, 64, "i16_i8"),
        pytest.param(torch.int4, 8, SYMMETRIC, torch.bfloat16, 64, "i16_i4", marks=pytest.mark.exhaustive),
        pytest.param(torch.int4, 128, SYMMETRIC, None, 8192, "i16_i4", marks=pytest.mark.exhaustive),
        pytest.param(torch.int4, None, ASYMMETRIC, None, 8200, "i16_i4", marks=pytest.mark.exhaustive),
        pytest.param(torch.int8, None, ASYMMETRIC, None, 33, "generic", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.parametrize("is_dynamic", [False, True], ids=["one row", "any rows"])
def test_int8_activations_are_summed_as_integers(
    dtype, group, mapping, scales, depth, microkernel, is_dynamic
):
    model = nn.Sequential(nn.Linear(depth, 200), nn.ReLU())
    granularity = ao.PerGroup(group) if group else ao.PerAxis(0)
    ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(dtype, granularity, mapping, scales))
    sizes = ({1: Dim("rows")},) if is_dynamic else None
    compiled = torch_kiln.compile(model, (torch.randn(1, 1 + is_dynamic, depth),), dynamic_shapes=sizes)
    assert f'kiln.microkernel = "{microkernel}"' in _source(compiled)
    for rows in [2, 7, 61] if is_dynamic else [1]:
        x = torch.randn(1, rows, depth) + torch.randn(rows, 1)
        assert relative_error(compiled(x), model(x)) < 1e-5
