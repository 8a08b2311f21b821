"""The job that checks a model, and times it beside PyTorch on the same GPU."""

import contextlib
import fcntl
import functools
import inspect
import signal
import statistics
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torch_kiln._runtime.interface import Interface
from torch_kiln._runtime.loaded import FixedExecutable
from torch_kiln._runtime.program import Program
from torch_kiln._runtime.weights import CodeWithoutWeights

from ..benchmark.timing import median_seconds, timed
from ..harness.matching import relative_error

# In 16 bits or TF32, twice eager's own error is allowed instead.
_MOST_ERROR = 1e-4
_SECONDS_PER_TURN, _TURNS, _PROFILED_CALLS, _MOST_SECONDS = 0.05, 4, 5, 90


@dataclass(frozen=True)
class Graph:
    """A model as Python code over ATen ops, which needs no library but torch."""

    code: str
    tensors: dict[str, torch.Tensor]

    def on(self, place: str) -> torch.nn.Module:
        names = {"torch": torch, "inf": float("inf"), "device": lambda type: torch.device(place)}
        exec(self.code, names)
        module = type("Exported", (torch.nn.Module,), {"forward": names["forward"]})()
        for name, tensor in self.tensors.items():
            module.register_buffer(name, tensor.to(place))
        return module


@dataclass(frozen=True)
class Compiled:
    signature: inspect.Signature
    interface: Interface
    code: CodeWithoutWeights
    weights: dict[int, torch.Tensor]

    def load(self) -> FixedExecutable:
        return FixedExecutable(
            self.signature, [Program(self.interface, self.code.with_weights(self.weights))]
        )


@contextlib.contextmanager
def _lock(kind: int) -> Iterator[None]:
    """Jobs prepare together, and are timed one at a time once none prepares."""
    with open(__file__) as file:
        fcntl.flock(file, kind)
        yield


def _finished(model: Callable[..., torch.Tensor], batch: torch.Tensor) -> torch.Tensor:
    result = model(batch)
    if batch.is_cuda:
        torch.cuda.synchronize()
    return result


def _kernels(call: Callable[[], Any]) -> list[tuple[str, float]]:
    """The microseconds of each kernel and copy that CUDA runs for a call, in order."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(_PROFILED_CALLS):
            call()
    events = [x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda x: x.time_range.start)
    count = len(events) // _PROFILED_CALLS
    return [
        (events[at].name[:80], round(statistics.median(x.device_time for x in events[at::count]), 1))
        for at in range(count)
    ]


@dataclass(frozen=True)
class ModelJob:
    graph: Graph
    batch: torch.Tensor
    in_float32: Graph
    """It gives the expected result."""
    compiled: dict[str, Compiled]

    def _expected(self, place: str) -> torch.Tensor:
        batch = self.batch.float() if self.batch.is_floating_point() else self.batch
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return self.in_float32.on(place)(batch.to(place)).cpu()

    def _calls(self, place: str, engines: Collection[str]) -> dict[str, Callable[[], torch.Tensor]]:
        eager, batch = self.graph.on(place), self.batch.to(place)
        calls = {"eager": functools.partial(_finished, eager, batch)}
        if "torch.compile" in engines and batch.is_cuda:
            peer = torch.compile(eager, mode="reduce-overhead")
            calls["torch.compile"] = functools.partial(_finished, peer, batch)

        for name, ours in self.compiled.items():
            if (backend := ours.code.forward.target.backend) in engines:
                calls[name] = functools.partial(ours.load(), batch if backend == "cuda" else self.batch)
        # Drivers and torch.compile do their compiling now.
        for call in [*calls.values()] * 3:
            call()
        return calls

    @torch.no_grad()
    def run(self, engines: Collection[str]) -> dict[str, Any]:
        place = "cuda" if torch.cuda.is_available() else "cpu"
        with _lock(fcntl.LOCK_SH):
            expected, calls = self._expected(place), self._calls(place, engines)
        with _lock(fcntl.LOCK_EX):
            # A hang must not keep the other jobs waiting.
            signal.alarm(min(signal.alarm(0), _MOST_SECONDS))
            errors = {name: relative_error(call().float().cpu(), expected) for name, call in calls.items()}
            slowest = max(timed(call)[1] for call in calls.values())
            seconds = median_seconds(calls, _TURNS, each=max(int(_SECONDS_PER_TURN / slowest), 3))
            on_cuda = [x for x in calls if place == "cuda" and x != "vulkan" and "kernels" in engines]
            kernels = {name: _kernels(calls[name]) for name in on_cuda}
        most = max(_MOST_ERROR, 2 * errors["eager"])
        wrong = [name for name in self.compiled if name in errors and not errors[name] <= most]
        return {
            "status": "wrong" if wrong else "pass",
            "reason": " and ".join(wrong),
            "milliseconds": {name: round(x * 1e3, 3) for name, x in seconds.items()},
            "errors": errors,
            "kernel_microseconds": kernels,
        }
