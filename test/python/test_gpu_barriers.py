"""The check of barriers that every GPU kernel of the tests goes through can fail."""

import re
import zlib

import pytest
import torch
import torch.nn.functional as F

import torch_kiln
from e2e_testing.harness.barriers import barrier_problems

BARRIER = re.compile(r' *"gpu.barrier"\(\).*\n')
FAMILIES = {
    "matmul": lambda x: x @ x.mT,
    "rows": lambda x: x.view(2, -1).softmax(1),
    "transpose": lambda x: x.mT.contiguous(),
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None]),
}


def source_of(name):
    x = torch.randn(2, 128, 64).half()
    compiled = torch_kiln.compile(FAMILIES[name], (x,), backend="cuda", target="sm_80")
    return zlib.decompress(compiled._main_program().code.source).decode()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_missing_barrier_is_found(name):
    source = source_of(name)
    assert not barrier_problems(source)
    without_one = [source[: x.start()] + source[x.end() :] for x in BARRIER.finditer(source)]
    assert any("since the last barrier" in str(barrier_problems(x)) for x in without_one)


def test_a_barrier_that_only_some_threads_reach_is_found():
    source = source_of("rows")
    moved = re.sub(r' *"memref.store".*address_space', lambda x: BARRIER.search(source)[0] + x[0], source)
    assert "only some threads" in str(barrier_problems(moved))
