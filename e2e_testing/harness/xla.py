"""Runs a module from `lower` on XLA, as its user would."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_mlir.ir as ir

from torch_kiln._compiler.backend.xla import compiled_by_xla, on_device
from torch_kiln._compiler.stablehlo import artifact_of
from torch_kiln._runtime import arrays


def _refined(module: Any, shapes: Sequence[Sequence[int]]) -> bytes:
    """A @main of static sizes calls @forward, and jaxlib works out all other sizes."""
    from jaxlib import _jax

    kind = ir.SymbolTable(module.operation)["forward"].type
    static = [
        f"tensor<{'x'.join([*map(str, shape), str(x.element_type)])}>"
        for shape, x in zip(shapes, kind.inputs, strict=True)
    ]
    numbers, results = range(len(static)), ", ".join(map(str, kind.results))
    main = [
        f"func.func @main({', '.join(f'%a{n}: {static[n]}' for n in numbers)}) -> ({results}) {{",
        *(f"%b{n} = stablehlo.convert %a{n} : ({static[n]}) -> {kind.inputs[n]}" for n in numbers),
        f"%r:{len(kind.results)} = call @forward({', '.join(f'%b{n}' for n in numbers)}) : {kind}",
        f"return {', '.join(f'%r#{n}' for n in range(len(kind.results)))} : {results} }}",
    ]
    forward = str(module.body.operations[0]).replace("func.func @forward", "func.func private @forward", 1)
    return _jax.mlir.refine_polymorphic_shapes("\n".join([forward, *main]).encode())


def on_xla(module: Any, inputs: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
    """With XLA's default options."""
    inputs = list(map(arrays.as_real, inputs))
    is_dynamic = "?" in str(ir.SymbolTable(module.operation)["forward"].type)
    artifact = _refined(module, [x.shape for x in inputs]) if is_dynamic else artifact_of(module)
    run = compiled_by_xla(artifact, is_exact=False)
    return lambda: [arrays.copied(x, place="cpu") for x in run(list(map(on_device, inputs)))]
