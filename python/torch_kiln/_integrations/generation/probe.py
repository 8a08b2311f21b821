"""Runs the model eagerly on a few tokens, to learn its cache and to see that a fixed capacity suits it."""

from typing import Any

import torch
from transformers.cache_utils import EncoderDecoderCache

from ...errors import CaptureError
from .layout import Layout, layout_of, not_keys_and_values
from .steps import (
    CrossAttendingStep,
    CrossKeysAndValues,
    DecoderStep,
    Step,
    parameters_of,
    run_decoder,
    source_arguments,
)

_PROMPT = 3


@torch.no_grad()
def find_layouts(model: Any, encoded: torch.Tensor | None) -> tuple[Layout, Layout | None]:
    """Of the cache, and of the one for cross-attention if there is an encoder's output."""
    if "cache" not in parameters_of(model) or not model._supports_default_dynamic_cache():
        raise not_keys_and_values("takes no such cache")
    token = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
    if encoded is None:
        return layout_of(run_decoder(model, token, None, None).get("cache"), 1), None
    cache = run_decoder(model, token, None, None, **source_arguments(encoded[:1])).get("cache")
    if not isinstance(cache, EncoderDecoderCache):
        raise not_keys_and_values("has none for cross-attention")
    return layout_of(cache.self_attention_cache, 1), layout_of(cache.cross_attention_cache, encoded.shape[1])


class _Trial:
    """The step, run eagerly on one sequence."""

    def __init__(
        self, model: Any, max_length: int, layout: Layout, cross_layout: Layout | None, encoded: Any
    ) -> None:
        self._model, self._max_length, self._layout = model, max_length, layout
        self._takes_positions = cross_layout is None and "position_ids" in parameters_of(model)
        self._step: Step = DecoderStep(model, layout, self._takes_positions, True)
        self._source: dict[str, Any] = {}
        self._before_cache: list[Any] = []
        self._after_cache: tuple[torch.Tensor, ...] = ()
        if cross_layout:
            self._step = CrossAttendingStep(model, layout, cross_layout, False, False, True)
            self._source, self._before_cache = source_arguments(encoded[:1]), [encoded[:1], None]
            self._after_cache = CrossKeysAndValues(model, cross_layout)(encoded[:1])

    def _refusal(self, reason: str) -> CaptureError:
        return CaptureError(
            f"{type(self._model).__name__} does not work with a cache of fixed size, "
            f"which compile_generator needs: {reason}"
        )

    def _inputs(self, start: int, end: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        rows = torch.arange(self._max_length, device=self._model.device)[None]
        tokens = (rows[:, start:end] + 5) % self._model.get_input_embeddings().weight.shape[0]
        return tokens, (rows < end).long(), rows[:, start:end]

    def _logits(self, start: int, end: int, cache: list[torch.Tensor]) -> torch.Tensor:
        tokens, mask, positions = self._inputs(start, end)
        others = *self._before_cache, *cache, *self._after_cache
        try:
            return self._step(tokens, mask, positions, positions[0, 0], *others).float()
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise self._refusal(str(error)) from error

    def _empty_cache(self) -> list[torch.Tensor]:
        return self._layout.zeros(1, self._max_length, self._model.device)

    def require_same_logits(self) -> None:
        """Some models take the number of keys for the position, and so misread the unwritten rows."""
        fixed, growing, last = self._empty_cache(), None, min(_PROMPT, self._max_length - 1)
        for start, end in ((0, last), (last, last + 1)):
            tokens, mask, positions = self._inputs(start, end)
            given = positions if self._takes_positions else None
            output = run_decoder(self._model, tokens, mask[:, :end], given, cache=growing, **self._source)
            growing, expected = output.cache, output.logits.float()
            tolerance = max(1e-3, 8 * torch.finfo(self._model.dtype).eps) * expected.norm()
            if (self._logits(start, end, fixed) - expected).norm() > tolerance:
                raise self._refusal("its logits then differ from those with a growing cache")

    def require_masked_window(self, window: int) -> None:
        """Some models count on the cache to drop the rows that leave the window."""
        marked = self._empty_cache()
        for layer in self._layout.layers:
            if layer and layer.window == window:
                row = marked[2 * layer.pair + 1][layer.index, :, :, 0]
                row.copy_(torch.linspace(100, 10000, row.shape[-1]))
        first, second = (self._logits(window, window + 1, x) for x in (marked, self._empty_cache()))
        if not torch.allclose(first, second, rtol=1e-5, atol=1e-5, equal_nan=True):
            raise self._refusal(f"its mask lacks the sliding window; a max_length of {window} avoids that")


@torch.no_grad()
def require_fixed_capacity(
    model: Any, max_length: int, layout: Layout, cross_layout: Layout | None, encoded: torch.Tensor | None
) -> None:
    # Dropout would make any two runs differ.
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        trial = _Trial(model, max_length, layout, cross_layout, encoded)
        # With this, transformers promises that a model works with a cache of fixed size.
        if not model._can_compile_fullgraph:
            trial.require_same_logits()
        for window in {x.window for x in layout.layers if x and x.window and x.window < max_length}:
            trial.require_masked_window(window)
    finally:
        for module in training:
            module.training = True
