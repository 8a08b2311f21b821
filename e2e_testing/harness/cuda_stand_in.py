"""Calls CUDA code on a stand-in for the driver, which checks each launch and can interpret the PTX."""

import functools
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from torch_kiln import Executable
from torch_kiln._runtime import arrays

from .framework import save_for
from .matching import assert_matches

_CALLER = """
import gc, pickle, sys, torch_kiln
from torch_kiln._runtime.nesting import flattened
model = torch_kiln.load(sys.argv[1])
results = [(model(*args), args) for args in pickle.load(sys.stdin.buffer)]
with open(sys.argv[2], "wb") as file:
    pickle.dump([(list(flattened({"": x})[0].values()), args) for x, args in results], file)
del model
gc.collect()
"""


@functools.cache
def _driver() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="kiln-cuda-")
    library, source = Path(folder.name, "libcuda.so.1"), Path(__file__).with_name("cuda") / "driver.cpp"
    flags = ["-std=c++20", "-O1", "-frounding-math", "-shared", "-fPIC"]
    subprocess.run(["g++", *flags, "-o", library, source], check=True)
    library.with_suffix("").symlink_to(library)
    return folder


def run_script(*words: str | Path) -> str:
    """Python with these arguments, on a stand-in that runs the kernels. Gives what it prints."""
    variables = {"KILN_RUN_KERNELS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    return _run([sys.executable, *words], b"", variables)


def _run(command: Sequence[str | Path], given: bytes, variables: dict[str, str]) -> str:
    variables = os.environ | variables | {"LD_LIBRARY_PATH": _driver().name}
    done = subprocess.run(command, input=given, env=variables, capture_output=True)
    assert done.returncode == 0 and b"CUDA refuses" not in done.stderr, done.stderr.decode()
    return done.stdout.decode()


def _call(compiled: Executable, calls: Sequence[Sequence[Any]], **variables: str) -> tuple[str, Any]:
    """In another process. Gives what that prints, and what it pickles."""
    given = pickle.dumps(pytree.tree_map_only(torch.Tensor, _as_array, calls))
    with tempfile.TemporaryDirectory() as folder:
        save_for(compiled, calls, model := Path(folder, "model.kiln"))
        command = [sys.executable, "-c", _CALLER, model, results := Path(folder, "results")]
        return _run(command, given, variables), pickle.loads(results.read_bytes())


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    return arrays.as_numpy(tensor).copy()


def _as_tensor(array: np.ndarray) -> torch.Tensor:
    return arrays.copied(array, place=torch.device("cpu"))


def launches(compiled: Executable, *calls: Sequence[Any]) -> list[str]:
    """The kernels that the calls launch. None runs, and what it would write stays zero."""
    return [line.removeprefix("launched ") for line in _call(compiled, calls)[0].splitlines()]


def bytes_read(compiled: Executable, args: Sequence[Any]) -> list[int]:
    """From global memory, by each kernel of a call, if all its workgroups read as much as the first."""
    lines = _call(compiled, [args], KILN_RUN_KERNELS="1", KILN_COUNT_BYTES="1")[0].splitlines()
    return [int(line.removeprefix("read ")) for line in lines if line.startswith("read ")]


def interpreted(compiled: Executable, *calls: Sequence[Any]) -> list[tuple[list[Any], Sequence[Any]]]:
    """The leaves of each call's result, and its arguments afterwards."""
    return pytree.tree_map_only(np.ndarray, _as_tensor, _call(compiled, calls, KILN_RUN_KERNELS="1")[1])


@torch.no_grad()
def assert_interpreted_match(compiled: Executable, model: Any, *calls: Sequence[Any]) -> None:
    for actual, args in zip(interpreted(compiled, *calls), calls, strict=True):
        assert_matches(actual, (pytree.tree_leaves(model(*args)), args))
