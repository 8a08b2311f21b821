"""TOSA's targets, and its files."""

import os
import shutil
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._support import subprocesses
from .._support.files import replacing
from ..errors import ArgumentError, KilnError

TARGET_ATTRIBUTE = "kiln.tosa_target"
_KNOWN = {
    "version": ["1.0", "1.1.draft"],
    "level": ["8k", "none"],
    "profiles": ["pro_int", "pro_fp"],
    "extensions": (
        "int16 int4 bf16 fp8e4m3 fp8e5m2 fft variable controlflow "
        "doubleround inexactround dynamic mxfp int64 shape"
    ).split(),
}


@dataclass(frozen=True, kw_only=True)
class TosaTarget:
    """What the consumer of the TOSA supports. A part left as None is the smallest that fits."""

    version: str | None = None
    profiles: Sequence[str] | None = None
    extensions: Sequence[str] | None = None
    level: str | None = None
    allow_narrowing: bool = False
    """Compute in 32 bits where the target has no 64, even if the values may not fit."""

    def __post_init__(self) -> None:
        for part, known in _KNOWN.items():
            given, is_list = getattr(self, part), part.endswith("s")
            if given is None:
                continue
            if is_list == isinstance(given, str) or any(
                x not in known for x in (given if is_list else [given])
            ):
                wanted = "a list from" if is_list else "one of"
                raise ArgumentError(f"a TOSA target's {part} must be {wanted} {known}, not {given!r}")
        if self.version == "1.0" and {"int64", "shape", "mxfp"} & set(self.extensions or ()):
            raise ArgumentError("the int64, shape and mxfp extensions need TOSA version '1.1.draft'")


def tosa_target_for(output_type: str, given: TosaTarget | str | None) -> TosaTarget:
    """A string is a version."""
    if given is not None and output_type != "tosa":
        raise ArgumentError("tosa_target needs output_type='tosa'")
    return given if isinstance(given, TosaTarget) else TosaTarget(version=given)


def tosa_pipeline(target: TosaTarget, *flags: str) -> str:
    options = {
        "version": target.version,
        "level": target.level,
        "profiles": ",".join(target.profiles or ()),
        "extensions": None if target.extensions is None else ",".join(target.extensions) or "none",
        "allow-narrowing": "true" if target.allow_narrowing else None,
        **dict.fromkeys(flags, "true"),
    }
    return (
        "torch-backend-to-tosa-backend-pipeline{"
        + " ".join(f"{k}={v}" for k, v in options.items() if v)
        + "}"
    )


def _flatbuffer(text: str) -> bytes:
    tool = shutil.which(
        "tosa-translate", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    )
    if tool is None:
        raise KilnError("writing a .tosa file needs Arm's tosa-tools; install torch-kiln's 'tosa' extra")
    if (done := subprocesses.run([tool, "--serialize", "-", "-o", "-"], text)).returncode:
        raise KilnError(f"tosa-translate failed:\n{done.stderr.decode(errors='replace')[:2000]}")
    return done.stdout


def require_tosa_path(path: str | os.PathLike[str]) -> Path:
    if Path(path).suffix not in (".tosa", ".mlir"):
        raise ArgumentError(f"the path must end in .tosa or .mlir: {path}")
    return Path(path)


def save_tosa(module: Any, path: str | os.PathLike[str]) -> None:
    """Writes what `lower` gave for "tosa": as a flatbuffer for .tosa, and as text for .mlir.

    The text is in generic form, which IREE, tosa-tools and mlir-opt all read.
    """
    path = require_tosa_path(path)
    if not hasattr(module, "operation") or TARGET_ATTRIBUTE not in module.operation.attributes:
        raise ArgumentError("save_tosa takes a module that was lowered with output_type='tosa'")
    text = module.operation.get_asm(print_generic_op_form=True)
    with replacing(path) as draft:
        draft.write_bytes(_flatbuffer(text) if path.suffix == ".tosa" else text.encode())
