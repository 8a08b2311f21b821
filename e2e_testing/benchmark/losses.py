"""Where the time goes that kernels take beyond their bounds."""

import collections
import functools
import re
from collections.abc import Iterator

import torch_kiln
from torch_kiln._cli.profile import kernel_times

from ..models.wide import MODELS, TUNED
from .races import Row, Settings, loaded


def losses(settings: Settings) -> Iterator[Row]:
    for name in settings.among(TUNED):
        batch = MODELS[name].draw_input()
        rows = kernel_times(functools.partial(torch_kiln.compile(loaded(name), (batch,)), batch), 5)
        by_kind = collections.Counter[str]()
        for row in rows:
            by_kind[re.sub(r"_[\dD].*", "", row["kernel"])] += row["lost_ms"] or 0
        yield {
            "Model": name,
            "Kernels (ms)": sum(row["ms"] for row in rows),
            "Lost (ms)": by_kind.total(),
            "Most of that in": ", ".join(f"{kind} {lost:.2f}" for kind, lost in by_kind.most_common(3)),
        }
