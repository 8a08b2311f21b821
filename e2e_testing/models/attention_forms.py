"""The ways to call scaled_dot_product_attention: with masks, causally, and with grouped heads."""

import torch
from torch import Tensor

attend = torch.nn.functional.scaled_dot_product_attention


def repeated(x: Tensor, times: int) -> Tensor:
    return x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


def draw_operands(
    batch: int, queries: int, keys: int, depth: int, dtype: torch.dtype = torch.float32
) -> tuple[Tensor, ...]:
    """The masks have left padding, a window that ends before the last key, and a query that sees nothing."""
    key, end = torch.arange(keys), torch.arange(queries)[:, None] + keys // 2
    seen = (key <= end) & (key > end - 150) & (key >= 70 * torch.arange(batch)[:, None, None, None])
    seen[-1, 0, -1] = False
    bias = torch.where(seen, torch.randn(batch, 6, queries, keys).to(dtype), torch.finfo(dtype).min)
    return (
        torch.randn(batch, 6, queries, depth).to(dtype),
        *torch.randn(2, batch, 2, keys, depth).to(dtype),
        seen,
        bias,
    )


def every_form(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    return (
        attend(q, k, v, enable_gqa=True),
        attend(q, k, v, is_causal=True, scale=0.7 / q.size(3) ** 0.5, enable_gqa=True),
        attend(q, repeated(k, 3), repeated(v, 3), seen),
        attend(q, k, v, bias, enable_gqa=True),
        attend(q, repeated(k, 3), repeated(v, 3), bias, is_causal=True),
        attend(q, k, v, seen[:, :, :1], enable_gqa=True),
    )
