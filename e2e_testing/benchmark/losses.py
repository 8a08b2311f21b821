"""Where the time goes that kernels take beyond their bounds."""

import collections
import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import torch_kiln
from torch_kiln._cli.profile import kernel_times

from ..models.architectures import ARCHITECTURES, Inputs, assert_outputs_match, enlarged
from ..models.wide import MODELS, TUNED
from .races import Row, Settings, loaded


def _by_kind(rows: list[Row]) -> collections.Counter[str]:
    lost = collections.Counter[str]()
    for row in rows:
        lost[re.sub(r"_[\dD].*", "", row["kernel"])] += row["lost_ms"] or 0
    return lost


def _summary(name: str, rows: list[Row]) -> Row:
    lost = _by_kind(rows)
    return {
        "Model": name,
        "Kernels (ms)": sum(row["ms"] for row in rows),
        "Lost (ms)": lost.total(),
        "Most of that in": ", ".join(f"{kind} {ms:.2f}" for kind, ms in lost.most_common(3)),
    }


def losses(settings: Settings) -> Iterator[Row]:
    for name in settings.among(TUNED):
        batch = MODELS[name].draw_input()
        yield _summary(
            name, kernel_times(functools.partial(torch_kiln.compile(loaded(name), (batch,)), batch), 5)
        )


def _profiled(name: str) -> list[Row]:
    model, inputs = enlarged(name)

    def call(inputs: Inputs) -> Any:
        return model(**inputs)

    fast = torch_kiln.compile(call, (inputs,))
    assert_outputs_match(fast, call, inputs)
    return kernel_times(functools.partial(fast, inputs), 10)


def architecture_losses(settings: Settings) -> Iterator[Row]:
    everything = []
    for name in ARCHITECTURES:
        # docs/support.md lists those that are refused.
        with contextlib.suppress(torch_kiln.CaptureError):
            everything += (rows := _profiled(name))
            yield _summary(name, rows)
    yield _summary("All", everything)
