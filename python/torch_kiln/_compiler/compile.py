"""`compile`: from a model to an Executable."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from .._frontend.capture import Model
from .._runtime.executable import Executable
from .._support.stages import IrFolder
from ..errors import ArgumentError
from .backend.targets import Toolchain, toolchain_for
from .executable import CompilingExecutable
from .lower import output_type_named
from .tosa import TosaTarget, tosa_target_for
from .traces import Options, Route


def route_named(output_type: str, tosa_target: TosaTarget | str | None, toolchain: Toolchain) -> Route:
    route = output_type_named(output_type)
    if route not in ("linalg", "tosa", "stablehlo"):
        raise ArgumentError(
            f"an Executable is compiled through 'linalg', 'tosa' or 'stablehlo', not {output_type!r}"
        )
    if route == "tosa" and toolchain.target.backend == "reference":
        raise ArgumentError(
            "the reference backend runs linalg; for TOSA, use save_tosa and tosa_reference_model"
        )
    target = tosa_target_for(route, tosa_target)
    if route != "stablehlo":
        return target if route == "tosa" else None
    if toolchain != toolchain_for("cpu"):
        raise ArgumentError("StableHLO runs on XLA, on this machine's CPU; leave out backend and target")
    return "stablehlo"


def options_for(
    backend: str = "cpu",
    target: str | None = None,
    output_type: str = "linalg",
    tosa_target: TosaTarget | str | None = None,
    dynamic_shapes: Any = None,
    keep_ir: str | os.PathLike[str] | None = None,
) -> Options:
    toolchain, folder = toolchain_for(backend, target), None if keep_ir is None else IrFolder(keep_ir)
    return Options(toolchain, route_named(output_type, tosa_target, toolchain), dynamic_shapes, folder)


def compile(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: str = "cpu",
    target: str | None = None,
    output_type: str = "linalg",
    tosa_target: TosaTarget | str | None = None,
    dynamic_shapes: Any = None,
    keep_ir: str | os.PathLike[str] | None = None,
) -> Executable:
    """Compiles a module, a function, a ScriptModule or an ExportedProgram for inference.

    With example arguments it compiles now, and accepts only calls like the example, apart from
    the sizes declared in `dynamic_shapes` (as for `torch.export.export`). Without them it compiles
    at the first call, and again for each new shape, dtype or constant.
    Each call follows the model as it is then: its weights, its training mode and its other attributes.

    `backend` is "cpu", "cuda", "vulkan" or "reference". `target` names a CPU or GPU, like "x86-64-v3" or
    "sm_86"; by default it is this machine's. `output_type` is the IR to go through: "linalg", "tosa",
    or "stablehlo", which XLA runs.
    `keep_ir` names a folder for the IR of every stage.
    """
    source = Model(model)
    options = options_for(
        backend, target, output_type, tosa_target, source.dynamic_shapes(dynamic_shapes), keep_ir
    )
    return CompilingExecutable(
        source, dataclasses.replace(options, warns=True), source.examples(args, kwargs)
    )
