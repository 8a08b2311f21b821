"""Runs jobs in child processes, so that a crash or a hang costs only its own job."""

import collections
import itertools
import math
import multiprocessing
import multiprocessing.connection
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch


def _work(connection: Any, function: Callable[..., Any], core: int | None) -> None:
    if core is not None:
        # On one core, neither the compiler nor the runtime starts threads that wait for each other.
        os.sched_setaffinity(0, {core})
    torch.set_num_threads(1)
    while message := connection.recv():
        job, seconds = message
        signal.setitimer(signal.ITIMER_REAL, seconds)
        connection.send(function(*job))


def results(
    function: Callable[..., Any],
    jobs: Iterable[tuple],
    workers: int,
    *,
    pins: bool = True,
    seconds: float = 1800,
    end: float = math.inf,
    retires: Callable[[Any], bool] = lambda _: False,
) -> Iterator[tuple[tuple, Any]]:
    """Each job with `function(*job)`, or with None if its process died or ran for `seconds`.

    No job runs beyond the monotonic time `end`. A process takes no other job after a result that `retires`.
    """
    waiting, busy = collections.deque(jobs), {}

    def hand_out(core: int, connection: Any = None) -> None:
        if (left := min(seconds, end - time.monotonic())) <= 0:
            waiting.clear()
        if connection is None and waiting:
            connection, theirs = multiprocessing.Pipe()
            arguments = theirs, function, core if pins else None
            multiprocessing.get_context("fork").Process(target=_work, args=arguments, daemon=True).start()
            theirs.close()
        if job := waiting.popleft() if waiting else None:
            busy[connection] = job, core
        if connection:
            connection.send(job and (job, left))

    for core in itertools.islice(itertools.cycle(os.sched_getaffinity(0)), workers):
        hand_out(core)
    while busy:
        for connection in multiprocessing.connection.wait(busy):
            job, core = busy.pop(connection)
            try:
                result = connection.recv()
            except EOFError:
                connection, result = None, None
            if connection and retires(result):
                connection = connection.send(None)
            hand_out(core, connection)
            yield job, result
