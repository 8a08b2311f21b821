"""Reads the inputs that a command line names."""

import json
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import click
import numpy as np

from .._runtime import arrays
from ..errors import FileError

_DTYPES = arrays.DTYPE_OF_ELEMENT | {"ui8": "uint8", "c64": "complex64", "c128": "complex128"}
_DAMAGE = (
    EOFError,
    MemoryError,
    SyntaxError,
    ValueError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)
_TYPE = re.compile(rf"((?:[0-9]+x)*)({'|'.join(_DTYPES)})")


@dataclass(frozen=True)
class Inputs:
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.args or self.kwargs)


def random_array(shape: Sequence[int], dtype: str, generator: np.random.Generator) -> np.ndarray:
    """Integers are 0 or 1, which suits masks and most indices."""
    if arrays.is_complex(dtype):
        parts = random_array([*shape, 2], "float64", generator)
        return parts.view("complex128")[..., 0].astype(dtype)
    try:
        drawn = generator.standard_normal(shape) if "float" in dtype else generator.integers(0, 2, shape)
    except (MemoryError, ValueError):
        raise click.UsageError(f"an input of shape {list(shape)} is too large") from None
    return np.asarray(drawn).astype(arrays.numpy_dtype(dtype))


def _usable(array: Any, path: str) -> np.ndarray:
    if not isinstance(array, np.ndarray):
        raise FileError(f"{path} holds a member that is not a .npy array")
    # NumPy writes bfloat16 as two raw bytes.
    if array.dtype == np.dtype("V2"):
        return array.view(arrays.numpy_dtype("bfloat16"))
    if array.dtype.name not in _DTYPES.values():
        raise FileError(f"{path} holds {array.dtype}; an input must be one of {', '.join(_DTYPES.values())}")
    return array if array.dtype.isnative else arrays.copied(array)


def _read_file(path: str) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise FileError(f"{path} is not a .npy or .npz file")
            file.seek(0)
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return _usable(content, path)
            return {name: _usable(content[name], path) for name in content.files}
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from None
    except _DAMAGE as error:
        raise FileError(f"cannot read {path}: {error}") from None


def _value(text: str, generator: np.random.Generator) -> Any:
    if found := _TYPE.fullmatch(text):
        return random_array([int(size) for size in found[1].split("x")[:-1]], _DTYPES[found[2]], generator)
    try:
        constant = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        if not isinstance(constant, list | dict):
            return constant
    except ValueError:
        pass
    if not os.path.exists(text) and not text.endswith((".npy", ".npz")):
        raise click.UsageError(f"the input {text!r} is not a file, a type like 1x128xi64, or a constant")
    return _read_file(text)


def read_inputs(texts: Sequence[str]) -> Inputs:
    inputs, generator = Inputs(), np.random.default_rng(0)

    def add(name: str | None, value: Any) -> None:
        if name in inputs.kwargs:
            raise click.UsageError(f"the input '{name}' is given twice")
        if name is None:
            inputs.args.append(value)
        else:
            inputs.kwargs[name] = value

    for text in texts:
        name, separator, rest = text.partition("=")
        is_named = separator and name.isidentifier() and not os.path.exists(text)
        value = _value(rest if is_named else text, generator)
        if is_named or not isinstance(value, dict):
            add(name if is_named else None, value)
            continue
        # These are the names that numpy.savez gives to positional arrays.
        for key, array in value.items():
            add(None if re.fullmatch(r"arr_[0-9]+", key) else key, array)
    return inputs
