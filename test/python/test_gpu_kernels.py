"""The smaller GPU kernels. Vulkan runs on whatever device there is, and PTX is interpreted."""

import functools
import re
import zlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torch_kiln
from e2e_testing.harness.cuda_stand_in import assert_interpreted_match
from e2e_testing.harness.kernels import small_integers
from e2e_testing.harness.matching import assert_matches
from e2e_testing.harness.ptx import assemble
from e2e_testing.harness.spirv import disassembled, shaders_of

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


whole_numbers = functools.partial(small_integers, most=2)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int8], ids=str)
def test_few_rows_stream_their_weights(dtype, gpu):
    """With K ragged, a last column that has no neighbours, and matrices that are no weights."""
    tall, ragged = whole_numbers(128, 4227, dtype=dtype), whole_numbers(1100, 9, dtype=dtype)
    multiply = torch._int_mm if dtype == torch.int8 else torch.mm

    def model(x, y):
        return multiply(x[:2, :128], tall) + 1, multiply(x, ragged).relu(), multiply(x[:1], y.T)

    operands = whole_numbers(3, 1100, dtype=dtype), whole_numbers(5, 1100, dtype=dtype)
    assert kernels_of(checked(gpu, model, operands)) == ["matrix_vector"] * 3


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(("dtype", "channels"), [(torch.float32, 22), (torch.float16, 40)], ids=str)
def test_a_depthwise_convolution_runs_within_the_next_one(dtype, channels, gpu):
    shapes = (channels, 8, 1, 1), (channels, 1, 3, 3), (13, channels, 1, 1)
    widening, depthwise, narrowing = (whole_numbers(*shape, dtype=dtype) for shape in shapes)

    def model(x):
        wide = F.conv2d(x, widening).clamp(-2, 2)
        return F.conv2d(F.conv2d(wide, depthwise, None, 2, 1, groups=channels).relu(), narrowing).amax(1)

    calls = [[whole_numbers(batch, 8, 13, 17, dtype=dtype)] for batch in (2, 3)]
    assert "window" in kernels_of(checked(gpu, model, *calls, dynamic_shapes=({0: Dim("n")},)))


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(("dtype", "columns"), [(torch.float32, 45), (torch.float16, 96)], ids=str)
@pytest.mark.parametrize("keeps_sums", [False, True])
def test_a_norm_adds_up_the_parts_of_k(keeps_sums, dtype, columns, gpu):
    weight, norm = whole_numbers(16400, columns, dtype=dtype), nn.LayerNorm(columns, dtype=dtype)

    def model(x, residual):
        sums = x @ weight + residual
        return (norm(sums), sums * 2) if keeps_sums else norm(sums)

    operands = whole_numbers(5, 16400, dtype=dtype), whole_numbers(5, columns, dtype=dtype)
    assert kernels_of(checked(gpu, model, operands))[1] == "add_parts_of_rows"


@pytest.mark.parametrize("gpu", GPUS)
def test_a_reduction_with_few_results_is_one_kernel(gpu):
    def model(x):
        return x.amax((0, 2)), x.sum(0, dtype=torch.int32), x.float().sum((0, 2))

    assert kernels_of(checked(gpu, model, [whole_numbers(131, 3, 7, dtype=torch.int32)])) == ["reduce"] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_shaders_read_and_write_16_bytes_at_once(dtype):
    def model(x):
        return x[:1] @ x.T, x.softmax(1)

    compiled = checked("vulkan", model, [whole_numbers(5, 2048, dtype=dtype)])
    shaders = [disassembled(x) for x in shaders_of(bytes(compiled._main_program().code.binary))]
    assert all("OpLoad %v4uint" in text for text in shaders)
    assert any("OpCompositeConstruct %v4uint" in text for text in shaders)
