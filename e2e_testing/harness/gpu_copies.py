"""Watches the copies between the host and a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import pytest

from torch_kiln._runtime.gpu.cuda import Cuda
from torch_kiln._runtime.gpu.device import Copies
from torch_kiln._runtime.gpu.vulkan import Vulkan


def copied_bytes(monkeypatch: pytest.MonkeyPatch) -> list[int]:
    """The size of each array that is copied from now on."""
    sizes: list[int] = []

    def counted(gpu: Any, transfer: Callable[..., None], copies: Copies) -> None:
        sizes.extend(len(content) for content, _ in copies)
        transfer(gpu, copies)

    for kind in Cuda, Vulkan:
        for name in "upload", "download":
            monkeypatch.setattr(kind, name, functools.partialmethod(counted, getattr(kind, name)))
    return sizes
