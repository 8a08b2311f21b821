"""Runs the model eagerly on a few tokens, to learn its cache and to see that a fixed capacity suits it."""

from typing import Any

import torch
from transformers.cache_utils import EncoderDecoderCache

from ...errors import CaptureError
from .layout import Layout, layout_of, not_keys_and_values
from .steps import CrossAttendingStep, DecoderStep, Step, parameters_of, run_decoder, source_arguments

_PROMPT = 3


@torch.no_grad()
def find_layouts(model: Any, encoded: torch.Tensor | None) -> tuple[Layout, Layout | None]:
    """Of the cache, and of the one for cross-attention if there is an encoder's output."""
    if "cache" not in parameters_of(type(model)) or not model._supports_default_dynamic_cache():
        raise not_keys_and_values("takes no such cache")
    token = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
    if encoded is None:
        return layout_of(run_decoder(model, token, None, None).get("cache"), 1), None
    cache = run_decoder(model, token, None, None, **source_arguments(encoded[:1])).get("cache")
    if not isinstance(cache, EncoderDecoderCache):
        raise not_keys_and_values("has none for cross-attention")
    return layout_of(cache.self_attention_cache, 1), layout_of(cache.cross_attention_cache, encoded.shape[1])


@torch.no_grad()
def require_fixed_capacity(
    model: Any, max_length: int, layout: Layout, cross_layout: Layout | None, encoded: torch.Tensor | None
) -> None:
    """Some models take the number of keys for the position, and so would misread the unwritten rows."""
    # With this, transformers promises that a model works with a cache of fixed size.
    if model._can_compile_fullgraph or model.training:
        return
    takes_positions = cross_layout is None and "position_ids" in parameters_of(type(model))
    positions = torch.arange(min(_PROMPT + 1, max_length), device=model.device)[None]
    tokens = (positions + 5) % model.get_input_embeddings().weight.shape[0]
    source = {} if encoded is None else source_arguments(encoded := encoded[:1])
    tensors, cache = layout.zeros(1, max_length, model.device), None
    for start, end in ((0, tokens.shape[1] - 1), (tokens.shape[1] - 1, tokens.shape[1])):
        ids, places = tokens[:, start:end], positions[:, start:end]
        mask = (torch.arange(max_length, device=model.device)[None] < end).long()
        expected = run_decoder(
            model, ids, mask[:, :end], places if takes_positions else None, cache=cache, **source
        )
        cache, given = expected.cache, [ids, mask, places, positions[0, start]]
        step: Step = DecoderStep(model, layout, takes_positions, True)
        if cross_layout:
            step = CrossAttendingStep(model, layout, cross_layout, False, takes_positions, True)
            given += [encoded, mask, *tensors, *cross_layout.stacked(cache.cross_attention_cache)]
        problem = (
            f"{type(model).__name__} does not work with a cache of fixed size, which compile_generator needs"
        )
        try:
            logits = step(*given, *([] if cross_layout else tensors))
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise CaptureError(f"{problem}: {error}") from error
        tolerance = max(1e-3, 8 * torch.finfo(model.dtype).eps) * expected.logits.float().norm()
        if (logits.float() - expected.logits.float()).norm() > tolerance:
            raise CaptureError(f"{problem}: its logits then differ from those with a growing cache")
