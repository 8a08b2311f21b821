"""Traces an op quickly if an earlier one had operands of the same kinds, as in a model's repeated layers.

make_fx takes about a millisecond to find an op's result and record it, and more with dynamic sizes. The
first such op takes that path, and so makes all checks and guards. The others copy what it gave.
"""

import contextlib
import functools
import types
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.fx import Node, Proxy
from torch.fx.experimental.proxy_tensor import _ProxyTensor, get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.types import py_sym_types

from .storages import storage_of

_CPU = torch.device("cpu")
_PLAIN = frozenset(
    [types.NoneType, bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format]
)


class _Unusual(Exception):
    """More than its kind matters of an operand."""


class _Result(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[Any, ...]
    view_offset: Any
    """None unless it is a view of the first operand."""
    is_dynamic: bool
    tensor_meta: Any


@functools.cache
def _is_repeatable(op: Any) -> bool:
    is_builtin = isinstance(op, OpOverload) and op.namespace in ("aten", "prims")
    return (
        is_builtin and not op._schema.is_mutable and [str(x.type) for x in op._schema.returns] == ["Tensor"]
    )


def _sizes(sizes: Any) -> tuple[Any, ...]:
    return tuple([x if type(x) is int else x.node._expr for x in sizes])


class _Repeats:
    def __init__(self, mode: Any, fake_mode: Any) -> None:
        self._fake_mode = fake_mode
        self._tracer, self._graph, self._trace = mode.tracer, mode.tracer.graph, mode.__torch_dispatch__
        self._results: dict[Hashable, _Result | None] = {}
        self._compute, self._numbers = mode.__sym_dispatch__, dict[Hashable, Any]()

    def _kind(self, x: Any) -> Hashable:
        if (kind := type(x)) is FakeTensor:
            tracked = self._tracer.tensor_tracker.get(x)
            is_known = tracked is None or tracked.constant is not None or x.constant is not None
            if is_known or x.layout is not torch.strided or x.fake_device != _CPU:
                raise _Unusual
            flags = x.requires_grad, x.is_conj(), x.is_neg()
            return x.dtype, flags, _sizes((*x.shape, *x.stride(), x.storage_offset()))
        if kind in _PLAIN:
            return kind, x
        if kind is torch.SymInt:
            return x.node._expr
        if isinstance(x, list | tuple):
            return tuple([self._kind(item) for item in x])
        raise _Unusual

    def _argument(self, x: Any) -> Any:
        """What stands for an operand in the graph."""
        if (kind := type(x)) is FakeTensor:
            return self._tracer.tensor_tracker[x].proxy.node
        if kind is torch.SymInt:
            number = x.node.maybe_as_int()
            return get_proxy_slot(x, self._tracer).force().node if number is None else number
        if kind in _PLAIN:
            return x
        items = [self._argument(item) for item in x]
        return tuple(items) if isinstance(x, tuple) else items

    def _arguments(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return self._argument(args), {name: self._argument(x) for name, x in kwargs.items()}

    def _learned(self, op: OpOverload, args: Any, kwargs: Any, result: Any, last: Node) -> _Result | None:
        """None unless tracing has added, after `last`, just this op and arithmetic on sizes."""
        added = []
        while (last := last.next).op != "root":
            added += [] if isinstance(last.meta.get("val"), py_sym_types) else [last]
        try:
            self._kind(result)
        except _Unusual:
            return None
        if type(result) is not FakeTensor or added != [node := self._argument(result)]:
            return None
        if node.target is not op or (node.args, node.kwargs) != self._arguments(args, kwargs):
            return None
        values = [x.meta["val"] for x in node.all_input_nodes]
        operands = list(filter(torch.is_tensor, values))
        if (
            has_free_unbacked_symbols([result, *values])
            or result.is_conj()
            or result.is_neg()
            or not operands
        ):
            return None
        offset, is_view = result.storage_offset(), storage_of(result) in map(storage_of, operands)
        if is_view and (len(operands) > 1 or result is args[0] or result.dtype != args[0].dtype):
            return None
        if not is_view and (type(offset) is not int or offset):
            return None
        is_dynamic = any(x._has_symbolic_sizes_strides for x in (result, operands[0]))
        layout = result.shape, result.stride(), offset if is_view else None
        return _Result(result.dtype, *layout, is_dynamic, node.meta["tensor_meta"])

    def _repeated(self, op: OpOverload, args: Any, kwargs: Any, known: _Result) -> FakeTensor:
        node = self._graph.create_node("call_function", op, *self._arguments(args, kwargs), op._opname)
        mode = self._fake_mode
        unguarded = mode.shape_env.suppress_guards() if known.is_dynamic else contextlib.nullcontext()
        with no_python_dispatcher(), in_kernel_invocation_manager(mode), unguarded:
            if known.view_offset is None:
                meta = torch.empty_strided(known.shape, known.strides, dtype=known.dtype, device="meta")
            else:
                meta = torch.as_strided(args[0], known.shape, known.strides, known.view_offset)
        # The node has a tensor of its own, since the model may reshape the result in place.
        result, node.meta["val"] = FakeTensor(mode, meta, _CPU), FakeTensor(mode, meta, _CPU)
        node.meta["tensor_meta"] = known.tensor_meta
        self._tracer.tensor_tracker[result] = _ProxyTensor(Proxy(node, self._tracer), None)
        return result

    def dispatch(self, _: Any, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_repeatable(op):
            return self._trace(op, kinds, args, kwargs)
        kwargs = kwargs or {}
        try:
            key = op, torch.get_default_dtype(), *kwargs, self._kind((*args, *kwargs.values()))
        except _Unusual:
            return self._trace(op, kinds, args, kwargs)
        if known := self._results.get(key):
            return self._repeated(op, args, kwargs, known)
        last, result = self._graph._root.prev, self._trace(op, kinds, args, kwargs)
        if key not in self._results:
            self._results[key] = self._learned(op, args, kwargs, result, last)
        return result

    def compute(self, op: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        """Arithmetic on sizes. Equal formulas would not do as the key: one may have come from a stride."""
        if not all(type(x) in _PLAIN or (isinstance(x, py_sym_types) and x.node.has_hint()) for x in args):
            return self._compute(op, kinds, args, kwargs)
        key = op, *(repr(x) if type(x) in _PLAIN else x.node for x in args)
        if key not in self._numbers:
            self._numbers[key] = self._compute(op, kinds, args, kwargs)
        return self._numbers[key]


def copy_repeats(fake_mode: Any) -> None:
    """Call this inside make_fx."""
    mode: Any = get_proxy_mode()
    if not mode.pre_dispatch:
        repeats = _Repeats(mode, fake_mode)
        mode.__torch_dispatch__ = types.MethodType(repeats.dispatch, mode)
        mode.__sym_dispatch__ = repeats.compute
