"""Plain objects as arguments, such as a key-value cache.

An object is *opened* into a pytree of its attributes. The trace gets a stand-in that is built from those, and
each call repeats on the caller's object what the model did to the stand-in.
"""

import types
from collections import OrderedDict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from ..._runtime.interface import Path, spelled
from ...errors import ArgumentError
from .holders import differing_keys, entries, slots_of
from .reach import is_open

_CONTAINERS = (list, dict, OrderedDict)
# A program takes no integers, so one travels as a tensor's size. Tracing treats the sizes 0 and 1 apart.
_COUNT_OFFSET, _LARGEST_COUNT = 2, 1 << 24


def plain_key(entry: Any) -> Hashable:
    """The key, attribute name or index in one step of a pytree path."""
    return getattr(entry, "key", getattr(entry, "name", getattr(entry, "idx", None)))


def is_plain_object(value: Any) -> bool:
    """Whether its `__dict__` is all that there is to it."""
    kind = type(value)
    is_plain = kind.__new__ in (object.__new__, types.SimpleNamespace.__new__) and is_open(kind)
    if not is_plain or issubclass(kind, torch.nn.Module):
        return False
    return hasattr(value, "__dict__") and not (slots_of(kind) or hasattr(kind, "__del__"))


class Opened(dict[Any, Any]):
    """The entries of an object, or of a list or dict within one."""

    def __init__(self, kind: Any, items: Any = ()) -> None:
        """`kind` is the class. For an object that occurs again, it is the number of the first occurrence."""
        super().__init__(items)
        self.kind = kind


class Count(NamedTuple):
    """An integer that changes from call to call."""

    size: torch.Tensor


pytree.register_pytree_node(
    Opened,
    lambda x: (list(x.values()), (x.kind, tuple(x))),
    lambda values, context: Opened(context[0], zip(context[1], values, strict=True)),
    flatten_with_keys_fn=lambda x: ([(pytree.MappingKey(k), y) for k, y in x.items()], (x.kind, tuple(x))),
)


def is_opened(value: Any) -> bool:
    return type(value) is Opened


def _holder(value: Any) -> Any:
    return value if type(value) in _CONTAINERS else vars(value)


def refill(holder: Any, content: Any) -> None:
    (holder.extend if isinstance(holder, list) else holder.update)(content)


def opened(arguments: Any, counts: Collection[Path]) -> tuple[Any, list[Any]]:
    """The pytree, and the objects, lists and dicts that were opened. The integers at `counts` are dynamic."""
    found: list[Any] = []
    numbers: dict[int, int] = {}

    def visit(value: Any, path: Path) -> Any:
        if type(value) is int and path in counts and 0 <= value <= _LARGEST_COUNT:
            return Count(torch.empty(value + _COUNT_OFFSET, dtype=torch.uint8, device="cpu"))
        if id(value) in numbers:
            return Opened(numbers[id(value)])
        if type(value) in _CONTAINERS or is_plain_object(value):
            numbers[id(value)] = len(found)
            found.append(value)
            items = entries(_holder(value)).items()
            return Opened(type(value), [(key, visit(x, (*path, key))) for key, x in items])
        if pytree.tree_is_leaf(value):
            return value
        if not isinstance(value, tuple):
            raise ArgumentError(
                f"argument '{spelled(path)}' is a {type(value).__name__}; an object may hold tensors, "
                "constants, tuples, lists, dicts and other plain objects"
            )
        return pytree.tree_map_with_path(
            lambda keys, x: visit(x, (*path, *map(plain_key, keys))), value, is_leaf=lambda x: x is not value
        )

    tree = pytree.tree_map_with_path(
        lambda keys, x: visit(x, tuple(map(plain_key, keys))) if is_plain_object(x) else x, arguments
    )
    return tree, found


def closed(tree: Any) -> tuple[Any, list[Any]]:
    """The inverse of `opened`, with new objects."""
    made: list[Any] = []

    def within(value: Any) -> Any:
        return pytree.tree_map(visit, value, is_leaf=lambda x: type(x) in (Opened, Count))

    def visit(value: Any) -> Any:
        if type(value) is Count:
            return value.size.size(0) - _COUNT_OFFSET
        if not is_opened(value):
            return value
        if isinstance(value.kind, int):
            return made[value.kind]
        made.append(new := value.kind.__new__(value.kind))
        items = {key: within(x) for key, x in value.items()}
        refill(_holder(new), items.values() if value.kind is list else items)
        return new

    return within(tree), made


def require_callers_own(objects: Sequence[Any], models: Collection[int]) -> None:
    """`models` has the ids of what the model reaches otherwise, and would tell from a stand-in."""
    for x in objects:
        if id(x) in models and type(x) not in _CONTAINERS:
            raise ArgumentError(
                f"a {type(x).__name__} among the arguments is also held by the model, or in a global that it "
                "reads; pass a copy, or let the model use its own"
            )


@dataclass(frozen=True)
class Update:
    """A change to one of the things that were opened."""

    number: int
    is_whole: bool
    """Whether it gets all of its content anew, or else only some attributes."""

    def apply(self, objects: Sequence[Any], content: Any) -> None:
        holder = _holder(objects[self.number])
        if self.is_whole:
            holder.clear()
        refill(holder, content)


class StandIns:
    def __init__(self, made: list[Any]) -> None:
        self._made, self._before = made, [entries(_holder(x)) for x in made]

    def updates(self) -> dict[Update, Any]:
        """What has changed since, with the new content."""
        found: dict[Update, Any] = {}
        for number, (value, before) in enumerate(zip(self._made, self._before, strict=True)):
            now = _holder(value)
            keys = differing_keys(now, before)
            if list(entries(now)) != list(before) or (keys and now is value):
                found[Update(number, is_whole=True)] = now.copy()
            elif keys:
                found[Update(number, is_whole=False)] = {key: now[key] for key in keys}
        return found
