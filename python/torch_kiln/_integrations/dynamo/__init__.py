"""The backend behind `torch.compile(model, backend="kiln")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext
from torch.fx import GraphModule

from ..._frontend.decompositions.composites import our_expansions
from ..._frontend.decompositions.layers.gradients import BEFORE_PARTITION
from ..._frontend.watch.mapped import own_mapped_memory
from .encoders import zero_padded_positions
from .frozen import WithFrozenWeights
from .graph import CompiledGraph
from .options import Options
from .overlaps import guarded
from .partition import partition


def _is_inference(module: GraphModule, examples: Sequence[Any]) -> bool:
    sets_grad_mode = any(node.target is torch._C._set_grad_enabled for node in module.graph.nodes)
    needs_grad = any(isinstance(x, torch.Tensor) and x.requires_grad for x in examples)
    return not (needs_grad and (torch.is_grad_enabled() or sets_grad_mode))


def _of_modules(module: GraphModule, examples: Sequence[Any]) -> list[bool]:
    """For each input. Dynamo also takes for weights what has a fixed address, as a static cache has."""
    sources = [getattr(node, "_dynamo_source", None) for node in module.graph.find_nodes(op="placeholder")]
    return [
        isinstance(x, torch.nn.Parameter)
        or source is None
        or source.guard_source.is_unspecialized_nn_module()
        for x, source in zip(examples, sources, strict=True)
    ]


def _weight_positions(of_modules: Sequence[bool]) -> list[int]:
    """Of the parameters and buffers that the graph being compiled leaves as they are."""
    known: Any = TracingContext.get().fw_metadata
    if known.tokens or any(x.mutates_metadata for x in known.input_info):
        return []
    fixed = [number for number in known.static_input_indices if not known.input_info[number].mutates_data]
    # AOTAutograd renumbers the inputs if it takes tensor subclasses apart.
    is_renumbered = len(known.input_info) != len(of_modules)
    return [number for number in fixed if is_renumbered or of_modules[number]]


def _changed_inputs(count: int) -> list[int]:
    """Of the `count` that Dynamo passes. AOTAutograd renumbers them if it merges some that overlap."""
    known: Any = TracingContext.get().fw_metadata
    changed = [number for number, x in enumerate(known.input_info) if x.mutates_data]
    return changed if len(known.input_info) == count or not changed else list(range(count))


def backend(
    module: GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`mode` chooses among Inductor's settings, and means nothing here."""
    is_on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in examples)
    settings = Options.parse(options or {}, "cuda" if is_on_gpu else "cpu")
    own_mapped_memory(x for x in examples if type(x) is torch.nn.Parameter)

    changed: list[int] = []
    of_modules = _of_modules(module, examples)

    def for_backward(graph: GraphModule, _: Sequence[Any]) -> Any:
        return make_boxed_func(CompiledGraph(graph, settings))

    def for_training(graph: GraphModule, _: Sequence[Any]) -> Any:
        changed.extend(_changed_inputs(len(examples)))
        return make_boxed_func(CompiledGraph(graph, settings))

    def for_inference(graph: GraphModule, _: Sequence[Any]) -> Any:
        changed.extend(_changed_inputs(len(examples)))
        return make_boxed_func(WithFrozenWeights(graph, settings, _weight_positions(of_modules)))

    compiler = aot_autograd(
        fw_compiler=for_training,
        bw_compiler=for_backward,
        inference_compiler=for_inference,
        partition_fn=partition,
        decompositions=BEFORE_PARTITION,
        keep_inference_input_mutations=_is_inference(module, examples),
    )
    zero_padded_positions(module)
    with our_expansions():
        compiled = compiler(module, examples)
    return guarded(compiled, module, examples, set(changed), settings)
