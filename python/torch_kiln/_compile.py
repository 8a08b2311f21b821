"""`compile`: from a model to an Executable."""

from collections.abc import Mapping
from typing import Any

from . import _cpu
from ._capture import Model, capture
from ._runtime.arguments import Arguments
from ._runtime.executable import Executable
from ._runtime.program import Program
from .errors import ArgumentError

_BACKENDS = {"cpu": _cpu.build_program}


def compile(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: str = "cpu",
    dynamic_shapes: Any = None,
) -> Executable:
    """Compiles a module, a function, a ScriptModule or an ExportedProgram for inference.

    With example arguments it compiles now, and accepts only calls like the example, apart from
    the sizes declared in `dynamic_shapes` (as for `torch.export.export`). Without them it compiles
    at the first call, and again for each new shape, dtype or constant. Weights are read when compiling.
    """
    build = _BACKENDS.get(str(backend).lower())
    if build is None:
        raise ArgumentError(f"this version of torch-kiln has no backend {backend!r}; use 'cpu'")
    source = Model(model)
    declared = source.dynamic_shapes(dynamic_shapes)

    def compile_for(arguments: Arguments, exactly: bool) -> Program:
        return build(capture(source, arguments, None if exactly else declared, with_seed=True))

    examples = source.examples(args, kwargs)
    return Executable(source.signature, compile_for(examples, False) if examples else None, compile_for)
