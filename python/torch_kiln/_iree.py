"""Compiles kiln-opt's output with IREE, for the CPU of this machine."""

from collections.abc import Mapping

import torch
from iree.compiler import CompilerToolError, compile_str

from ._capture import Captured
from ._runtime.iree_module import Function, allowed_cores, load_functions
from .errors import KilnError

_FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-llvmcpu-debug-symbols=false",
    "--iree-input-demote-f64-to-f32=false",
    # @prepare has taken the constant work already.
    "--iree-opt-const-eval=false",
]
# The passes that take a module with TOSA in it the rest of the way to IREE.
FINISH_FOR_IREE = ["func.func(kiln-expand-math)", "kiln-runtime-interface"]


def input_count(captured: Captured) -> int:
    return len(captured.graph.graph.find_nodes(op="placeholder"))


def numbered_weights(captured: Captured) -> dict[int, torch.Tensor]:
    """By their number among the graph's inputs."""
    first = input_count(captured) - len(captured.weights)
    return dict(enumerate((weight.tensor for weight in captured.weights), first))


def compile_and_load(source: str, input_type: str, *names: str) -> list[Function]:
    """`input_type` is "tosa", or "none" for linalg."""
    flags = [*_FLAGS, f"--iree-llvmcpu-number-of-threads={len(allowed_cores())}"]
    try:
        flatbuffer = compile_str(source, input_type=input_type, extra_args=flags)
    except CompilerToolError as error:
        raise KilnError(f"IREE could not compile the lowered model: {str(error)[:4000]}") from None
    return load_functions(flatbuffer, *names)


def run_prepare(prepare: Function, weights: Mapping[int, torch.Tensor]) -> list[torch.Tensor]:
    results = [torch.empty(shape, dtype=dtype, device="cpu") for dtype, shape in prepare.output_types]
    prepare([prepare.borrow(index, weights[index]) for index in prepare.inputs], results)
    return results
