"""Turns calls of a model's decoder and encoder into calls of compiled programs."""

from collections.abc import Hashable, Iterator
from typing import Any, NoReturn

import torch
from transformers.cache_utils import Cache, EncoderDecoderCache

from ..._compiler.traces import Options
from ..._frontend.capture.autocast import autocast_dtypes
from ..._runtime.gpu.resident import staying
from ...errors import ArgumentError
from .cache import FixedCache
from .calls import KeptCall, Source, StepCall, require_shape
from .layout import Layout
from .probe import find_layouts, require_fixed_capacity
from .programs import Call, Kind, Programs
from .steps import parameters_of

_CPU = torch.device("cpu")
_EXAMPLE_TOKENS = 5


class Generator:
    def __init__(self, model: Any, max_length: int, options: Options) -> None:
        self.model, self.max_length = model, max_length
        self._programs = Programs(model, max_length, options)
        self._layouts: dict[Hashable, tuple[Layout, Layout | None]] = {}
        on_gpu = options.toolchain.target.backend == "cuda" and torch.cuda.is_available()
        self._device = (
            model.device if model.device.type == "cuda" else torch.device("cuda" if on_gpu else "cpu")
        )
        """Where the cache's tensors live."""
        self._keeps_copy = options.toolchain.target.backend in ("cuda", "vulkan") and self._device == _CPU
        self._first_source_length: int | None = None
        self.reads_text = model.main_input_name == "input_ids"

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("a compiled generator cannot be pickled or copied; compile a copy of its model")

    def layouts(self, encoded: torch.Tensor | None = None) -> tuple[Layout, Layout | None]:
        """For a model with an encoder, the first call needs an output of that."""
        key = self.model.dtype, autocast_dtypes()
        if key not in self._layouts:
            encoded = None if encoded is None else encoded.to(self.model.device)
            layouts = find_layouts(self.model, encoded)
            require_fixed_capacity(self.model, self.max_length, *layouts, encoded)
            self._layouts.setdefault(key, layouts)
        return self._layouts[key]

    def new_cache(self) -> Cache:
        cache = FixedCache(self.max_length)
        return EncoderDecoderCache(cache, FixedCache(0)) if self.model.config.is_encoder_decoder else cache

    def too_long(self, tokens: int) -> ArgumentError:
        return ArgumentError(
            f"the prompt and the new tokens come to {tokens}, but max_length is {self.max_length}; ask for "
            "fewer with max_new_tokens, or give compile_generator a larger max_length"
        )

    def _self_attention_cache(self, cache: Any) -> FixedCache:
        own = getattr(cache, "self_attention_cache", cache)
        if not isinstance(own, FixedCache) or own.capacity != self.max_length:
            raise ArgumentError(
                f"the cache must be one that this generator has returned, not a {type(own).__name__}"
            )
        return own

    def _tensors_of(self, cache: FixedCache, batch: int, layout: Layout) -> list[torch.Tensor]:
        if not cache.tensors:
            cache.layout, cache.tensors = layout, layout.zeros(batch, self.max_length, self._device)
        elif cache.layout is not layout:
            raise ArgumentError("the cache is from another generator, or from before a change of dtype")
        elif cache.batch_size != batch:
            raise ArgumentError(
                f"the cache holds a batch of {cache.batch_size}, but the input one of {batch}"
            )
        return cache.tensors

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
        self,
        tokens: torch.Tensor,
        takes_positions: bool,
        cache: Any,
        gives_all_logits: bool,
        source: Source | None,
    ) -> StepCall:
        if tokens.ndim != 2 + tokens.is_floating_point() or not tokens.numel():
            raise ArgumentError(f"the input must hold a batch of tokens, not the shape {list(tokens.shape)}")
        batch, count = tokens.shape[:2]
        layout, cross_layout = self.layouts(source.encoded if source else None)
        others = self._tensors_of(self._self_attention_cache(cache), batch, layout)
        kind = Kind(batch > 1, count > 1, takes_positions, gives_all_logits and count > 1)
        if source:
            encoded, mask = source
            if self.reads_text:
                mask = torch.ones(encoded.shape[:2], dtype=torch.int64, device=_CPU) if mask is None else mask
                require_shape("the source's attention mask", mask, encoded.shape[:2])
            kind = kind._replace(
                masks_source=mask is not None, has_dynamic_source=self._has_dynamic_source(encoded)
            )
            mask = torch.zeros((), device=_CPU) if mask is None else mask
            others = [encoded.detach(), mask.long(), *others, *cache.cross_attention_cache.tensors]
        return StepCall(self._programs.step(kind, layout, cross_layout), tokens, self.max_length, others)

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
        cache: Any,
        gives_all_logits: bool,
        source: Source | None = None,
    ) -> torch.Tensor:
        """Adds `tokens` to the cache."""
        own = self._self_attention_cache(cache)
        if not own.length:
            # A call that failed may have left the size of its batch, and its source.
            cache.reset()
        held: tuple[Any, ...] = ()
        if source:
            self._fill_cross_cache(cache, source.encoded)
            held = *source, cache.cross_attention_cache.tensors
        key = self, tokens.shape, tokens.dtype, positions is None, gives_all_logits, *map(id, held)
        if own.last_call is None or own.last_call.key != key:
            call = self._step_call(tokens, positions is not None, cache, gives_all_logits, source)
            own.last_call = KeptCall(key, call, held)
        call = own.last_call.call
        if (end := own.length + tokens.shape[1]) > self.max_length:
            raise self.too_long(end)
        call.fill(tokens, mask, positions, own.length)
        residents = {}
        if self._keeps_copy:
            residents = own.residents() | (cache.cross_attention_cache.residents() if source else {})
        try:
            with staying(residents):
                logits = call.run()
        except BaseException:
            own.clear_rows(own.length, end)
            raise
        own.length = end
        return logits if self._device == _CPU else logits.to(tokens.device)

    def usual_calls(self, length: int = _EXAMPLE_TOKENS) -> Iterator[Call]:
        """What `generate` calls for one sequence. The sizes of a source that is not text are unknown."""
        model, source = self.model, None
        parameters = parameters_of(model)
        ids = torch.zeros((1, length), dtype=torch.int64, device=model.device)
        if model.config.is_encoder_decoder:
            if not self.reads_text:
                return
            with torch.no_grad():
                encoded = model.get_encoder()(input_ids=ids, return_dict=True).last_hidden_state
            source = Source(encoded, None)
        self.layouts(source.encoded if source else None)
        for count in (min(length, self.max_length), 1):
            tokens, cache = ids[:, :count], self.new_cache()
            if source:
                self._fill_cross_cache(cache, encoded, runs=False)
            takes_positions = "position_ids" in parameters and not source
            call = self._step_call(tokens, takes_positions, cache, "logits_to_keep" not in parameters, source)
            yield call.step, call.arguments
        if source:
            yield self.encoder_call("input_ids", ids, None)
            yield self._cross_call(encoded)
