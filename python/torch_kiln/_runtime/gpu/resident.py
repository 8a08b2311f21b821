"""The state of a loaded model, which stays on a GPU between calls since nothing else can see it."""

from dataclasses import dataclass

import numpy as np

from .. import arrays
from ..convention import converted, stored_dtype
from .device import Block, Gpu, Operand


@dataclass(frozen=True)
class _Held:
    gpu: Gpu
    operand: Operand

    def __post_init__(self) -> None:
        self.gpu.adopt(self)


class Resident:
    def __init__(self, array: np.ndarray) -> None:
        """`array` is dense, and `on_host` brings it up to date."""
        self.parts = arrays.as_real(array)
        self._held: _Held | None = None

    def on(self, gpu: Gpu, element: str) -> Operand:
        """Whoever changes the state does so in this operand."""
        held = self._held
        if not held or held.gpu is not gpu or held.operand.array.dtype != stored_dtype(self.parts, element):
            array = converted(self.on_host(), element)
            block = Block(gpu.allocate(array.nbytes))
            if array.size:
                gpu.follow([])
                gpu.upload([(arrays.as_bytes(array), block)])
                gpu.wait()
            held = self._held = _Held(gpu, Operand(array, block))
        return held.operand

    def on_host(self) -> np.ndarray:
        if (held := self._held) and self.parts.size:
            array, block = held.operand.array, held.operand.block
            assert block
            with held.gpu.lock, held.gpu.in_use():
                held.gpu.follow([])
                held.gpu.download([(arrays.as_bytes(array), block)])
            self.parts[...] = array
        return self.parts
