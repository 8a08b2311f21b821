"""Builds the GPU kit. Copy the folder to a machine with a GPU and torch, and start its run.py there."""

import argparse
import functools
import os
import re
from pathlib import Path

import torch

from .. import cases  # noqa: F401
from ..harness.framework import CASES
from ..harness.limits import limit_of
from ..harness.outcome import Outcome, outcome_of
from ..harness.workers import results
from ..models.workloads import WORKLOADS
from .pack import compiled_for, pack_case, pack_model, pack_runner


def _pack(options: argparse.Namespace, folder: str, name: str) -> None:
    targets = {"cuda": options.cuda, "vulkan": options.vulkan}
    (options.folder / folder).mkdir(exist_ok=True)
    if folder in targets:
        pack_case(options.folder, name, folder, targets[folder])
        return
    torch.manual_seed(0)
    workload, dtype = WORKLOADS[name.partition("-")[0]], getattr(torch, name.partition("-")[2])
    compilers = {x: functools.partial(compiled_for, backend=x, target=targets[x]) for x in targets}
    pack_model(options.folder / folder / f"{name}.xz", workload.load(), workload.draw_input, dtype, compilers)


def _outcome(options: argparse.Namespace, *job: str) -> Outcome:
    return outcome_of(lambda: _pack(options, *job))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m e2e_testing.gpu_kit", description=__doc__)
    parser.add_argument("folder", type=Path, help="jobs that it has already are replaced")
    parser.add_argument("--only", default="", help="a regular expression for the jobs, such as ^cuda/mm")
    parser.add_argument("--cuda", default="sm_80", metavar="TARGET")
    parser.add_argument("--vulkan", default="ampere", metavar="TARGET")
    parser.add_argument("--python", default="3.12", help="the version on the other machine")
    options = parser.parse_args()

    pack_runner(options.folder, options.python)
    jobs = [("models", f"{name}-{dtype}") for name in WORKLOADS for dtype in ("float32", "float16")]
    jobs += [
        (backend, name) for name in CASES for backend in ("cuda", "vulkan") if not limit_of(name, backend)
    ]
    jobs = [job for job in jobs if re.search(options.only, "/".join(job))]
    failures, pack = 0, functools.partial(_outcome, options)
    for job, outcome in results(pack, jobs, len(os.sched_getaffinity(0))):
        if outcome is None or outcome.status != "pass":
            print("/".join(job), outcome or "crashed", flush=True)
            failures += 1
    size = sum(path.stat().st_size for path in options.folder.rglob("*"))
    print(f"{len(jobs) - failures} of {len(jobs)} jobs are packed, and the kit has {size / 1e6:.0f} MB.")
    parser.exit(failures > 0)


if __name__ == "__main__":
    main()
