"""Seeded random programs against eager. With --exhaustive there are many more."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings

from ..harness.framework import TARGETS
from ..harness.limits import TOSA
from ..harness.matching import assert_matches
from ..models.random_programs import programs

DTYPES = [
    *(torch.float32, torch.int64, torch.bool, torch.float16, torch.bfloat16),
    *(torch.int32, torch.int16, torch.int8, torch.uint8, torch.float64),
]
TESTED = [
    "cpu",
    "reference",
    "tosa",
    "reference_model",
    "vulkan",
    pytest.param("cuda", marks=pytest.mark.cuda),
]


@pytest.mark.parametrize("count", [4, pytest.param(200, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("target", TESTED)
def test_random_programs(target, count):
    # Shrinking a failure takes many minutes.
    phases = [Phase.generate] + [Phase.shrink] * (count > 4)

    # TOSA has no float64, and no empty tensors.
    @given(programs(DTYPES[:-1], least_size=1) if target in TOSA else programs(DTYPES, least_size=0))
    @settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=phases,
    )
    def matches_eager(program):
        compiled = TARGETS[target](program.run, program.inputs, None)
        assert_matches(compiled(*program.inputs), program.run(*program.inputs))

    matches_eager()
