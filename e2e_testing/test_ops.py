"""Every case on every target. Under pytest-xdist, a crash fails only the case that caused it."""

import pytest

from . import cases  # noqa: F401
from .framework import CASES, TARGETS, run_case


def _parameter(case, target):
    reason = case.fails_on.get(target)
    return pytest.param(
        case, target, id=f"{case.name}-{target}", marks=[pytest.mark.xfail(reason=reason)] * bool(reason)
    )


@pytest.mark.parametrize(
    ("case", "target"), [_parameter(case, target) for case in CASES.values() for target in TARGETS]
)
def test_op(case, target):
    run_case(case, target)
