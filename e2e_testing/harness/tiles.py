"""Overrules the choice of tiles on a GPU."""

import contextlib
import functools
from unittest import mock

from torch_kiln._compiler.backend import targets

# The rows of kGpuTiles and kAttentionTiles, from 1.
TILES, ATTENTION_TILES = range(1, 19), range(1, 8)


def forcing(tile: int, parts: int) -> contextlib.AbstractContextManager[object]:
    """Matmuls and attention take that tile meanwhile if it fits, and split their sums into so many parts."""
    forced = functools.partial(targets.Description, forced_tile=tile, forced_parts=parts)
    return mock.patch.object(targets, "Description", forced)
