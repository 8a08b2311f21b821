"""Whole models on all engines."""

import copy
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from torch_kiln._cli import roofline

from ..harness.matching import relative_error
from ..models.wide import HELD_OUT, MODELS
from ..models.workloads import WORKLOADS
from .engines import ENGINES, OURS, Call, Subject
from .timing import CALLS_PER_TURN, median_seconds, timed

Row = dict[str, Any]
_LENGTHS = (17, 128, 384)
_SHORTEST_TURN_SECONDS = 0.03


@dataclass(frozen=True)
class Settings:
    models: Sequence[str]
    peers: Sequence[str]
    turns: int
    language_models: Sequence[str]
    weights: Sequence[str]
    llama_cache: Path

    def among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.models]


def _started(subject: Subject, peers: Sequence[str]) -> tuple[dict[str, Call], dict[str, float]]:
    """The engines, and the seconds that each took to its first result."""

    def start(name: str) -> Call:
        call = ENGINES[name](subject)
        call(subject.example)
        return call

    calls, seconds = {}, {}
    # torch.compile's freezing changes the model, so it comes last.
    for name in sorted([OURS, *peers], key=lambda name: name == "torch.compile"):
        try:
            calls[name], seconds[name] = timed(start, name)
        except Exception as error:
            if name == OURS or isinstance(error, ImportError):
                raise
            print(f"{name} fails: {type(error).__name__}: {str(error)[:300]}", file=sys.stderr)
    return calls, seconds


def _race(model: torch.nn.Module, calls: Mapping[str, Call], batch: torch.Tensor, turns: int) -> Row:
    # The counter does not know the CPU's fused attention.
    with (
        FlopCounterMode(display=False) as counter,
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    ):
        model(batch)
    expected = model(batch)
    errors = {name: relative_error(torch.as_tensor(call(batch)), expected) for name, call in calls.items()}
    if not errors[OURS] < 1e-4:
        raise SystemExit(f"the compiled model is wrong, by {errors[OURS]:.1e} of the largest output")
    peak, operations = roofline.multiply_adds()
    racing = {name: functools.partial(call, batch) for name, call in calls.items() if errors[name] < 1e-3}
    each = max(int(_SHORTEST_TURN_SECONDS / timed(racing[OURS])[1]), CALLS_PER_TURN)
    seconds = median_seconds(racing, turns, each)
    rate = operations / median_seconds({"peak": peak}, 1)["peak"]
    return {
        "ms": {name: seconds[name] * 1e3 for name in ENGINES if name in seconds},
        "errors": errors,
        "peak_gflop_per_s": rate / 1e9,
        "share_of_peak": counter.get_total_flops() / seconds[OURS] / rate,
    }


def loaded(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    return MODELS[name].load().requires_grad_(False)


def fixed_size(batch: int, settings: Settings) -> Iterator[Row]:
    for name in settings.among(MODELS if batch == 1 else WORKLOADS):
        model = loaded(name)
        example, other = (torch.cat([MODELS[name].draw_input() for _ in range(batch)]) for _ in range(2))
        calls, seconds = _started(Subject(copy.deepcopy(model), example), settings.peers)
        race = _race(model, calls, other, settings.turns)
        yield {"model": name, **race, "compile_s": seconds, "is_held_out": name in HELD_OUT}


def dynamic_length(settings: Settings) -> Iterator[Row]:
    """One compile serves all lengths."""
    for name in settings.among(WORKLOADS):
        if not (example := WORKLOADS[name].draw_input()).is_floating_point():
            model = loaded(name)
            calls, _ = _started(
                Subject(copy.deepcopy(model), example, is_length_dynamic=True), settings.peers
            )
            for length in _LENGTHS:
                tokens = torch.randint(5, 20000, (1, length))
                yield {"model": f"{name}, {length} tokens", **_race(model, calls, tokens, settings.turns)}
