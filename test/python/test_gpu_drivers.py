"""GPU code stays within what Vulkan and CUDA promise, which lavapipe and ptxas do not enforce."""

import dataclasses
import re

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import torch_kiln
from e2e_testing.harness import spirv
from e2e_testing.harness.cuda_stand_in import assert_interpreted_match, launches
from e2e_testing.harness.matching import assert_matches
from e2e_testing.harness.ptx import assemble
from torch_kiln._runtime import hardware

ROWS = torch.arange(1.0, 25).view(6, 4) / 8
SOME_ROWS = ROWS * torch.tensor([1, -1, -1, 1, 1, -1])[:, None]


def shaders_of(compiled):
    return list(map(spirv.disassembled, spirv.shaders_of(bytes(compiled._main_program().code.binary))))


def having_vulkan_gpu(monkeypatch, **changes):
    gpus = [dataclasses.replace(hardware.vulkan_gpus()[0], **changes)]
    for module in "hardware", "code":
        monkeypatch.setattr(f"torch_kiln._runtime.{module}.vulkan_gpus", lambda: gpus)


def test_each_compiled_shader_is_validated(monkeypatch, tmp_path):
    monkeypatch.setattr("torch_kiln._compiler.backend.iree.with_amended_shaders", lambda module, _: module)
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    with pytest.raises(pytest.fail.Exception, match="spirv-val rejects a shader"):
        torch_kiln.compile(torch.neg, (ROWS,), backend="vulkan")


@pytest.mark.parametrize("target", ["ampere", "rdna3"])
def test_cooperative_matrices_have_vulkans_memory_model(target):
    """In that model a barrier orders only the accesses marked as shared, which spirv-val does not check."""
    x = torch.ones(64, 128).half()
    compiled = torch_kiln.compile(lambda x: x @ x.T, (x,), backend="vulkan", target=target)
    (text,) = (text for text in shaders_of(compiled) if "OpCooperativeMatrixMulAddKHR" in text)
    assert "OpMemoryModel Logical Vulkan" in text
    shared = set(re.findall(r"(%\w+) = OpAccessChain %_ptr_Workgroup", text))
    accesses = re.findall(r"Op(?:CooperativeMatrix)?(?:Load\w* %\w+|Store\w*) (%\w+)(.*)", text)
    marks = {"NonPrivatePointer" in rest for pointer, rest in accesses if pointer in shared}
    semantics = set(re.findall(r"OpControlBarrier %\w+ %\w+ %\w+_(\d+)", text))
    # AcquireRelease, WorkgroupMemory, MakeAvailable and MakeVisible.
    assert (marks, semantics) == ({True}, {str(0x8 | 0x100 | 0x2000 | 0x4000)})


@pytest.mark.parametrize("keeps_subnormals", [False, True])
def test_shaders_ask_to_keep_special_floats(keeps_subnormals, monkeypatch):
    features = frozenset({"float16", "storage16", *["subnormals"] * keeps_subnormals})
    having_vulkan_gpu(monkeypatch, features=features)
    compiled = torch_kiln.compile(lambda x: x.float() / 3, (ROWS.half(),), backend="vulkan")
    (shader,) = shaders_of(compiled)
    modes = ["SignedZeroInfNanPreserve", *["DenormPreserve"] * keeps_subnormals]
    asked = re.findall(r"OpExecutionMode %\w+ (\w+Preserve \d+)", shader)
    assert asked == [f"{mode} {width}" for mode in modes for width in (16, 32)]
    assert ("subnormals" in compiled._main_program().code.target.features) == keeps_subnormals


def test_float_arithmetic_is_not_simplified():
    def model(x):
        return torch.stack([x * 0, x - x, 0 / x, (x + 1e9) - 1e9]), x.expand(16, 3) @ torch.zeros(3, 16)

    x = torch.tensor([torch.nan, torch.inf, 1.0])
    assert_matches(torch_kiln.compile(model, backend="vulkan")(x), model(x))


@pytest.mark.parametrize("dynamic", [None, ({0: Dim("n")},)], ids=["static", "dynamic"])
def test_a_tensor_beyond_the_devices_range_is_refused(dynamic, monkeypatch, tmp_path):
    """The limit is that of the device which runs the model, and holds for intermediate tensors too."""

    def model(x):
        return (product := x[:, None] * x).sum(1), product.amax(0)

    x, path = torch.rand(20), tmp_path / "model.kiln"
    torch_kiln.compile(model, (x,), backend="vulkan", target="baseline", dynamic_shapes=dynamic).save(path)
    having_vulkan_gpu(monkeypatch, buffer_bytes=1600)
    assert_matches(torch_kiln.load(path)(x), model(x))
    having_vulkan_gpu(monkeypatch, buffer_bytes=1599)
    with pytest.raises(torch_kiln.ExecutionError, match="maxStorageBufferRange"):
        torch_kiln.load(path)(x)


@pytest.mark.parametrize(
    ("backend", "target", "most_words"),
    [("cpu", None, 64), ("cuda", None, 64), ("vulkan", "baseline", 32)],
)
def test_many_dynamic_inputs_need_few_constants(backend, target, most_words, tmp_path):
    def model(xs):
        return sum(x[:2, :2, :2] * x.shape[2] for x in xs)

    def draw(least):
        return [torch.randn(least + number % 2, least + number % 3, least + number) for number in range(17)]

    sizes = [{axis: Dim(f"x{number}_{axis}", min=3) for axis in range(3)} for number in range(17)]
    options = {"backend": backend, "target": target, "dynamic_shapes": (sizes,), "keep_ir": tmp_path}
    compiled, xs = torch_kiln.compile(model, (draw(3),), **options), draw(4)
    layouts = next(tmp_path.glob("*forward/*.executable-sources.mlir")).read_text()
    assert max(map(int, re.findall(r"layout<constants = (\d+)", layouts))) <= most_words
    if backend == "cuda":
        assert assemble(compiled) and any("numbers" in kernel for kernel in launches(compiled, [xs]))
    else:
        torch.testing.assert_close(compiled(xs), model(xs), rtol=1e-5, atol=1e-4)


def test_many_numbers_of_every_type_reach_a_kernel():
    def model(x):
        n = x.shape[0]
        for step in range(1, 8):
            x = torch.where(torch.tensor(n > step), x / (n / (step + 0.5)), x.double() * (step / n)).float()
            x = x + (n - 3 * step)
        return x

    compiled = torch_kiln.compile(model, (ROWS,), backend="vulkan", dynamic_shapes=({0: Dim("n")},))
    assert_matches(compiled(ROWS[:4]), model(ROWS[:4]))
    assert any("numbers" in shader for shader in shaders_of(compiled))


def selected(x):
    return x[x[:, 0] > 0]


def expert(x):
    (tokens,) = torch.where(x[:, 0] > 0)
    return torch.zeros(6, 6).index_add(0, tokens, (x[tokens] @ ROWS.T).softmax(1))


def reductions_and_views(x):
    rows = selected(x)
    return rows.mean(0), (rows > 1).any(), rows.T @ rows, rows.T.reshape(-1), F.pad(rows, (0, 0, 1, 1))


def control_flow(x):
    rows = torch.cond(x.sum() > 0, lambda rows: rows * 2, lambda rows: rows + 1, (selected(x),))
    return torch.while_loop(lambda i, _: i < 2, lambda i, rows: (i + 1, rows * 3), (torch.tensor(0), rows))


def scans(x):
    return x[x > 0].sort(), torch.cat([x, selected(x).cumsum(0)]), (x > 0).nonzero()


def leading_rows(x):
    count = (x[:, 0] > 0).sum().item()
    torch._check(count >= 0)
    torch._check(count <= len(x))
    return x[:count], x[:count] > 1, x[:count].sum(0), torch.arange(count)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (leading_rows, "baseline"),
        (reductions_and_views, None),
        *(pytest.param(x, None, marks=pytest.mark.exhaustive) for x in (expert, control_flow, scans)),
    ],
)
def test_an_empty_selection_on_vulkan(model, target):
    compiled = torch_kiln.compile(model, (ROWS,), backend="vulkan", target=target)
    for x in -ROWS, SOME_ROWS:
        assert_matches(compiled(x), model(x))


def half_products(x):
    rows = F.pad(selected(x), (0, 12), value=0.5).half()
    square = rows[:, :, None] * rows[:, None]
    return rows @ torch.ones(16, 40).half(), rows @ rows.T, square @ square, rows.T @ rows


def test_an_empty_selection_launches_no_empty_grid():
    compiled = torch_kiln.compile(half_products, (ROWS,), backend="cuda", target="sm_80")
    assert sum("matmul" in kernel for kernel in launches(compiled, [-ROWS])) == 4


def test_tiles_take_an_empty_selection():
    compiled = torch_kiln.compile(half_products, (ROWS,), backend="vulkan")
    for x in -ROWS, SOME_ROWS:
        assert_matches(compiled(x), half_products(x))


@pytest.mark.parametrize(
    ("target", "version"), [("sm_87", "7.6"), ("sm_89", "8.4"), ("sm_120", "8.7"), ("sm_121", "8.8")]
)
def test_the_ptx_versions_that_decide_the_least_driver(target, version):
    """docs/devices.md lists them."""
    assert f".version {version}" in assemble(
        torch_kiln.compile(torch.neg, (ROWS,), backend="cuda", target=target)
    )


def test_an_index_that_subtracts_may_wrap():
    compiled = torch_kiln.compile(lambda x: F.pad(x, (1, 1, 1, 1)), (ROWS,), backend="vulkan")
    (shader,) = shaders_of(compiled)
    assert re.search(r"OpIAdd %uint %\w+ %uint_4294967295", shader) and "NoUnsignedWrap" not in shader
    assert_matches(compiled(ROWS), F.pad(ROWS, (1, 1, 1, 1)))


def test_a_rounding_to_float16_is_done_in_float32_and_is_exact():
    halves = torch.arange(1 << 15, dtype=torch.int16).view(torch.float16).float()
    middles = torch.cat([(halves[1:] + halves[:-1]) / 2, torch.tensor([65519.99, 65520, 1e38, 1e-30])])
    x = torch.cat([halves, middles, -middles.nextafter(halves[:1]), middles.nextafter(halves[:1] + 1e9)])
    compiled = torch_kiln.compile(lambda x: x.half().float(), (x,), backend="vulkan")
    torch.testing.assert_close(compiled(x), x.half().float(), rtol=0, atol=0, equal_nan=True)
    assert "OpFSub" in shaders_of(compiled)[0]


def test_cuda_pins_no_memory_twice():
    """A file stores equal weights once, and its programs share them."""
    first, second = torch.ones(40, 40), torch.ones(40, 40)

    def model(x):
        return (x @ first.T).relu() @ second.T

    compiled = torch_kiln.compile(model, backend="cuda", target="sm_80")
    assert_interpreted_match(compiled, model, [torch.ones(3, 40)], [torch.ones(5, 40)])


def test_a_shader_with_more_buffers_than_vulkan_promises_says_so(monkeypatch):
    def total(*terms):
        return sum(terms)

    few, many = (torch_kiln.compile(total, (ROWS,) * n, backend="vulkan", target="baseline") for n in (3, 4))
    having_vulkan_gpu(monkeypatch, features=frozenset())
    assert_matches(few(*[ROWS] * 3), ROWS * 3)
    with pytest.raises(torch_kiln.DeviceError, match="needs buffers16"):
        many(*[ROWS] * 4)


def test_bindings_and_grids_fit_any_vulkan_device(tmp_path):
    def model(image, row):
        return F.conv2d(image, torch.ones(16, 16, 1, 1)), ((row @ row.T).relu() @ row).softmax(1) @ row.T

    inputs = torch.empty(1, 16, 2160, 3840), torch.randn(5, 3)
    torch_kiln.compile(model, inputs, backend="vulkan", target="baseline", keep_ir=tmp_path)
    commands = next(tmp_path.glob("*forward/*.stream.mlir")).read_text()
    offsets = {int(x) for x in re.findall(r"(?:ro|wo|rw) %\w+\[%c(\d+)", commands)}
    assert len(offsets) > 1 and not any(offset % 256 for offset in offsets)
    assert max(map(int, re.findall(r"stream.cmd.dispatch \S+\[%c(\d+)", commands))) == 65535
