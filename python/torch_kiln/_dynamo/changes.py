"""Tells whether a weight has changed, without reading it where that is possible.

A tensor's version misses writes through `.data`. Marking its memory as copy-on-write misses none: PyTorch
takes the mark off before any write, and copies nothing while no clone exists.
"""

import contextlib
import itertools
import weakref
from collections.abc import Hashable, Iterator, Sequence

import torch

from .._forks import new_lock
from .._runtime import arrays

_is_marked, _address = torch._C._is_cow_tensor, torch._C._data_address  # type: ignore[attr-defined]
_NUMBERS = itertools.count()
_GENERATIONS = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()
"""A number that changes whenever the mark was found missing."""
_LOCK = new_lock()
_renewals = 0


def _mark(weight: torch.Tensor) -> bool:
    # Memory that NumPy or another process can write is not resizable.
    if not weight.untyped_storage().resizable():
        return False
    try:
        torch._lazy_clone(weight.detach())
    except RuntimeError:
        return False
    return True


def _place(weight: torch.Tensor) -> tuple[int, int]:
    return _address(weight), 0 if weight.is_inference() else weight._version


def _state(weight: torch.Tensor) -> Hashable:
    global _renewals
    storage = weight.untyped_storage()
    if not _is_marked(weight) or storage not in _GENERATIONS:
        if not _mark(weight):
            return arrays.checksum(weight)
        _GENERATIONS[storage] = next(_NUMBERS)
        _renewals += 1
    return _GENERATIONS[storage], weight.storage_offset(), _place(weight)


class Watch:
    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        with _LOCK:
            self._states = list(map(_state, weights))
            self._glance = self._look(weights)

    def _look(self, weights: Sequence[torch.Tensor]) -> Hashable:
        if not all(map(_is_marked, weights)):
            return None
        return _renewals, *map(_address, weights), *map(torch.Tensor.storage_offset, weights)

    def changed(self, weights: Sequence[torch.Tensor]) -> set[int]:
        """The positions of those that have changed since the last time."""
        with _LOCK:
            if self._glance and self._look(weights) == self._glance:
                return set()
            before, self._states = self._states, list(map(_state, weights))
            self._glance = self._look(weights)
            return {number for number, state in enumerate(before) if state != self._states[number]}


@contextlib.contextmanager
def only_reading(weights: Sequence[torch.Tensor]) -> Iterator[None]:
    """Taking a tensor's address removes its mark too."""
    marked = list(filter(_is_marked, weights))
    try:
        yield
    finally:
        for weight in itertools.filterfalse(_is_marked, marked):
            _mark(weight)
