"""Keeps the bodies of kernels out of IREE's passes for the host, which would walk them some fifty times.

Those passes need only a kernel's head, where it takes its buffers and numbers.
"""

import collections
from typing import Any

from iree.compiler import ir

from ..._support.generic_ir import operations, parsed, printed

# IREE keeps this op, and its operands, until a kernel is lowered.
_STAND_IN, _NUMBER = "util.optimization_barrier", "kiln.body"
_FEWEST_LINES, _LINES_PER_DISPATCH = 8000, 10


def are_large(source: str) -> bool:
    """Whether the kernels are worth starting IREE twice, and reading the host's code once more."""
    return source.count("\n") > _FEWEST_LINES + _LINES_PER_DISPATCH * source.count('"flow.dispatch"')


def _kernels(module: Any) -> list[Any]:
    ops = operations(module, lambda op: op.name not in ("func.func", "util.func", "util.initializer"))
    return [op for op in ops if op.name == "func.func" and op.parent != module]


def _without_name(kernel: Any) -> str:
    text = kernel.get_asm(print_generic_op_form=True, use_local_scope=True, assume_verified=True)
    return text.replace(str(kernel.attributes["sym_name"]), "", 1)


class KernelBodies:
    def __init__(self, source: str) -> None:
        module = parsed(source, with_dialects=True)
        self._bodies = collections.defaultdict[int, list[Any]](list)
        # Equal kernels get one number, so that IREE still merges them.
        numbers: dict[str, int] = {}
        with module.context, ir.Location.unknown():
            self._holder = ir.Operation.create("builtin.module", regions=1)
            for kernel in _kernels(module):
                self._take(
                    kernel.regions[0].blocks[0], numbers.setdefault(_without_name(kernel), len(numbers))
                )
        self.without_them = printed(module)

    def _take(self, block: Any, number: int) -> None:
        *ops, end = (op.operation for op in block)
        count = max((n + 1 for n, op in enumerate(ops) if op.name.startswith("stream.")), default=0)
        given = [x for x in block.arguments if str(x.type) != "!stream.binding"]
        given += [result for op in ops[:count] for result in op.results]
        types = [x.type for x in given]
        body = self._holder.regions[0].blocks.append(*types)
        self._bodies[number].append(body)
        for op in ops[count:]:
            body.append(op)
        for value, argument in zip(given, body.arguments, strict=True):
            value.replace_all_uses_except(argument, ops[:count])
        attributes = {_NUMBER: ir.IntegerAttr.get(ir.IndexType.get(), number)}
        ir.Operation.create(_STAND_IN, types, given, attributes, ip=ir.InsertionPoint(end))

    def put_back(self, text: str) -> str:
        """Into what IREE has made of the module without them. This works once."""
        module = ir.Module.parse(text, self._holder.context)
        for kernel in _kernels(module.operation):
            (stand_in,) = (op for op in kernel.regions[0].blocks[0] if _NUMBER in op.attributes)
            body = self._bodies[int(stand_in.attributes[_NUMBER])].pop()
            for argument, value in zip(body.arguments, stand_in.operands, strict=True):
                argument.replace_all_uses_with(value)
            for op in list(body):
                op.move_before(stand_in)
            stand_in.erase()
        return printed(module.operation)
