"""Finds the Python objects that a model can reach: through attributes, containers, closures and globals."""

import contextlib
import enum
import functools
import inspect
import random
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from .executed import names_in
from .holders import ATOMS, HOLDERS, Slot, differing_keys, entries, slots_of
from .origins import is_users

# The standard library's other objects, such as loggers and locks, hold nothing of a model's.
_OPEN_MODULES = ("argparse", "collections", "types", "functools")
_CLOSED_MODULES = (sys.stdlib_module_names | {"torch", "numpy"}).difference(_OPEN_MODULES)
_OPEN_IN_TORCH = ("torch.distributions.", "torch.optim.")
_GENERATORS = (Iterator, random.Random, np.random.Generator, np.random.RandomState)
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Kind(enum.Enum):
    ITEMS = enum.auto()
    ATTRIBUTES = enum.auto()
    GLOBALS = enum.auto()


@dataclass
class Holder:
    """An object that has entries, with those that it had when it was found."""

    label: str
    value: Any
    kind: Kind
    before: dict[Any, Any]
    owner: Any = None
    """The object whose `__dict__` this is."""
    is_in_module: bool = False
    named: set[str] = field(default_factory=set)
    """Of globals, only those count that code names."""

    def changed_keys(self) -> list[Any]:
        keys = differing_keys(self.value, self.before)
        return [key for key in keys if key in self.named] if self.kind is Kind.GLOBALS else keys

    def name_of(self, key: Any) -> str:
        """An item goes by the name of its container."""
        is_named = self.kind is not Kind.ITEMS or self.label in ("_parameters", "_buffers", "_modules")
        return str(key) if is_named else self.label

    def slot(self, key: Any) -> Slot:
        return Slot(self.value, key, self.name_of(key))


def is_open(kind: type) -> bool:
    home = str(kind.__module__)
    return home.partition(".")[0] not in _CLOSED_MODULES or home.startswith(_OPEN_IN_TORCH)


class Reach:
    def __init__(
        self, follows: Callable[[Holder, Any], bool] = lambda holder, key: True, known: Collection[int] = ()
    ) -> None:
        """`follows` says which entries to look into. The objects in `known`, by id, are left out."""
        self._follows, self._known = follows, known
        self.objects: dict[int, Any] = {}
        self.holders: dict[int, Holder] = {}
        self.arrays: list[tuple[str, Any]] = []
        """Tensors and NumPy arrays, with their names."""
        self.generators: list[str] = []
        """The names of iterators and of random generators, whose state cannot be seen."""
        self.caches: list[Any] = []
        self._methods: dict[int, Any] = {}
        """By their code. They are looked into only once they run."""

    def add(self, label: str, root: Any) -> "Reach":
        pending = deque([(label, root)])
        while pending:
            label, value = pending.popleft()
            if not (isinstance(value, ATOMS) or id(value) in self.objects or id(value) in self._known):
                self.objects[id(value)] = value
                pending.extend(self._parts(label, value))
        return self

    def add_code(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        """Adds what running it gives access to."""
        for label, value in [(code.co_name, self._methods.get(id(code))), *self._globals(code, scope)]:
            self.add(label, value)

    def name_of(self, tensor: torch.Tensor) -> str:
        return next((name for name, x in self.arrays if x is tensor), "tensor")

    def _holder(self, label: str, value: Any, kind: Kind) -> Holder:
        if id(value) not in self.holders:
            self.objects[id(value)] = value
            self.holders[id(value)] = Holder(label, value, kind, entries(value))
        return self.holders[id(value)]

    def _followed(self, holder: Holder, keys: Collection[Any]) -> Iterator[tuple[str, Any]]:
        for key in keys:
            if not isinstance(value := holder.before[key], ATOMS) and self._follows(holder, key):
                yield holder.name_of(key), value

    def _globals(self, code: types.CodeType, scope: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """With those of the modules that it has imported, as in `settings.scale`."""
        if not is_users(code.co_filename):
            return
        names = names_in(code)
        pending = [(scope, names.variables)]
        seen = {id(scope)}
        while pending:
            scope, used = pending.pop()
            holder = self._holder("", scope, Kind.GLOBALS)
            holder.named |= used
            for label, value in self._followed(holder, holder.before.keys() & used):
                if not isinstance(value, types.ModuleType):
                    yield label, value
                elif value.__name__.partition(".")[0] not in _CLOSED_MODULES and id(vars(value)) not in seen:
                    seen.add(id(vars(value)))
                    pending.append((vars(value), names.attributes))

    def _attributes(self, label: str, owner: Any) -> Iterator[tuple[str, Any]]:
        with contextlib.suppress(AttributeError):
            attributes = object.__getattribute__(owner, "__dict__")
            holder = self._holder(label, attributes, Kind.ATTRIBUTES)
            holder.owner = owner
            if isinstance(owner, torch.nn.Module):
                holder.is_in_module = True
                # Its own containers are its state as well.
                for name, value in self._followed(holder, holder.before):
                    if isinstance(value, HOLDERS) and id(value) not in self.objects:
                        inner = self._holder(name, value, self._kind_of(value))
                        inner.is_in_module = True
                        yield from self._followed(inner, inner.before)
            yield from self._followed(holder, holder.before)

    @staticmethod
    def _kind_of(value: Any) -> Kind:
        return Kind.ATTRIBUTES if isinstance(value, type | torch._C.ScriptModule) else Kind.ITEMS

    def _class(self, kind: type) -> Iterator[tuple[str, Any]]:
        holder = self._holder(kind.__name__, kind, Kind.ATTRIBUTES)
        for name, value in vars(kind).items():
            function = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
            if isinstance(function, types.FunctionType):
                for each in (function, inspect.unwrap(function)):
                    self._methods[id(getattr(each, "__code__", None))] = each
                if name in ("forward", "__call__"):
                    yield name, function
        data = [key for key, value in holder.before.items() if not hasattr(type(value), "__get__")]
        yield from self._followed(holder, data)
        yield from ((base.__name__, base) for base in kind.__bases__)

    def _function(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        yield from zip(code.co_freevars, function.__closure__ or (), strict=True)
        if is_users(code.co_filename):
            yield from [(code.co_name, function.__defaults__), (code.co_name, function.__kwdefaults__)]
            yield from self._attributes(code.co_name, function)
            yield from self._globals(code, function.__globals__)

    def _parts(self, label: str, value: Any) -> Iterator[tuple[str, Any]]:
        """What code that has `value` can reach in one step."""
        kind = type(value)
        if issubclass(kind, torch.Tensor | np.ndarray):
            self.arrays.append((label, value))
        elif issubclass(kind, _GENERATORS):
            self.generators.append(label)
        elif kind is functools._lru_cache_wrapper:
            self.caches.append(value)
        if issubclass(kind, type):
            yield from self._class(value) if is_open(value) else ()
        elif kind is types.FunctionType:
            yield from self._function(value)
        elif kind is types.MethodType:
            yield from [("self", value.__self__), (label, value.__func__)]
        elif kind is functools.partial:
            yield from ((label, part) for part in (value.func, value.args, value.keywords))
        elif kind is weakref.ref:
            yield label, value()
        elif kind in PLAIN_TENSORS:
            yield from self._attributes(label, value)
        elif issubclass(kind, tuple):
            yield from ((label, item) for item in value)
        elif not issubclass(kind, types.ModuleType):
            if issubclass(kind, HOLDERS):
                holder = self._holder(label, value, self._kind_of(value))
                yield from self._followed(holder, holder.before)
            if issubclass(kind, torch.jit.ScriptModule):
                yield from value.named_children()
            if issubclass(kind, torch.nn.Module) or is_open(kind):
                yield from self._attributes(label, value)
                yield kind.__name__, kind
                if slots_of(kind) and not issubclass(kind, HOLDERS):
                    holder = self._holder(label, value, Kind.ATTRIBUTES)
                    yield from self._followed(holder, holder.before)
