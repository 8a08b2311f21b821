"""Runs IREE's compiler, unless the cache has its answer."""

import functools
import importlib.metadata
import re
from collections.abc import Sequence

from .._stages import ir_folder
from ..errors import LoweringError
from . import cache

_FLAGS = [
    "--iree-input-demote-f64-to-f32=false",
    # @prepare has taken the constant work already, and left what would only make the weights larger.
    "--iree-opt-const-eval=false",
    "--iree-opt-const-expr-hoisting=false",
    # In nested regions IREE loses the offsets of tensors that share an allocation. Branches keep them.
    "--iree-preprocessing-pass-pipeline=builtin.module(util.func(convert-scf-to-cf))",
    "--iree-vm-bytecode-module-strip-source-map",
    # The input is still verified. Doing so after each pass takes a third of the time.
    "--verify=false",
]

# In the function's own body; a kernel's is indented further.
_CONTROL_FLOW = re.compile(r'^    (%\S+ = )?"scf\.', re.MULTILINE)


@functools.cache
def _versions() -> str:
    return " ".join(map(importlib.metadata.version, ("torch-kiln", "iree-base-compiler")))


def _summary(diagnostics: str) -> str:
    errors = [line[:400] for line in diagnostics.splitlines() if re.search("error:|LLVM ERROR", line)]
    return "\n".join(errors[:3]) or diagnostics[:2000]


def compile_module(source: str, without_locations: str, flags: Sequence[str], name: str) -> bytes:
    """Lines of the user's code serve only the errors, so moving them keeps the cached code."""
    flags = [*_FLAGS, *flags]
    if _CONTROL_FLOW.search(without_locations):
        # With reusable command buffers, IREE has copied garbage from the result of a loop.
        flags.append("--iree-hal-indirect-command-buffers=false")
    key = cache.key_for(_versions(), *flags, without_locations)
    if folder := ir_folder():
        dumps = folder.entry(f"iree-{name}")
        flags += [f"--dump-compilation-phases-to={dumps}", f"--iree-hal-dump-executable-binaries-to={dumps}"]
    elif (cached := cache.fetch(key)) is not None:
        return cached

    from iree.compiler import CompilerToolError, compile_str

    try:
        binary = compile_str(source, input_type="none", extra_args=flags)
    except CompilerToolError as error:
        raise LoweringError(f"IREE could not compile the lowered model:\n{_summary(str(error))}") from None
    cache.store(key, binary)
    return binary
