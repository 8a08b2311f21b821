#include "kiln/Codegen/Common/ScalarKernels.h"
#include "kiln/Passes.h"
#include "kiln/Support/Math.h"

#include <cmath>

namespace kiln {
#define GEN_PASS_DEF_EXPANDMATH
#include "kiln/Passes.h.inc"

/// Whether a float32 is arithmetic on bfloat16 alone. On a CPU, any NaN then has the bits of one.
static bool comesFromBFloat16(Value number, int steps = 8) {
  auto follow = [&](Value x) { return comesFromBFloat16(x, steps - 1); };
  if (number.getType().isBF16() || number.getType().isInteger(1))
    return true;
  if (auto argument = dyn_cast<BlockArgument>(number)) {
    auto op = dyn_cast<linalg::GenericOp>(argument.getOwner()->getParentOp());
    if (!op || argument.getArgNumber() >= op.getNumDpsInputs())
      return op && op.getNumResults() == 1 &&
             constantStart(op) == Builder(op).getZeroAttr(argument.getType());
    auto producer =
        beforeViews(op.getOperand(argument.getArgNumber())).getDefiningOp<linalg::GenericOp>();
    return producer && producer.getNumResults() == 1 &&
           follow(producer.getBody()->back().getOperand(0));
  }
  Operation *op = number.getDefiningOp();
  APFloat constant(0.0F);
  return matchPattern(number, m_ConstantFloat(&constant))
             ? !constant.isNaN()
             : steps > 0 &&
                   isa<arith::ExtFOp, arith::AddFOp, arith::SubFOp, arith::MulFOp, arith::SelectOp>(
                       op) &&
                   llvm::all_of(op->getOperands(), follow);
}

// IREE computes bfloat16 in float32, and drops the rounding between two ops. It keeps bit
// operations.
static Scalar castThroughFloat32(ImplicitLocOpBuilder &b, Operation *op, Scalar x) {
  Type to = op->getResult(0).getType(), wide = b.getF32Type();
  auto cast = [&](Scalar value, Type type) {
    if (value.dtype() == type)
      return value;
    OperationState state(b.getLoc(), op->getName(), Value(value), type);
    return Scalar(b, b.OpBuilder::create(state)->getResult(0), type);
  };
  return to.isBF16() ? roundToBFloat16(b, cast(x, wide)) : cast(widenBFloat16(b, x), to);
}

/// Long division of the mantissas, eight bits a step. A GPU's own remainder is x - y * trunc(x /
/// y).
static Scalar exactRemainder(ImplicitLocOpBuilder &b, Scalar x, Scalar y) {
  auto parts = [&](Scalar number) {
    Scalar bits = magnitude(number).bitcast(b.getIntegerType(32, false));
    Scalar exponent = max(bits.apply<arith::ShRUIOp>(bits.like(23)), bits.like(1));
    return std::pair(bits - (exponent - 1) * 0x1p23, exponent);
  };
  auto [rest, high] = parts(x);
  auto [divisor, low] = parts(y);
  divisor = max(divisor, divisor.like(1));
  Scalar bitsLeft = max(high, low) - low;
  for (int step = 0; step < 32; ++step) {
    Scalar shift = min(bitsLeft, low.like(8));
    rest = rest.apply<arith::ShLIOp>(shift).apply<arith::RemUIOp>(divisor);
    bitsLeft = bitsLeft - shift;
  }
  Scalar result = rest.to(x.dtype()) * 0x1p-23 * (low * 0x1p23).bitcast(x.dtype());
  result = (magnitude(x) < magnitude(y)).select(x, withSignOf(result, x));
  return ((magnitude(x) < kInfinity) & (magnitude(y) > 0)).select(result, x.like(kNaN));
}

/// sin(x + quarters * pi / 2), with the angle reduced in fixed point, which needs no branch for a
/// huge one. Vulkan's own sine is good only to 2 ** -11, and only within one turn.
static Scalar float32Sine(ImplicitLocOpBuilder &b, Scalar x, int quarters) {
  Type word = b.getIntegerType(64, false);
  auto constant = [&](uint64_t bits) {
    return Scalar(b, arith::ConstantIntOp::create(b, static_cast<int64_t>(bits), 64), word);
  };
  Scalar bits = magnitude(x).bitcast(b.getIntegerType(32, false));
  // The 64 bits of 2 / pi that end at this place make the product count in 2 ** -62 quarter turns.
  Scalar place = max(bits.apply<arith::ShRUIOp>(bits.like(23)), bits.like(88)) - 88;
  std::array digits{constant(0), constant(0xa2f9836e4e441529), constant(0xfc2757d1f534ddc0),
                    constant(0xdb6295993c439041), constant(0xfe5163abdebbc561)};
  auto digitsAt = [&](size_t next) {
    return (place < 64)
        .select(digits[next], (place < 128).select(digits[next + 1], digits[next + 2]));
  };
  Scalar shift = (place & place.like(63)).to(word);
  auto shifted = [&](Scalar value, uint64_t count) {
    return value.apply<arith::ShRUIOp>(constant(count));
  };
  auto window = [&](Scalar first, Scalar second) {
    return first.apply<arith::ShLIOp>(shift) |
           shifted(second, 1).apply<arith::ShRUIOp>(-shift + 63);
  };
  // 32 more bits keep the precision of an angle that is nearly a multiple of pi / 2.
  Scalar middle = digitsAt(1), mantissa = ((bits & bits.like(0x7fffff)) + 0x800000).to(word);
  Scalar turns = mantissa * window(digitsAt(0), middle) +
                 shifted(mantissa * shifted(window(middle, digitsAt(2)), 32), 32);

  Type half = b.getIntegerType(32, true);
  Scalar quadrant = shifted(turns + 0x1p61, 62).to(half) + quarters;
  // What is left, in 2 ** -32 quarter turns, is the sum of two floats. So is the angle.
  Scalar whole = shifted(turns, 30).to(half), top = whole & whole.like(-256);
  Scalar fraction = (turns.to(half) & whole.like(0x3fffffff)).to(x.dtype()) * 0x1p-30;
  Scalar high = top.to(x.dtype()), low = (whole - top).to(x.dtype());
  Scalar sum = high + low + fraction, lost = high - sum + low + fraction;
  constexpr double kUnit = std::numbers::pi * 0x1p-33, kRoughUnit = static_cast<float>(kUnit);
  Scalar isSmall = magnitude(x) < 0.78, rest = sum * kRoughUnit;
  Scalar error = sum.apply<math::FmaOp>(x.like(kRoughUnit), -rest) + sum * (kUnit - kRoughUnit) +
                 lost * kRoughUnit;
  rest = isSmall.select(magnitude(x), rest);
  error = isSmall.select(x.like(0), error);

  Scalar square = rest * rest;
  Scalar odd = fusedPolynomial(square, {-1. / 6, 1. / 120, -1. / 5040, 1. / 362880});
  Scalar even = fusedPolynomial(square, {-0.5, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800});
  Scalar result = (quadrant & quadrant.like(1))
                      .toBool()
                      .select(square.apply<math::FmaOp>(even, -rest * error) + 1,
                              rest + (rest * square).apply<math::FmaOp>(odd, error));
  result = (quadrant & quadrant.like(2)).toBool().select(-result, result);
  result = quarters == 0 ? result * withSignOf(x.like(1), x) : result;
  return (magnitude(x) < kInfinity).select(result, x.like(kNaN));
}

/// IREE's own is up to five steps off near 1, which leaves nothing of the gradient 1 - tanh².
static Scalar float32Tanh(Scalar x) {
  Scalar size = magnitude(x), square = x * x, isSmall = size < 0.8;
  // Lambert's continued fraction, or 1 - 2 / (exp(2x) + 1). They share one division.
  Scalar above = isSmall.select(size * square * (square * 14 + 315), x.like(2));
  Scalar below =
      isSmall.select((square * 15 + 420) * square + 945, (size * 2).apply<math::ExpOp>() + 1);
  return withSignOf(isSmall.select(size, x.like(1)) - above / below, x);
}

/// IREE's own is fast and exact, but takes a subnormal for the smallest normal number.
static Scalar float32Log(Scalar x) {
  Scalar isTiny = x < 0x1p-126;
  return isTiny.select(x * 0x1p24, x).apply<math::LogOp>() -
         isTiny.select(x.like(24 * std::numbers::ln2), x.like(0));
}

/// IREE's host has no such op, which a power of a size needs.
static Scalar copySignOnHost(ImplicitLocOpBuilder &b, math::CopySignOp op) {
  Scalar size = magnitude({b, op.getLhs(), op.getType()}), sign(b, op.getRhs(), op.getType());
  Type word = b.getIntegerType(op.getType().getIntOrFloatBitWidth(), /*isSigned=*/true);
  return (sign.bitcast(word) < 0).select(-size, size);
}

static Scalar expandLast(ImplicitLocOpBuilder &b, Operation *op) {
  if (isa<math::CopySignOp>(op) && !op->getParentOfType<linalg::LinalgOp>())
    return copySignOnHost(b, cast<math::CopySignOp>(op));
  if (!isa<math::ExpOp, math::LogOp>(op) || !op->getResult(0).getType().isF32())
    return {};
  Scalar x(b, op->getOperand(0), b.getF32Type());
  if (isa<math::LogOp>(op))
    return float32Log(x);
  Operation *before = op->getPrevNode();
  Scalar result = float32Exp(b, x);
  for (Operation *step = Value(result).getDefiningOp()->getPrevNode(); step && step != before;
       step = step->getPrevNode())
    if (step->hasTrait<OpTrait::Elementwise>())
      step->setAttr(kWithinExpAttribute, b.getUnitAttr());
  return result;
}

/// IREE's host cannot convert a float64 to an int64, as sizes like 1.5 * n need.
static Scalar truncateOnHost(ImplicitLocOpBuilder &b, Scalar x) {
  Type integer = torch::int64Dtype(b.getContext());
  // Adding 2 ** 52 leaves a whole number in the low bits.
  auto bitsOf = [&](Scalar whole) {
    return (whole + 0x1p52).bitcast(integer) - x.like(0x1p52).bitcast(integer);
  };
  Scalar size = magnitude(x), high = (size * 0x1p-32).apply<math::FloorOp>();
  Scalar result = bitsOf(high) * 0x1p32 + bitsOf((size - high * 0x1p32).apply<math::FloorOp>());
  return (x < 0).select(-result, result);
}

static Scalar expand(ImplicitLocOpBuilder &b, Operation *op, bool hasFloat64) {
  Type from = op->getOperand(0).getType(), to = op->getResult(0).getType();
  Scalar x(b, op->getOperand(0), from), y(b, op->getOperands().back(), from);
  if ((from.isBF16() || to.isBF16()) && isa<CastOpInterface>(op) && !isa<arith::BitcastOp>(op))
    return castThroughFloat32(b, op, x);
  if (isa<arith::FPToSIOp>(op) && from.isF64() && to.isInteger(64) &&
      !op->getParentOfType<linalg::LinalgOp>())
    return truncateOnHost(b, x);
  if (from.isF32() && isa<arith::RemFOp>(op))
    return exactRemainder(b, x, y);
  if (from.isF32() && isa<math::ErfOp>(op))
    return float32Erf(x);
  if (from.isF32() && isa<math::TanhOp>(op))
    return float32Tanh(x);
  if (from.isF32() && isa<math::SinOp, math::CosOp>(op))
    return float32Sine(b, x, isa<math::CosOp>(op));
  // These are left for the last sweep.
  if (from.isF32() ? isa<math::ExpOp, math::LogOp>(op) : !from.isF64())
    return {};
  if (!isa<math::MathDialect>(op->getDialect()) && !isa<arith::RemFOp>(op))
    return {};
  if (Scalar derived = deriveMath(op, x, y); derived.isPresent())
    return derived;
  if (!hasFloat64 && from.isF32())
    return isa<math::PowFOp>(op)
               ? signedPower(x, y, (y * magnitude(x).apply<math::LogOp>()).apply<math::ExpOp>())
               : Scalar();
  Scalar wide = float64Math(op, x.to(b.getF64Type()), y.to(b.getF64Type()));
  return wide.isPresent() ? wide.to(from) : wide;
}

/// The choice of a microkernel must see that a contraction reads bfloat16.
static bool widensFactor(Operation *op) {
  auto parent = dyn_cast<linalg::LinalgOp>(op->getParentOp());
  return isa<arith::ExtFOp>(op) && op->getResult(0).getType().isF32() && parent &&
         parent.getNumReductionLoops() > 0;
}

static bool isFactorOnCpu(Operation *op) {
  return widensFactor(op) && widenedFactors(*op->getBlock());
}

namespace {

struct ExpandMath : impl::ExpandMathBase<ExpandMath> {

  void runOnOperation() override {
    Target target = Target::of(getOperation());
    bool hasFloat64 = target.isCpu() || (target.has("float64") && target.has("int64"));

    // Before the widenings become bit operations.
    SmallVector<arith::TruncFOp> plain;
    getOperation().walk([&](arith::TruncFOp op) {
      if (target.isCpu() && op.getType().isBF16() && op.getIn().getType().isF32() &&
          comesFromBFloat16(op.getIn()))
        plain.push_back(op);
    });
    for (arith::TruncFOp op : plain) {
      ImplicitLocOpBuilder b(op.getLoc(), op);
      op.replaceAllUsesWith(
          Value(roundToBFloat16(b, {b, op.getIn(), b.getF32Type()}, /*checksNaN=*/false)));
      op.erase();
    }

    // Derived functions use the base ones, which the second sweep expands. The third is for
    // float32's exp and log, which any of them may use.
    for (int sweep = 0; sweep < 3; ++sweep) {
      getOperation().walk([&](Operation *op) {
        if (!op->hasTrait<OpTrait::Elementwise>() || op->getNumResults() != 1 ||
            (target.isCpu() ? isFactorOnCpu(op) : target.has("mma_sync") && widensFactor(op)))
          return;
        ImplicitLocOpBuilder b(op->getLoc(), op);
        Scalar expanded = sweep < 2 ? expand(b, op, hasFloat64) : expandLast(b, op);
        if (expanded.isPresent()) {
          op->getResult(0).replaceAllUsesWith(expanded);
          op->erase();
        }
      });
    }
  }
};

} // namespace
} // namespace kiln
