"""Finds the real tensors that a traced graph reads, and makes them its inputs."""

import operator
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch._subclasses import FakeTensor

from ..errors import CaptureError


@dataclass(frozen=True)
class Weight:
    name: str
    tensor: torch.Tensor


def _identity(tensor: torch.Tensor) -> Hashable:
    """The same for tied weights, and for a parameter and its `.data`."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg(), tensor.is_conj()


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
