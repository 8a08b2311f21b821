"""Refuses a model whose next call would depend on Python state that a program cannot carry."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from ..errors import CaptureError
from .python_state import Change, PythonState

aten = torch.ops.aten
_READ_NO_VALUES = (aten.sym_size.int, aten.sym_numel.default, aten.sym_stride.int)


def _storages(value: Any) -> set[int]:
    return {x.untyped_storage()._cdata for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor)}


def _constants(traced: GraphModule) -> Iterator[tuple[Node, torch.Tensor]]:
    for node in traced.graph.find_nodes(op="get_attr"):
        if isinstance(tensor := operator.attrgetter(node.target)(traced), torch.Tensor):
            yield node, tensor


def _varying(traced: GraphModule, changes: list[Change]) -> set[int]:
    """The storages whose values differ from call to call."""
    replaced = _storages([change.old for change in changes])
    nodes = {node for node, tensor in _constants(traced) if _storages(tensor) & replaced}
    storages: set[int] = set()
    for node in traced.graph.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        inherits = node.target not in _READ_NO_VALUES and any(
            used in nodes or _storages(used.meta.get("val")) & storages for used in node.all_input_nodes
        )
        if node.op == "placeholder" or is_random or inherits:
            nodes.add(node)
            storages |= _storages(node.meta.get("val"))
    return storages


def _same(first: GraphModule, second: GraphModule) -> bool:
    return first.code == second.code and all(
        x is y or torch.equal(x, y)
        for (_, x), (_, y) in zip(_constants(first), _constants(second), strict=True)
    )


def require_no_history(
    state: PythonState, first: GraphModule, trace_again: Callable[[], GraphModule]
) -> None:
    """Caches, and values that the model only stores, are fine. A second trace tells them from state."""
    changes = state.changes()
    if not changes:
        return
    stored = [(change, x, x._version) for change in changes for x in change.tensors]
    second = trace_again()
    if stored:
        read = _storages([tensor for _, tensor in _constants(second)])
        varying, kept = (
            _varying(first, changes),
            {id(x) for change in state.changes() for x in change.tensors},
        )
        culprits = [
            change
            for change, x, version in stored
            if _storages(x) & read and (_storages(x) & varying or x._version != version or id(x) not in kept)
        ]
    else:
        culprits = [] if _same(first, second) else changes
    if culprits:
        names = ", ".join(dict.fromkeys(f"'{change.name}'" for change in culprits))
        raise CaptureError(
            f"the model changes {names}, and its next call depends on that; pass such state as an "
            "argument, or keep it in a tensor whose shape and dtype stay the same"
        )
