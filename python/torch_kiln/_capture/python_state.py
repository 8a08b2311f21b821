"""What a trace writes into Python objects: attributes, containers, and variables of closures.

A tensor that is replaced by one of its own type counts as updated in place. All else is undone,
so that the user's objects keep no fake tensor.
"""

import functools
import inspect
import types
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses import FakeTensor

from ..errors import CaptureError
from .origins import is_users

_ABSENT = object()
_ATOMS = (str, bytes, int, float, types.NoneType, type, types.ModuleType)


def _entries(holder: Any) -> dict[Any, Any]:
    """What can be assigned in `holder`, by key."""
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    if isinstance(holder, list | deque):
        return dict(enumerate(holder))
    if isinstance(holder, types.CellType):
        return {"value": holder.cell_contents} if holder != types.CellType() else {}
    if isinstance(holder, torch._C.ScriptModule):
        declared = torch._C.ConcreteModuleType.from_jit_type(holder._type()).get_attributes()  # type: ignore[attr-defined]
        return {name: holder.getattr(name) for name in declared}  # type: ignore[attr-defined]
    return {}


def _assign(holder: Any, entries: dict[Any, Any]) -> None:
    """Makes `entries` the whole content of `holder`."""
    if isinstance(holder, dict):
        for key in holder.keys() - entries.keys():
            del holder[key]
        holder.update(entries)
    elif isinstance(holder, list | deque):
        holder.clear()
        holder.extend(entries.values())
    elif isinstance(holder, types.CellType):
        holder.cell_contents = entries.get("value")
    else:
        for name, value in entries.items():
            holder.setattr(name, value)


def _parts(value: Any) -> dict[Any, Any]:
    """What code that has `value` can reach in one step."""
    if isinstance(value, types.FunctionType):
        code, scope = value.__code__, value.__globals__
        cells = dict(zip(code.co_freevars, value.__closure__ or (), strict=True))
        named = {name: scope[name] for name in code.co_names if name in scope}
        return cells | named if is_users(code.co_filename) else cells
    if isinstance(value, types.MethodType):
        return {"self": value.__self__, "function": value.__func__}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, tuple):
        return dict(enumerate(value))
    if isinstance(value, torch.jit.ScriptModule):
        return {"__dict__": vars(value), **dict(value.named_children())}
    # PyTorch's other objects, such as graphs, hold nothing that a model assigns.
    if isinstance(value, torch.nn.Module) or type(value).__module__.partition(".")[0] != "torch":
        attributes = inspect.getattr_static(value, "__dict__", None) and getattr(value, "__dict__", None)
        if isinstance(attributes, dict):
            return {"__dict__": attributes, **_entries(value)}
    return _entries(value)


def _reachable(root: Any, known: set[int]) -> Iterator[tuple[Any, Any]]:
    """Each object not in `known`, with the key that leads to it."""
    seen, pending = {}, deque([("model", root)])
    while pending:
        key, value = pending.popleft()
        if id(value) in seen or id(value) in known or isinstance(value, _ATOMS):
            continue
        seen[id(value)] = value
        yield key, value
        if not isinstance(value, torch.Tensor):
            pending.extend(_parts(value).items())


def _differ(old: Any, new: Any) -> bool:
    return old is not new and not (type(old) is type(new) and isinstance(old, _ATOMS) and old == new)


@dataclass(frozen=True)
class Change:
    name: str
    old: Any
    tensors: list[torch.Tensor]
    """The traced tensors within the new value."""


class PythonState:
    """Notes everything that the model can reach, to compare with after a trace."""

    def __init__(self, model: Any) -> None:
        self._objects = list(_reachable(model, set()))
        self._known = {id(value) for _, value in self._objects}
        self._holders = [(key, value, _entries(value)) for key, value in self._objects]
        self._data = [
            (key, value, value.data)
            for key, value in self._objects
            if type(value) in (torch.Tensor, torch.nn.Parameter)
        ]
        self._of_modules: set[int] = set()
        for _, module in self._objects:
            if isinstance(module, torch.nn.Module):
                tables = [
                    x
                    for x in vars(module).values()
                    if isinstance(x, dict | list | deque | torch._C.ScriptModule)
                ]
                self._of_modules.update(map(id, [vars(module), *tables]))

    def _changes_in(self, label: Any, holder: Any, before: dict[Any, Any]) -> list[Change]:
        """Only traced tensors count, outside modules: a log of calls is the user's to keep."""
        changes = []
        for key, new in _entries(holder).items():
            if _differ(old := before.get(key, _ABSENT), new):
                tensors = [x for _, x in _reachable(new, self._known) if isinstance(x, FakeTensor)]
                if tensors or id(holder) in self._of_modules:
                    is_attribute = isinstance(key, str) and not isinstance(holder, types.CellType)
                    changes.append(Change(key if is_attribute else str(label), old, list(tensors)))
        return changes

    def changes(self) -> list[Change]:
        return [change for holder in self._holders for change in self._changes_in(*holder)]

    def _updates(self, kind: type) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor that has given way to one new value of its type, in every place that held it."""
        successors: dict[torch.Tensor, list[Any]] = {}
        for _, holder, before in self._holders:
            now = _entries(holder)
            # The entries of a list that grew or shrank are not updates of each other.
            if isinstance(holder, list | deque) and len(now) != len(before):
                now = {}
            for key, old in before.items():
                if isinstance(old, torch.Tensor):
                    successors.setdefault(old, []).append(now.get(key))
        # A real tensor that moves, as in `previous = current`, was held in another place before.
        replaced = {
            old: new
            for old, (new, *others) in successors.items()
            if isinstance(new, torch.Tensor)
            and new is not old
            and all(other is new for other in others)
            and (old.shape, old.dtype) == (new.shape, new.dtype)
        }
        return [(old, new) for old, new in replaced.items() if isinstance(new, kind) or new in replaced]

    def trace_updates(self, kind: type = FakeTensor) -> None:
        """Call this inside the trace. Turns each `state = value` of that `kind` into `state.copy_(value)`."""
        # Copied first, in case one tensor takes the old value of another.
        updates = {old: new.clone() for old, new in self._updates(kind)}
        for _, holder, before in self._holders:
            if back := {
                k: old for k, old in before.items() if isinstance(old, torch.Tensor) and old in updates
            }:
                _assign(holder, _entries(holder) | back)
        for old, new in updates.items():
            old.copy_(new)

    def restore(self) -> None:
        for label, holder, before in self._holders:
            if self._changes_in(label, holder, before):
                _assign(holder, before)
        lost = [(name, tensor, data) for name, tensor, data in self._data if tensor.device != data.device]
        for _, tensor, data in lost:
            tensor.data = data
        if lost:
            raise CaptureError(f"the model assigns to '{lost[0][0]}.data'; use .data.copy_() instead")
