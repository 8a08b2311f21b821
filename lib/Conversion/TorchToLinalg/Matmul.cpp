#include "kiln/Conversion/TorchToLinalg/Builder.h"

namespace kiln::to_linalg {

// A vector on the left is a row, one on the right a column, and batch dimensions broadcast.
static Lowered sumProducts(Builder &b, Tensor lhs, Tensor rhs, Type dtype) {
  if (lhs.rank() == 0 || rhs.rank() == 0)
    return refuse("it needs operands with at least one dimension");
  int64_t lhsBatch = std::max<int64_t>(lhs.rank() - 2, 0),
          rhsBatch = std::max<int64_t>(rhs.rank() - 2, 0);
  Indices rows = lhs.shape().slice(lhsBatch, lhs.rank() - 1),
          columns = rhs.shape().slice(rhsBatch + 1);
  auto batch = b.broadcastShapes(lhs.shape().slice(0, lhsBatch), rhs.shape().slice(0, rhsBatch));
  Size depth = lhs.shape().back();
  if (!batch || !b.requireEqual(depth, rhs.size(rhsBatch)))
    return refuse("shapes {0} and {1} cannot be multiplied", describe(lhs.shape()),
                  describe(rhs.shape()));

  lhs = b.widen(lhs);
  rhs = b.widen(rhs);
  Tensor result = b.fill(*batch + rows + columns, b.constant(0, dtype));
  bool isPlain = lhs.rank() == rhs.rank() && !result.isEmpty() && !lhs.isEmpty() &&
                 !torch::isBool(lhs.dtype()) && lhs.dtype() == rhs.dtype();
  auto named = [&]<typename Op>() {
    return b.wrap(Op::create(b, ValueRange{lhs, rhs}, Value(result)).getResult(0), result.dtype(),
                  result.shape());
  };
  if (isPlain && lhs.rank() == 2) {
    result = named.operator()<linalg::MatmulOp>();
  } else if (isPlain && lhs.rank() == 3 && lhs.size(0).is(1) == rhs.size(0).is(1)) {
    result = named.operator()<linalg::BatchMatmulOp>();
  } else {
    int64_t firstRow = std::ssize(*batch), firstColumn = firstRow + std::ssize(rows);
    result = b.reduce(result, {depth}, [&](const Indices &at, const Indices &inner, Scalar total) {
      Scalar left = lhs.broadcast(at.slice(0, firstColumn) + inner).to(dtype);
      return total +
             left * rhs.broadcast(at.slice(0, firstRow) + inner + at.slice(firstColumn)).to(dtype);
    });
  }
  return b.convert(result, b.resultDtype());
}

static Lowered matmul(Builder &b, Tensor lhs, Tensor rhs) {
  if (lhs.dtype() != rhs.dtype())
    return refuse("it needs operands of one dtype");
  return sumProducts(b, lhs, rhs, torch::computeDtype(lhs.dtype()));
}

static Lowered integerMatmul(Builder &b, Tensor lhs, Tensor rhs, int64_t lhsZero, int64_t rhsZero) {
  if (!areKernelBytes(b, lhs, rhs) || !b.resultDtype().isSignedInteger(32) || lhsZero || rhsZero)
    return refuse("it needs operands of 8 bits, and gives int32");
  return sumProducts(b, lhs, rhs, b.resultDtype());
}

void addMatmulRules(LinalgRules &rules) {
  rules.add("aten.matmul", matmul);
  rules.add("kiln.integer_matmul", integerMatmul);
}

} // namespace kiln::to_linalg
