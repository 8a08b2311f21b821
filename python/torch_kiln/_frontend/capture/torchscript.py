"""Runs TorchScript in Python while tracing.

TorchScript's own interpreter turns every size into a plain integer, which would fix
symbolic sizes, and it hides the source lines. Code that this interpreter does not
cover still runs natively.
"""

import contextlib
import functools
import inspect
import math
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ...errors import CaptureError
from . import origins
from .patches import replaced_in_this_thread

_SCRIPTED: Any = (torch._C.ScriptFunction, torch._C.ScriptMethod)


@dataclass
class _SizeTensor:
    """A size that torch.jit.trace has wrapped in a tensor to do arithmetic on."""

    number: Any


def _number(value: Any) -> Any:
    """The Python number in `value`, or `value` itself."""
    if isinstance(value, _SizeTensor):
        return value.number
    if type(value) is torch.Tensor and value.dim() == 0:
        with torch.utils._python_dispatch._disable_current_modes():
            return value.item()
    return value


def _materialized(value: Any) -> Any:
    if not isinstance(value, _SizeTensor):
        return value
    is_whole = isinstance(value.number, int | torch.SymInt)
    return torch.scalar_tensor(value.number, dtype=torch.int64 if is_whole else torch.float32)


def _raise(message: str, kind: str | None = None) -> None:
    raise RuntimeError(f"{kind or 'Exception'}: {message}")


def _extreme(choose: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(choose, values[0] if len(values) == 1 else values)


def _format(text: str, *values: Any) -> str:
    """Only `{}` is special in TorchScript's templates."""
    first, *rest = text.split("{}")
    return first + "".join(f"{value}{after}" for value, after in zip(values, rest, strict=False))


def _tensor(data: Any, dtype: Any, *_: Any) -> Any:
    # Scripted code numbers its dtypes, which only an operator understands.
    if dtype is not None:
        dtype = torch.ops.aten.empty.memory_format([0], dtype=dtype).dtype
    return (torch.as_tensor if isinstance(data, torch.Tensor) else torch.tensor)(data, dtype=dtype)


def _item(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value


_ALWAYS: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::ListUnpack": tuple,
    "prim::TupleUnpack": tuple,
    "prim::TupleIndex": operator.getitem,
    "prim::Uninitialized": lambda: None,
    "prim::unchecked_cast": lambda value: value,
    "prim::RaiseException": _raise,
    "prim::NumToTensor": _SizeTensor,
    "prim::shape": lambda x: list(x.shape),
    "aten::size": lambda x, dim=None: list(x.shape) if dim is None else x.size(dim),
    "aten::numel": lambda x: x.numel(),
    "aten::len": lambda x: x.size(0) if isinstance(x, torch.Tensor) else len(x),
    "aten::format": _format,
    "aten::warn": lambda *_: None,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__getitem__": operator.getitem,
    "aten::_set_item": lambda items, key, value: operator.setitem(items, key, value) or items,
    "aten::append": lambda items, item: items.append(item) or items,
    "aten::extend": lambda items, more: items.extend(more),
    "aten::insert": lambda items, index, item: items.insert(index, item),
    "aten::pop": lambda items, *where: items.pop(*where),
    "aten::keys": list,
    "aten::items": lambda items: list(items.items()),
    "aten::__contains__": operator.contains,
    "aten::tensor": _tensor,
    "aten::as_tensor": _tensor,
    "aten::Int": lambda x: torch.sym_int(_item(x)),
    "aten::IntImplicit": lambda x: torch.sym_int(_item(x)),
    "aten::Float": lambda x: torch.sym_float(_item(x)),
    "aten::FloatImplicit": lambda x: torch.sym_float(_item(x)),
    "aten::ScalarImplicit": _item,
}
_CONVERSIONS = {kind for kind in _ALWAYS if kind.startswith(("aten::Int", "aten::Float", "aten::Scalar"))}

# For operands that are not tensors.
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{
        f"aten::{name}": getattr(operator, name)
        for name in ["add", "sub", "mul", "neg", "floordiv", "eq", "ne", "lt", "le", "gt", "ge"]
    },
    "aten::div": operator.truediv,
    "aten::remainder": operator.mod,
    "aten::floor": math.floor,
    "aten::ceil": math.ceil,
    "aten::sqrt": torch.sym_sqrt,
    "aten::slice": lambda items, start, end, step: items[start:end:step],
    "aten::list": list,
    "aten::values": lambda items: list(items.values()),
    "aten::add_": operator.iadd,
    "aten::sum": sum,
    "aten::pow": lambda base, exponent: torch.sym_float(base) ** exponent,
    "aten::__not__": torch.sym_not,
    "prim::min": _extreme(torch.sym_min),
    "prim::max": _extreme(torch.sym_max),
}

_ON_SIZE_TENSORS: dict[str, Callable[..., Any]] = {
    "aten::add": lambda x, y, alpha: x + y * alpha,
    "aten::sub": lambda x, y, alpha: x - y * alpha,
    "aten::mul": operator.mul,
    "aten::floor_divide": operator.floordiv,
    "aten::remainder": operator.mod,
    "aten::neg": operator.neg,
}

_STRUCTURAL = {"prim::Constant", "prim::GetAttr", "prim::If", "prim::Loop", "prim::ConstantChunk"}


def _overload(node: Any) -> Any:
    """The torch.ops operator of a node, if calling it from Python means the same."""
    if node.schema() == "(no schema)" or "..." in node.schema():
        return None
    schema = torch._C.parse_schema(node.schema())
    if schema.is_mutable and not isinstance(schema.arguments[0].type, torch.TensorType):
        return None
    # Python cannot pass a list or dict to an operator that is generic in the element type.
    if re.search(r"\b(t|tVal)\b[^.]", node.schema().partition("(")[2]):
        return None
    namespace, name = schema.name.split("::")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    return getattr(packet, schema.overload_name or "default", None)


def _is_covered(block: Any) -> bool:
    def covers(node: Any) -> bool:
        if node.kind() == "prim::TupleConstruct" and not node.output().type().annotation_str.startswith(
            "Tuple"
        ):
            return False
        kind, has_tensors = node.kind(), any(isinstance(x.type(), torch.TensorType) for x in node.inputs())
        known = (
            kind in _STRUCTURAL
            or kind in _ALWAYS
            or (kind in _ON_NUMBERS and not has_tensors)
            or _overload(node) is not None
        )
        return known and all(map(_is_covered, node.blocks()))

    return all(map(covers, block.nodes()))


class _Interpreter:
    def __init__(self) -> None:
        self._values: dict[int, Any] = {}

    def run(self, block: Any, inputs: list[Any]) -> list[Any]:
        self._values.update(zip((value.unique() for value in block.inputs()), inputs, strict=True))
        for node in block.nodes():
            with origins.assume(origins.innermost_in(node.sourceRange().replace("\n", " "))):
                results = self._results(node, [self._values[value.unique()] for value in node.inputs()])
            self._values.update(zip((value.unique() for value in node.outputs()), results, strict=False))
        return [self._values[value.unique()] for value in block.outputs()]

    def _results(self, node: Any, operands: list[Any]) -> Any:
        match node.kind():
            case "prim::Constant":
                return [node.output().toIValue()]
            case "prim::GetAttr":
                owner = operands[0]
                is_module = isinstance(owner, torch._C.ScriptModule)
                return [owner.getattr(node.s("name")) if is_module else getattr(owner, node.s("name"))]
            case "prim::ConstantChunk":
                return operands[0].chunk(node.i("chunks"), node.i("dim"))
            case "prim::If":
                return self.run(list(node.blocks())[0 if operands[0] else 1], [])
            case "prim::Loop":
                limit, condition, *carried = operands
                for iteration in range(limit):
                    if not condition:
                        break
                    condition, *carried = self.run(next(node.blocks()), [iteration, *carried])
                return carried
        result = self._call(node, operands)
        return result or () if node.outputsSize() != 1 or node.kind().endswith("Unpack") else [result]

    def _call(self, node: Any, operands: list[Any]) -> Any:
        kind = node.kind()
        if any(isinstance(operand, _SizeTensor) for operand in operands):
            if kind in _CONVERSIONS:
                return _ALWAYS[kind](_number(operands[0]))
            if (arithmetic := _ON_SIZE_TENSORS.get(kind.removesuffix("_"))) and (
                isinstance(operands[0], _SizeTensor) or not kind.endswith("_")
            ):
                numbers = [_number(operand) for operand in operands]
                if all(isinstance(number, int | torch.SymInt) for number in numbers):
                    result = operands[0] if kind.endswith("_") else _SizeTensor(None)
                    result.number = arithmetic(*numbers)
                    return result
            operands = [_materialized(operand) for operand in operands]
        if kind in _ALWAYS:
            return _ALWAYS[kind](*(map(_number, operands) if kind in _CONVERSIONS else operands))
        if kind in _ON_NUMBERS and not any(isinstance(operand, torch.Tensor) for operand in operands):
            return _ON_NUMBERS[kind](*operands)
        overload = _overload(node)
        given = list(zip(overload._schema.arguments, operands, strict=True))
        keywords = {parameter.name: value for parameter, value in given if parameter.kwarg_only}
        return overload(*(value for parameter, value in given if not parameter.kwarg_only), **keywords)


def signature_of(function: Any) -> inspect.Signature | None:
    """The signature of a scripted function or method, or None for anything else."""
    if not isinstance(function, _SCRIPTED):
        return None
    parameters = [
        inspect.Parameter(
            argument.name if argument.name.isidentifier() else f"argument_{index}",
            inspect.Parameter.KEYWORD_ONLY
            if argument.kwarg_only
            else inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=argument.default_value if argument.has_default_value() else inspect.Parameter.empty,
        )
        for index, argument in enumerate(function.schema.arguments)
    ]
    return inspect.Signature(parameters[isinstance(function, torch._C.ScriptMethod) :])


def _interpret(function: Any, graph: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    signature = signature_of(function)
    assert signature is not None
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    owner = [function.owner] if isinstance(function, torch._C.ScriptMethod) else []
    inputs = [*owner, *bound.arguments.values()]
    # TorchScript converts an int that is passed for a float.
    for index, parameter in enumerate(graph.inputs()):
        if isinstance(parameter.type(), torch.FloatType):
            inputs[index] = torch.sym_float(inputs[index])
    return _materialized(_Interpreter().run(graph, inputs)[0])


def _call_scripted(native: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_covered(graph := function.inlined_graph):
        return _interpret(function, graph, args, kwargs)
    if any(map(graph.findAllNodes, ("aten::_pack_padded_sequence", "aten::_pad_packed_sequence"))):
        raise CaptureError("scripted code cannot use packed sequences; compile the Python module")
    return native(function, *args, **kwargs)


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Within this, scripted code that this thread calls is interpreted, wherever it is nested."""
    with contextlib.ExitStack() as patches:
        for kind in _SCRIPTED:
            ours = functools.partial(_call_scripted, kind.__call__)
            patches.enter_context(replaced_in_this_thread(kind, "__call__", ours))
        yield
