"""Sorting, scans, scatters, and results whose size depends on data."""

from math import inf, nan

import torch

from torch_kiln import LoweringError

from ..harness.framework import bools, case, exactly, floats, ints
from ..harness.limits import STATIC_SIZES, TOSA, limit

ties = exactly(
    [[2.0, nan, -inf, 2.0, 0.0, inf, -0.0, nan, 2.0], [1.0, 3.0, 1.0, 3.0, 3.0, 0.0, 1.0, 5.0, 5.0]]
)

case("sort_ties", lambda x: (x.sort(), x.sort(descending=True, stable=True), x.sort(0), x[0, 0].sort()), ties)
case("sort_long", lambda x: x.sort(dim=1, descending=True, stable=True), ints(0, 40, 2, 101, 3))
case("sort_dynamic", lambda x: (x.sort(), x.topk(3)), floats("n", "s"))
case("topk", lambda x: (x.topk(1), x.topk(4, 0, largest=False), x.kthvalue(2)), floats(7, 5))
case("topk_of_a_number", lambda x: (x[0].topk(1), x[1].topk(1, largest=False), x[2].kthvalue(1)), floats(3))
case("kthvalue_dynamic", lambda x: x.kthvalue(x.size(1) - 2), floats(2, "s"))
case("medians", lambda x: (x.median(1), x.nanmedian(1), x.median(), x.nanmedian(), x[1].mode()), ties)
case("running_extremes", lambda x: (x.cummax(1), x.cummin(1), x.logcumsumexp(1)), ties)
case(
    "logcumsumexp_of_extremes",
    lambda x: x.logcumsumexp(1),
    exactly([[-inf, -inf, 1.0, inf, inf], [1e4, 9999.0, -1e4, nan, 0.0]]),
)
case(
    "searchsorted",
    lambda rows, x: (
        torch.searchsorted(rows.cumsum(1), x),
        torch.bucketize(x, rows[0].cumsum(0), right=True),
    ),
    *(ints(0, 3, 2, 9), ints(-1, 14, 2, "m")),
)
case("isin", lambda x, y: (torch.isin(x, y), torch.isin(x, y[:5], invert=True)), *[ints(0, 90, 40)] * 2)
case("histograms", lambda x: (x.histc(7, -1, 1), x.histogram(5, density=True)), floats(60))
case(
    "scatter_reductions",
    lambda x, i, y: [
        x.scatter_reduce(1, i, y, kind, include_self=kind in ("prod", "amin"))
        for kind in ("sum", "prod", "mean", "amax", "amin")
    ],
    *(floats("n", 5), ints(0, 4, "n", 6), floats("n", 6)),
)
case("masked_scatter", torch.masked_scatter, floats("n", 4), bools("n", 4), floats(30))
case(
    "data_dependent_selection", lambda x: ((x > 0).nonzero(), x[x > 0].sum(), x[x[:, 0] > 0]), floats("s", 4)
)
case("data_dependent_nothing", lambda x: (x[x > 99], (x > 99).nonzero(), x[x > 99].sum()), floats(3, 4))
case(
    "data_dependent_counts",
    lambda x: (x.unique(return_inverse=True, return_counts=True), x.bincount(), x.repeat_interleave(x)),
    ints(0, 6, 12),
)
case(
    "view_as_other_dtype",
    lambda x: (x.view(torch.int32), x.view(torch.uint8)[:, :4].view(x.dtype)),
    floats(3, 2),
)

limit(
    "no size may depend on data",
    STATIC_SIZES,
    LoweringError,
    *(f"data_dependent_{name}" for name in ("selection", "nothing", "counts")),
)
limit("TOSA cannot reinterpret bits", TOSA, LoweringError, "view_as_other_dtype")
