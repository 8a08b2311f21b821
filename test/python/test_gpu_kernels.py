"""Scatters, transposes and int4 weights. Vulkan runs on whatever device there is, and PTX is interpreted."""

import re
import zlib

import pytest
import torch
from torch.export import Dim

import torch_kiln
from e2e_testing.harness.cuda_stand_in import assert_interpreted_match
from e2e_testing.harness.matching import assert_matches
from e2e_testing.harness.ptx import assemble

GPUS = ["vulkan", "ptx", pytest.param("cuda", marks=pytest.mark.cuda)]


def checked(gpu, model, *calls, **options):
    where = {"backend": "cuda", "target": "sm_80"} if gpu == "ptx" else {"backend": gpu}
    compiled = torch_kiln.compile(model, tuple(calls[0]), **where, **options)
    if gpu == "ptx":
        assemble(compiled)
        assert_interpreted_match(compiled, model, *calls)
    else:
        assert_matches([compiled(*x) for x in calls], [model(*x) for x in calls])
    return compiled


def kernels_of(compiled):
    source = zlib.decompress(compiled._main_program().code.source).decode()
    return re.findall(r"entry_points = \[@([a-z_]+?)_[\dfm]", source)


def scatters(table, index, rows):
    return (
        table.index_copy(0, index, rows),
        table.bool().index_copy(0, index, rows > 0),
        table.int().index_add(0, index, rows.int()),
        table.long().index_add(0, index, rows.long()),
        table.index_add(0, index, rows),
    )


def draw_updates(count):
    """Many meet at one row, and some rows get none."""
    return torch.ones(40, 3), torch.randint(30, (count,)), torch.randint(-9, 9, (count, 3)).float()


@pytest.mark.parametrize("gpu", GPUS)
def test_each_update_of_a_scatter_has_a_thread(gpu):
    sizes = (None, {0: Dim("n")}, {0: Dim("n")})
    kernels = kernels_of(checked(gpu, scatters, draw_updates(500), draw_updates(2), dynamic_shapes=sizes))
    assert (kernels.count("scatter"), kernels.count("scatter_add")) == (2, 1 if gpu == "vulkan" else 3)


def test_deterministic_algorithms_add_floats_in_order():
    torch.use_deterministic_algorithms(True)
    try:
        compiled = torch_kiln.compile(scatters, draw_updates(500), backend="cuda", target="sm_80")
    finally:
        torch.use_deterministic_algorithms(False)
    assert kernels_of(compiled).count("scatter_add") == 2


def transposes(x):
    return (
        x.permute(0, 2, 1).contiguous(),
        x.permute(2, 1, 0).reshape(-1),
        torch.cat([x.mT, x.mT], 1),
    )


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(torch.float32, None), (torch.bfloat16, ({1: Dim("m"), 2: Dim("n")},)), (torch.bool, None)],
    ids=["float32", "bfloat16", "bool"],
)
def test_transposes_go_through_shared_memory(dtype, sizes, gpu):
    shapes = [(17, 45, 70), *[(17, 2, 33)] * bool(sizes)]
    calls = [[torch.randn(shape).relu().to(dtype)] for shape in shapes]
    assert set(kernels_of(checked(gpu, transposes, *calls, dynamic_shapes=sizes))) == {"transpose"}


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(("lowest", "rows", "group"), [(-8, 1, 32), (0, 37, 6)])
def test_int4_weights_take_half_a_byte(lowest, rows, group, gpu):
    levels = torch.randint(lowest, lowest + 16, (150, 384), dtype=torch.int8)
    scales = torch.rand(150, 384 // group, 1) / 64

    def model(x):
        return x @ (levels.view(150, -1, group) * scales).view(150, 384).T

    weights = checked(gpu, model, [torch.randn(rows, 384)])._main_program().code.parameters.values()
    assert sum(x.nbytes for x in weights) == levels.nbytes // 2 + scales.nbytes
