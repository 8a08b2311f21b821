"""What CUDA and Vulkan have in common."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import iree.runtime as iree
import numpy as np

from ..._support.forks import new_lock
from ..arrays import Array
from ..devices import Device


@dataclass(slots=True)
class Block:
    """Memory on a GPU."""

    buffer: Any
    address: int | None = None
    """For CUDA, once it has been asked for."""
    staging: Any = None
    """For Vulkan, the host's memory that copies pass through."""


@dataclass(slots=True)
class Operand:
    """A dense array with the dtype that the code takes."""

    array: Array
    block: Block | None = None
    """Where the GPU has its values, unless it works in the array's own memory."""


Copies = Sequence[tuple[np.ndarray, Block]]
"""Each array is the bytes of an operand."""


class Gpu(Device, abc.ABC):
    def __init__(self, hal: Any) -> None:
        super().__init__(hal)
        self.lock = new_lock()

    def allocate(self, size: int) -> Any:
        # Vulkan copies and fills whole words, and no GPU allocates nothing.
        return self.hal.allocator.allocate_buffer(
            iree.MemoryType.DEVICE_LOCAL, iree.BufferUsage.DEFAULT, max(size + -size % 4, 4)
        )

    def follow(self, operands: Sequence[Operand]) -> None:
        """Puts the next copies and kernels after the work that others have queued on the operands."""

    @abc.abstractmethod
    def upload(self, copies: Copies) -> None: ...

    @abc.abstractmethod
    def download(self, copies: Copies) -> None: ...

    def wait(self) -> None:
        """Until the copies and kernels so far are done."""

    def block_of(self, result: Any) -> Block:
        """For a buffer view that IREE returned."""
        return Block(result.get_buffer())

    def land(self, result: Any, operand: Operand) -> None:
        """Gives an overwritten operand its new values, which IREE may have put elsewhere."""
        operand.block = Block(result.get_buffer(), staging=operand.block and operand.block.staging)
