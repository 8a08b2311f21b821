"""The arguments of a step, which are kept and refilled from token to token."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ..._compiler.executable import CompilingExecutable, RepeatedCall
from ...errors import ArgumentError


def require_shape(name: str, given: Any, *shapes: Sequence[int]) -> None:
    if not isinstance(given, torch.Tensor) or given.shape not in shapes:
        shown = list(given.shape) if isinstance(given, torch.Tensor) else type(given).__name__
        raise ArgumentError(f"{name} must be a tensor of shape {list(shapes[0])}, not {shown}")


class Source(NamedTuple):
    """What the decoder of an encoder-decoder model attends to."""

    encoded: torch.Tensor
    mask: torch.Tensor | None


class StepCall:
    @torch.inference_mode(False)
    def __init__(
        self, step: CompilingExecutable, tokens: torch.Tensor, capacity: int, others: Sequence[torch.Tensor]
    ) -> None:
        """It is for inputs like `tokens`. `others` are the step's last arguments, which it holds on to."""
        self._batch, self._count = tokens.shape[:2]
        dtype = tokens.dtype if tokens.is_floating_point() else torch.int64
        self._tokens = torch.zeros(tokens.shape, dtype=dtype, device="cpu")
        mask, self._positions, start = (
            torch.zeros(shape, dtype=torch.int64, device="cpu")
            for shape in ((self._batch, capacity), (self._batch, self._count), ())
        )
        # NumPy assigns a slice several times faster.
        self._mask, self._start = mask.numpy(), start.numpy()
        self.step, self.arguments = step, [self._tokens, mask, self._positions, start, *others]
        self.run = RepeatedCall(step, self.arguments)

    def fill(self, tokens: torch.Tensor, mask: Any, positions: Any, start: int) -> None:
        end = start + self._count
        if mask is not None:
            require_shape("the attention mask", mask, (self._batch, end))
        if positions is not None:
            require_shape("position_ids", positions, (self._batch, self._count), (1, self._count))
            self._positions.copy_(positions)
        self._tokens.copy_(tokens.detach() if tokens.requires_grad else tokens)
        self._mask[:, :end] = 1 if mask is None else mask.bool().numpy(force=True)
        self._mask[:, end:] = 0
        self._start[()] = start


class KeptCall(NamedTuple):
    """A cache's latest call. It serves again for as long as the `key` stays the same."""

    key: Hashable
    call: StepCall
    held: tuple[Any, ...]
    """The key has their ids, which must not be reused."""
