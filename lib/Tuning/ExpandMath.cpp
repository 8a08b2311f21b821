#include "kiln/Math.h"
#include "kiln/Passes.h"

namespace kiln {
#define GEN_PASS_DEF_EXPANDMATH
#include "kiln/Passes.h.inc"

// IREE computes bfloat16 in float32, and drops the rounding between two ops. It keeps bit
// operations.

static Scalar widenBFloat16(ImplicitLocOpBuilder &b, Scalar x) {
  Scalar bits = x.bitcast(b.getIntegerType(16, false)).to(b.getIntegerType(32, false));
  return bits.apply<arith::ShLIOp>(bits.like(16)).bitcast(b.getF32Type());
}

static Scalar roundToBFloat16(ImplicitLocOpBuilder &b, Scalar x) {
  Scalar bits = x.bitcast(b.getIntegerType(32, false));
  auto upperHalf = [](Scalar word) { return word.apply<arith::ShRUIOp>(word.like(16)); };
  Scalar rounded = upperHalf(bits + 0x7fff + (upperHalf(bits) & bits.like(1)));
  return x.isNaN()
      .select(bits.like(0x7fc0), rounded)
      .to(b.getIntegerType(16, false))
      .bitcast(b.getBF16Type());
}

/// The functions that need more than float32 to be exact, as well as float32 can do them.
static Scalar withoutFloat64(Operation *op, Scalar x, Scalar y) {
  if (!isa<math::PowFOp>(op))
    return {};
  return signedPower(x, y, (y * magnitude(x).apply<math::LogOp>()).apply<math::ExpOp>());
}

static Scalar expand(ImplicitLocOpBuilder &b, Operation *op, bool hasFloat64) {
  Type from = op->getOperand(0).getType(), to = op->getResult(0).getType();
  Scalar x(b, op->getOperand(0), from), y(b, op->getOperands().back(), from);
  if (isa<arith::ExtFOp>(op) && from.isBF16() && to.isF32())
    return widenBFloat16(b, x);
  if (isa<arith::TruncFOp>(op) && from.isF32() && to.isBF16())
    return roundToBFloat16(b, x);
  // IREE's own versions of these are fast, and as exact as eager's.
  if (from.isF32() ? isa<math::ExpOp, math::LogOp, math::TanhOp, math::ErfOp, arith::RemFOp>(op)
                   : !from.isF64())
    return {};
  if (!isa<math::MathDialect>(op->getDialect()) && !isa<arith::RemFOp>(op))
    return {};
  if (Scalar derived = deriveMath(op, x, y); derived.isPresent())
    return derived;
  if (!hasFloat64 && from.isF32())
    return withoutFloat64(op, x, y);
  Scalar wide =
      float64Math(op, x.to(b.getF64Type()), y.to(b.getF64Type()), from.isF32() ? 128 : 1024);
  return wide.isPresent() ? wide.to(from) : wide;
}

namespace {

struct ExpandMath : impl::ExpandMathBase<ExpandMath> {
  using Base::Base;

  void runOnOperation() override {
    // Derived functions use the base ones, which the second sweep expands.
    for (int sweep = 0; sweep < 2; ++sweep) {
      getOperation().walk([&](Operation *op) {
        if (!op->hasTrait<OpTrait::Elementwise>() || op->getNumResults() != 1)
          return;
        ImplicitLocOpBuilder b(op->getLoc(), op);
        if (Scalar expanded = expand(b, op, hasFloat64); expanded.isPresent()) {
          op->getResult(0).replaceAllUsesWith(expanded);
          op->erase();
        }
      });
    }
  }
};

} // namespace
} // namespace kiln
