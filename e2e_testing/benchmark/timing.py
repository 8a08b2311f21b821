"""Clocks for a shared machine."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

CALLS_PER_TURN = 3
# Long enough for the last engine's spinning threads to go to sleep.
_PAUSE_SECONDS = 0.06


def timed(action: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return action(*args), time.perf_counter() - start


def median_seconds(
    calls: Mapping[str, Callable[[], Any]], turns: int, each: int = CALLS_PER_TURN
) -> dict[str, float]:
    """The calls take turns, so that all see the same load on the machine. One warms up in each turn."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            time.sleep(_PAUSE_SECONDS)
            call()
            samples[name] += [timed(call)[1] for _ in range(each)]
    return {name: statistics.median(times) for name, times in samples.items()}
