"""Targets, drivers and the rules for dtypes. Vulkan runs on whatever device there is."""

import contextlib
import gc
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import torch_kiln
from e2e_testing.harness.gpu_copies import copied_bytes
from e2e_testing.harness.matching import assert_matches
from e2e_testing.harness.ptx import assemble
from torch_kiln._runtime import hardware
from torch_kiln._runtime.devices import Device


def target_of(compiled):
    return compiled._main_program().code.target


def for_cuda(function, *args, **options):
    return torch_kiln.compile(function, args, backend="cuda", **options)


def having_gpu(monkeypatch, capability):
    monkeypatch.setattr(hardware, "cuda_gpus", lambda: [hardware.CudaGpu("test GPU", capability)])


def run_python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("asked", "compiled"),
    [("sm_75", "sm_61"), ("sm_86", "sm_86"), ("sm_90a", "sm_89"), ("hopper", "sm_89"), ("sm_130", "sm_121")],
)
def test_cuda_gets_the_nearest_target_that_runs(asked, compiled):
    ptx = assemble(for_cuda(torch.sin, torch.ones(3), target=asked))
    assert f".target {compiled}" in ptx


def test_cuda_target_is_detected_or_sm_80(monkeypatch):
    having_gpu(monkeypatch, 100)
    assert target_of(for_cuda(torch.neg, torch.ones(3))).name == "sm_89"

    def none():
        raise torch_kiln.DeviceError("none")

    monkeypatch.setattr(hardware, "cuda_gpus", none)
    assert target_of(for_cuda(torch.neg, torch.ones(3))).name == "sm_80"


def test_code_for_a_newer_gpu_is_refused(monkeypatch):
    having_gpu(monkeypatch, 75)
    with pytest.raises(torch_kiln.DeviceError, match="compiled for sm_86, but the test GPU is sm_75"):
        for_cuda(torch.neg, torch.ones(3), target="sm_86")(torch.ones(3))


@pytest.mark.parametrize(
    ("backend", "target"), [("cuda", "sm_50"), ("cuda", "rdna3"), ("vulkan", "sm_80"), ("cpu", "z80")]
)
def test_unknown_target(backend, target):
    with pytest.raises(torch_kiln.ArgumentError, match=target):
        torch_kiln.compile(torch.neg, backend=backend, target=target)


def test_missing_drivers_show_at_the_first_call(tmp_path):
    for backend in ("cuda", "vulkan"):
        torch_kiln.compile(torch.neg, (torch.ones(3),), backend=backend).save(tmp_path / f"{backend}.kiln")
    code = f"""
import numpy, torch_kiln
for backend in ("cuda", "vulkan"):
    loaded = torch_kiln.load({str(tmp_path)!r} + f"/{{backend}}.kiln")
    try:
        loaded(numpy.ones(3, "f4"))
    except torch_kiln.DeviceError as error:
        print(str(error).splitlines()[0])
"""
    none = str(tmp_path / "none.json")
    done = run_python(code, CUDA_VISIBLE_DEVICES="", VK_ICD_FILENAMES=none, VK_DRIVER_FILES=none)
    cuda, vulkan = done.stdout.splitlines()
    assert "install NVIDIA's driver" in cuda and "mesa-vulkan-drivers" in vulkan


def test_saved_vulkan_model_runs_without_torch_and_exits_quietly(tmp_path):
    model, x = torch.nn.Linear(4, 3), torch.randn(2, 4)
    torch_kiln.compile(model, (x,), backend="vulkan", target="ampere").save(tmp_path / "model.kiln")
    np.save(tmp_path / "x.npy", x.numpy())
    done = run_python(f"""
import os, sys, numpy, torch_kiln
sys.modules["torch"] = None
os.chdir({str(tmp_path)!r})
model = torch_kiln.load("model.kiln")
numpy.save("y.npy", model(numpy.load("x.npy")))
""")
    assert (done.returncode, done.stdout) == (0, "") and "leak" not in done.stderr
    assert_matches(torch.from_numpy(np.load(tmp_path / "y.npy")), model(x).detach())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(128, 256), (2, 50, 100), (1, 197, 768)])
def test_half_precision_matmul_reaches_tensor_cores(shape, dtype):
    layer = torch.nn.Linear(shape[-1], 72, dtype=dtype)
    assert "mma.sync" in assemble(for_cuda(layer, torch.ones(shape, dtype=dtype), target="sm_80"))


def test_half_precision_matmul_of_dynamic_size_reaches_tensor_cores():
    layer, x = torch.nn.Linear(64, 64).half(), torch.ones(2, 5, 64).half()
    dynamic = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length")},)
    assert "mma.sync" in assemble(for_cuda(layer, x, target="sm_80", dynamic_shapes=dynamic))


@pytest.mark.parametrize("backend", ["vulkan", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [64, 50])
def test_half_precision_matmul_sums_in_float32(rows, dtype, backend):
    """Each sum passes the largest float16 and comes back, which only float32 does exactly."""
    x, y = torch.randint(4, 12, (rows, 4096)), torch.randint(4, 12, (4096, 96))
    x = torch.cat([x, -x, torch.randint(-2, 3, (rows, 8))], 1)
    y = torch.cat([y, y, torch.randint(-2, 3, (8, 96))])
    result = torch_kiln.compile(torch.mm, backend=backend)(x.to(dtype), y.to(dtype))
    assert torch.equal(result, (x @ y).to(dtype))


@pytest.mark.parametrize("target", ["ampere", "rdna3"])
def test_half_precision_matmul_uses_cooperative_matrices(target):
    layer, x = torch.nn.Linear(100, 72).half(), torch.ones(50, 100).half()
    compiled = torch_kiln.compile(layer, (x,), backend="vulkan", target=target)
    assert "cooperative_matrix" in target_of(compiled).features


def test_float32_matmul_keeps_its_precision_and_its_weights_run_along_k():
    weight = torch.ones(256, 128)
    compiled = for_cuda(lambda x: x @ weight, torch.ones(128, 256), target="sm_80")
    assert "mma." not in assemble(compiled)
    assert [x.shape for x in compiled._main_program().code.parameters.values()] == [(128, 256)]


@pytest.mark.parametrize(
    ("function", "dtype", "problem"),
    [
        (lambda x: x * 3, torch.float64, "float64"),
        (lambda x: x.double().sum().float(), torch.float32, "float64"),
        (lambda x: x + 1, torch.float16, "float16"),
        (lambda x: x + 1, torch.uint8, "int8"),
        (lambda x: x // (x + 1), torch.int64, "int64 division"),
    ],
)
def test_what_a_vulkan_device_lacks_is_refused(function, dtype, problem):
    with pytest.raises(torch_kiln.LoweringError, match=rf"(?s){problem} for this target.*test_gpus\.py"):
        torch_kiln.compile(function, (torch.ones(3, dtype=dtype),), backend="vulkan", target="baseline")


def test_int64_and_bool_are_exact_on_a_device_without_them():
    def model(x, mask):
        return torch.where(mask, x * 3 + 2**40, x.sum()), (x > 2**33) ^ mask

    x, mask = torch.tensor([2**33 + 1, -(2**50), 7, 2**31, -1]), torch.tensor([1, 1, 0, 1, 0]).bool()
    assert_matches(torch_kiln.compile(model, backend="vulkan", target="baseline")(x, mask), model(x, mask))


def test_vulkan_code_needs_only_the_features_that_it_uses():
    def features(dtype):
        x = torch.ones(3, dtype=dtype)
        return target_of(torch_kiln.compile(torch.neg, (x,), backend="vulkan", target="rdna2")).features

    assert features(torch.float32) == () and features(torch.float64) == ("float64",)


@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
def test_tied_weights_are_stored_once(backend):
    table = torch.nn.Embedding(203, 32)

    def model(ids):
        return table(ids) @ table.weight.T

    ids = torch.tensor([0, 202, 190, 17, 101])
    compiled = torch_kiln.compile(model, (ids,), backend=backend)
    assert len(compiled._main_program().code.parameters) == 1
    assert_matches(compiled(ids), model(ids).detach())


def test_weights_go_to_the_device_once():
    layer, x = torch.nn.Linear(4, 3), torch.randn(2, 4)
    compiled = torch_kiln.compile(layer, (x,), backend="vulkan")
    first = compiled(x)
    for weight in compiled._main_program().code.parameters.values():
        weight[...] = 0
    assert_matches(compiled(x), first)


def test_long_chain_fits_the_buffers_of_a_cuda_kernel():
    assert assemble(for_cuda(lambda *xs: sum(xs), *torch.ones(40, 3), target="sm_80")).count(".entry") > 1


def test_cuda_named_in_the_model_or_as_the_default_is_traced_on_the_host():
    def model(x):
        return torch.ops.aten.to.device(x, torch.device("cuda:0"), torch.float64) + torch.arange(3)

    x = torch.ones(3)
    with torch.device("cuda"):
        compiled = torch_kiln.compile(model, (x,), backend="reference")
    assert_matches(compiled(x), torch.tensor([1.0, 2, 3], dtype=torch.float64))


@pytest.mark.parametrize("dynamic", [None, ({0: torch.export.Dim("n")},)])
def test_tensor_too_large_for_a_shader_is_refused(dynamic):
    def model(x):
        # With one user, the product would be fused and never stored.
        return (product := x[:, None] * x).sum(1), product.amax(0)

    x = torch.ones(70000)
    with pytest.raises(torch_kiln.ExecutionError, match="too large for Vulkan"):
        torch_kiln.compile(model, (x,), backend="vulkan", dynamic_shapes=dynamic)(x)


class Tally(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.totals = torch.nn.Buffer(torch.zeros(500, dtype=torch.complex64))
        self.seen = torch.nn.Buffer(torch.zeros(500, dtype=torch.bool))
        self.calls = torch.nn.Buffer(torch.zeros(500, dtype=torch.int64))

    def forward(self, index):
        self.totals.add_(self.seen[index].sum() + 1j)
        self.seen[index] = True
        self.calls.add_(1)
        return self.totals[0].real + self.calls[0]


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "vulkan", "target": "baseline"},
        {
            "backend": "vulkan",
            "output_type": "tosa",
            "tosa_target": torch_kiln.TosaTarget(version="1.0", allow_narrowing=True),
        },
        pytest.param({"backend": "cuda"}, marks=pytest.mark.cuda),
    ],
)
def test_the_state_of_a_loaded_model_stays_on_the_device(options, tmp_path, monkeypatch):
    eager, path = Tally(), tmp_path / "model.kiln"
    torch_kiln.compile(Tally(), (torch.tensor([1, 2]),), **options).save(path)
    loaded = torch_kiln.load(path)

    def call(model, *index):
        assert_matches(model(torch.tensor(index)), eager(torch.tensor(index)))

    call(loaded, 1, 2)
    moved = copied_bytes(monkeypatch)
    call(loaded, 2, 3)
    with pytest.raises(torch_kiln.ExecutionError, match="index out of range"):
        loaded(torch.tensor([4, 500]))
    call(loaded, 3, 4)
    assert 0 < max(moved) < 500
    loaded.save(path)
    call(torch_kiln.load(path), 1, 4)


def test_a_dropped_model_is_freed_with_its_device_in_use(tmp_path, monkeypatch):
    """CUDA frees memory in the thread's current context, and IREE sets none."""
    torch_kiln.compile(Tally(), (torch.tensor([1, 2]),), backend="vulkan").save(tmp_path / "model.kiln")
    loaded = torch_kiln.load(tmp_path / "model.kiln")
    loaded(torch.tensor([1, 2]))
    program = loaded._main_program()
    (session,) = program.code._sessions.values()
    owned = [session.context, *(x._held.operand for x in program.residents)]
    released = set()

    @contextlib.contextmanager
    def in_use(_):
        before = list(map(sys.getrefcount, owned))
        yield
        released.update(n for n, count in enumerate(map(sys.getrefcount, owned)) if count < before[n])

    monkeypatch.setattr(Device, "in_use", in_use)
    del loaded, program, session
    gc.collect()
    assert released == {0, 1, 2, 3}
