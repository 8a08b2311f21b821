"""The sizes that vary between calls with objects, so that a cache need not be compiled for each length."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from ..._runtime.interface import Path
from .arguments import Arguments
from .origins import is_users


class Growth:
    def __init__(self) -> None:
        self._first: dict[tuple[Path, int | None], Any] = {}
        """What was first seen at each path, by its rank, or by None for an integer."""
        self.counts: frozenset[Path] = frozenset()
        """The integers within objects that have varied."""
        self.axes: dict[Path, frozenset[int]] = {}

    def note(self, arguments: Arguments) -> None:
        outside = arguments.outside_objects()
        for path, leaf in zip(arguments.paths(), arguments.leaves, strict=True):
            if isinstance(leaf, torch.Tensor):
                pairs = zip(self._first.setdefault((path, leaf.dim()), leaf.shape), leaf.shape, strict=True)
                varied = {axis for axis, (old, new) in enumerate(pairs) if old != new}
                self.axes[path] = self.axes.get(path, frozenset()) | varied
            elif (
                type(leaf) is int
                and path not in outside
                and self._first.setdefault((path, None), leaf) != leaf
            ):
                self.counts |= {path}
                self.axes[*path, "size"] = frozenset([0])


def _attribute(size: torch.SymInt, name: str) -> Any:
    if name == "__class__":
        frame: Any = sys._getframe(1)
        if is_users(
            (frame.f_back if frame.f_code.co_name == "__instancecheck__" else frame).f_code.co_filename
        ):
            return int
    return object.__getattribute__(size, name)


@contextlib.contextmanager
def sizes_as_ints() -> Iterator[None]:
    """Nobody declared these sizes dynamic, so the model's `isinstance(size, int)` must answer as in eager."""
    with mock.patch.object(torch.SymInt, "__getattribute__", _attribute):
        yield
