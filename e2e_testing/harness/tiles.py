"""Overrules the choice of tiles on a GPU."""

import contextlib
import functools
from unittest import mock

from torch_kiln._compiler.backend import targets

# The rows of kGpuTiles, from 1.
TILES = range(1, 19)


def forcing(tile: int, parts: int) -> contextlib.AbstractContextManager[object]:
    """Matmuls that are compiled meanwhile take that tile if it fits, and split K into so many parts."""
    forced = functools.partial(targets.Description, forced_tile=tile, forced_parts=parts)
    return mock.patch.object(targets, "Description", forced)
