"""Chooses the next token from logits. Its settings mean what those of transformers do, in the same order."""

from collections.abc import Sequence

import numpy as np

from ...errors import ExecutionError
from ..manifest import Sampling


def _penalised(logits: np.ndarray, earlier: Sequence[int], penalty: float) -> np.ndarray:
    scores = logits.astype(np.float32)
    if penalty != 1:
        seen = scores[earlier]
        scores[earlier] = np.where(seen < 0, seen * penalty, seen / penalty)
    return scores


def candidates(
    logits: np.ndarray, earlier: Sequence[int], settings: Sampling
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that can follow the `earlier` ones, and their probabilities."""
    scores = _penalised(logits, earlier, settings["repetition_penalty"])
    if not np.isfinite(scores[best := scores.argmax()]):
        raise ExecutionError(f"the model gave the logit {scores[best]}")
    if settings["temperature"] == 0:
        return np.array([best]), np.ones(1)
    count = settings["top_k"]
    least = np.partition(scores, -count)[-count] if 0 < count < len(scores) else -np.inf
    tokens = np.flatnonzero(scores >= least)
    with np.errstate(over="ignore"):
        weights = np.exp((scores[tokens].astype(np.float64) - scores[best]) / settings["temperature"])
    if settings["top_p"] < 1:
        order = np.argsort(-weights)
        sums = np.cumsum(weights[order])
        kept = order[: np.searchsorted(sums, settings["top_p"] * sums[-1]) + 1]
        tokens, weights = tokens[kept], weights[kept]
    # The best token's weight is 1.
    likely = weights >= settings["min_p"]
    return tokens[likely], weights[likely] / weights[likely].sum()


def next_token(
    logits: np.ndarray, earlier: Sequence[int], settings: Sampling, random: np.random.Generator
) -> int:
    tokens, probabilities = candidates(logits, earlier, settings)
    return int(tokens[0] if len(tokens) == 1 else random.choice(tokens, p=probabilities))
