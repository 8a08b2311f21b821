"""Every case on every target. Under pytest-xdist, a crash fails only the case that caused it."""

import zlib

import pytest

from . import cases  # noqa: F401
from .framework import CASES, TARGETS, run_case
from .tosa_limits import limit_of


def _parameter(case, target):
    marks = []
    if limit := limit_of(case.name, target):
        marks.append(pytest.mark.xfail(reason=limit[0], raises=limit[1]))
    if target == "tosa" and zlib.crc32(case.name.encode()) % 8:
        marks.append(pytest.mark.exhaustive)
    return pytest.param(case, target, id=f"{case.name}-{target}", marks=marks)


@pytest.mark.parametrize(
    ("case", "target"), [_parameter(case, target) for case in CASES.values() for target in TARGETS]
)
def test_op(case, target):
    run_case(case, target)


@pytest.mark.parametrize("registers", [(512, 32), (128, 32)], ids=["avx512", "neon"])
@pytest.mark.parametrize(
    "name", ["linear_257x9x67", "linear_large_weights", "bmm_dynamic", "block_depthwise"]
)
def test_tiles_for_other_vector_registers(name, registers, monkeypatch):
    """LLVM splits or joins the vectors, so these tiles run on any CPU."""
    monkeypatch.setattr("torch_kiln._cpu._vector_registers", lambda: registers)
    run_case(CASES[name], "cpu")
