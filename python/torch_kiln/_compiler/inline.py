"""Turns a function's weight arguments into constants, which makes its module self-contained."""

import re
from typing import Any

import torch
import torch_mlir.ir as ir
from torch_mlir.extras.fx_importer import TORCH_DTYPE_TO_MLIR_TYPE

from .._frontend.capture import Captured
from .._frontend.capture.storages import nodes_within
from .._frontend.capture.weights import Weight
from .._frontend.importer import new_context
from .._runtime.arrays import as_real
from .._runtime.convention import converted
from .._support.generic_ir import printed

# The op that makes a constant, and the attribute that holds its value.
_CONSTANT_OPS = {
    "linalg": ("arith.constant", "value"),
    "tosa": ("tosa.const", "values"),
    "stablehlo": ("stablehlo.constant", "value"),
}


def _elements(weight: Weight, argument_type: ir.Type, as_resource: bool) -> ir.Attribute:
    tensor = as_real(weight.tensor.detach())
    if isinstance(argument_type, ir.RankedTensorType):
        stored, tensor = argument_type, converted(tensor, str(argument_type.element_type))
    else:
        stored = ir.RankedTensorType.get(tensor.shape, TORCH_DTYPE_TO_MLIR_TYPE[tensor.dtype]())
    if tensor.numel() == 0:
        return ir.Attribute.parse(f"dense<> : {stored}")
    if tensor.dtype == torch.bool:
        # IREE cannot read a resource of bools.
        return ir.DenseElementsAttr.get(tensor.contiguous().numpy())
    # A copy, so that the module does not change with the model.
    data = tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    if not as_resource:
        return ir.DenseElementsAttr.get(data.numpy(), type=stored)
    name = "weight." + re.sub(r"[^A-Za-z0-9_.]", "_", weight.name)
    return ir.DenseResourceElementsAttr.get_from_buffer(data.numpy(), name, stored, alignment=64)


def _replace_with_constant(argument: Any, weight: Weight, output_type: str) -> None:
    op, attribute = _CONSTANT_OPS.get(output_type, ("torch.vtensor.literal", "value"))
    if any(True for _ in argument.uses):
        # StableHLO's serialiser takes no resources.
        value = {attribute: _elements(weight, argument.type, as_resource=output_type != "stablehlo")}
        argument.replace_all_uses_with(ir.Operation.create(op, [argument.type], attributes=value).result)


def with_known_scales(source: str, captured: Captured) -> str:
    """An imported module in which, if it quantises, the weights that are vectors are literals.

    Integer TOSA needs the values of scales and biases to choose its arithmetic.
    """
    names = (str(node.target) for node in nodes_within(captured.graph))
    if not any(name.startswith("quantized_decomposed.quantize_per_tensor.") for name in names):
        return source
    module = ir.Module.parse(source, new_context())
    *_, function = module.body.operations
    block = function.entry_block
    with function.location, ir.InsertionPoint.at_block_begin(block):
        for argument, weight in zip(
            reversed(list(block.arguments)), reversed(captured.weights), strict=False
        ):
            if weight.tensor.numel() in (1, *weight.tensor.shape):
                _replace_with_constant(argument, weight, "torch")
    return printed(module.operation)


def inline_weights(function: Any, weights: list[Weight], output_type: str) -> None:
    """The weights are the function's last arguments."""
    block = function.entry_block
    first = len(block.arguments) - len(weights)
    with function.location, ir.InsertionPoint.at_block_begin(block):
        for argument, weight in zip(list(block.arguments)[first:], weights, strict=True):
            _replace_with_constant(argument, weight, output_type)
        for index in reversed(range(first, len(block.arguments))):
            block.erase_argument(index)
        inputs = function.type.inputs[:first]
        function.function_type = ir.TypeAttr.get(ir.FunctionType.get(inputs, function.type.results))
    if "arg_attrs" in function.attributes:
        del function.attributes["arg_attrs"]
