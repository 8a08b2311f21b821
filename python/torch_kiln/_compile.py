"""`compile`: from a model to an Executable."""

from collections.abc import Mapping
from typing import Any

import torch

from . import _cpu
from ._capture import Model, capture
from ._lower import output_type_named
from ._runtime.arguments import Arguments
from ._runtime.executable import Executable
from ._runtime.program import Program
from ._tosa import TosaTarget, tosa_target_for
from .errors import ArgumentError


def compile(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: str = "cpu",
    output_type: str = "linalg",
    tosa_target: TosaTarget | str | None = None,
    dynamic_shapes: Any = None,
) -> Executable:
    """Compiles a module, a function, a ScriptModule or an ExportedProgram for inference.

    With example arguments it compiles now, and accepts only calls like the example, apart from
    the sizes declared in `dynamic_shapes` (as for `torch.export.export`). Without them it compiles
    at the first call, and again for each new shape, dtype or constant. Weights are read when compiling.
    `output_type` is the IR to go through, "linalg" or "tosa".
    """
    route = output_type_named(output_type)
    if route not in ("linalg", "tosa"):
        raise ArgumentError(f"an Executable is compiled through 'linalg' or 'tosa', not {output_type!r}")
    target = tosa_target_for(route, tosa_target)
    if str(backend).lower() != "cpu":
        raise ArgumentError(f"this version of torch-kiln has no backend {backend!r}; use 'cpu'")
    source = Model(model)
    declared = source.dynamic_shapes(dynamic_shapes)

    def compile_for(arguments: Arguments, exactly: bool) -> Program:
        captured = capture(source, arguments, None if exactly else declared, with_seed=True)
        if route == "linalg":
            return _cpu.through_linalg(captured)
        return _cpu.through_tosa(
            captured, target, [x for x in arguments.leaves if isinstance(x, torch.Tensor)]
        )

    examples = source.examples(args, kwargs)
    return Executable(source.signature, compile_for(examples, False) if examples else None, compile_for)
