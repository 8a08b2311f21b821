"""Iteration within a decomposition."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# Short loops are written out, which is also the only form that TOSA takes.
_MOST_UNROLLED = 12


def repeat(
    count: Any,
    step: Callable[..., Sequence[torch.Tensor]],
    carried: Sequence[torch.Tensor],
    fixed: Sequence[torch.Tensor] = (),
) -> Sequence[torch.Tensor]:
    """Runs `carried = step(i, *carried, *fixed)` for each i below `count`, which is an int64 of rank 0.

    `step` keeps shapes and dtypes, and takes every tensor and dynamic size from its arguments.
    """
    if isinstance(count, int) and count <= _MOST_UNROLLED:
        for i in range(count):
            carried = step(torch.scalar_tensor(i, dtype=torch.int64), *carried, *fixed)
        return carried

    end = torch.scalar_tensor(count, dtype=torch.int64)
    return repeat_while(
        lambda i, *rest: i < rest[-1], lambda i, *rest: step(i, *rest[:-1]), carried, (*fixed, end)
    )


def repeat_while(
    goes_on: Callable[..., torch.Tensor],
    step: Callable[..., Sequence[torch.Tensor]],
    carried: Sequence[torch.Tensor],
    fixed: Sequence[torch.Tensor] = (),
) -> Sequence[torch.Tensor]:
    """As `repeat`, for as long as `goes_on(i, *carried, *fixed)`, a bool of rank 0."""

    def fresh(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [x.clone(memory_format=torch.contiguous_format) for x in tensors]

    def body(i: torch.Tensor, *rest: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # IREE crashes unless each carried tensor takes its dynamic sizes from its own last value.
        following = [
            new if all(isinstance(size, int) for size in old.shape) else torch.where(i < 0, old, new)
            for old, new in zip(rest, step(i, *rest), strict=False)
        ]
        return i + 1, *fresh(following)

    first = torch.scalar_tensor(0, dtype=torch.int64)
    steps, *results = torch.ops.higher_order.while_loop(goes_on, body, (first, *fresh(carried)), tuple(fixed))
    # IREE can fail to schedule a program that uses results straight from a loop, so a kernel reads each.
    return [torch.where(steps < 0, x.new_zeros(()), x) for x in results]
