"""Where each layer's keys and values lie, in as few tensors as their shapes allow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import Cache, DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from ..._runtime import arrays
from ..._runtime.manifest import CacheTensor
from ...errors import CaptureError


@dataclass(frozen=True)
class Layer:
    pair: int
    """Its keys are in tensor `2 * pair`, and its values in the next."""
    index: int
    window: int | None


@dataclass(frozen=True, eq=False)
class Layout:
    layers: tuple[Layer | None, ...]
    """None for a layer that stores nothing."""
    tensors: tuple[CacheTensor, ...]

    def __deepcopy__(self, memo: Any) -> "Layout":
        """A copy of a cache still belongs to its generator."""
        return self

    @torch.inference_mode(False)
    def zeros(self, batch: int, length: int, device: torch.device) -> list[torch.Tensor]:
        """Each is [layers, batch, heads, length, size]."""
        return [
            arrays.zeros((x["layers"], batch, x["heads"], length, x["size"]), x["dtype"], device)
            for x in self.tensors
        ]

    def stacked(self, cache: Cache) -> tuple[torch.Tensor, ...]:
        """What a cache of transformers holds, in this layout."""
        parts: list[list[torch.Tensor]] = [[] for _ in self.tensors]
        stored: Sequence[Any] = cache.layers
        for place, layer in zip(self.layers, stored, strict=True):
            if place:
                parts[2 * place.pair].append(layer.keys)
                parts[2 * place.pair + 1].append(layer.values)
        return tuple(map(torch.stack, parts))


def not_keys_and_values(kept: str) -> CaptureError:
    return CaptureError(
        f"compile_generator needs a model whose cache holds keys and values for each token; this one {kept}"
    )


def layout_of(cache: Any, length: int) -> Layout:
    """From the cache that the model has made for one sequence of `length` tokens."""
    if not hasattr(cache, "layers"):
        raise not_keys_and_values(f"returns {type(cache).__name__} as its cache")
    layers: list[Layer | None] = []
    counts: dict[tuple[tuple[int, int, str], ...], int] = {}
    stored: Sequence[Any] = cache.layers
    for layer in stored:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer, DummyLayer):
            raise not_keys_and_values(f"keeps a {type(layer).__name__}")
        if isinstance(layer, DummyLayer) or not layer.is_initialized:
            layers.append(None)
            continue
        for x in (layer.keys, layer.values):
            if x.ndim != 4 or (x.shape[0], x.shape[2]) != (1, length):
                raise not_keys_and_values(f"keeps {list(x.shape)} for a sequence of {length}")
        kind = tuple((x.shape[1], x.shape[3], arrays.dtype_name(x)) for x in (layer.keys, layer.values))
        index = counts.setdefault(kind, 0)
        counts[kind] += 1
        layers.append(Layer(list(counts).index(kind), index, getattr(layer, "sliding_window", None)))
    if not counts:
        raise not_keys_and_values("leaves it empty")
    tensors = [
        CacheTensor(layers=count, heads=heads, size=size, dtype=dtype)
        for kind, count in counts.items()
        for heads, size, dtype in kind
    ]
    return Layout(tuple(layers), tuple(tensors))
