"""The loop that gives one token after another."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...errors import ArgumentError, ExecutionError
from .. import arrays
from ..executable import Executable
from ..gpu.resident import residents_of, staying
from ..manifest import Generation, Sampling
from .sampling import next_token


def new_tokens(
    model: Executable,
    saved: Generation,
    prompt: Sequence[int],
    sampling: Sampling,
    count: int | None = None,
    seed: int | None = None,
) -> Iterator[int]:
    """Those before an end token, but at most `count`. Without that, a full cache is an error."""
    capacity, first = saved["max_length"], saved["decoder_start_token"]
    tokens = list(prompt) if first is None else [first]
    if not prompt:
        raise ArgumentError("the prompt has no tokens")
    if len(tokens) + (count or 1) > capacity:
        raise ArgumentError(
            f"the prompt's {len(tokens)} tokens and {count or 1} more do not fit the model's max_length "
            f"of {capacity}"
        )
    cache = [
        arrays.zeros((x["layers"], 1, x["heads"], capacity, x["size"]), x["dtype"]) for x in saved["cache"]
    ]
    mask = arrays.zeros((1, capacity), "int64")
    fixed: dict[str, Any] = {"attention_mask": mask}
    if first is not None:
        source = np.array([prompt], np.int64)
        fixed["source_mask"] = np.ones_like(source)
        fixed["encoded"] = model(source=source, source_mask=fixed["source_mask"])
        cache += model(encoded=fixed["encoded"])
    random, start, residents = np.random.default_rng(seed), 0, residents_of(cache)
    for end in range(len(tokens), len(tokens) + count if count else capacity):
        mask[:, start:end] = 1
        with staying(residents):
            logits = model(
                input_ids=np.array([tokens[start:]], np.int64),
                position_ids=np.arange(start, end)[None],
                start=np.array(start),
                cache=tuple(cache),
                **fixed,
            )
        start, forced = end, saved.get("forced_first_token") if end == 1 else None
        tokens.append(next_token(logits[0, -1], tokens, sampling, random) if forced is None else forced)
        if tokens[-1] in saved["end_tokens"]:
            return
        yield tokens[-1]
    if count is None:
        raise ExecutionError(f"the text is cut off at the model's max_length of {capacity}")
