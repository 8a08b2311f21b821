"""Reads and assigns the entries of the Python objects in which a model can keep a value."""

import types
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

ABSENT: Any = object()
ATOMS = (str, bytes, int, float, complex, types.NoneType, torch.dtype, torch.device)
HOLDERS = (dict, list, deque, set, types.CellType, torch._C.ScriptModule)


def slots_of(kind: type) -> list[str]:
    """The attributes that its instances keep outside a `__dict__`."""
    owners = [owner for owner in kind.__mro__ if vars(owner).get("__slots__")]
    return [name for x in owners for name, y in vars(x).items() if isinstance(y, types.MemberDescriptorType)]


def entries(holder: Any) -> dict[Any, Any]:
    """What can be assigned in one of `HOLDERS`, a class, or an object with `__slots__`, by key."""
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    if isinstance(holder, list | deque):
        return dict(enumerate(holder))
    if isinstance(holder, set):
        return {x: x for x in holder}
    if isinstance(holder, types.CellType):
        return {"value": holder.cell_contents} if holder != types.CellType() else {}
    if isinstance(holder, type):
        return {name: x for name, x in vars(holder).items() if not name.startswith(("__", "_abc_"))}
    if not isinstance(holder, torch._C.ScriptModule):
        return {name: getattr(holder, name) for name in slots_of(type(holder)) if hasattr(holder, name)}
    declared = torch._C.ConcreteModuleType.from_jit_type(holder._type()).get_attributes()  # type: ignore[attr-defined]
    return {name: holder.getattr(name) for name in declared}  # type: ignore[attr-defined]


def differ(old: Any, new: Any) -> bool:
    """Numbers, strings and tuples of them count by value, and all else by identity."""
    if old is new:
        return False
    if type(old) is not type(new):
        return True
    if isinstance(old, tuple):
        return len(old) != len(new) or any(map(differ, old, new))
    return not isinstance(old, ATOMS) or repr(old) != repr(new)


def differing_keys(holder: Any, before: dict[Any, Any]) -> list[Any]:
    now = entries(holder)
    if isinstance(holder, torch._C.ScriptModule):
        # It gives a new list at each read.
        before, now = ({k: tuple(x) if type(x) is list else x for k, x in y.items()} for y in (before, now))
    return [key for key in before | now if differ(before.get(key, ABSENT), now.get(key, ABSENT))]


@dataclass(frozen=True, eq=False)
class Slot:
    """One entry of a holder: an attribute, an item, or a variable."""

    holder: Any = field(repr=False)
    key: Hashable
    name: str
    """For messages."""

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slot) and self.holder is other.holder and self.key == other.key

    def get(self) -> Any:
        # A subclass may have a `get` of its own.
        held = self.holder if isinstance(self.holder, dict) else entries(self.holder)
        return dict.get(held, self.key, ABSENT)

    def set(self, value: Any) -> None:
        holder: Any = self.holder
        key: Any = self.key
        if isinstance(holder, types.CellType):
            key = "cell_contents"
        if isinstance(holder, torch._C.ScriptModule):
            holder.setattr(str(key), value)
        elif not issubclass(type(holder), dict | list | deque):
            delattr(holder, str(key)) if value is ABSENT else setattr(holder, str(key), value)
        elif value is ABSENT:
            holder.pop(key, None)
        else:
            holder[key] = value


def put_back(holder: Any, before: dict[Any, Any], keys: list[Any]) -> None:
    """Undoes the changes at `keys`; in a sequence or a set, all of them."""
    if isinstance(holder, list | deque | set):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(before.values())
        return
    for key in set(keys).intersection(differing_keys(holder, before)):
        Slot(holder, key, "").set(before.get(key, ABSENT))
