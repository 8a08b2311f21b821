import contextlib
import ctypes
import functools
import gc
import math
import os
import shutil
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

from torch_kiln import DeviceError
from torch_kiln._compiler.backend import build
from torch_kiln._runtime import devices, opening
from torch_kiln._runtime.hardware import cuda_gpus

from .barriers import barrier_problems
from .spirv import problems_of, shaders_of

_M_PERTURB = -6


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--exhaustive", action="store_true", help="also run the tests that CI only samples")


def pytest_configure(config: pytest.Config) -> None:
    """Each run starts with an empty cache, which its workers share, and leaves the user's alone."""
    if "KILN_CACHE_DIR" not in os.environ:
        folder = os.environ["KILN_CACHE_DIR"] = tempfile.mkdtemp(prefix="kiln-cache-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(autouse=True, scope="session")
def poisoned_memory() -> None:
    """glibc fills new and freed memory, so that reading either fails every time and not just now and then."""
    assert ctypes.CDLL(None).mallopt(_M_PERTURB, 0xA5)


@pytest.fixture(autouse=True, scope="session")
def validated_shaders() -> Iterator[None]:
    """lavapipe runs SPIR-V that other drivers may reject, and hides a missing barrier."""
    compile_module = build.compile_module

    def compile_and_validate(source: str, *args: Any) -> bytes:
        if "address_space<workgroup>" in source and (found := barrier_problems(source)):
            pytest.fail(f"a GPU kernel's barriers are wrong: {found}")
        binary = compile_module(source, *args)
        for problems in filter(None, map(problems_of, shaders_of(binary))):
            pytest.fail(f"spirv-val rejects a shader: {problems}")
        return binary

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "compile_module", compile_and_validate)
        yield


@pytest.fixture(autouse=True, scope="session")
def convolutions_without_tf32() -> Iterator[None]:
    """Results on CUDA are compared with eager's on the CPU."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(autouse=True, scope="session")
def calm_lavapipe() -> Iterator[None]:
    """Two of IREE's threads spin on lavapipe for good, and would take the cores from every later test."""
    opened, threads = opening._open, Path("/proc/self/task")

    @functools.cache
    def open_and_calm(backend: str, *args: int) -> devices.Device:
        earlier, device = set(threads.iterdir()), opened(backend, *args)
        if backend == "vulkan":
            time.sleep(0.05)
            for thread in set(threads.iterdir()) - earlier:
                with contextlib.suppress(OSError):
                    if "State:\tR" in (thread / "status").read_text():
                        os.setpriority(os.PRIO_PROCESS, int(thread.name), min(os.nice(0) + 13, 19))
        return device

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opening, "_open", open_and_calm)
        yield


def _beyond_the_sample(items: list[pytest.Item]) -> set[pytest.Item]:
    """No group is left empty. Tests for a GPU are not sampled, since few machines can run them at all."""
    left_out = {item for item in items if item.get_closest_marker("exhaustive")}
    groups = defaultdict(list)
    for item in items:
        sampled = item.get_closest_marker("sampled")
        if sampled and item not in left_out and not item.get_closest_marker("cuda"):
            groups[item.nodeid.partition("[")[0], sampled.kwargs.get("group"), *sampled.args].append(item)
    for (_, _, one_in), group in groups.items():
        group.sort(key=lambda item: zlib.crc32(item.name.encode()))
        left_out.update(group[math.ceil(len(group) / one_in) :])
    return left_out


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not config.getoption("exhaustive"):
        left_out = _beyond_the_sample(items)
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    try:
        cuda_gpus()
    except DeviceError as error:
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason=f"needs an NVIDIA GPU: {error}"))


def pytest_collection_finish(session: pytest.Session) -> None:
    """Otherwise each full collection of garbage walks every imported module and collected test."""
    gc.collect()
    gc.freeze()
    # IREE's bindings report as a leak whatever is still frozen at exit.
    session.config.add_cleanup(gc.unfreeze)
