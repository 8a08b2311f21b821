"""Every case on every target. Under pytest-xdist, a crash fails only the case that caused it."""

import dataclasses
import re
import zlib

import pytest

from torch_kiln import LoweringError
from torch_kiln._compiler.backend.targets import CPUS

from .. import cases  # noqa: F401
from ..harness.cuda_stand_in import assert_interpreted_match
from ..harness.framework import CASES, TARGETS, compile_case, inputs_of, on, run_case
from ..harness.limits import limit_of
from ..harness.ptx import assemble

# Without --exhaustive, one case in so many runs on these targets.
SAMPLED = {
    **{"cpu": 4, "reference": 8, "reference_model": 8, "tosa": 32, "ptx": 48, "tosa_ptx": 96},
    **{"vulkan": 24, "vulkan_baseline": 64, "tosa_vulkan": 96, "stablehlo": 8},
}


def _parameter(case, target):
    marks = [
        pytest.mark.cuda if target.endswith("cuda") else pytest.mark.sampled(SAMPLED[target], group=target)
    ]
    if limit := limit_of(case.name, target):
        marks.append(pytest.mark.xfail(reason=limit[0], raises=limit[1]))
    return pytest.param(case, target, id=f"{case.name}-{target}", marks=marks)


@pytest.mark.parametrize(
    ("case", "target"), [_parameter(case, target) for case in CASES.values() for target in TARGETS]
)
def test_op(case, target):
    try:
        run_case(case, target)
    except LoweringError as error:
        # The documented rule for dtypes that a device lacks.
        if target == "vulkan_baseline" and (lacking := re.search(r"- (.*) for this target", str(error))):
            pytest.xfail(f"the device has no {lacking[1]}")
        raise


@pytest.mark.parametrize(
    ("case", "target"),
    [_parameter(case, target) for case in CASES.values() for target in ("ptx", "tosa_ptx")],
)
def test_op_as_interpreted_ptx(case, target):
    model, compiled = compile_case(case, on("cuda", "tosa" if target == "tosa_ptx" else "linalg", "sm_80"))
    assemble(compiled)
    assert_interpreted_match(compiled, model, *inputs_of(case))


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("depth_first_")])
def test_depth_first_fusion_gives_one_kernel(name):
    _, compiled = compile_case(CASES[name], on("cpu", target="x86-64-v3"))
    assert b"@depth_first_" in zlib.decompress(compiled._main_program().code.source)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("like", ["x86-64-v4", "x86-64-v3", "aarch64"])
@pytest.mark.parametrize(
    "name",
    [
        "linear_257x9x67",
        "linear_large_weights",
        "bmm_dynamic",
        "block_depthwise",
        "depth_first_strided",
        "winograd_side_4_ragged",
        "rows_long",
        "attention_in_blocks",
    ],
)
def test_tiles_for_other_vector_registers(name, like, monkeypatch):
    """LLVM splits or joins the vectors, so these tiles run on any CPU."""
    for own, cpu in CPUS.items():
        monkeypatch.setitem(CPUS, own, dataclasses.replace(CPUS[like], features=cpu.features))
    run_case(CASES[name], "cpu")
