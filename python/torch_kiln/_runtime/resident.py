"""The state of a loaded model, which stays on a GPU between calls since nothing else can see it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from . import arrays
from .devices import Device


@dataclass(frozen=True)
class _Held:
    device: Device
    buffer: Any
    staging: np.ndarray
    """It has the shape and dtype of what the buffer holds."""

    def __post_init__(self) -> None:
        self.device.adopt(self)


class Resident:
    def __init__(self, array: np.ndarray) -> None:
        """`array` is dense, and `on_host` brings it up to date."""
        self.parts = arrays.as_real(array)
        self._held: _Held | None = None

    def hold(self, device: Device, buffer: Any, staging: np.ndarray) -> None:
        self._held = _Held(device, buffer, staging)

    def view_on(self, device: Device, dtype: str) -> Any:
        """A buffer view, or None if the device does not have it in that dtype."""
        held = self._held
        if held is None or held.device is not device or held.staging.dtype.name != dtype:
            return None
        return device.view_as(held.buffer, held.staging)

    def on_host(self) -> np.ndarray:
        if held := self._held:
            with held.device.in_use():
                held.device.download(held.buffer, held.staging)
            self.parts[...] = held.staging
        return self.parts
