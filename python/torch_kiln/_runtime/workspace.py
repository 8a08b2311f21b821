"""Memory for programs' intermediate tensors, kept from one call to the next."""

import collections
import contextlib
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import iree.runtime as iree

from ..errors import ExecutionError
from .devices import Device


def argument_list(references: Sequence[Any]) -> Any:
    arguments = iree.VmVariantList(len(references))
    for reference in references:
        arguments.push_ref(reference)
    return arguments


@functools.cache
def _free_blocks(device: Device) -> collections.deque[Any]:
    """Programs that run in turn, such as a forward and a backward graph, share one."""
    return collections.deque()


class Workspace:
    def __init__(self, device: Device, context: Any, size_function: Any) -> None:
        self._device, self._context, self._size_function = device, context, size_function
        self._shapes: list[Any] | None = None
        self._free, self._placeholder = _free_blocks(device), self._device.allocate(1)
        self.size = 1
        # The programs that remain may need less.
        weakref.finalize(self, self._free.clear).atexit = False

    def measure(self, passed: Sequence[Any]) -> None:
        """Makes it large enough for a call with these other arguments."""
        shapes = [x.shape for x in passed if isinstance(x, iree.HalBufferView)]
        if shapes != self._shapes:
            answer = iree.VmVariantList(1)
            self._context.invoke(self._size_function, argument_list([*passed, self._placeholder]), answer)
            if (size := answer.get_variant(0)) > self.size:
                # A size that fails must not stay for later calls.
                self.give_back(self._block(size))
                self.size = size
            self._shapes = shapes

    def _block(self, size: int) -> Any:
        with contextlib.suppress(IndexError):
            if (block := self._free.pop()).byte_length() >= size:
                return block
            del block
        try:
            return self._device.allocate(size)
        except (MemoryError, RuntimeError, ValueError) as error:
            raise ExecutionError(
                f"the intermediate tensors, of {size} bytes, are too large for {self._device.name}: {error}"
            ) from None

    def take(self) -> Any:
        """Nothing else uses the block until it is given back."""
        return self._block(self.size)

    def give_back(self, block: Any) -> None:
        self._free.append(block)
