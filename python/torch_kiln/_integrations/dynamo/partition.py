"""Divides a training graph into its forward and backward parts."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree as pytree

aten = torch.ops.aten
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _rank(node: Node) -> int:
    first = next(iter(pytree.tree_leaves(node.meta.get("val"))), None)
    return first.dim() if isinstance(first, torch.Tensor) else 0


def _images(graph: Graph) -> set[Node]:
    """The results of convolutions, and what is computed from those. Kernels store their channels last."""
    images: set[Node] = set()
    for node in graph.nodes:
        follows = any(x in images and _rank(x) == _rank(node) for x in node.all_input_nodes)
        computes = node.target is operator.getitem or not getattr(node.target, "is_view", True)
        starts = node.target is aten.convolution.default
        if _rank(node) in _CHANNELS_LAST and (starts or (follows and computes)):
            images.add(node)
    return images


def _laid_out(node: Node, layout: torch.memory_format) -> Node:
    copy = node.graph.call_function(aten.clone.default, (node,), {"memory_format": layout})
    copy.meta = node.meta | {"val": node.meta["val"].clone(memory_format=layout)}
    return copy


def partition(
    joint: GraphModule, inputs: Sequence[Any], *, num_fwd_outputs: int, **options: Any
) -> tuple[GraphModule, GraphModule]:
    """Images are saved with their channels last, so that neither part has to transpose them."""
    forward, backward = min_cut_rematerialization_partition(
        joint, inputs, num_fwd_outputs=num_fwd_outputs, **options
    )
    end, images = forward.graph.output_node(), _images(forward.graph)
    outputs: list[Any] = list(end.args[0])  # type: ignore[arg-type]
    saved = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    start = next(node for node in backward.graph.nodes if node.op != "placeholder")
    for number, node in enumerate(outputs[num_fwd_outputs:], num_fwd_outputs):
        if node not in images or node in outputs[:num_fwd_outputs] or node.name not in saved:
            continue
        if not node.meta["val"].is_contiguous():
            continue
        with forward.graph.inserting_before(end):
            outputs[number] = _laid_out(node, _CHANNELS_LAST[_rank(node)])
        taken = saved[node.name]
        readers = list(taken.users)
        with backward.graph.inserting_before(start):
            plain = _laid_out(taken, torch.contiguous_format)
        for reader in readers:
            reader.replace_input_with(taken, plain)
        taken.meta = taken.meta | {"val": outputs[number].meta["val"]}
    end.args = (tuple(outputs),)
    forward.recompile()
    backward.recompile()
    return forward, backward
