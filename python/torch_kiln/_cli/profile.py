"""The time that each kernel of a call takes, from IREE's own profiler."""

import collections
import json
import statistics
import subprocess
import tempfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import iree.runtime

from .._runtime import arrays
from .._runtime.code import PARAMETER_SCOPE, Call, Code, observed_calls
from .._runtime.convention import converted
from .._runtime.devices import cpu_flags
from .._runtime.gpu.resident import Resident
from .._runtime.hardware import thread_count
from ..errors import ArgumentError, ExecutionError, KilnError
from .extraction import device_flag


@dataclass
class _Origin:
    operations: int = 0
    """On floats, in one run of the kernel, or 0 if a size is dynamic."""
    line: str = ""


def _tool(name: str, *arguments: str) -> str:
    done = subprocess.run(
        [Path(iree.runtime.benchmark_exe()).with_name(name), *arguments], capture_output=True, text=True
    )
    if done.returncode:
        raise ExecutionError(f"IREE failed to profile: {(done.stderr or done.stdout)[-2000:]}")
    return done.stdout


def _input_flags(call: Call, folder: Path) -> Iterator[str]:
    code, inputs, outputs = call
    convention = code.convention

    def on_host(array: Any, element: str) -> Any:
        return arrays.as_numpy(converted(array.on_host() if isinstance(array, Resident) else array, element))

    for number in convention.inputs:
        element, path = convention.input_elements[number], folder / f"input{number}.bin"
        array = arrays.dense(on_host(inputs[number], element))
        arrays.as_bytes(array).tofile(path)
        yield f"--input={'x'.join([*map(str, array.shape), element])}=@{path}"
    for output in (outputs[number] for number in convention.outputs if number not in code.overwriting):
        if output is not None:
            yield f"--input=&{max((output.parts if isinstance(output, Resident) else output).nbytes, 4)}xi8"
    yield from ["--input=&i32"] * bool(convention.checks)
    if code.takes_workspace:
        yield f"--input=&{code.workspace_bytes()}xi8"


def _events(call: Call, runs: int) -> list[dict[str, Any]]:
    code = call[0]
    events = "host-execution" if code.target.backend == "cpu" else "dispatch-events"
    with tempfile.TemporaryDirectory(prefix="kiln-profile-") as name:
        module, weights, profile = (Path(name, x) for x in ("module.vmfb", "weights.irpa", "run.ireeprof"))
        module.write_bytes(code.binary)
        if code.parameters:
            code.parameter_index().create_archive_file(str(weights))
        _tool(
            "iree-benchmark-module",
            *[device_flag(code), f"--module={module}", "--function=forward", *cpu_flags(thread_count())],
            *[f"--parameters={PARAMETER_SCOPE}={weights}"] * bool(code.parameters),
            *_input_flags(call, Path(name)),
            f"--benchmark_min_time={runs}x",
            f"--device_profiling_mode=executable-metadata,{events}",
            f"--device_profiling_output={profile}",
        )
        lines = _tool("iree-profile", "dispatch", "--dispatch_events", "--format=jsonl", str(profile))
    return [x for x in map(json.loads, lines.splitlines()) if x["type"].endswith("dispatch_event")]


def _origins(code: Code) -> dict[str, _Origin]:
    """By kernel. One that serves several lines has the first."""
    from iree.compiler import ir

    from .._support.generic_ir import operations, parsed

    origins: dict[str, _Origin] = {}

    def line_of(place: Any) -> str:
        if isinstance(place, ir.FileLineColLoc):
            return f"{place.filename}:{place.start_line}" if place.filename != "<stdin>" else ""
        parts = place.locations if isinstance(place, ir.FusedLoc) else []
        return next(filter(None, map(line_of, parts)), "")

    module = parsed(zlib.decompress(code.located_source).decode())
    for op in operations(module, lambda op: op.name != "stream.executable"):
        if op.name == "flow.dispatch":
            count = op.attributes.get("kiln.operations")
            line = line_of(op.location) if code.located_source is not code.source else ""
            origins.setdefault(op.attributes["entry_points"][0].value[-1], _Origin(int(count or 0), line))
    return origins


def kernel_times(run: Callable[[], Any], runs: int) -> list[dict[str, Any]]:
    """The slowest first. A kernel's time is its median, times how often a call runs it."""
    with observed_calls() as calls:
        run()
    if not calls:
        raise ArgumentError("the reference backend has no kernels to profile")
    durations = collections.defaultdict(list)
    for event in _events(calls[-1], runs):
        durations[event["key"]].append(event["duration_ns"])
    try:
        origins = _origins(calls[-1][0])
    except ImportError as error:
        raise KilnError(f"profiling needs {error.name}") from None
    total = sum(statistics.median(times) * len(times) for times in durations.values())

    def row(name: str) -> dict[str, Any]:
        median, count = max(statistics.median(durations[name]), 1), len(durations[name])
        origin = origins.get(name, _Origin())
        return {
            **{"kernel": name, "runs": count // runs, "ms": round(median * count / runs / 1e6, 4)},
            "share": round(median * count / max(total, 1), 3),
            "gflop_per_s": round(origin.operations / median, 1) if origin.operations else None,
            "line": origin.line,
        }

    return sorted(map(row, durations), key=lambda row: -row["ms"])
