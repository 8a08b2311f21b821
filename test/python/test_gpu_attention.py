"""Flash attention on GPUs. Vulkan runs on whatever device there is, and PTX is interpreted."""

import re

import pytest
import torch
from torch.export import Dim

import torch_kiln
from e2e_testing.harness.cuda_stand_in import assert_interpreted_match, launches
from e2e_testing.harness.matching import assert_matches
from e2e_testing.harness.ptx import assemble
from e2e_testing.harness.tiles import ATTENTION_TILES, forcing
from e2e_testing.models.attention_forms import attend, draw_operands, every_form

GPUS = ["vulkan", pytest.param("cuda", marks=pytest.mark.cuda)]


def for_cuda(model, inputs, target="sm_80", **options):
    return torch_kiln.compile(model, tuple(inputs), backend="cuda", target=target, **options)


def in_float32(model):
    """Eager's own 16-bit kernel rounds more often than ours."""
    return lambda *inputs: [
        result.to(inputs[0].dtype)
        for result in model(*(x.float() if x.is_floating_point() else x for x in inputs))
    ]


@pytest.mark.parametrize("backend", GPUS)
@pytest.mark.parametrize(
    ("dtype", "batch", "queries", "keys", "depth"),
    [
        (torch.float32, 2, 45, 333, 20),
        (torch.float16, 1, 1, 700, 64),
        *(
            pytest.param(dtype, *sizes, marks=pytest.mark.exhaustive)
            for dtype in (torch.float32, torch.float16, torch.bfloat16)
            for sizes in [(1, 1, 1, 1), (1, 2, 1030, 3), (2, 21, 65, 9), (3, 3, 131, 72), (1, 64, 128, 64)]
        ),
    ],
    ids=str,
)
def test_masks_and_grouped_heads(dtype, batch, queries, keys, depth, backend):
    inputs = draw_operands(batch, queries, keys, depth, dtype)
    compiled = torch_kiln.compile(every_form, inputs, backend=backend)
    assert_matches(list(compiled(*inputs)), in_float32(every_form)(*inputs))


def masked_and_causal(q, k, v, seen, _):
    return attend(q, k, v, seen, enable_gqa=True), attend(q, k, v, is_causal=True, enable_gqa=True)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("parts", "depth"), [(1, 32), (3, 22)])
@pytest.mark.parametrize("tile", ATTENTION_TILES)
def test_each_tile_as_ptx(tile, parts, depth, dtype):
    inputs = draw_operands(1, 23, 140, depth, dtype)
    with forcing(tile, parts):
        compiled = for_cuda(masked_and_causal, inputs)
    assert ".entry flash_attention" in assemble(compiled)
    assert_interpreted_match(compiled, in_float32(masked_and_causal), inputs)


@pytest.mark.parametrize(
    ("tile", "is_in_table"), [(ATTENTION_TILES[-1], True), (ATTENTION_TILES[-1] + 1, False)]
)
def test_the_tests_know_every_tile(tile, is_in_table):
    with forcing(tile, 1):
        ptx = assemble(for_cuda(attend, torch.ones(3, 1, 1, 4, 8)))
    assert ("flash_attention" in ptx) == is_in_table


@pytest.mark.parametrize("backend", GPUS)
def test_nan_and_infinity_reach_the_queries_that_see_them(backend):
    q, k, v = torch.randn(3, 1, 4, 70, 16)
    q[0, 0, 0, 3], k[0, 1, 66, 2], v[0, 2, 5, 7], v[0, 3, 69, 1] = torch.nan, torch.nan, torch.nan, torch.inf
    compiled = torch_kiln.compile(lambda q, k, v: attend(q, k, v), (q, k, v), backend=backend)
    assert_matches(compiled(q, k, v), (q @ k.mT / 4).softmax(-1) @ v)


@pytest.mark.parametrize(("target", "depth"), [("baseline", 16), (None, 512)])
def test_attention_that_fits_no_tile_is_decomposed(target, depth):
    inputs = tuple(torch.randn(3, 1, 2, 9, depth))
    compiled = torch_kiln.compile(lambda q, k, v: attend(q, k, v), inputs, backend="vulkan", target=target)
    assert_matches(compiled(*inputs), attend(*inputs))


class SelfAttention(torch.nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.projections = torch.nn.ModuleList(torch.nn.Linear(24, width, bias) for width in (32, 16, 16))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(2, (-1, 8)).transpose(1, 2) for layer in self.projections)
        return attend(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2)


@pytest.mark.parametrize(("bias", "sizes"), [(True, None), (False, ({1: Dim("length")},))])
def test_self_attention_is_two_kernels(bias, sizes):
    model, x = SelfAttention(bias), torch.randn(2, 19, 24)
    compiled = for_cuda(model, [x], dynamic_shapes=sizes)
    assert [re.match("matmul|flash", kernel)[0] for kernel in launches(compiled, [x])] == ["matmul", "flash"]
    assert_interpreted_match(compiled, model, [x])
