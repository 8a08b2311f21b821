"""The cache that `generate` holds between calls of the compiled step."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import Cache

from ..._runtime.gpu.resident import Resident, residents_of
from ...errors import ArgumentError
from .calls import KeptCall
from .layout import Layout


class _UsedRows(NamedTuple):
    keys: torch.Tensor | None
    values: torch.Tensor | None
    is_sliding: bool = False


class FixedCache(Cache):
    """It has room for `capacity` tokens. The first `length` rows are in use, and the others hold zeros."""

    is_compileable = False
    is_croppable = True
    offloading = False

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.layout = Layout((), ())
        self.tensors: list[torch.Tensor] = []
        """The first call makes them, since it knows the batch."""
        self._residents: dict[int, Resident] = {}
        self.last_call: KeptCall | None = None
        """The generator's, to repeat it for the next token. It holds on to `tensors`."""

    def residents(self) -> dict[int, Resident]:
        """For a GPU that torch has no tensors on. They hold the values until the host looks at the cache."""
        self._residents = self._residents or residents_of(self.tensors)
        return self._residents

    def _bring_back(self) -> None:
        for resident in self._residents.values():
            resident.on_host()
        self._residents = {}

    def __getstate__(self) -> dict[str, Any]:
        self._bring_back()
        return vars(self) | {"last_call": None}

    def __repr__(self) -> str:
        return f"FixedCache(length={self.length}, capacity={self.capacity})"

    def __len__(self) -> int:
        return len(self.layout.layers)

    def __iter__(self) -> Iterator[tuple[torch.Tensor | None, ...]]:
        return ((layer.keys, layer.values, None) for layer in self.layers)

    @property
    def layers(self) -> Any:  # type: ignore[override]
        used = self._used()
        return [
            _UsedRows(used[2 * x.pair][x.index], used[2 * x.pair + 1][x.index])
            if x
            else _UsedRows(None, None)
            for x in self.layout.layers
        ]

    @property
    def batch_size(self) -> int:
        return self.tensors[0].shape[1] if self.tensors else -1

    @property
    def is_initialized(self) -> bool:
        return bool(self.tensors)

    def _used(self) -> list[torch.Tensor]:
        self._bring_back()
        return [x[:, :, :, : self.length] for x in self.tensors]

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise ArgumentError(
            "this cache is for the result of compile_generator; an eager model cannot fill it"
        )

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self.capacity

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Sliding layers keep all their rows anyway."""

    def clear_rows(self, start: int, end: int) -> None:
        self._bring_back()
        for tensor in self.tensors:
            tensor[:, :, :, start:end] = 0

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ArgumentError(f"crop takes a negative number of tokens to remove, not {tokens_to_remove}")
        length = max(self.length + int(tokens_to_remove), 0)
        self.clear_rows(length, self.length)
        self.length = length

    def reset(self) -> None:
        self.tensors, self.length, self.last_call, self._residents = [], 0, None, {}

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        chosen = [x[:, indices] for x in self._used()]
        if chosen and chosen[0].shape[1] != self.batch_size:
            self.tensors = self.layout.zeros(chosen[0].shape[1], self.capacity, chosen[0].device)
            self.last_call = None
        for rows, new in zip(self._used(), chosen, strict=True):
            rows.copy_(new)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.tensors:
            self.batch_select_indices(torch.arange(self.batch_size).repeat_interleave(repeats))
