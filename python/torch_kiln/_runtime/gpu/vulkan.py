"""A Vulkan device, and copies to it and back."""

from typing import Any

import iree.runtime as iree
import numpy as np

from ..._support.forks import kept_forever
from ..hardware import vulkan_gpus
from .device import Block, Copies, Gpu

_ON_HOST = iree.MemoryType.HOST_LOCAL | iree.MemoryType.DEVICE_VISIBLE
_STAGING = iree.BufferUsage.TRANSFER | iree.BufferUsage.MAPPING_SCOPED


class Vulkan(Gpu):
    name = "Vulkan"

    def __init__(self) -> None:
        super().__init__(kept_forever(iree.get_driver("vulkan")).create_device(vulkan_gpus()[0].iree_id))
        self._done, self._submissions = kept_forever(self.hal.create_semaphore(0)), 0
        # Memory that the host does not cache is slow to read, but a phone may have no other.
        cached = _ON_HOST | iree.MemoryType.HOST_CACHED
        uses = self.hal.allocator.query_buffer_compatibility(cached, _STAGING, _STAGING, 4)
        self._memory = cached if uses & int(iree.BufferCompatibility.ALLOCATABLE) else _ON_HOST

    def _staging(self, block: Block) -> Any:
        size = block.buffer.byte_length()
        if block.staging is None or block.staging.byte_length() < size:
            block.staging = self.hal.allocator.allocate_buffer(self._memory, _STAGING, size)
        return block.staging

    def _mapped(self, content: np.ndarray, block: Block) -> np.ndarray:
        return self._staging(block).map().asarray(content.shape, content.dtype)

    def _transfer(self, copies: Copies, is_upload: bool) -> None:
        """All in one submission, since each has to be waited for."""
        commands = iree.HalCommandBuffer(self.hal)
        for content, block in copies:
            ends = self._staging(block), block.buffer
            length = min(len(content) + -len(content) % 4, block.buffer.byte_length())
            commands.copy(*(ends if is_upload else reversed(ends)), length=length)
        commands.end()
        self._submissions += 1
        self.hal.queue_execute(commands, [], [(self._done, self._submissions)])
        self._done.wait(self._submissions)

    def upload(self, copies: Copies) -> None:
        for content, block in copies:
            self._mapped(content, block)[:] = content
        self._transfer(copies, is_upload=True)

    def download(self, copies: Copies) -> None:
        self._transfer(copies, is_upload=False)
        for content, block in copies:
            content[:] = self._mapped(content, block)
