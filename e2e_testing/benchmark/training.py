"""The time and memory of a training step."""

import ctypes
import functools
import gc
import multiprocessing
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from ..models.trainees import STEPS, gpt2, resnet
from .figures import figure
from .races import Row, Settings
from .timing import median_seconds, timed

_TRAINEES = {"resnet50": resnet(8, 224), "distilgpt2": gpt2(4, 128)}
_OURS = ("backend", "compile_step")


def _started(name: str, engine: str) -> Callable[[], torch.Tensor]:
    torch.manual_seed(0)
    trainee = _TRAINEES[name]
    model = trainee.build()
    return functools.partial(
        STEPS[engine](model, trainee.optimizer(model.parameters())), *trainee.draw_batch()
    )


def _resident(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _peak_bytes(name: str, engine: str) -> int:
    """Of the model and its later steps, in a process of its own."""
    before, step = _resident("VmRSS"), _started(name, engine)
    step()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    step()
    step()
    return _resident("VmHWM") - before


def training(settings: Settings) -> Iterator[Row]:
    peers = ["eager", *["Inductor"] * ("torch.compile" in settings.peers)]
    for name in settings.among(_TRAINEES):
        torch.compiler.reset()
        steps = {engine: _started(name, engine) for engine in (*peers, *_OURS)}
        with torch._inductor.config.patch(freezing=False):
            first = {engine: timed(step) for engine, step in steps.items()}
            seconds = median_seconds(steps, settings.turns, 1)
        for engine, (loss, waited) in first.items():
            # The engines draw different dropout masks.
            torch.testing.assert_close(loss, first["eager"][0], rtol=0.03, atol=0)
            yield figure(f"A step of {name}, {engine}", seconds[engine] * 1e3, "ms")
            yield figure(f"The first step of {name}, {engine}", waited, "s")
        del steps
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            for engine in ("eager", *_OURS):
                peak = pool.submit(_peak_bytes, name, engine).result()
                yield figure(f"Peak memory to train {name}, {engine}", peak / 1e6, "MB")
