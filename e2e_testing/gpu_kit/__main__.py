"""Builds the GPU kit. Copy the folder to a machine with a GPU and torch, and start its run.py there."""

import argparse
import functools
import os
import re
from pathlib import Path

import torch

from .. import cases  # noqa: F401
from ..harness.framework import CASES
from ..harness.outcome import Outcome, outcome_of
from ..harness.tiles import ATTENTION_TILES, TILES, forcing
from ..harness.workers import results
from ..models.workloads import WORKLOADS
from .pack import compiled_for, pack_case, pack_model, pack_runner
from .race import Compiled
from .tiles import Attentions, Contractions, draw_seed

_DTYPES, _PARTS = ("float32", "float16"), (1, 3, 8)


def _with_tile(target: str, tile: int, parts: int, model: torch.nn.Module, batch: torch.Tensor) -> Compiled:
    with forcing(tile, parts):
        return compiled_for(model, batch, "cuda", target)


def _pack(options: argparse.Namespace, folder: str, name: str) -> None:
    targets = {"cuda": options.cuda, "vulkan": options.vulkan}
    (path := options.folder / folder / f"{name}.xz").parent.mkdir(exist_ok=True)
    if folder == "cases":
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            pack_case(path, CASES[name], targets)
        return
    torch.manual_seed(0)
    kind, dtype = name.split("-")
    if folder == "tiles":
        cuda = functools.partial(_with_tile, options.cuda, int(kind))
        compilers = {f"{parts} parts": functools.partial(cuda, parts) for parts in _PARTS}
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            pack_model(path, Contractions(), draw_seed, getattr(torch, dtype), compilers)
    elif kind == "attention":
        compilers = {
            f"tile {n}": functools.partial(_with_tile, options.cuda, n, 0) for n in (0, *ATTENTION_TILES)
        }
        compilers["vulkan"] = functools.partial(compiled_for, backend="vulkan", target=options.vulkan)
        pack_model(path, Attentions(), draw_seed, getattr(torch, dtype), compilers)
    else:
        compilers = {x: functools.partial(compiled_for, backend=x, target=targets[x]) for x in targets}
        pack_model(path, WORKLOADS[kind].load(), WORKLOADS[kind].draw_input, getattr(torch, dtype), compilers)


def _outcome(options: argparse.Namespace, *job: str) -> Outcome:
    return outcome_of(lambda: _pack(options, *job))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m e2e_testing.gpu_kit", description=__doc__)
    parser.add_argument("folder", type=Path, help="jobs that it has already are replaced")
    parser.add_argument("--only", default="", help="a regular expression for the jobs, such as ^cases/mm")
    parser.add_argument("--cuda", default="sm_80", metavar="TARGET")
    parser.add_argument("--vulkan", default="ampere", metavar="TARGET")
    parser.add_argument("--python", default="3.12", help="the version on the other machine")
    options = parser.parse_args()

    pack_runner(options.folder, options.python)
    jobs = [("models", f"{name}-{dtype}") for name in (*WORKLOADS, "attention") for dtype in _DTYPES]
    jobs += [("tiles", f"{tile}-{dtype}") for tile in TILES for dtype in _DTYPES]
    jobs += [("cases", name) for name in CASES]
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
