"""IREE's devices, and how arrays reach them."""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import iree.runtime as iree
import numpy as np

from .._support.forks import kept_forever, new_lock
from ..errors import DeviceError
from . import arrays
from .arrays import Array
from .hardware import cuda_context, vulkan_gpus

# Workers that spin start new work sooner than sleeping ones, but keep the caller from a core meanwhile.
_SPIN_MICROSECONDS = 30
LOCAL_MEMORY_FLAG = "--task_worker_local_memory=393216"
"""More than the scratch memory of any kernel. IREE's default is the size of the L2 cache."""
_ELEMENT_TYPES = {
    name: getattr(iree.HalElementType, spelling)
    for name, spelling in {
        **{"float16": "FLOAT_16", "bfloat16": "BFLOAT_16", "float32": "FLOAT_32", "float64": "FLOAT_64"},
        **{"bool": "BOOL_8", "uint8": "UINT_8", "int8": "SINT_8", "int16": "SINT_16"},
        **{"int32": "SINT_32", "int64": "SINT_64"},
    }.items()
}
_OPENING = new_lock()
_PINNED = weakref.WeakValueDictionary[int, np.ndarray]()
"""By address, the weights that IREE holds for CUDA."""


@functools.cache
def instance() -> Any:
    """IREE crashes if a buffer or module outlives its device or instance, as it may when Python exits."""
    iree._binding.disable_leak_checker()
    return kept_forever(iree.VmInstance())


class Device:
    """One whose memory is its own, so that arrays are copied to it and back."""

    _staging = iree.MemoryType.HOST_LOCAL | iree.MemoryType.DEVICE_VISIBLE

    def __init__(self, hal: Any) -> None:
        self.hal, self.process = kept_forever(hal), os.getpid()

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds all work with the device and its buffers."""
        return contextlib.nullcontext()

    def adopt(self, holder: Any) -> None:
        """The attributes of `holder` are freed within `in_use`, on whichever thread drops it."""
        weakref.finalize(holder, self._free, vars(holder)).atexit = False

    def _free(self, attributes: dict[str, Any]) -> None:
        if self.process != os.getpid():
            kept_forever(attributes)
            return
        with self.in_use():
            attributes.clear()

    def shares(self, array: Array) -> bool:
        """Whether the device works in the array's own memory."""
        return False

    def bytes_to_load(self, weight: np.ndarray) -> np.ndarray:
        """The memory that IREE reads a weight from."""
        return arrays.as_bytes(weight)

    def await_writers(self, used: Iterable[Array]) -> None:
        """Waits for work that others have queued on the arrays."""

    def view(self, array: Array) -> Any:
        """A buffer view with the array's values, which is its memory if that is dense and shared."""
        array = arrays.dense(array)
        if not self.shares(array):
            content = arrays.as_bytes(arrays.as_numpy(array))
            # Vulkan copies and fills whole words.
            content = np.pad(content, (0, -len(content) % 4)) if len(content) % 4 else content
            buffer = self.hal.allocator.allocate_buffer_copy(
                iree.MemoryType.DEVICE_LOCAL, iree.BufferUsage.DEFAULT, self.hal, content
            )
        elif isinstance(array, np.ndarray):
            buffer = self._imported(arrays.as_bytes(array).__dlpack__()).get_buffer()
        else:
            return self._imported(sys.modules["torch"].utils.dlpack.to_dlpack(array))
        return self.view_as(buffer, array)

    @staticmethod
    def view_as(buffer: Any, like: Array) -> Any:
        return iree.HalBufferView(buffer, tuple(like.shape), _ELEMENT_TYPES[arrays.dtype_name(like)])

    def _imported(self, capsule: Any) -> Any:
        return self.hal.from_dlpack_capsule(capsule, memory_access=iree.MemoryAccess.ALL)

    def buffer_for(self, result: Array) -> Any:
        """Memory for a program to write a new, dense array to."""
        if self.shares(result):
            return self.view(result).get_buffer()
        size = result.nbytes + -result.nbytes % 4
        return self.hal.allocator.allocate_buffer(
            iree.MemoryType.DEVICE_LOCAL, iree.BufferUsage.DEFAULT, size
        )

    def download(self, buffer: Any, result: Array) -> None:
        """Fills a new, dense array on the host."""
        staging = self.hal.allocator.allocate_buffer(
            self._staging,
            iree.BufferUsage.TRANSFER_TARGET | iree.BufferUsage.MAPPING_SCOPED,
            buffer.byte_length(),
        )
        done = self.hal.create_semaphore(0)
        self.hal.queue_copy(buffer, staging, [(done, 0)], [(done, 1)])
        done.wait(1)
        mapped = staging.map().asarray([result.nbytes], np.dtype(np.uint8))
        arrays.as_bytes(arrays.as_numpy(result))[:] = mapped


class _Cpu(Device):
    def shares(self, array: Array) -> bool:
        return True


class _Cuda(Device):
    # Otherwise it is write-combined, which is slow to read.
    _staging = Device._staging | iree.MemoryType.HOST_CACHED

    def __init__(self, driver: Any, ordinal: int) -> None:
        self._ordinal = ordinal
        with self.in_use():
            super().__init__(driver.create_device(driver.query_available_devices()[ordinal]))

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        return cuda_context(self._ordinal)

    def shares(self, array: Array) -> bool:
        return arrays.is_on_gpu(array)

    def bytes_to_load(self, weight: np.ndarray) -> np.ndarray:
        # IREE pins that memory. CUDA refuses memory that is pinned already or read-only, and the
        # copy that IREE then falls back on can hang, fault or give wrong weights.
        with _OPENING:
            is_pinnable = weight.flags.writeable and weight.ctypes.data not in _PINNED
            content = arrays.as_bytes(weight if is_pinnable else arrays.copied(weight))
            _PINNED[content.ctypes.data] = content
        return content

    def await_writers(self, used: Iterable[Array]) -> None:
        # IREE has a stream of its own, and a call returns only when that has finished.
        for place in {array.device for array in used if self.shares(array)}:
            sys.modules["torch"].cuda.current_stream(place).synchronize()


def cpu_flags(threads: int) -> list[str]:
    spin = f"--task_worker_spin_us={_SPIN_MICROSECONDS}"
    return [spin, f"--task_topology_group_count={threads}", LOCAL_MEMORY_FLAG]


@functools.cache
def _open(backend: str, ordinal: int, threads: int, process: int) -> Device:
    """A forked process lacks the threads of its parent's devices."""
    instance()
    if backend == "cpu" and threads == 1:
        return _Cpu(kept_forever(iree.get_driver("local-sync")).create_default_device())
    if backend == "cpu":
        # A driver reads the flags when it is made.
        iree.flags.parse_flags(*cpu_flags(threads))
        return _Cpu(kept_forever(iree._binding.create_hal_driver("local-task")).create_default_device())
    driver = kept_forever(iree.get_driver(backend))
    if backend == "vulkan":
        return Device(driver.create_device(vulkan_gpus()[0].iree_id))
    return _Cuda(driver, ordinal)


def open_device(backend: str, ordinal: int = 0, threads: int = 1) -> Device:
    """`ordinal` picks a GPU, and `threads` is for the CPU, where a single one is the caller's own."""
    try:
        with _OPENING:
            return _open(backend, ordinal, threads, os.getpid())
    except (RuntimeError, ValueError) as error:
        advice = "; IREE needs libcuda.so, which comes with NVIDIA's driver" if backend == "cuda" else ""
        raise DeviceError(f"cannot open the {backend} device{advice}: {error}") from None
