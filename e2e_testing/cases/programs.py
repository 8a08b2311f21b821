"""Mutation, Python numbers and control flow."""

import math

import torch
from torch._higher_order_ops.scan import scan

from ..harness.framework import case, exactly, floats, ints


def assign(x, index, value):
    x = x.clone()
    x[index] = value
    return x


case("assign_slice", lambda x, y: assign(x, (slice(1, None, 2), slice(0, 3)), y), floats(5, 4), floats(3))
case("assign_row", lambda x: assign(x, -1, 2.0), floats("m", 3))
case("assign_dynamic_slice", lambda x: assign(x, slice(1, None), x[:-1]), floats("m", 3))
case("assign_through_mask", lambda x: assign(x, x > 0, -1.0), floats(4, 5))
case("assign_rows_through_mask", lambda x: assign(x, x[:, 0] > 0, 7), floats(6, 2))
case("mutate_input", lambda x, y: x.add_(y) * 2, floats("n", 3), floats(3))
case("mutate_input_view", lambda x: x[1].zero_().sum() + x.sum(), floats(3, 3))
case("mutate_input_by_copy", lambda x, y: x.copy_(y).neg(), floats(2, 3), ints(0, 9, 3))
case("mutate_through_view", lambda x: (lambda y: (y.view(-1)[::2].mul_(3), y))(x + 1), floats(2, 4))

case(
    "size_results",
    lambda x: (x.size(0), x.shape, x.numel() / 2, x.size(1) > 3, "text", None),
    floats("n", "m"),
)
case(
    "size_arithmetic",
    lambda x: x * (x.size(0) % 4) / math.ceil(x.size(0) / 2) - (-x.size(0)) // 4,
    floats("s"),
)
case(
    "size_functions",
    lambda x: x * torch.sym_max(x.size(0), 10) * x.size(0) ** 2 / torch.sym_sqrt(x.size(0)),
    floats("s"),
)
case(
    "size_bits",
    lambda x: x * abs((n := x.size(0)) - 12) + (n << 1) - (n >> 1) + (n & 3) * (n | 2) + (n ^ 5),
    floats("s"),
)
case("size_in_powers", lambda x: x * 1.5 ** x.size(0) + x.size(0) ** -0.5, floats("s"))
case("size_rounded", lambda x: x[: round(x.size(0) / 2)] * round(x.size(0) * -0.3), floats("s"))
case("size_compared_with_float", lambda x: (x.size(0) < 9.5, 9.5 < x.size(0)), floats("s"))  # noqa: SIM300
case("size_as_divisor", lambda x: torch.div(x, x.size(0), rounding_mode="floor"), ints(-99, 99, "s"))
case("item", lambda x, i: (x * x.max().item(), i.sum().item(), (x[0] > 0).item()), floats(4), ints(0, 9, 3))
case("branch_on_size", lambda x: x + 1 if x.size(0) > 1 else x - 1, floats("n"))

for name, value in (("true", 1.0), ("false", -1.0)):
    case(
        f"cond_{name}",
        lambda p, x: torch.cond(p > 0, lambda x: x.sin(), lambda x: x @ x, (x,)),
        exactly(value),
        floats(3, 3),
    )
case(
    "cond_dynamic",
    lambda x, y: torch.cond(x.sum() > 0, lambda: x + y, lambda: x * y),
    floats("m", 2),
    floats(2),
)
case(
    "while_loop",
    lambda n, x, y: torch.while_loop(
        lambda i, x: i < n, lambda i, x: (i + 1, x * 0.5 + y), (torch.zeros_like(n), x)
    ),
    *(ints(2, 6), floats(4), floats(4)),
)
case(
    "positions_compared",
    lambda x: [getattr(torch.arange(x.size(0)) - 3, name)(2) for name in ("lt", "le", "gt", "ge")],
    floats("s"),
)


def recurrence(first, rows, weight):
    def step(state, row):
        state = (state @ weight + row).tanh()
        return state, state.sum()

    return scan(step, first, rows)


case("scan", recurrence, floats(4), floats(5, 4), floats(4, 4))
case("scan_dynamic", recurrence, floats(4), floats("s", 4), floats(4, 4))
case(
    "loop_with_two_dynamic_results",
    lambda n, x: torch.while_loop(
        lambda i, a, b: i < n, lambda i, a, b: (i + 1, a + b, b * 0.5), (torch.zeros_like(n), x, x + 1)
    ),
    *(ints(2, 6), floats("n", "m")),
)
case("item_float16", lambda x: x * x[1].item(), floats(3, dtype=torch.float16))
