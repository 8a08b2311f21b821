"""scaled_dot_product_attention, which stays whole down to its kernel."""

import dataclasses
import re
import zlib

import pytest
import torch
from torch.export import Dim

import torch_kiln
from torch_kiln._compiler.backend.targets import CPUS

from ..harness.matching import assert_matches
from ..models.attention_forms import attend, draw_operands, every_form


def _kernels(compiled):
    source = zlib.decompress(compiled._main_program().code.source).decode()
    return set(re.findall(r"entry_points = \[@([a-z_]+?)_[\dD]", source))


@pytest.mark.parametrize(
    ("like", "batch", "queries", "keys", "depth"),
    [
        ("x86-64-v4", 1, 1, 700, 64),
        ("x86-64-v4", 2, 45, 333, 20),
        ("x86-64-v3", 3, 3, 131, 72),
        ("aarch64", 2, 21, 65, 9),
        *(
            pytest.param(like, *sizes, marks=pytest.mark.exhaustive)
            for like in ("x86-64-v4", "x86-64-v3", "aarch64")
            for sizes in [(1, 1, 1, 1), (1, 2, 1030, 3), (2, 100, 7, 512), (1, 1, 600, 512), (1, 64, 128, 64)]
        ),
    ],
)
def test_masks_and_grouped_heads(like, batch, queries, keys, depth, monkeypatch):
    """LLVM splits or joins the vectors, so the tiles for any CPU run on this one."""
    for own, cpu in CPUS.items():
        monkeypatch.setitem(CPUS, own, dataclasses.replace(CPUS[like], features=cpu.features))
    inputs = draw_operands(batch, queries, keys, depth)
    compiled = torch_kiln.compile(every_form, inputs)
    assert_matches(compiled(*inputs), every_form(*inputs))
    assert "flash_attention" in _kernels(compiled) and not {"contract", "copy", "pack"} & _kernels(compiled)


@pytest.mark.parametrize("backend", ["cpu", "vulkan", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("queries", [1, None])
def test_any_number_of_keys(queries, backend):
    def model(q, k, v):
        return attend(q, k, v, enable_gqa=True)

    def draw(count, keys):
        return torch.randn(1, 3, queries or count, 16), *torch.randn(2, 1, 1, keys, 16)

    keys = {2: Dim("keys")}
    sizes = (None if queries else {2: Dim("queries")}, keys, keys)
    compiled = torch_kiln.compile(model, draw(5, 9), backend=backend, dynamic_shapes=sizes)
    for counts in [(2, 2), (33, 17), (7, 64), (65, 129), (3, 100_003)]:
        assert_matches(compiled(*(inputs := draw(*counts))), model(*inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    def model(q, k, v):
        return attend(q, k, v, is_causal=True), attend(q[:, :, :1], k, v)

    inputs = tuple(torch.randn(3, 1, 2, 70, 24).to(dtype))
    expected = [x.to(dtype) for x in model(*(x.float() for x in inputs))]
    assert_matches(torch_kiln.compile(model, inputs)(*inputs), tuple(expected))


def test_nan_reaches_the_queries_that_see_it():
    def model(q, k, v):
        return attend(q, k, v), attend(q[:, :, :1], k, v)

    q, k, v = torch.randn(3, 1, 4, 70, 16)
    q[0, 0, 0, 3], k[0, 1, 66, 2], v[0, 2, 5, 7] = torch.nan, torch.nan, torch.nan
    expected = (q @ k.mT / 4).softmax(-1) @ v
    assert_matches(torch_kiln.compile(model, (q, k, v))(q, k, v), (expected, expected[:, :, :1]))
