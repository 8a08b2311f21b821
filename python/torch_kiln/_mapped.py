"""Weights that are private mappings of a checkpoint, as safetensors loads them.

They are seldom aligned, so each call would copy them, and they cannot be marked as copy-on-write.
"""

import re
import weakref
from collections.abc import Iterable
from pathlib import Path

import torch

_address, _use_count = torch._C._data_address, torch._C._storage_Use_Count  # type: ignore[attr-defined]
# The weight, and the storage's Python object.
_OWN_USES = 2
_MAPPINGS = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]()
"""Those that something else, such as a NumPy view, may still point into."""


def own_mapped_memory(weights: Iterable[torch.Tensor]) -> None:
    """Moves the mapped ones into memory of their own. Their tensor views follow."""
    maps = Path("/proc/self/maps").read_text(errors="replace")
    spans = [(int(x, 16), int(y, 16)) for x, y in re.findall(r"^(\w+)-(\w+) rw-p .* /", maps, re.MULTILINE)]
    for weight in weights:
        storage = weight.untyped_storage()
        if not storage.resizable() and any(first <= _address(weight) < end for first, end in spans):
            other = storage.clone()
            storage._swap_data_ptr_(other)  # type: ignore[attr-defined]
            if _use_count(storage._cdata) > _OWN_USES:
                _MAPPINGS[storage] = other
