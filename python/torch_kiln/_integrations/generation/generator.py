"""Turns calls of a model's decoder and encoder into calls of compiled programs."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers.cache_utils import Cache, EncoderDecoderCache

from ..._compiler.traces import Options
from ...errors import ArgumentError
from .cache import FixedCache
from .layout import Layout
from .probe import find_layouts, require_fixed_capacity
from .programs import Call, Kind, Programs
from .steps import parameters_of

_CPU = torch.device("cpu")
_EXAMPLE_TOKENS = 5


def _require_shape(name: str, given: Any, *shapes: tuple[int, int]) -> None:
    if not isinstance(given, torch.Tensor) or given.shape not in shapes:
        shown = list(given.shape) if isinstance(given, torch.Tensor) else type(given).__name__
        raise ArgumentError(f"{name} must be a tensor of shape {list(shapes[0])}, not {shown}")


class Generator:
    def __init__(self, model: Any, max_length: int, options: Options) -> None:
        self.model, self.max_length = model, max_length
        self._programs = Programs(model, max_length, options)
        self._layouts: tuple[Layout, Layout | None] | None = None
        on_gpu = options.toolchain.target.backend == "cuda" and torch.cuda.is_available()
        self._device = (
            model.device if model.device.type == "cuda" else torch.device("cuda" if on_gpu else "cpu")
        )
        """Where the cache lives."""
        self._first_source_length: int | None = None
        self.reads_text = model.main_input_name == "input_ids"

    def layouts(self, encoded: torch.Tensor | None = None) -> tuple[Layout, Layout | None]:
        """For a model with an encoder, the first call needs an output of that."""
        if self._layouts is None:
            encoded = None if encoded is None else encoded.to(self.model.device)
            layouts = find_layouts(self.model, encoded)
            require_fixed_capacity(self.model, self.max_length, *layouts, encoded)
            self._layouts = layouts
        return self._layouts

    def new_cache(self) -> Cache:
        cache = FixedCache(self.max_length)
        return EncoderDecoderCache(cache, FixedCache(0)) if self.model.config.is_encoder_decoder else cache

    def too_long(self, tokens: int) -> ArgumentError:
        return ArgumentError(
            f"the prompt and the new tokens come to {tokens}, but max_length is {self.max_length}; ask for "
            "fewer with max_new_tokens, or give compile_generator a larger max_length"
        )

    def _own(self, cache: Any, batch: int, layout: Layout) -> FixedCache:
        if not isinstance(cache, FixedCache) or cache.capacity != self.max_length:
            raise ArgumentError(
                f"the cache must be one that this generator has returned, not a {type(cache).__name__}"
            )
        if not cache.tensors:
            cache.layout, cache.tensors = layout, layout.zeros(batch, self.max_length, self._device)
        elif cache.layout is not layout:
            raise ArgumentError("the cache is from another generator")
        elif cache.batch_size != batch:
            raise ArgumentError(
                f"the cache holds a batch of {cache.batch_size}, but the input one of {batch}"
            )
        return cache

    def _has_dynamic_source(self, encoded: torch.Tensor) -> bool:
        """Sound and images often come in one size, for which static code is faster."""
        self._first_source_length = self._first_source_length or encoded.shape[1]
        return self.reads_text or encoded.shape[1] != self._first_source_length

    def encoder_call(self, name: str, source: torch.Tensor, mask: torch.Tensor | None) -> Call:
        if mask is None and name == "input_ids":
            mask = torch.ones_like(source)
        given = [source] if mask is None else [source, mask.long()]
        return self._programs.encoder(name, len(source) > 1, *(x.ndim for x in given)), given

    def _cross_call(self, encoded: torch.Tensor) -> Call:
        _, layout = self.layouts(encoded)
        return self._programs.cross(layout, len(encoded) > 1, self._has_dynamic_source(encoded)), [encoded]

    def _step_call(
        self, tokens: Any, mask: Any, positions: Any, cache: Any, gives_all_logits: bool, source: Any
    ) -> tuple[Call, FixedCache]:
        if tokens.ndim != 2 + tokens.is_floating_point() or not tokens.numel():
            raise ArgumentError(f"the input must hold a batch of tokens, not the shape {list(tokens.shape)}")
        batch, count = tokens.shape[:2]
        layout, cross_layout = self._layouts or self.layouts(source and source[0])
        own = self._own(getattr(cache, "self_attention_cache", cache), batch, layout)
        if (end := own.length + count) > self.max_length:
            raise self.too_long(end)

        whole_mask = torch.zeros((batch, self.max_length), dtype=torch.int64, device=_CPU)
        if mask is not None:
            _require_shape("the attention mask", mask, (batch, end))
        # NumPy assigns a slice several times faster.
        whole_mask.numpy()[:, :end] = 1 if mask is None else (mask != 0).numpy(force=True)
        kind = Kind(batch > 1, count > 1, positions is not None, gives_all_logits and count > 1)
        if positions is None:
            positions = torch.zeros((batch, count), dtype=torch.int64, device=_CPU)
        elif positions.shape != (batch, count):
            _require_shape("position_ids", positions, (batch, count), (1, count))
            positions = positions.repeat(batch, 1)
        start = torch.scalar_tensor(own.length, dtype=torch.int64, device=_CPU)
        given, tensors = [tokens.contiguous(), whole_mask, positions.contiguous(), start], own.tensors
        if source:
            encoded, source_mask = source
            if source_mask is None and self.reads_text:
                source_mask = torch.ones(encoded.shape[:2], dtype=torch.int64, device=_CPU)
            # A mask for sound has a length of its own, which the model shortens or ignores.
            if source_mask is not None and source_mask.shape != encoded.shape[:2] and self.reads_text:
                _require_shape("the source's attention mask", source_mask, encoded.shape[:2])
            kind = kind._replace(
                masks_source=source_mask is not None, has_dynamic_source=self._has_dynamic_source(encoded)
            )
            given += [encoded, start if source_mask is None else source_mask.long()]
            tensors = tensors + cache.cross_attention_cache.tensors
        return (self._programs.step(kind, layout, cross_layout), given + tensors), own

    def _fill_cross_cache(self, cache: Any, encoded: torch.Tensor, runs: bool = True) -> None:
        cross = getattr(cache, "cross_attention_cache", None)
        if not isinstance(cross, FixedCache):
            raise ArgumentError("the cache must be one that this generator has returned")
        if not cross.tensors:
            _, layout = self.layouts(encoded)
            assert layout
            if runs:
                executable, _ = self._cross_call(encoded)
                cross.tensors = [x.to(self._device) for x in executable(encoded)]
            else:
                cross.tensors = layout.zeros(len(encoded), encoded.shape[1], self._device)
            cross.layout, cross.length, cross.capacity = layout, encoded.shape[1], encoded.shape[1]

    def logits(
        self,
        tokens: torch.Tensor,
        mask: torch.Tensor | None,
        positions: torch.Tensor | None,
        cache: Cache,
        gives_all_logits: bool,
        source: tuple[torch.Tensor, torch.Tensor | None] | None = None,
    ) -> torch.Tensor:
        """Adds `tokens` to the cache. `source` is the encoder's output with its mask."""
        if source:
            self._fill_cross_cache(cache, source[0])
        (step, given), own = self._step_call(tokens, mask, positions, cache, gives_all_logits, source)
        end = own.length + tokens.shape[1]
        try:
            logits = step(*given)
        except BaseException:
            own.clear_rows(own.length, end)
            raise
        own.length = end
        return logits if self._device == _CPU else logits.to(tokens.device)

    def usual_calls(self, length: int = _EXAMPLE_TOKENS) -> Iterator[Call]:
        """What `generate` calls for one sequence. The sizes of a source that is not text are unknown."""
        model, source = self.model, None
        parameters = parameters_of(type(model))
        ids = torch.zeros((1, length), dtype=torch.int64, device=model.device)
        if model.config.is_encoder_decoder:
            if not self.reads_text:
                return
            with torch.no_grad():
                encoded = model.get_encoder()(input_ids=ids, return_dict=True).last_hidden_state
            source = encoded, None
        self.layouts(source and source[0])
        for count in (min(length, self.max_length), 1):
            tokens, cache = ids[:, :count].clone(), self.new_cache()
            if source:
                self._fill_cross_cache(cache, encoded, runs=False)
            positions = tokens.clone() if "position_ids" in parameters and not source else None
            yield self._step_call(tokens, None, positions, cache, "logits_to_keep" not in parameters, source)[
                0
            ]
        if source:
            yield self.encoder_call("input_ids", ids, None)
            yield self._cross_call(encoded)
