#include "kiln/Conversion/TorchToLinalg/Builder.h"

namespace kiln::to_linalg {

/// NaN is the largest.
static Scalar isLess(Scalar x, Scalar y) { return (x < y) | (y.isNaN() & ~x.isNaN()); }

/// One step of a bitonic network, in the form that needs no power of two. Each element of `order`
/// meets the one whose place differs in the bits of `flips`. Equal elements keep their order.
static Tensor exchange(Builder &b, const Tensor &input, const Tensor &order, int64_t dim,
                       bool descending, Scalar flips) {
  return b.generate(order.shape(), order.dtype(), [&](const Indices &at) {
    Scalar place = b.scalar(at[dim]), partner = place ^ flips;
    partner = (partner < b.scalar(order.size(dim))).select(partner, place);
    Scalar own = order[at], other = order.extract(at.with(dim, partner.toSize()));
    Scalar x = input.extract(at.with(dim, own.toSize()));
    Scalar y = input.extract(at.with(dim, other.toSize()));
    if (descending)
      std::swap(x, y);
    Scalar precedes = isLess(x, y) | (~isLess(y, x) & (own < other));
    return (precedes ^ (place < partner)).select(other, own);
  });
}

/// The places that put `input` in order.
static Tensor sortedOrder(Builder &b, const Tensor &input, int64_t dim, bool descending) {
  Size length = input.size(dim);
  Tensor order = b.generate(input.shape(), torch::int64Dtype(b.getContext()),
                            [&](const Indices &at) { return b.scalar(at[dim]); });
  if (length.isStatic()) {
    for (int64_t run = 1; run < length.staticValue(); run *= 2)
      for (int64_t span = run; span > 0; span /= 2)
        order =
            exchange(b, input, order, dim, descending, b.scalar(span == run ? 2 * run - 1 : span));
    return order;
  }

  Scalar merges = b.doublings(length), one = b.scalar(1);
  Size steps = (merges * (merges + 1)).toSize() / 2;
  auto loop = scf::ForOp::create(b, Size(0).materialize(b), steps.materialize(b),
                                 Size(1).materialize(b), ValueRange{order, one, one});
  b.setInsertionPointToStart(loop.getBody());
  Scalar run(b, loop.getRegionIterArg(1), one.dtype());
  Scalar span(b, loop.getRegionIterArg(2), one.dtype());
  Tensor next = exchange(b, input, b.wrap(loop.getRegionIterArg(0), order.dtype(), input.shape()),
                         dim, descending, equal(span, run).select(run * 2 - 1, span));
  Scalar isMerged = equal(span, 1);
  scf::YieldOp::create(b, ValueRange{next, isMerged.select(run * 2, run),
                                     isMerged.select(run * 2, span.apply<arith::ShRUIOp>(one))});
  b.setInsertionPointAfter(loop);
  return b.wrap(loop.getResult(0), order.dtype(), input.shape());
}

static Lowered sort(Builder &b, Tensor input, Dims dims, bool descending) {
  if (dims.empty())
    return {input, b.fill({}, b.scalar(0))};
  if (!input.size(dims[0]).isStatic() && !b.hasLoops())
    return refuse("the size of the sorted dimension must be static");
  Tensor order = sortedOrder(b, b.widen(input), dims[0], descending);
  return {b.generate(input.shape(), input.dtype(),
                     [&](const Indices &at) {
                       return input.extract(at.with(dims[0], order[at].toSize()));
                     }),
          order};
}

void addSortingRules(LinalgRules &rules) { rules.add("aten.sort", sort); }

} // namespace kiln::to_linalg
