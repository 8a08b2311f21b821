"""A subclass of the model's class whose `forward` is compiled, so that `generate` is transformers' own."""

import contextlib
import copy
import functools
import inspect
import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast, Seq2SeqLMOutput

from ...errors import ArgumentError
from .calls import Source
from .generator import Generator
from .saving import save_generator
from .steps import parameters_of
from .threads import torch_on_one_thread


def _named(original: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    if not args:
        return kwargs
    names = parameters_of(original)
    if len(args) > len(names):
        raise ArgumentError(f"forward takes {len(names)} arguments by position, not {len(args)}")
    return dict(**dict(zip(names, args, strict=False)), **kwargs)


def _unsupported(feature: str) -> ArgumentError:
    return ArgumentError(f"a compiled generator does not support {feature}; use the model itself for it")


def _is_off_by_default(original: torch.nn.Module, name: str) -> bool:
    parameter = inspect.signature(type(original).forward).parameters.get(name)
    return parameter is not None and parameter.default is False


def _refuse(original: torch.nn.Module, others: Mapping[str, Any]) -> None:
    """All but those that ask for nothing. False can be a request, as in `is_causal=False`."""
    for name, value in others.items():
        if value is None or (isinstance(value, dict) and not value):
            continue
        if value is False and (name.startswith("output_") or _is_off_by_default(original, name)):
            continue
        raise _unsupported(f"'{name}'")


def _only_input(given: dict[str, Any], *names: str) -> tuple[str, torch.Tensor]:
    found = [(name, x) for name in names if (x := given.pop(name, None)) is not None]
    if len(found) != 1 or not isinstance(found[0][1], torch.Tensor):
        raise ArgumentError(f"pass a tensor as exactly one of {' and '.join(names)}")
    return found[0]


def _output(kind: Any, **fields: Any) -> Any:
    """What `kind(**fields)` gives, in a tenth of its time."""
    output = OrderedDict.__new__(kind)
    for name, value in fields.items():
        if value is not None:
            OrderedDict.__setitem__(output, name, value)
            vars(output)[name] = value
    return output


class _CompiledEncoder:
    _generator: Generator

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model = self._generator.model
        given = _named(model.get_encoder(), args, kwargs)
        name, source = _only_input(given, model.main_input_name, "inputs_embeds")
        mask, as_tuple = given.pop("attention_mask", None), given.pop("return_dict", None) is False
        _refuse(model.get_encoder(), given)
        executable, tensors = self._generator.encoder_call(name, source, mask)
        encoded = executable(*tensors)
        return (encoded,) if as_tuple else BaseModelOutput(last_hidden_state=encoded)


class _CompiledModel:
    _generator: Generator
    config: Any
    generation_config: Any
    _encoder: Any
    _first_weight: tuple[torch.Tensor]
    """In a tuple, so that it is no parameter of its own."""
    _prepare_generation_config: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        generator = self._generator
        given = _named(generator.model, args, kwargs)
        prefix = "decoder_" if self._encoder else ""
        _, tokens = _only_input(given, prefix + "input_ids", prefix + "inputs_embeds")
        mask, positions = given.pop(prefix + "attention_mask", None), given.pop(prefix + "position_ids", None)
        old_name = given.pop("past_key_values", None)
        cache, keeps_cache = given.pop("cache", old_name), given.pop("use_cache", None)
        if keeps_cache is None:
            keeps_cache = getattr(self.config, "use_cache", None) is not False
        kept, as_tuple = given.pop("logits_to_keep", 0), given.pop("return_dict", None) is False
        source = self._source(given) if prefix else None
        # `generate` passes on what it was given for `stop_strings` and token healing, and models ignore it.
        given.pop("tokenizer", None)
        _refuse(generator.model, given)
        # With neither a cache nor a mask, transformers starts a new sequence wherever the positions jump.
        is_bare = cache is None and mask is None and not keeps_cache
        if is_bare and positions is not None and (positions.diff() != 1).any():
            raise _unsupported("packed sequences")

        used = generator.new_cache() if cache is None else cache
        is_last = type(kept) is int and kept == 1
        logits = generator.logits(tokens, mask, positions, used, not is_last, source)
        if not is_last:
            logits = logits[:, slice(-kept, None) if isinstance(kept, int) else kept]
        output = _output(
            Seq2SeqLMOutput if source else CausalLMOutputWithPast,
            logits=logits,
            cache=used if keeps_cache else cache,
            encoder_last_hidden_state=source.encoded if source else None,
        )
        return output.to_tuple() if as_tuple else output

    def _source(self, given: dict[str, Any]) -> Source:
        mask, encoded = given.pop("attention_mask", None), given.pop("encoder_outputs", None)
        inputs = {x: given.pop(x, None) for x in (self._generator.model.main_input_name, "inputs_embeds")}
        if encoded is None:
            encoded = self._encoder(**inputs, attention_mask=mask)
        return Source(encoded[0], mask)

    def get_encoder(self, modality: str | None = None) -> Any:
        return (
            self._encoder if self._encoder and not modality else self._generator.model.get_encoder(modality)
        )

    def _prepare_cache_for_generation(
        self, config: Any, model_kwargs: dict[str, Any], mode: Any, batch_size: int, max_cache_length: int
    ) -> None:
        generator = self._generator
        if config.cache_implementation == "quantized":
            raise _unsupported("cache_implementation='quantized'")
        # The model's own default is often far more than it will write, so that fails only once it is reached.
        is_asked_for = config.max_new_tokens != self.generation_config.max_new_tokens
        if is_asked_for and max_cache_length >= generator.max_length:
            raise generator.too_long(max_cache_length + 1)
        if model_kwargs.get("cache") is not None:
            model_kwargs["cache"]._is_user_defined = True
        elif config.use_cache is not False:
            model_kwargs["cache"] = generator.new_cache()

    def _sample(self, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # A batch has enough work on its logits for several threads.
        with torch_on_one_thread() if len(input_ids) == 1 else contextlib.nullcontext():
            return super()._sample(input_ids, *args, **kwargs)  # type: ignore[misc]

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> None:
        raise _unsupported("continuous batching")

    @property
    def device(self) -> torch.device:
        """transformers asks twice for each token, and would search the modules each time."""
        return self._first_weight[0].device

    def save(self, path: str | os.PathLike[str], tokenizer: Any = None) -> None:
        """Writes a .kiln file for `kiln generate`. The tokenizer is by default that of the model's name."""
        save_generator(path, self._generator, self._prepare_generation_config(None)[0], tokenizer)


def _with_forward(original: torch.nn.Module, compiled: Any, **attributes: Any) -> Any:
    """It shares the modules, weights and hooks of `original`, which stays as it is."""
    kind = type(original)

    # transformers decides from the signature what to pass.
    @functools.wraps(kind.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return compiled.forward(self, *args, **kwargs)

    # It asks twice for each token.
    forward.__signature__ = inspect.signature(kind.forward)  # type: ignore[attr-defined]
    subclass = type(kind.__name__, (compiled, kind), {"forward": forward, "__module__": kind.__module__})
    result: Any = object.__new__(subclass)
    vars(result).update(vars(original), **attributes)
    # These would run the original.
    for name in ("forward", "generate", "_compiled_call_impl"):
        vars(result).pop(name, None)
    return result


def compiled_model(generator: Generator) -> Any:
    model, encoder = generator.model, None
    if model.config.is_encoder_decoder:
        encoder = _with_forward(model.get_encoder(), _CompiledEncoder, _generator=generator)
    config = copy.deepcopy(model.generation_config)
    return _with_forward(
        model,
        _CompiledModel,
        _generator=generator,
        _encoder=encoder,
        generation_config=config,
        _first_weight=(next(model.parameters()),),
    )
