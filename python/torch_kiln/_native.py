"""Runs kiln-opt, the native part of the compiler, as a child process."""

import functools
import linecache
import os
import re
import subprocess
import sys
from pathlib import Path

import torch_kiln

from .errors import KilnError, LoweringError

LINALG_PIPELINE = "torch-backend-to-linalg-on-tensors-backend-pipeline"
_REFUSAL = re.compile(
    r"^(?P<place>.*?):(?P<line>\d+):(?:\d+:)? error: cannot lower (?P<what>.*)$", re.MULTILINE
)


@functools.cache
def executable() -> Path:
    # An editable install keeps the sources and the binary in different folders.
    for folder in [*torch_kiln.__path__, *(f"{entry}/torch_kiln" for entry in sys.path)]:
        if (path := Path(folder) / "bin" / "kiln-opt").exists():
            return path
    raise KilnError("kiln-opt is missing from this installation; reinstall torch-kiln with pip")


def _run(arguments: list[str], source: str = "") -> str:
    done = subprocess.run(
        [executable(), *arguments], input=source, capture_output=True, encoding="utf-8", errors="replace"
    )
    if done.returncode == 0:
        return done.stdout
    if refusals := _report(done.stderr):
        raise LoweringError(refusals)
    ending = f"was killed by signal {-done.returncode}" if done.returncode < 0 else "failed"
    raise KilnError(f"kiln-opt {ending}:\n{done.stderr[:4000]}")


def _report(diagnostics: str) -> str:
    entries: dict[str, int] = {}
    for found in _REFUSAL.finditer(diagnostics):
        entry = f"- {found['what']}"
        if found["line"] != "0":
            entry += f"\n    at {found['place']}:{found['line']}"
            if text := linecache.getline(found["place"], int(found["line"])).strip():
                entry += f"\n      {text}"
        entries[entry] = entries.get(entry, 0) + 1
    if not entries:
        return ""
    total = sum(entries.values())
    lines = [entry + (f"\n    ({count} times)" if count > 1 else "") for entry, count in entries.items()]
    return "\n".join([f"cannot lower {total} operation{'s' * (total > 1)}:", *lines])


def run_pipeline(source: str, *passes: str, locations: bool = True) -> str:
    """The result is in generic form, which other versions of MLIR can read."""
    pipeline = f"--pass-pipeline=builtin.module({','.join(passes)})"
    return _run([pipeline, "--mlir-print-op-generic", *["--mlir-print-debuginfo"] * locations], source)


@functools.cache
def lowerable_operators() -> frozenset[str]:
    """Names like "aten.add.Tensor" and "aten.relu"."""
    return frozenset(_run(["--list-operators"]).split())


def main() -> None:
    """The kiln-opt command."""
    os.execv(executable(), ["kiln-opt", *sys.argv[1:]])
