"""`compile_generator`: text generation with a Hugging Face model. Only calling it needs transformers."""

import dataclasses
import os
from typing import Any

from ..._compiler.compile import options_for
from ...errors import ArgumentError


def compile_generator(
    model: Any,
    max_length: int = 2048,
    *,
    backend: str = "cpu",
    target: str | None = None,
    keep_ir: str | os.PathLike[str] | None = None,
) -> Any:
    """A model like `model`, with the same weights, whose `generate` runs compiled code.

    `model` is a decoder-only or an encoder-decoder model of transformers. A prompt and its new tokens
    together can be `max_length` long. The other options are as for `compile`.
    The result's `save(path, tokenizer=None)` writes a file for `kiln generate`.
    """
    # A wrapper passes `can_generate` on to the model within, but `generate` too, which would stay eager.
    if not (hasattr(type(model), "can_generate") and model.can_generate()):
        raise ArgumentError(
            "compile_generator takes a model of transformers that can generate, such as one from "
            f"AutoModelForCausalLM, not a {type(model).__name__}"
        )
    if type(max_length) is not int or max_length < 2:
        raise ArgumentError(f"max_length must be an int of 2 or more, not {max_length!r}")
    from .generator import Generator
    from .model import compiled_model
    from .programs import compile_together

    if isinstance(earlier := getattr(model, "_generator", None), Generator):
        model = earlier.model
    options = dataclasses.replace(options_for(backend, target, keep_ir=keep_ir), warns=True, restores=False)
    generator = Generator(model, max_length, options)
    compile_together(generator.usual_calls())
    return compiled_model(generator)
