"""Checks and times the kit's compiled code on this machine's GPU, and writes a JSON report."""

import argparse
import collections
import json
import os
import platform
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch._inductor.compile_fx  # Once for all workers, since the profiler imports it too.

from torch_kiln import DeviceError
from torch_kiln._runtime.hardware import cuda_gpus, vulkan_gpus

from ..harness.workers import results
from .storage import read_job

_MOST_WORKERS, _CASE_SECONDS = 12, 60
_EXTRAS = ("torch.compile", "kernels")
_LOST = {"status": "crash", "reason": "the process died, or took too long"}


def _gpus() -> dict[str, str]:
    found = {}
    for backend, gpus in {"cuda": cuda_gpus, "vulkan": vulkan_gpus}.items():
        try:
            found[backend] = gpus()[0].name
        except DeviceError as error:
            print(f"{backend} is left out: {error}")
    if "cuda" in found and not torch.cuda.is_available():
        print(f"cuda is left out: torch {torch.__version__} cannot use the {found.pop('cuda')}")
    return found


def _run(path: Path, argument: Any) -> dict[str, Any]:
    try:
        return read_job(path).run(argument)
    except Exception:
        return {"status": "crash", "reason": traceback.format_exc()[-1500:]}


def _name(path: Path, argument: Any) -> str:
    return f"{path.parent.name}/{path.stem}" + f"-{argument}" * isinstance(argument, str)


def _stage(jobs: list[tuple], end: float, seconds: float, retires: Callable[[Any], bool]) -> Iterator[tuple]:
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    for job, result in results(_run, jobs, workers, pins=False, seconds=seconds, end=end, retires=retires):
        yield job, result or _LOST


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("report.json"))
    parser.add_argument("--only", default="", help="a regular expression for the jobs, such as ^cases/mm")
    parser.add_argument("--skip", action="append", default=[], choices=["cuda", "vulkan", *_EXTRAS])
    parser.add_argument("--seconds", type=int, default=480, help="for the whole run")
    return parser.parse_args()


def main(kit: Path) -> None:
    options, start = _options(), time.monotonic()
    # A process that has used a GPU's driver cannot fork the workers.
    ((_, gpus),) = results(lambda _: _gpus(), [(None,)], 1, pins=False, seconds=_CASE_SECONDS)
    backends = [x for x in gpus or () if x not in options.skip]
    paths = [x for x in sorted(kit.glob("*/*.xz")) if re.search(options.only, str(x.relative_to(kit)))]
    cases = [(x, backend) for x in paths if x.parent.name == "cases" for backend in backends]
    engines = (*backends, *(x for x in _EXTRAS if x not in options.skip))
    models = [(x, engines) for x in paths if x.parent.name == "models" and backends]
    models += [(x, ("cuda", "kernels")) for x in paths if x.parent.name == "tiles" and "cuda" in backends]
    outcomes = {_name(*job): {"status": "not run", "reason": ""} for job in cases + models}
    report = {"gpus": gpus, "torch": torch.__version__, "python": platform.python_version(), "jobs": outcomes}
    # After a fault, CUDA fails every later call of that process.
    for stage in (
        _stage(cases, start + options.seconds / 2, _CASE_SECONDS, lambda x: x["status"] != "pass"),
        _stage(models, start + options.seconds, options.seconds, lambda _: True),
    ):
        for job, outcome in stage:
            outcomes[name := _name(*job)] = outcome
            if outcome["status"] != "pass" or "milliseconds" in outcome:
                print(name, outcome["status"], outcome["reason"], outcome.get("milliseconds", ""), flush=True)
        options.output.write_text(json.dumps(report))
        print(f"{time.monotonic() - start:.0f} s", flush=True)
    counts = collections.Counter(x["status"] for x in outcomes.values())
    print(gpus, dict(counts))
    sys.exit(list(counts) != ["pass"])
