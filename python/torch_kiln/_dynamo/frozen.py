"""Inference with weights that are folded and packed once, for as long as they stay the same."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from .._mapped import own_mapped_memory
from .changes import Watch, only_reading
from .graph import CompiledGraph
from .options import Options

# Freezing takes seconds. After a change it waits for so many calls, and each time for longer.
_FIRST_WAIT, _WAIT_FACTOR = 8, 4


class _Weights:
    """One set of tensors that a graph is called with: those of one module."""

    def __init__(self, tensors: Sequence[torch.Tensor], wait: int, forget: Any) -> None:
        own_mapped_memory(tensors)
        self._references = [weakref.ref(tensor, forget) for tensor in tensors]
        self.watch = Watch(tensors)
        self.calls_left, self.next_wait = wait, _FIRST_WAIT
        self.changing: set[int] = set()
        """Those that have changed during the wait."""
        self.graph: CompiledGraph | None = None

    def note(self, changed: set[int]) -> None:
        if self.graph is None:
            self.changing |= changed
            self.calls_left -= 1
        elif changed - self.changing:
            self.graph, self.changing = None, set()
            self.calls_left, self.next_wait = self.next_wait, self.next_wait * _WAIT_FACTOR


class WithFrozenWeights:
    def __init__(self, module: GraphModule, options: Options, positions: Sequence[int]) -> None:
        self._module, self._options = module, options
        inputs = module.graph.find_nodes(op="placeholder")
        self._positions = [n for n in positions if _can_freeze(inputs[n].meta.get("val"))]
        self._general = CompiledGraph(module, options)
        self._known: dict[tuple[int, ...], _Weights] = {}
        self._has_frozen = False

    def _graph_for(self, tensors: Sequence[torch.Tensor]) -> CompiledGraph:
        key, known = tuple(map(id, tensors)), self._known
        if weights := known.get(key):
            weights.note(weights.watch.changed(tensors))
        else:
            wait = _FIRST_WAIT * self._has_frozen
            weights = known[key] = _Weights(tensors, wait, lambda _: known.pop(key, None))
        if weights.graph is None and weights.calls_left <= 0:
            fixed = {self._positions[n]: x for n, x in enumerate(tensors) if n not in weights.changing}
            weights.graph = CompiledGraph(self._module, self._options, fixed) if fixed else self._general
            self._has_frozen = True
        return weights.graph or self._general

    def __call__(self, *inputs: Any) -> Any:
        tensors = [inputs[number] for number in self._positions]
        graph = self._graph_for(tensors) if tensors else self._general
        with only_reading(tensors):
            return graph(*inputs)


def _can_freeze(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and all(isinstance(size, int) for size in value.shape)
    )
