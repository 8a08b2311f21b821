"""A CUDA device. It works in torch's own CUDA tensors, and on torch's stream."""

import contextlib
import ctypes
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import iree.runtime as iree
import numpy as np

from ..._support.forks import kept_forever, new_lock
from ...errors import DeviceError, ExecutionError
from .. import arrays
from .cuda_driver import call, created
from .cuda_recorder import Recorder
from .device import Block, Copies, Gpu, Operand

_PINNING = new_lock()
_PINNED = weakref.WeakValueDictionary[int, np.ndarray]()
"""By address, the weights that IREE holds."""
_DLPACK_CUDA = 2
_tensor_in = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_uint64), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Context:
    """IREE works in whatever context the thread has, and torch's current device must not change."""

    def __init__(self, ordinal: int) -> None:
        try:
            self._handle = created("cuDevicePrimaryCtxRetain", created("cuDeviceGet", ordinal))
        except (ExecutionError, OSError) as error:
            raise DeviceError(f"cannot use GPU {ordinal}; check nvidia-smi. {error}") from None

    def __enter__(self) -> None:
        call("cuCtxPushCurrent_v2", self._handle)

    def __exit__(self, *_: object) -> None:
        created("cuCtxPopCurrent_v2")


class Cuda(Gpu):
    name = "the GPU"

    def __init__(self, ordinal: int) -> None:
        # Each GPU has a driver of its own, so that a recorder sees only that GPU's work.
        driver = kept_forever(iree._binding.create_hal_driver("cuda"))
        self._ordinal, self._context = ordinal, _Context(ordinal)
        with self.in_use():
            super().__init__(driver.create_device(driver.query_available_devices()[ordinal]))
        self.recorder = Recorder.of(driver)
        self.stream = 0
        """That of the call under way."""

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        return self._context

    def bytes_to_load(self, weight: np.ndarray) -> np.ndarray:
        # IREE pins that memory. CUDA refuses memory that is pinned already or read-only, and the
        # copy that IREE then falls back on can hang, fault or give wrong weights.
        with _PINNING:
            is_pinnable = weight.flags.writeable and weight.ctypes.data not in _PINNED
            content = arrays.as_bytes(weight if is_pinnable else arrays.copied(weight))
            _PINNED[content.ctypes.data] = content
        return content

    def _address_of(self, block: Block) -> int:
        if block.address is None:
            view = iree.HalBufferView(block.buffer, [0], iree.HalElementType.UINT_8)
            capsule = self.hal.create_dlpack_capsule(view, _DLPACK_CUDA, self._ordinal)
            # A DLTensor's data and its byte_offset.
            words = _tensor_in(capsule, b"dltensor")
            block.address = words[0] + words[5]
        return block.address

    def _start_of(self, operand: Operand) -> int:
        return self._address_of(operand.block) if operand.block else operand.array.data_ptr()

    def addresses(self, operands: Sequence[Operand], workspace: Any) -> list[int]:
        return [*map(self._start_of, operands), self._address_of(Block(workspace))]

    def follow(self, operands: Sequence[Operand]) -> None:
        shares = any(operand.block is None for operand in operands)
        self.stream = sys.modules["torch"]._C._cuda_getCurrentRawStream(self._ordinal) if shares else 0

    def upload(self, copies: Copies) -> None:
        for content, block in copies:
            call(
                "cuMemcpyHtoDAsync_v2",
                self._address_of(block),
                content.ctypes.data,
                len(content),
                self.stream,
            )

    def download(self, copies: Copies) -> None:
        for content, block in copies:
            call(
                "cuMemcpyDtoHAsync_v2",
                content.ctypes.data,
                self._address_of(block),
                len(content),
                self.stream,
            )
        self.wait()

    def wait(self) -> None:
        call("cuStreamSynchronize", self.stream)

    def block_of(self, result: Any) -> Block:
        try:
            self._address_of(block := Block(result.get_buffer()))
        except RuntimeError:
            # IREE does not tell the address of memory from its pool.
            block, done = Block(self.allocate(size := result.byte_length)), self.hal.create_semaphore(0)
            if size:
                commands = iree.HalCommandBuffer(self.hal)
                commands.copy(result.get_buffer(), block.buffer, length=size, end=True)
                self.hal.queue_execute(commands, [], [(done, 1)])
                done.wait(1)
        return block

    def land(self, result: Any, operand: Operand) -> None:
        block = self.block_of(result)
        if (source := self._address_of(block)) != (target := self._start_of(operand)):
            call("cuMemcpyAsync", target, source, operand.array.nbytes, self.stream)
            self.wait()
