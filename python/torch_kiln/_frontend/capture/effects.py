"""What a call must do in Python, after its program has run, to leave things as eager does."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..._runtime.arrays import Layout
from ..._runtime.formulas import evaluate
from ...errors import ArgumentError
from .aliases import Aliases
from .arguments import Arguments, containers_in
from .assignments import Size, Store
from .holders import Slot
from .objects import Update, refill
from .results import ResultTemplate


def _rebound(new: Tensor, old: Tensor) -> Tensor:
    is_parameter = isinstance(old, torch.nn.Parameter) and not isinstance(new, torch.nn.Parameter)
    return torch.nn.Parameter(new, old.requires_grad) if is_parameter else new


@dataclass(frozen=True)
class Effects:
    results: ResultTemplate
    structures: dict[Slot, pytree.TreeSpec]
    """Of each carried slot. Their tensors are the first of the state, and their new ones the last outputs."""
    stores: list[Store]
    refilled: list[int]
    """The lists and dicts within the arguments that the model changes, as `containers_in` numbers them."""
    updates: list[Update]
    stored_values: ResultTemplate
    """A value for each of those three."""
    objects: list[Any]
    """What stood for the objects among the arguments."""
    first_stored: int
    """The number of the first output that is stored."""
    counters: dict[Slot, int | float]
    settings: dict[Slot, Any]
    aliases: Aliases
    viewed: tuple[Tensor, ...]
    """As for Sharing."""
    layouts: tuple[Layout, ...] | None
    """Those of the tensor arguments, if all this holds for no others."""

    @property
    def are_needed(self) -> bool:
        assigns = self.structures or self.stores or self.refilled or self.plain_slots
        return bool(assigns or self.objects or self.aliases.outputs)

    @property
    def plain_slots(self) -> list[Slot]:
        """Those that get a value other than a tensor."""
        return [*self.counters, *self.settings]

    def carried(self) -> list[Any] | None:
        """The tensors that the slots hold now, unless these are nested otherwise."""
        tensors = []
        for slot, structure in self.structures.items():
            leaves, now = pytree.tree_flatten(slot.get())
            if now != structure:
                return None
            tensors += leaves
        return tensors

    def require_unshared(self, arguments: Arguments) -> None:
        """The trace had a list of its own for each place, and saw a change only where it was made."""
        containers, objects = list(containers_in(tuple(arguments.given.values()))), arguments.objects
        places = Counter(map(id, (*containers, *objects)))
        for x in (*(containers[n] for n in self.refilled), *(objects[x.number] for x in self.updates)):
            if places[id(x)] > 1:
                raise ArgumentError(
                    f"the model changes a {type(x).__name__} that occurs twice among the arguments; "
                    "pass a copy for one of them"
                )

    def assign(
        self,
        outputs: Sequence[Tensor],
        carried: Sequence[Tensor],
        symbols: Mapping[str, int],
        bind: Callable[[], Arguments],
    ) -> dict[int, Any]:
        """Gives the `copies` for the result's template."""
        arguments: Any = bind() if self.refilled or self.objects else None
        containers = list(containers_in(tuple(arguments.given.values()))) if self.refilled else []
        copies = dict(zip(map(id, self.objects), arguments.objects, strict=True)) if self.objects else {}
        news = map(_rebound, outputs[len(outputs) - len(carried) :], carried)
        for slot, structure in self.structures.items():
            slot.set(structure.unflatten(list(itertools.islice(news, structure.num_leaves))))
        for slot, step in self.counters.items():
            slot.set(slot.get() + step)
        for slot, value in self.settings.items():
            slot.set(evaluate(value.formula, symbols) if isinstance(value, Size) else value)
        has_values = self.stores or self.refilled or self.updates
        values = iter(self.stored_values.fill(outputs[self.first_stored :], copies) if has_values else ())
        for store in self.stores:
            store.assign(next(values))
        for number, content in zip(self.refilled, values, strict=False):
            containers[number].clear()
            refill(containers[number], content)
        for update, content in zip(self.updates, values, strict=True):
            update.apply(arguments.objects, content)
        return copies
