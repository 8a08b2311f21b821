"""Finds the real tensors that a traced graph reads, and makes them its inputs."""

import contextlib
import operator
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

from ..errors import CaptureError


@dataclass(frozen=True)
class Weight:
    name: str
    tensor: torch.Tensor


def _identity(tensor: torch.Tensor) -> Hashable:
    """The same for tied weights, and for a parameter and its `.data`."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _names(module: torch.nn.Module | None) -> dict[Hashable, str]:
    named = [*module.named_parameters(), *module.named_buffers()] if module else []
    return {_identity(tensor): name for name, tensor in named if tensor.layout == torch.strided}


def lift_weights(traced: torch.fx.GraphModule, module: torch.nn.Module | None) -> list[Weight]:
    """Appends a placeholder to the graph for each weight returned."""
    graph, names = traced.graph, _names(module)
    first_op = next(node for node in graph.nodes if node.op != "placeholder")
    weights: list[Weight] = []
    placeholders: dict[Hashable, torch.fx.Node] = {}
    for node in list(graph.find_nodes(op="get_attr")):
        tensor = operator.attrgetter(node.target)(traced)
        if not isinstance(tensor, torch.Tensor):
            continue
        if isinstance(tensor, FakeTensor) or not tensor.is_cpu or tensor.layout != torch.strided:
            kind = "fake" if isinstance(tensor, FakeTensor) else tensor.layout
            raise CaptureError(
                f"the model holds a {kind} tensor on {tensor.device}; weights must be dense, on the CPU"
            )
        if (key := _identity(tensor)) not in placeholders:
            with graph.inserting_before(first_op):
                placeholders[key] = graph.placeholder(f"weight_{len(weights)}")
            weights.append(Weight(names.get(key, f"constant{len(weights)}"), tensor))
        node.replace_all_uses_with(placeholders[key])
    traced.recompile()
    return weights


@contextlib.contextmanager
def attributes_kept(module: torch.nn.Module | None) -> Iterator[None]:
    """Undoes what a trace assigns to a module's attributes, so that it keeps no fake tensor.

    A buffer or tensor attribute that is assigned a new value counts as updated in place.
    """
    tables = [
        (f"{prefix}." if prefix else "", table, dict(table))
        for prefix, child in (module.named_modules() if module else ())
        for table in (vars(child), child._buffers, child._parameters)
        if isinstance(table, dict)
    ]
    assigned = []
    try:
        yield
    finally:
        for prefix, table, before in tables:
            for name, value in list(table.items()):
                if value is before.get(name) or not pytree.tree_any(
                    lambda x: isinstance(x, FakeTensor), value
                ):
                    continue
                if name in before:
                    assigned.append((prefix + name, before[name], value))
                    table[name] = before[name]
                else:
                    del table[name]
    updates = [(name, old, new) for name, old, new in assigned if isinstance(old, torch.Tensor)]
    for name, old, new in updates:
        if not isinstance(new, torch.Tensor) or (old.shape, old.dtype) != (new.shape, new.dtype):
            raise CaptureError(
                f"the model assigns '{name}' a value of another shape or dtype; state must keep both"
            )
    # Copied first, in case one attribute takes the old value of another.
    for old, new in [(old, new.clone()) for _, old, new in updates]:
        old.copy_(new)
