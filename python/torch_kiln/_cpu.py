"""Compiles a captured graph for the CPU of this machine, and loads it."""

import functools
import platform
from collections.abc import Sequence
from pathlib import Path

import torch

from ._capture import Captured
from ._import import import_graph
from ._iree import FINISH_FOR_IREE, compile_and_load, input_count, numbered_weights, run_prepare
from ._native import run_pipeline
from ._runtime.iree_module import allowed_cores
from ._runtime.program import Loaded, Program
from ._tosa import TosaTarget, tosa_pipeline
from .errors import LoweringError


@functools.cache
def _vector_registers() -> tuple[int, int]:
    """The width in bits and the number of this CPU's vector registers."""
    if platform.machine() in ("aarch64", "arm64"):
        return 128, 32
    features = Path("/proc/cpuinfo").read_text().split()
    return (512, 32) if "avx512f" in features else (256, 16) if "avx" in features else (128, 16)


def _load(captured: Captured, weights: dict[int, torch.Tensor], lowered: str, input_type: str) -> Loaded:
    if captured.has_data_dependent_outputs:
        raise LoweringError("the size of a result depends on the values of a tensor, which is not supported")
    prepare, forward = compile_and_load(lowered, input_type, "prepare", "forward")
    # What @prepare gives is numbered after the graph's own inputs.
    prepared = dict(enumerate(run_prepare(prepare, weights), input_count(captured)))
    # Copies, so that a later change to the model cannot reach some weights and miss the prepared ones.
    kept = {index: weights[index].detach().clone() for index in forward.inputs if index in weights}
    return Loaded(forward, kept | prepared)


def through_linalg(captured: Captured) -> Program:
    bits, registers = _vector_registers()
    options = f"vector-bits={bits} vector-registers={registers} threads={len(allowed_cores())}"
    tuned = run_pipeline(import_graph(captured), f"kiln-cpu-pipeline{{{options}}}")
    loaded = _load(captured, numbered_weights(captured), tuned, "none")
    return Program(captured.interface, lambda inputs: loaded)


def through_tosa(captured: Captured, target: TosaTarget, examples: Sequence[torch.Tensor]) -> Program:
    """IREE cannot run TOSA with dynamic sizes, so each new shape gets code of its own."""
    source, weights = import_graph(captured), numbered_weights(captured)
    if captured.interface.guards:
        weights = {index: weight.detach().clone() for index, weight in weights.items()}

    @functools.cache
    def load(shapes: tuple[torch.Size, ...]) -> Loaded:
        sizes = ",".join("x".join(map(str, shape)) or "-" for shape in shapes)
        passes = [f"func.func(torch-fix-sizes{{sizes={sizes}}})"] if shapes else []
        passes += [tosa_pipeline(target, "prepare-weights", "check-values"), *FINISH_FOR_IREE]
        return _load(captured, weights, run_pipeline(source, *passes), "tosa")

    load(tuple(x.shape for x in examples))
    return Program(captured.interface, lambda inputs: load(tuple(x.shape for x in inputs)))
