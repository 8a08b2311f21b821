"""Takes a model's result apart when it is traced, and builds it again at each call."""

import copy
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

from ..._runtime.nesting import Tree, constant_as_json
from ...errors import CaptureError
from .arguments import IMMUTABLE

_COMPUTED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def _attributes(value: Any) -> dict[str, Any]:
    slots = [slot for owner in type(value).__mro__ for slot in vars(owner).get("__slots__", ())]
    return {**getattr(value, "__dict__", {}), **{slot: getattr(value, slot, None) for slot in slots}}


def _computed_within(value: Any, seen: set[int], closed: Collection[int] = ()) -> Iterator[Any]:
    """It does not look into the objects in `closed`, by id."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, types.FunctionType):
        held = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        if any(isinstance(x, FakeTensor) for x in pytree.tree_leaves(held)):
            raise CaptureError(
                f"the result holds the function {value.__name__}, which refers to a computed tensor"
            )
    if isinstance(value, IMMUTABLE) or id(value) in closed:
        return
    if isinstance(value, _COMPUTED):
        yield value
        return
    children = list(_attributes(value).values())
    if isinstance(value, dict | list | tuple | set | frozenset | deque):
        children += value.values() if isinstance(value, dict) else value
    for child in children:
        yield from _computed_within(child, seen, closed)


@dataclass(frozen=True)
class _Slot:
    """Stands for the program's result number `index`."""

    index: int
    is_number: bool


def _slot_at(index: int, value: Any) -> _Slot:
    return _Slot(index, is_number=not isinstance(value, torch.Tensor))


@dataclass(frozen=True)
class _Object:
    """An object that pytree does not know, such as a key-value cache, with results inside."""

    template: Any
    slots: dict[int, _Slot]


def _tree(value: Any, slots: dict[int, _Slot], within: tuple[int, ...] = ()) -> Tree:
    """`value` is a result whose tensors and numbers are keys of `slots`."""
    if slot := slots.get(id(value)):
        return {"kind": "number" if slot.is_number else "tensor", "output": slot.index}
    fields = getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
    named: dict[Any, Any] | None = None
    if isinstance(value, tuple) and fields:
        kind, named = "namedtuple", dict(zip(fields, value, strict=True))
    elif isinstance(value, tuple | list | deque):
        kind = "tuple" if isinstance(value, tuple) else "list"
    elif isinstance(value, Mapping):
        kind, named = "dict" if type(value) in (dict, OrderedDict, defaultdict) else "record", dict(value)
    elif is_dataclass(value) and not isinstance(value, type):
        kind, named = "object", _attributes(value)
    elif _holds_results(value, within):
        kind = "object"
        named = {name: x for name, x in _attributes(value).items() if _holds_results(x, (*within, id(value)))}
    else:
        return {"kind": "constant", "value": constant_as_json(value)}
    items = [
        _tree(item, slots, (*within, id(value))) for item in (value if named is None else named.values())
    ]
    keys = {} if named is None else {"name": type(value).__name__, "keys": list(map(constant_as_json, named))}
    return {"kind": kind, **keys, "items": items}


def _holds_results(value: Any, within: Sequence[int]) -> bool:
    return any(True for _ in _computed_within(value, set(within)))


class ResultTemplate:
    def __init__(self, traced: Any, given: Sequence[Any] = ()) -> None:
        """`given` are the stand-ins for the call's objects. `fill` puts the caller's own in their place."""
        self._given = set(map(id, given))
        self.refers_to_given = False
        self.computed: list[Any] = []
        """The traced tensors and symbolic numbers, in order."""
        # pytree would build a torch.Size again as a plain tuple.
        leaves, self._structure = pytree.tree_flatten(
            traced, is_leaf=lambda x: isinstance(x, torch.Size) or id(x) in self._given
        )
        self._leaves = [self._template(leaf) for leaf in leaves]
        self._is_one_tensor = isinstance(traced, torch.Tensor)

    def _slot(self, value: Any) -> _Slot:
        self.computed.append(value)
        return _slot_at(len(self.computed) - 1, value)

    def _template(self, leaf: Any) -> Any:
        if isinstance(leaf, _COMPUTED):
            return self._slot(leaf)
        if isinstance(leaf, IMMUTABLE) and not isinstance(leaf, types.FunctionType):
            return leaf
        seen = set[int]()
        slots = {id(value): self._slot(value) for value in _computed_within(leaf, seen, self._given)}
        self.refers_to_given |= not seen.isdisjoint(self._given)
        return _Object(leaf, slots)

    def fill(self, outputs: Sequence[torch.Tensor], copies: dict[int, Any] | None = None) -> Any:
        """`copies` has the call's object for each traced one, by id, and gets those that this makes."""
        if self._is_one_tensor:
            return outputs[0]
        memo = {} if copies is None else copies

        def filled(leaf: Any) -> Any:
            if isinstance(leaf, _Object):
                # deepcopy takes what its memo holds for an id in place of a copy.
                memo.update({key: filled(slot) for key, slot in leaf.slots.items()})
                return copy.deepcopy(leaf.template, memo)
            if isinstance(leaf, _Slot):
                return outputs[leaf.index].item() if leaf.is_number else outputs[leaf.index]
            return leaf

        return pytree.tree_unflatten(list(map(filled, self._leaves)), self._structure)

    def as_tree(self) -> Tree:
        slots = {id(value): _slot_at(at, value) for at, value in enumerate(self.computed)}
        traced = [
            x.template if isinstance(x, _Object) else self.computed[x.index] if isinstance(x, _Slot) else x
            for x in self._leaves
        ]
        return _tree(pytree.tree_unflatten(traced, self._structure), slots)
