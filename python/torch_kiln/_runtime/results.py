"""Takes a model's result apart when it is traced, and builds it again at each call."""

import copy
import types
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

from ..errors import CaptureError
from .arguments import IMMUTABLE

_COMPUTED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def _computed_within(value: Any, seen: set[int]) -> Iterator[Any]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, types.FunctionType):
        held = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        if any(isinstance(x, FakeTensor) for x in pytree.tree_leaves(held)):
            raise CaptureError(
                f"the result holds the function {value.__name__}, which refers to a computed tensor"
            )
    if isinstance(value, IMMUTABLE):
        return
    if isinstance(value, _COMPUTED):
        yield value
        return
    children = list(getattr(value, "__dict__", {}).values())
    for owner in type(value).__mro__:
        children += [getattr(value, slot, None) for slot in vars(owner).get("__slots__", ())]
    if isinstance(value, dict | list | tuple | set | frozenset | deque):
        children += value.values() if isinstance(value, dict) else value
    for child in children:
        yield from _computed_within(child, seen)


def _pytree_would_change(value: Any) -> bool:
    """pytree builds a torch.Size again as a plain tuple."""
    return isinstance(value, torch.Size)


class _Slot:
    """Stands for the program's result number `index`."""

    def __init__(self, index: int, is_number: bool) -> None:
        self.index = index
        self.is_number = is_number

    def fill(self, tensors: Sequence[torch.Tensor]) -> Any:
        return tensors[self.index].item() if self.is_number else tensors[self.index]


class _Object:
    """An object that pytree does not know, such as a key-value cache, with results inside."""

    def __init__(self, template: Any, slots: dict[int, _Slot]) -> None:
        self.template = template
        self.slots = slots

    def fill(self, tensors: Sequence[torch.Tensor]) -> Any:
        # deepcopy takes what its memo holds for an id in place of a copy.
        return copy.deepcopy(self.template, {key: slot.fill(tensors) for key, slot in self.slots.items()})


class ResultTemplate:
    def __init__(self, traced: Any) -> None:
        self.computed: list[Any] = []
        """The traced tensors and symbolic numbers, in order."""
        leaves, self._structure = pytree.tree_flatten(traced, is_leaf=_pytree_would_change)
        self._leaves = [self._template(leaf) for leaf in leaves]

    def _slot(self, value: Any) -> _Slot:
        self.computed.append(value)
        return _Slot(len(self.computed) - 1, is_number=not isinstance(value, torch.Tensor))

    def _template(self, leaf: Any) -> Any:
        if isinstance(leaf, _COMPUTED):
            return self._slot(leaf)
        if isinstance(leaf, IMMUTABLE) and not isinstance(leaf, types.FunctionType):
            return leaf
        return _Object(leaf, {id(value): self._slot(value) for value in _computed_within(leaf, set())})

    def fill(self, tensors: Sequence[torch.Tensor]) -> Any:
        leaves = [leaf.fill(tensors) if isinstance(leaf, _Slot | _Object) else leaf for leaf in self._leaves]
        return pytree.tree_unflatten(leaves, self._structure)
