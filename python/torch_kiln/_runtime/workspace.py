"""Memory for a program's intermediate tensors, kept from one call to the next."""

from collections.abc import Sequence
from typing import Any

import iree.runtime as iree

from . import arrays
from .devices import Device


def argument_list(references: Sequence[Any]) -> Any:
    arguments = iree.VmVariantList(len(references))
    for reference in references:
        arguments.push_ref(reference)
    return arguments


class Workspace:
    def __init__(self, device: Device, context: Any, size_function: Any) -> None:
        self._device, self._context, self._size_function = device, context, size_function
        self._shapes: list[Any] | None = None
        self._allocate(1)

    def _allocate(self, size: int) -> None:
        self._buffer = self._device.view(arrays.empty((size,), "uint8")).get_buffer()
        self.size = size

    def buffer_for(self, passed: Sequence[Any]) -> Any:
        """`passed` are the call's other arguments."""
        shapes = [x.shape for x in passed if isinstance(x, iree.HalBufferView)]
        if shapes != self._shapes:
            answer = iree.VmVariantList(1)
            self._context.invoke(self._size_function, argument_list([*passed, self._buffer]), answer)
            if (needed := answer.get_variant(0)) > self.size:
                self._allocate(needed)
            self._shapes = shapes
        return self._buffer
