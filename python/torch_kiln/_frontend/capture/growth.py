"""The sizes that vary between calls with objects, so that a cache need not be compiled for each length."""

from typing import Any

import torch

from ..._runtime.interface import Path
from .arguments import Arguments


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
