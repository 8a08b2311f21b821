"""Times eager PyTorch and torch-kiln, interleaved in one run.

python -m e2e_testing.benchmark [model ...]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

import torch_kiln

from .framework import relative_error
from .workloads import WORKLOADS

CALLS_PER_TURN = 3
# Long enough for the other engine's spinning threads to go to sleep.
PAUSE_SECONDS = 0.03
COLUMNS = ["Model", "Eager (ms)", "torch-kiln (ms)", "Speed-up", "Error", "To linalg (s)", "Compile (s)"]


def timed(action: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return action(*args, **kwargs), time.perf_counter() - start


def median_seconds(
    engines: Mapping[str, Callable[..., Any]], batch: torch.Tensor, turns: int
) -> dict[str, float]:
    """The engines take turns, so that all see the same load on the machine."""
    samples: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(turns):
        for name, engine in engines.items():
            time.sleep(PAUSE_SECONDS)
            engine(batch)
            samples[name] += [timed(engine, batch)[1] for _ in range(CALLS_PER_TURN)]
    return {name: statistics.median(times) for name, times in samples.items()}


@torch.inference_mode()
def measure(
    model: torch.nn.Module, compiled: Callable[..., Any], batch: torch.Tensor, turns: int
) -> list[str]:
    error = relative_error(compiled(batch), model(batch))
    if not error < 1e-4:
        raise SystemExit(f"the compiled model is wrong, by {error:.1e} of the largest output")
    eager, kiln = median_seconds({"eager": model, "kiln": compiled}, batch, turns).values()
    return [f"{eager * 1e3:.1f}", f"{kiln * 1e3:.1f}", f"{eager / kiln:.2f}", f"{error:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Times eager PyTorch and torch-kiln, interleaved.")
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument(
        "--turns", type=int, default=8, help=f"of {CALLS_PER_TURN} timed calls for each engine"
    )
    options = parser.parse_args()
    if unknown := set(options.models) - set(WORKLOADS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    transformers.logging.disable_progress_bar()

    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")
    for name in options.models or WORKLOADS:
        torch.manual_seed(0)
        model, draw = WORKLOADS[name].load(), WORKLOADS[name].draw_input
        _, lowering = timed(torch_kiln.lower, model, (draw(),), output_type="linalg")
        compiled, compiling = timed(torch_kiln.compile, model, (draw(),))
        row = [name, *measure(model, compiled, draw(), options.turns), f"{lowering:.1f}", f"{compiling:.1f}"]
        print("| " + " | ".join(row) + " |", flush=True)


if __name__ == "__main__":
    main()
