#include "kiln/Conversion/TorchToLinalg/Builder.h"
#include "kiln/Dialect/Kiln/Kiln.h"

namespace kiln::to_linalg {

using Combine = Scalar (*)(Scalar, Scalar);

static Scalar add(Scalar lhs, Scalar rhs) { return lhs + rhs; }
static Scalar multiply(Scalar lhs, Scalar rhs) { return lhs * rhs; }

/// Removes `dims`, combining the elements in the dtype of `identity`.
static Tensor reduceDims(Builder &b, const Tensor &input, const Ints &dims, Scalar identity,
                         Combine combine) {
  Indices kept, reduced;
  for (int64_t dim : llvm::seq(input.rank()))
    (llvm::is_contained(dims, dim) ? reduced : kept).push_back(input.size(dim));
  return b.reduce(b.fill(kept, identity), reduced,
                  [&](Indices at, const Indices &inner, Scalar total) {
                    for (auto [dim, index] : llvm::zip(dims, inner))
                      at.insert(at.begin() + dim, index);
                    return combine(total, input[at].to(total.dtype()));
                  });
}

static Tensor finish(Builder &b, const Tensor &result, const Tensor &input, const Dims &dims,
                     bool keepDims) {
  Indices shape = input.shape();
  for (int64_t dim : dims)
    shape[dim] = 1;
  Tensor converted = b.convert(result, b.resultDtype());
  return keepDims ? b.reshape(converted, shape) : converted;
}

/// The rounding error of a running float sum grows with its length.
constexpr int64_t kLongestRunningSum = 1 << 14;

/// Sums dimension `dim` in blocks, which leaves one element for each block.
static Tensor sumBlocks(Builder &b, const Tensor &input, int64_t dim, Scalar zero) {
  constexpr int64_t kBlock = 1 << 10;
  Size blocks = ceilDiv(input.size(dim), kBlock);
  Indices none(input.rank(), 0), shape = input.shape().with(dim, kBlock);
  Tensor padded = b.pad(input, none, none.with(dim, blocks * kBlock - input.size(dim)),
                        b.constant(0, input.dtype()));
  shape.insert(shape.begin() + dim, blocks);
  return reduceDims(b, b.reshape(padded, shape), {dim + 1}, zero, add);
}

static Lowered sum(Builder &b, Tensor input, Dims dims, bool keepDims) {
  Scalar zero = b.constant(0, torch::computeDtype(b.resultDtype()));
  Tensor result = b.convert(input, b.resultDtype());
  Indices reduced;
  for (int64_t dim : dims)
    reduced.push_back(input.size(dim));
  Size count = product(reduced);
  // A dynamic size is taken to be long unless it is the one reduced size among several.
  bool isLong = count.isStatic() ? count.staticValue() > kLongestRunningSum
                                 : dims.size() > 1 || input.rank() == 1;
  if (!zero.isFloat() || !isLong)
    return finish(b, reduceDims(b, result, dims, zero, add), input, dims, keepDims);

  for (int64_t dim : llvm::reverse(dims)) {
    if (input.size(dim).staticValue() > kLongestRunningSum || input.rank() == 1)
      result = sumBlocks(b, result, dim, zero);
    result = reduceDims(b, result, {dim}, zero, add);
  }
  return finish(b, result, input, dims, keepDims);
}

static Lowered prod(Builder &b, Tensor input, Dims dims, bool keepDims) {
  Scalar one = b.constant(1, torch::computeDtype(b.resultDtype()));
  return finish(b, reduceDims(b, b.convert(input, b.resultDtype()), dims, one, multiply), input,
                dims, keepDims);
}

template <bool isMax> static Lowered extreme(Builder &b, Tensor input, Dims dims, bool keepDims) {
  for (int64_t dim : dims)
    if (!b.isMarked(kMayBeEmptyAttribute) &&
        !b.requireAtLeast(input.size(dim), 1,
                          "an empty dimension has no largest or smallest element"))
      return refuse("dimension {0} is empty", dim);
  Type dtype = torch::computeDtype(input.dtype());
  Tensor result = isMax ? reduceDims(b, input, dims, Scalar::lowest(b, dtype), max)
                        : reduceDims(b, input, dims, Scalar::highest(b, dtype), min);
  return finish(b, result, input, dims, keepDims);
}

static Tensor wholeScan(Builder &b, const Tensor &input, int64_t dim, bool multiplies) {
  const Indices &shape = input.shape();
  Indices flat{product(shape.slice(0, dim)), shape[dim], product(shape.slice(dim + 1))};
  Value init = b.empty(flat, input.dtype());
  Value totals = ScanOp::create(b, init.getType(), b.reshape(input, flat), init, multiplies);
  return b.reshape(b.wrap(totals, input.dtype(), flat), shape);
}

/// A scan in log2(size) parallel steps, each of which doubles the span that an element covers.
static Lowered scan(Builder &b, const Tensor &input, const Dims &dims, Combine combine) {
  Tensor partial = b.widen(b.convert(input, b.resultDtype()));
  if (dims.empty())
    return b.convert(partial, b.resultDtype());
  int64_t dim = dims[0];
  if (b.scansWhole(input.size(dim)) && !partial.isEmpty() && !torch::isBool(partial.dtype()))
    return b.convert(wholeScan(b, partial, dim, combine == multiply), b.resultDtype());
  auto widenSpan = [&](const Tensor &x, const Size &span) {
    return b.generate(x.shape(), x.dtype(), [&](const Indices &at) {
      Scalar earlier = x.extract(at.with(dim, max(at[dim] - span, 0)));
      return (b.scalar(at[dim]) < b.scalar(span)).select(x[at], combine(earlier, x[at]));
    });
  };

  Size size = input.size(dim);
  if (size.isStatic() || !b.hasLoops()) {
    uint64_t longest = size.isStatic() ? size.staticValue() : std::numeric_limits<int32_t>::max();
    for (uint64_t span = 1; span < longest; span *= 2)
      partial = widenSpan(partial, static_cast<int64_t>(span));
    return b.convert(partial, b.resultDtype());
  }
  Scalar steps = b.doublings(size);
  auto loop = scf::ForOp::create(b, Size(0).materialize(b), steps.toSize().materialize(b),
                                 Size(1).materialize(b), Value(partial));
  b.setInsertionPointToStart(loop.getBody());
  Size span(b, arith::ShLIOp::create(b, Size(1).materialize(b), loop.getInductionVar()));
  scf::YieldOp::create(
      b, Value(widenSpan(b.wrap(loop.getRegionIterArg(0), partial.dtype(), input.shape()), span)));
  b.setInsertionPointAfter(loop);
  return b.convert(b.wrap(loop.getResult(0), partial.dtype(), input.shape()), b.resultDtype());
}

/// The sum of a span may overflow where none of the results does. Only TOSA needs to be told.
static Lowered cumsum(Builder &b, Tensor input, Dims dims) {
  return scan(b, input, dims, b.hasLoops() ? add : wrappingSum);
}

static Lowered cumprod(Builder &b, Tensor input, Dims dims) {
  return scan(b, input, dims, multiply);
}

void addReductionRules(LinalgRules &rules) {
  rules.add("aten.sum.dim_IntList", sum);
  rules.add("aten.prod.dim_int", prod);
  rules.add("aten.amax", extreme<true>);
  rules.add("aten.amin", extreme<false>);
  rules.add("aten.cumsum", cumsum);
  rules.add("aten.cumprod", cumprod);
}

} // namespace kiln::to_linalg
