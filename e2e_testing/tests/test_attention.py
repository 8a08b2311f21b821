"""Seeded attention of odd shapes and spellings. The CPU joins most into one kernel."""

import random
import zlib

import pytest
import torch
import torch.nn.functional as F

import torch_kiln

from ..harness.matching import assert_matches

SPELLINGS = [
    F.scaled_dot_product_attention,
    lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    lambda q, k, v: F.scaled_dot_product_attention(q, k, v, q[:, :1, :, :1] + k[:, :1, None, :, 0] > 1),
    lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], enable_gqa=True),
    lambda q, k, v: ((q @ k.mT / 4).tanh().softmax(-1) @ v).transpose(1, 2).flatten(2) + 1,
    lambda q, k, v: (q @ k.mT / 8).log_softmax(-1) @ v / k.size(2),
    lambda q, k, v: F.normalize(q @ k.mT, dim=-1) @ v,
    lambda q, k, v: (q @ k.mT / 4).softmax(-2) @ v,
    lambda q, k, v: ((scores := q @ k.mT / 4).softmax(-1) @ v, scores),
    lambda q, k, v: ((weights := (q @ k.mT / 4).softmax(-1)) @ v, weights),
    lambda q, k, v: (q @ k.mT / 4).transpose(0, 1).softmax(-1) @ v.transpose(0, 1),
    lambda q, k, v: (k @ k.mT / 8).softmax(-1).mT @ v,
]


def _inputs(batch, heads, queries, keys, depth, width):
    sizes = [(queries, depth), (keys, depth), (keys, width)]
    return tuple(torch.randn(batch, heads, *size) for size in sizes)


def _kernels(compiled):
    return zlib.decompress(compiled._main_program().code.source)


@pytest.mark.parametrize(
    "seed", [pytest.param(x, marks=[pytest.mark.exhaustive] * (x > 1)) for x in range(12)]
)
def test_fixed_sizes(seed):
    torch.manual_seed(seed)
    choices = [1, 2, 3], [1, 2, 5], [1, 7, 24, 49, 53, 101], [8, 17, 64, 77, 200], [4, 19, 32], [3, 16, 40]
    draw = random.Random(seed)
    inputs = [_inputs(*map(draw.choice, choices)) for _ in SPELLINGS]

    def model(inputs):
        return [spelling(*x) for spelling, x in zip(SPELLINGS, inputs, strict=True)]

    compiled = torch_kiln.compile(model, (inputs,))
    assert_matches(compiled(inputs), model(inputs))


def test_dynamic_sizes():
    def model(x):
        return [spelling(*x.split([8, 8, 20], -1)) for spelling in SPELLINGS]

    sizes = {0: torch.export.Dim("batch"), 2: torch.export.Dim("length")}
    compiled = torch_kiln.compile(model, (torch.randn(2, 3, 9, 36),), dynamic_shapes=(sizes,))
    assert b"@attention_" in _kernels(compiled)
    for length in [*range(2, 27), 49, 95, 130]:
        x = torch.randn(2 + length % 2, 3, length, 36)
        assert_matches(compiled(x), model(x))


@pytest.mark.parametrize("sizes", [None, {2: torch.export.Dim("length")}], ids=["fixed", "dynamic"])
def test_scores_of_spelled_out_attention_are_never_whole_in_memory(sizes):
    def model(x):
        q, k, v = x.chunk(3, -1)
        return (q @ k.mT / 3).softmax(-1) @ v

    x = torch.randn(1, 2, 3001, 24)
    compiled = torch_kiln.compile(model, (x,), dynamic_shapes=(sizes,))
    assert_matches(compiled(x), model(x))
    assert b"@attention_" in _kernels(compiled) and b"@row_reduction_" not in _kernels(compiled)
    if sizes:
        x = torch.randn(1, 2, 9001, 24)
        assert_matches(compiled(x), model(x))
        with pytest.raises(torch_kiln.KilnError, match="at most 81920 positions"):
            compiled(torch.randn(1, 2, 81921, 24))
