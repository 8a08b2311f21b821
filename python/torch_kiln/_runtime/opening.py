"""Opens each device once for a process."""

import functools
import os

from .._support.forks import new_lock
from ..errors import DeviceError
from .devices import Device, instance, new_cpu
from .gpu.cuda import Cuda
from .gpu.vulkan import Vulkan

_OPENING = new_lock()


@functools.cache
def _open(backend: str, ordinal: int, threads: int, process: int) -> Device:
    """A forked process lacks the threads of its parent's devices."""
    instance()
    return new_cpu(threads) if backend == "cpu" else Vulkan() if backend == "vulkan" else Cuda(ordinal)


def open_device(backend: str, ordinal: int = 0, threads: int = 1) -> Device:
    """`ordinal` picks a GPU, and `threads` is for the CPU."""
    try:
        with _OPENING:
            return _open(backend, ordinal, threads, os.getpid())
    except (RuntimeError, ValueError) as error:
        advice = "; IREE needs libcuda.so, which comes with NVIDIA's driver" if backend == "cuda" else ""
        raise DeviceError(f"cannot open the {backend} device{advice}: {error}") from None
