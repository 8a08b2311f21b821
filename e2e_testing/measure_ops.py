"""Measures how many of PyTorch's OpInfo operators match eager.

python -m e2e_testing.measure_ops [pattern] [--target cpu] [--dtype float32] [--samples N]
"""

import argparse
import collections
import dataclasses
import json
import multiprocessing
import multiprocessing.connection
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from .framework import TARGETS
from .opinfo import OPS, Outcome, check

Job = tuple[str, str, str]
"""An op, a dtype and a target."""


def _work(connection: Any, limit: int | None) -> None:
    torch.set_num_threads(1)
    while job := connection.recv():
        connection.send(check(job[0], getattr(torch, job[1]), job[2], limit))


def outcomes(jobs: Sequence[Job], limit: int | None, workers: int) -> Iterator[tuple[Job, Outcome]]:
    """In child processes, so that a crash costs only its own job."""
    waiting, busy = collections.deque(jobs), {}

    def hand_out(connection: Any = None) -> None:
        if connection is None and waiting:
            connection, theirs = multiprocessing.Pipe()
            multiprocessing.get_context("fork").Process(
                target=_work, args=(theirs, limit), daemon=True
            ).start()
            theirs.close()
        if waiting:
            busy[connection] = waiting.popleft()
        if connection:
            connection.send(busy.get(connection))

    for _ in range(workers):
        hand_out()
    while busy:
        for connection in multiprocessing.connection.wait(busy):
            job = busy.pop(connection)
            try:
                outcome = connection.recv()
            except EOFError:
                connection, outcome = None, Outcome("crash", "the process died")
            hand_out(connection)
            yield job, outcome


def main() -> None:
    parser = argparse.ArgumentParser(description="Compares PyTorch's OpInfo operators with eager.")
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the ops' names")
    parser.add_argument("--target", action="append", choices=TARGETS, help="cpu by default; may be repeated")
    parser.add_argument("--dtype", action="append", help="float32 by default; may be repeated")
    parser.add_argument("--samples", type=int, help="the most for each op; all by default")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--json", type=Path, help="a file for every outcome")
    options = parser.parse_args()
    jobs = [
        (name, dtype, target)
        for name in filter(re.compile(options.pattern).search, OPS)
        for dtype in options.dtype or ["float32"]
        for target in options.target or ["cpu"]
    ]
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    rows = []
    for (name, dtype, target), outcome in outcomes(jobs, options.samples, options.workers):
        counts[f"{dtype} on {target}"][outcome.status] += 1
        rows.append({"op": name, "dtype": dtype, "target": target, **dataclasses.asdict(outcome)})
        if outcome.status not in ("pass", "untested"):
            print(f"{outcome.status} {name} {dtype} {target}: {outcome.reason}", flush=True)
    for title, count in counts.items():
        tested = count.total() - count["untested"]
        print(
            f"{title}: {count['pass']} of {tested} pass ({count['pass'] / max(tested, 1):.1%}); {dict(count)}"
        )
    if options.json:
        options.json.write_text(json.dumps(sorted(rows, key=lambda row: row["op"]), indent=0))


if __name__ == "__main__":
    main()
