"""Matmul and convolution by tiles. Vulkan runs on whatever device there is, and PTX is interpreted."""

import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import torch_kiln
from e2e_testing.harness.cuda_stand_in import assert_interpreted_match, bytes_read
from e2e_testing.harness.kernels import small_integers
from e2e_testing.harness.matching import assert_matches
from e2e_testing.harness.ptx import assemble, usage_of
from e2e_testing.harness.tiles import TILES, forcing

GPUS = ["vulkan", pytest.param("cuda", marks=pytest.mark.cuda)]


def kernels_in(folder):
    return re.findall(r'sym_name = "(\w+)_\d+"', next(folder.glob("*kernels.mlir")).read_text())


def products(x, y, image, filters):
    """With ragged rows, columns and K, operands along K and across it, and a border."""
    if x.dtype == torch.int8:
        return torch._int_mm(x, y.T) + 1, torch._int_mm(x.T, x)
    return x @ y.T + 1, x.T @ x, F.pad(F.conv2d(image, filters, stride=2).relu(), (1, 2, 0, 1), value=5)


def operands_of(dtype):
    shapes = (37, 304), (133, 304), (2, 5, 9, 11), (12, 5, 3, 3)
    return [small_integers(*shape, dtype=dtype) for shape in shapes]


@pytest.mark.sampled(12)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int8], ids=str)
@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("tile", TILES)
def test_each_tile_as_ptx(tile, parts, dtype):
    with forcing(tile, parts):
        compiled = torch_kiln.compile(products, operands_of(dtype), backend="cuda", target="sm_80")
    assert ".entry matmul" in assemble(compiled)
    assert_interpreted_match(compiled, products, operands_of(dtype))


@pytest.mark.parametrize("backend", GPUS)
@pytest.mark.parametrize(
    ("dtype", "parts"), [(torch.float32, 1), (torch.float16, 3), (torch.int8, 2)], ids=str
)
def test_tiles_on_a_device(dtype, parts, backend):
    with forcing(0, parts):
        compiled = torch_kiln.compile(products, operands := operands_of(dtype), backend=backend)
    torch.testing.assert_close(compiled(*operands), products(*operands), rtol=0, atol=0)


def test_tiles_for_a_gpu_without_tensor_cores():
    compiled = torch_kiln.compile(products, operands_of(torch.float16), backend="cuda", target="sm_61")
    assert not re.search(r"mma\.|cp\.async", assemble(compiled))
    assert_interpreted_match(compiled, products, operands_of(torch.float16))


@pytest.mark.parametrize(
    ("instruction", "problem"),
    [(rb"bar\.sync\s+0;", "shared memory"), (rb"cp\.async\.wait_group\s+\d;", "no value yet")],
)
def test_the_interpreter_finds_a_missing_wait(instruction, problem):
    operands = operands_of(torch.float32)
    compiled = torch_kiln.compile(products, operands, backend="cuda", target="sm_80")
    code = compiled._main_program().code
    code.binary = re.sub(instruction, lambda found: b" " * len(found[0]), bytes(code.binary))
    with pytest.raises(AssertionError, match=problem):
        assert_interpreted_match(compiled, products, operands)


@pytest.mark.parametrize(("tile", "is_in_table"), [(TILES[-1], True), (TILES[-1] + 1, False)])
def test_the_tests_know_every_tile(tile, is_in_table, tmp_path):
    with forcing(tile, 1):
        torch_kiln.compile(torch.mm, (torch.ones(64, 64),) * 2, backend="cuda", keep_ir=tmp_path)
    assert any(name.startswith("matmul") for name in kernels_in(tmp_path)) == is_in_table


@pytest.mark.parametrize("backend", GPUS)
def test_a_dynamic_k_is_split_at_any_length(backend):
    def model(x):
        return x.T @ x

    compiled = torch_kiln.compile(
        model, (small_integers(9, 12),), backend=backend, dynamic_shapes=({0: Dim("k")},)
    )
    for x in small_integers(2, 12), small_integers(2049, 12), small_integers(1_200_001, 12):
        assert torch.equal(compiled(x), model(x))


def test_tiles_fit_the_least_device(tmp_path):
    x = small_integers(200, 300)
    compiled = torch_kiln.compile(
        lambda x: x @ x.T, (x,), backend="vulkan", target="baseline", keep_ir=tmp_path
    )
    text = next(tmp_path.glob("*kernels.mlir")).read_text()
    (words,) = set(re.findall(r"memref<(\d+)xi32, #gpu.address_space", text))
    assert int(words) * 4 <= 16384 and max(map(int, re.findall(r"workgroup_size = \[(\d+)", text))) <= 128
    assert_matches(compiled(x), x @ x.T)


@pytest.mark.parametrize(
    ("dtype", "instruction"),
    [
        (torch.float16, "f32.f16.f16.f32"),
        (torch.bfloat16, "f32.bf16.bf16.f32"),
        (torch.int8, "s32.s8.s8.s32"),
    ],
)
def test_narrow_products_use_tensor_cores_and_asynchronous_copies(dtype, instruction):
    def model(x, y):
        return torch._int_mm(x, y.T) if dtype == torch.int8 else x @ y.T

    operands = small_integers(50, 96, dtype=dtype), small_integers(72, 96, dtype=dtype)
    ptx = assemble(torch_kiln.compile(model, operands, backend="cuda", target="sm_80"))
    assert instruction in ptx and "cp.async.cg" in ptx


@pytest.mark.skipif(not shutil.which("ptxas"), reason="tools/setup fetches ptxas on x86-64")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_large_kernels_spill_no_registers(dtype):
    def model(x):
        heads = x.view(1, 16, 2048, 128)
        return x @ x.T, x.softmax(1), F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    compiled = torch_kiln.compile(
        model, (torch.empty(2048, 2048, dtype=dtype),), backend="cuda", target="sm_80"
    )
    usages = usage_of(compiled)
    assert len(usages) == 4 and not any(usage.spilled_bytes for usage in usages.values()), usages


def test_a_large_float32_matmul_does_32_operations_for_each_byte():
    x = torch.zeros(2048, 256)
    compiled = torch_kiln.compile(lambda x: x @ x.T, (x,), backend="cuda", target="sm_80")
    assert x.nbytes <= sum(bytes_read(compiled, [x])) <= 2 * 2048 * 2048 * 256 / 32
