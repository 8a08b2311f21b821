"""The functions that are traced: the model's own forward, over plain tensors."""

import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin, DummyLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from .layout import Layer, Layout


@functools.cache
def _parameters(kind: Any) -> tuple[str, ...]:
    _, *parameters = inspect.signature(kind.forward).parameters.values()
    return tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)


def parameters_of(module: torch.nn.Module) -> tuple[str, ...]:
    """Those of its `forward` that can be passed by position, in order."""
    kind: Any = type(module)
    return _parameters(kind)


class _TracedLayer(CacheLayerMixin):
    """It gives attention all its rows. The mask hides those that are unwritten or outside a window."""

    is_compileable = True

    def __init__(self, tensors: Sequence[torch.Tensor], place: Layer, length: Any, rows: Any) -> None:
        self._pair, self._index = tensors[2 * place.pair : 2 * place.pair + 2], place.index
        self._length, self._rows = length, rows
        self.is_sliding, self.is_initialized = place.window is not None, True

    @property
    def keys(self) -> torch.Tensor:  # type: ignore[override]
        return self._pair[0][self._index]

    @property
    def values(self) -> torch.Tensor:  # type: ignore[override]
        return self._pair[1][self._index]

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """The tensors exist already."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        index = torch.full((1,), self._index, device=self._rows.device)
        # The compiler keeps a write in place only if it is on the whole argument, and not on a view.
        for whole, new in zip(self._pair, (key_states, value_states), strict=True):
            torch.ops.aten.index_put_(whole, [index, None, None, self._rows], new.permute(2, 0, 1, 3))
        self._length = self._length + key_states.shape[2]
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Any:
        return self._length

    def get_max_length(self) -> int:
        return self._pair[0].shape[3]


def _traced_cache(layout: Layout, tensors: Sequence[torch.Tensor], length: Any, rows: Any = None) -> Cache:
    return Cache([_TracedLayer(tensors, x, length, rows) if x else DummyLayer() for x in layout.layers])


def run_decoder(model: Any, tokens: torch.Tensor, mask: Any, positions: Any, **others: Any) -> Any:
    """`tokens` are ids or embeddings."""
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    given = {"inputs_embeds" if tokens.is_floating_point() else "input_ids": tokens}
    given |= {"attention_mask": mask, "position_ids": positions}
    named = {prefix + name: x for name, x in given.items() if x is not None}
    # Hooks on the model itself run around the compiled forward.
    return model.forward(**named, **others, use_cache=True, return_dict=True)


@dataclass
class _Encoded(BaseModelOutput):
    def __getattr__(self, name: str) -> None:
        """Models pass on optional outputs of their own encoder, such as a router's logits."""
        if name.startswith("_"):
            raise AttributeError(name)


def source_arguments(encoded: torch.Tensor, mask: torch.Tensor | None = None) -> dict[str, Any]:
    output = _Encoded(last_hidden_state=encoded)
    return {"encoder_outputs": output} | ({} if mask is None else {"attention_mask": mask})


class Step(torch.nn.Module):
    """Writes the tokens' keys and values from row `start` on, and gives logits."""

    def __init__(self, model: Any, layout: Layout, takes_positions: bool, gives_all_logits: bool) -> None:
        super().__init__()
        self.model, self.layout = model, layout
        self.takes_positions, self.gives_all_logits = takes_positions, gives_all_logits

    def _logits(
        self, tokens: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, **others: Any
    ) -> torch.Tensor:
        if not self.gives_all_logits and "logits_to_keep" in parameters_of(self.model):
            others["logits_to_keep"] = 1
        given = positions if self.takes_positions else None
        logits = run_decoder(self.model, tokens, mask, given, **others).logits
        return logits if self.gives_all_logits else logits[:, -1:]

    def _cache(self, tokens: torch.Tensor, start: torch.Tensor, tensors: Sequence[torch.Tensor]) -> Cache:
        rows = torch.arange(tokens.shape[1], device=start.device) + start
        return _traced_cache(self.layout, tensors, start, rows)


class DecoderStep(Step):
    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor,
        start: torch.Tensor,
        *cache: torch.Tensor,
    ) -> torch.Tensor:
        return self._logits(
            input_ids, attention_mask, position_ids, cache=self._cache(input_ids, start, cache)
        )


class CrossAttendingStep(Step):
    """The cache's last tensors hold the source's keys and values, which it only reads."""

    def __init__(self, model: Any, layout: Layout, cross_layout: Layout, masks: bool, *flags: bool) -> None:
        super().__init__(model, layout, *flags)
        self.cross_layout, self.masks_source = cross_layout, masks

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor,
        start: torch.Tensor,
        encoded: torch.Tensor,
        source_mask: torch.Tensor,
        *cache: torch.Tensor,
    ) -> torch.Tensor:
        cross = _traced_cache(self.cross_layout, cache[len(self.layout.tensors) :], encoded.shape[1])
        both = EncoderDecoderCache(self._cache(input_ids, start, cache), cross)
        source = source_arguments(encoded, source_mask if self.masks_source else None)
        return self._logits(input_ids, attention_mask, position_ids, cache=both, **source)


class Encoding(torch.nn.Module):
    def __init__(self, encoder: torch.nn.Module, input_name: str) -> None:
        super().__init__()
        self.encoder, self.input_name = encoder, input_name

    def forward(self, source: torch.Tensor, source_mask: torch.Tensor | None = None) -> torch.Tensor:
        given = {self.input_name: source} | ({} if source_mask is None else {"attention_mask": source_mask})
        return self.encoder.forward(**given, return_dict=True).last_hidden_state


class CrossKeysAndValues(torch.nn.Module):
    """It traces a whole step, of which the compiler keeps only these projections."""

    def __init__(self, model: Any, layout: Layout) -> None:
        super().__init__()
        self.model, self.layout = model, layout

    def forward(self, encoded: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tokens = encoded.new_zeros((encoded.shape[0], 1), dtype=torch.int64)
        cache = run_decoder(self.model, tokens, None, None, **source_arguments(encoded)).cache
        return self.layout.stacked(cache.cross_attention_cache)
