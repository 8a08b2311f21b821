"""Gives TOSA that has dynamic sizes the sizes of one call, as its consumer would."""

import operator
from collections.abc import Sequence

import torch_mlir.ir as ir

_SHAPE_ARITHMETIC = {
    "tosa.add_shape": operator.add,
    "tosa.sub_shape": operator.sub,
    "tosa.mul_shape": operator.mul,
    "tosa.div_floor_shape": operator.floordiv,
    "tosa.mod_shape": operator.mod,
    "tosa.min_shape": min,
    "tosa.max_shape": max,
}


def _numbers(shape: ir.Value) -> list[int]:
    return list(ir.DenseIntElementsAttr(shape.owner.attributes["values"]))


def _evaluate(op: ir.Operation) -> list[int] | None:
    if op.name == "tosa.dim":
        return [op.operands[0].type.shape[op.attributes["axis"].value]]
    if op.name == "tosa.concat_shape":
        return [number for part in op.operands for number in _numbers(part)]
    if op.name in _SHAPE_ARITHMETIC:
        return list(map(_SHAPE_ARITHMETIC[op.name], *map(_numbers, op.operands)))
    return None


def _refine(op: ir.Operation) -> None:
    """Infers the result's shape, which must agree with the sizes that were static."""
    declared = op.result.type
    (inferred,) = ir.InferShapedTypeOpInterface(op).inferReturnTypeComponents(
        operands=list(op.operands),
        attributes=ir.DictAttr.get({name: op.attributes[name] for name in op.attributes}),
    )
    assert all(old < 0 or old == new for old, new in zip(declared.shape, inferred.shape, strict=True)), str(
        op
    )
    op.result.set_type(ir.RankedTensorType.get(inferred.shape, declared.element_type))


def substitute_sizes(module: ir.Module, shapes: Sequence[Sequence[int]]) -> None:
    function = module.body.operations[0]
    *ops, results = function.entry_block.operations
    with module.context, ir.Location.unknown():
        for argument, shape in zip(function.arguments, shapes, strict=True):
            argument.set_type(ir.RankedTensorType.get(list(shape), argument.type.element_type))
        for op in ops:
            if (numbers := _evaluate(op.operation)) is not None:
                values = {"values": ir.Attribute.parse(f"dense<{numbers}> : tensor<{len(numbers)}xindex>")}
                constant = ir.Operation.create(
                    "tosa.const_shape", [op.result.type], [], values, ip=ir.InsertionPoint(op)
                )
                op.result.replace_all_uses_with(constant.result)
                op.erase()
            elif any("?" in str(result.type) for result in op.results):
                _refine(op.operation)
        types = [[value.type for value in values] for values in (function.arguments, results.operands)]
        function.function_type = ir.TypeAttr.get(ir.FunctionType.get(*types))
    module.operation.verify()
