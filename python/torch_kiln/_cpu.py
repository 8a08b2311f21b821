"""Compiles a captured graph for the CPU of this machine, and loads it."""

import functools
import platform
from pathlib import Path

import torch
from iree.compiler import CompilerToolError, compile_str

from ._capture import Captured
from ._import import import_graph
from ._native import run_pipeline
from ._runtime.iree_module import allowed_cores, borrow, load_functions
from ._runtime.program import Program
from .errors import KilnError, LoweringError

_IREE_FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-llvmcpu-debug-symbols=false",
    "--iree-input-demote-f64-to-f32=false",
    # @prepare has taken the constant work already.
    "--iree-opt-const-eval=false",
]
_DTYPES = {
    **{"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64},
    **{"i1": torch.bool, "i8": torch.int8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64},
}


@functools.cache
def _vector_registers() -> tuple[int, int]:
    """The width in bits and the number of this CPU's vector registers."""
    if platform.machine() in ("aarch64", "arm64"):
        return 128, 32
    features = Path("/proc/cpuinfo").read_text().split()
    return (512, 32) if "avx512f" in features else (256, 16) if "avx" in features else (128, 16)


def _compile_with_iree(source: str) -> bytes:
    flags = [*_IREE_FLAGS, f"--iree-llvmcpu-number-of-threads={len(allowed_cores())}"]
    try:
        return compile_str(source, input_type="none", extra_args=flags)
    except CompilerToolError as error:
        raise KilnError(f"IREE could not compile the lowered model: {str(error)[:4000]}") from None


def build_program(captured: Captured) -> Program:
    bits, registers = _vector_registers()
    options = f"vector-bits={bits} vector-registers={registers} threads={len(allowed_cores())}"
    tuned = run_pipeline(import_graph(captured), f"kiln-cpu-pipeline{{{options}}}")
    if captured.has_data_dependent_outputs:
        raise LoweringError("the size of a result depends on the values of a tensor, which is not supported")
    prepare, forward = load_functions(_compile_with_iree(tuned), "prepare", "forward")

    # What @prepare gives is numbered after the graph's own inputs.
    count = len(captured.graph.graph.find_nodes(op="placeholder"))
    weights = dict(enumerate((weight.tensor for weight in captured.weights), count - len(captured.weights)))
    prepared = [torch.empty(shape, dtype=_DTYPES[element], device="cpu") for element, shape in prepare.types]
    prepare([borrow(weights[index]) for index in prepare.inputs], prepared)
    # Copies, so that a later change to the model cannot reach some weights and miss the prepared ones.
    parameters = {index: weights[index].detach().clone() for index in forward.inputs if index in weights}
    return Program(captured.interface, forward, parameters | dict(enumerate(prepared, count)))
