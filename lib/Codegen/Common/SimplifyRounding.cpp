// After a short sum of bytes or 16-bit floats, rounding the result takes as long as the sum. These
// rewrites give the same numbers in fewer instructions.
#include "kiln/Dialect/Kiln/Kiln.h"
#include "kiln/Passes.h"
#include "kiln/Support/Scalar.h"

#include <cmath>

namespace kiln {
#define GEN_PASS_DEF_SIMPLIFYROUNDING
#include "kiln/Passes.h.inc"

/// The last bit of this float is worth 1. So a sum with it is rounded, and ends in the integer.
constexpr float kRounder = 0x1.8p23F;

static std::optional<float> finiteConstant(Value value) {
  APFloat number(0.0F);
  return matchPattern(value, m_ConstantFloat(&number)) && number.isFinite()
             ? std::optional(number.convertToFloat())
             : std::nullopt;
}

/// If `value` is such an op with a constant on its right, gives that and moves to its left.
template <typename Op> static std::optional<float> peel(Value &value) {
  auto op = value.getDefiningOp<Op>();
  std::optional<float> number = op ? finiteConstant(op.getRhs()) : std::nullopt;
  value = number ? op.getLhs() : value;
  return number;
}

/// The same for x < c ? c : x, as ReLU is written.
static std::optional<float> peelFloor(Value &value) {
  auto choice = value.getDefiningOp<arith::SelectOp>();
  auto test = choice ? choice.getCondition().getDefiningOp<arith::CmpFOp>() : nullptr;
  if (!test || test.getPredicate() != arith::CmpFPredicate::OLT ||
      test.getLhs() != choice.getFalseValue() || test.getRhs() != choice.getTrueValue())
    return peel<arith::MaximumFOp>(value);
  std::optional<float> number = finiteConstant(test.getRhs());
  value = number ? test.getLhs() : value;
  return number;
}

/// Quantising is clamp(round(x * scale) + zero), converted to an integer.
static void simplifyQuantising(arith::TruncIOp op) {
  auto conversion = op.getIn().getDefiningOp<arith::FPToSIOp>();
  if (!conversion || !conversion.getIn().getType().isF32() || !op.getType().isInteger(8) ||
      !conversion.getType().isInteger(32))
    return;
  Value x = conversion.getIn();
  std::optional<float> highest = peel<arith::MinimumFOp>(x), lowest = peelFloor(x);
  float zero = peel<arith::AddFOp>(x).value_or(0);
  auto rounding = x.getDefiningOp<math::RoundEvenOp>();
  auto isLevel = [](std::optional<float> number) {
    return number && *number == std::floor(*number) && std::abs(*number) < 1 << 16;
  };
  if (!rounding || !isLevel(highest) || !isLevel(lowest) || !isLevel(zero) || *lowest > *highest)
    return;

  ImplicitLocOpBuilder b(op.getLoc(), op);
  float low = *lowest - zero, high = *highest - zero;
  Scalar steps(b, rounding.getOperand(), b.getF32Type());
  // Scaling keeps the order of numbers, so an earlier clamp only narrows this one.
  x = steps;
  if (std::optional<float> scale = peel<arith::MulFOp>(x); scale > 0) {
    if (std::optional<float> ceiling = peel<arith::MinimumFOp>(x))
      high = std::clamp(*ceiling * *scale, low, high);
    if (std::optional<float> floor = peelFloor(x))
      low = std::clamp(*floor * *scale, low, high);
    steps = Scalar(b, x, b.getF32Type()) * *scale;
  }
  steps = (steps < low).select(steps.like(low), steps);
  steps = (steps > high).select(steps.like(high), steps);
  // An odd number would send ties the other way.
  bool isEven = std::fmod(zero, 2) == 0;
  Scalar level = isEven ? steps + (kRounder + zero) : steps + kRounder + zero;
  op.setOperand(level.bitcast(b.getIntegerType(32, /*isSigned=*/true)));
}

/// Rounding keeps the order of numbers. So before a clamp whose result is rounded, it is not
/// needed.
static void roundOnlyAfterClamp(arith::TruncFOp op) {
  auto isExact = [&](std::optional<float> bound) {
    bool losesBits = false;
    APFloat(bound.value_or(0))
        .convert(cast<FloatType>(op.getType()).getFloatSemantics(), APFloat::rmNearestTiesToEven,
                 &losesBits);
    return !losesBits;
  };
  Value x = op.getIn();
  if (!x.getType().isF32())
    return;
  std::optional<float> ceiling = peel<arith::MinimumFOp>(x), floor = peelFloor(x);
  auto widening = x.getDefiningOp<arith::ExtFOp>();
  auto first = widening ? widening.getIn().getDefiningOp<arith::TruncFOp>() : nullptr;
  if (!first || first.getType() != op.getType() || !first.getIn().getType().isF32() ||
      !isExact(ceiling) || !isExact(floor))
    return;
  ImplicitLocOpBuilder b(op.getLoc(), op);
  Scalar value(b, first.getIn(), b.getF32Type());
  value = floor ? (value < *floor).select(value.like(*floor), value) : value;
  op.setOperand(ceiling ? (value > *ceiling).select(value.like(*ceiling), value) : value);
}

namespace {

struct SimplifyRounding : impl::SimplifyRoundingBase<SimplifyRounding> {
  void runOnOperation() override {
    // A GPU's driver may regroup the additions, and rounds in one instruction anyway.
    if (!Target::of(getOperation()).isCpu())
      return;
    getOperation().walk(simplifyQuantising);
    getOperation().walk(roundOnlyAfterClamp);
  }
};

} // namespace
} // namespace kiln
