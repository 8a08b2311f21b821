"""Sizes that depend on data, where they turn out to be 0 or 1. Each count selects so many rows."""

import torch
import torch.nn.functional as F

from torch_kiln import LoweringError

from ..harness.framework import case, exactly, floats, ints
from ..harness.limits import STATIC_SIZES, limit


def first(x, count):
    return x[torch.arange(x.size(0)) < count]


def selection_case(name, function, *counts):
    """`function` takes a matrix, and one selection of it for each count."""
    name = f"data_dependent_{name}"
    case(name, lambda x, n: function(x, *(first(x, k) for k in n)), floats(4, 4), exactly(counts))
    limit("no size may depend on data", STATIC_SIZES, LoweringError, name)


def softmax_family(x, rows):
    heads = rows[None, None]
    return (
        *(rows.softmax(0), rows.log_softmax(0), F.softmin(rows, 0), rows.logcumsumexp(0)),
        *(rows.logsumexp(0), rows.logsumexp(1), rows.logsumexp((0, -1), keepdim=True)),
        F.scaled_dot_product_attention(x[None, None], heads, heads, (rows[:, 0] > -9)[None]),
        F.cross_entropy(rows, rows.sigmoid()),
    )


def orderings(_, rows):
    counts = rows[:, 0].abs().long()
    return rows.cummax(0).values, rows.roll(1, 0), rows.median(), counts.unique(), counts.bincount()


def broadcasts(x, one, rows):
    written, added = x.clone(), rows.clone()
    written[:] = one
    added += one
    return (
        *(x + one, one * rows, torch.where(one > 0, rows, one), one.expand(4, 4) * 2, written, added),
        x.index_put([torch.arange(4) < rows.size(0)], one),
        x[one[:, 0].abs().long() % 4, rows[:, 0].abs().long() % 4],
        one[:, None] @ rows[..., None],
    )


for word, count in ("none", 0), ("some", 3):
    selection_case(f"softmax_of_{word}", softmax_family, count)
    selection_case(f"order_of_{word}", orderings, count)
    selection_case(f"one_against_{word}", broadcasts, 1, count)
selection_case("equal_sizes", broadcasts, 4, 4)
case("data_dependent_classes", F.one_hot, ints(0, 6, 3, 2))
limit("no size may depend on data", STATIC_SIZES, LoweringError, "data_dependent_classes")
