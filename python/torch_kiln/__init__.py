"""Compile PyTorch models through MLIR, and run them with IREE."""

import importlib
from typing import TYPE_CHECKING, Any

from ._accelerate import register_with_accelerate
from .errors import (
    ArgumentError,
    CaptureError,
    DeviceError,
    ExecutionError,
    FileError,
    KilnError,
    LoweringError,
    MismatchError,
)

if TYPE_CHECKING:
    from ._capture.first_trace import register_decomposition
    from ._compile import compile
    from ._lower import lower
    from ._runtime.executable import Executable
    from ._runtime.loaded import load
    from ._tosa import TosaTarget, save_tosa
    from ._training.step import compile_step
    from ._verify import verify

__all__ = [
    "ArgumentError",
    "CaptureError",
    "DeviceError",
    "Executable",
    "ExecutionError",
    "FileError",
    "KilnError",
    "LoweringError",
    "MismatchError",
    "TosaTarget",
    "compile",
    "compile_step",
    "load",
    "lower",
    "register_decomposition",
    "register_with_accelerate",
    "save_tosa",
    "verify",
]

# Loaded on first use, so that `kiln-opt` and `load` work without importing torch.
_HOMES = {
    "compile": "._compile",
    "compile_step": "._training.step",
    "load": "._runtime.loaded",
    "lower": "._lower",
    "register_decomposition": "._capture.first_trace",
    "Executable": "._runtime.executable",
    "TosaTarget": "._tosa",
    "save_tosa": "._tosa",
    "verify": "._verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
