"""`lower`: from a model to a portable MLIR module."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch_mlir.ir as ir

from ._capture import Captured, Model, capture
from ._capture.weights import Weight
from ._import import import_graph, new_context
from ._native import run_pipeline
from .errors import ArgumentError, LoweringError

LINALG_PIPELINE = "torch-backend-to-linalg-on-tensors-backend-pipeline"
_OUTPUT_TYPES = {"torch": "torch", "linalg": "linalg", "linalg_on_tensors": "linalg", "raw": "raw"}


def output_type_named(name: Any) -> str:
    """Accepts any letter case, and `-` for `_`."""
    spelled = str(getattr(name, "value", name)).lower().replace("-", "_")
    if spelled in _OUTPUT_TYPES:
        return _OUTPUT_TYPES[spelled]
    if spelled in ("stablehlo", "mhlo"):
        raise ArgumentError(
            f"torch-kiln does not emit {spelled}. Use output_type='linalg' for portable IR, "
            "backend='cpu' to run the model, or torch_mlir.fx.export_and_import for StableHLO"
        )
    if spelled == "tosa":
        raise ArgumentError("this version of torch-kiln does not emit TOSA. Use output_type='linalg'")
    raise ArgumentError(f"unknown output_type {name!r}; use 'torch', 'linalg' or 'raw'")


def _passes(output_type: str, legal_ops: Collection[str]) -> list[str]:
    if output_type == "torch":
        option = f"{{backend-legal-ops={','.join(legal_ops)}}}" if legal_ops else ""
        return [f"torchdynamo-export-to-torch-backend-pipeline{option}"]
    return [LINALG_PIPELINE] if output_type == "linalg" else []


def _constant(weight: Weight, argument_type: ir.Type) -> ir.Value:
    is_builtin = isinstance(argument_type, ir.RankedTensorType)
    element = str(argument_type).partition("],")[2].removesuffix(">")
    stored = (
        argument_type if is_builtin else ir.RankedTensorType.get(weight.tensor.shape, ir.Type.parse(element))
    )
    if weight.tensor.numel() == 0:
        value = ir.Attribute.parse(f"dense<> : {stored}")
    elif weight.tensor.dtype == torch.bool:
        # IREE cannot read a resource of bools.
        value = ir.DenseElementsAttr.get(weight.tensor.contiguous().numpy())
    else:
        # A copy, so that the module does not change with the model.
        data = weight.tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        name = "weight." + re.sub(r"[^A-Za-z0-9_.]", "_", weight.name)
        value = ir.DenseResourceElementsAttr.get_from_buffer(data.numpy(), name, stored, alignment=64)
    kind = "arith.constant" if is_builtin else "torch.vtensor.literal"
    return ir.Operation.create(kind, [argument_type], attributes={"value": value}).result


def _inline_weights(function: Any, weights: list[Weight]) -> None:
    block = function.entry_block
    first = len(block.arguments) - len(weights)
    with function.location, ir.InsertionPoint.at_block_begin(block):
        for argument, weight in zip(list(block.arguments)[first:], weights, strict=True):
            argument.replace_all_uses_with(_constant(weight, argument.type))
        for index in reversed(range(first, len(block.arguments))):
            block.erase_argument(index)
        inputs = function.type.inputs[:first]
        function.function_type = ir.TypeAttr.get(ir.FunctionType.get(inputs, function.type.results))
    if weights:
        del function.attributes["arg_attrs"]


def lower_captured(
    functions: Mapping[str, Captured],
    output_type: str,
    legal_ops: Collection[str] = (),
    external_weights: bool = False,
) -> ir.Module:
    context = new_context()
    module = ir.Module.create(ir.Location.unknown(context))
    for name, captured in functions.items():
        if captured.interface.mutated:
            raise LoweringError(
                "the model changes an input or a buffer in place, which a module with the model's plain "
                "signature cannot express. Call model.eval() if it is in training mode, or use compile"
            )
        lowered = ir.Module.parse(
            run_pipeline(import_graph(captured, name), *_passes(output_type, legal_ops)), context
        )
        function = lowered.body.operations[0]
        if not external_weights:
            with context:
                _inline_weights(function, captured.weights)
        module.body.append(function)
    return module


def lower(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    output_type: str = "torch",
    dynamic_shapes: Any = None,
    external_weights: bool = False,
) -> ir.Module:
    """Lowers `model` to a module whose @forward takes and returns its tensors, flattened in order.

    `output_type` is "torch", "linalg", or "raw" for the torch dialect as imported.
    `dynamic_shapes` is as for `torch.export.export`. With `external_weights` the weights are
    further arguments, each with its name in a `kiln.weight` attribute; otherwise the module holds them.
    """
    output_type = output_type_named(output_type)
    source = Model(model)
    captured = capture(source, source.required_examples(args, kwargs), source.dynamic_shapes(dynamic_shapes))
    return lower_captured({"forward": captured}, output_type, external_weights=external_weights)
