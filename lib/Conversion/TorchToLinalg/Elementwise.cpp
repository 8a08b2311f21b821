#include "Pointwise.h"

namespace kiln::to_linalg {

using enum Promotion;

template <typename Op> static Scalar unary(Scalar x) { return x.apply<Op>(); }

/// For roundings, which leave integers as they are.
template <typename Op> static Scalar rounding(Scalar x) { return x.isFloat() ? x.apply<Op>() : x; }

Scalar absolute(Scalar x) {
  return x.isFloat() ? x.apply<math::AbsFOp>() : x.isUnsigned() ? x : max(x, -x);
}

static Scalar sign(Scalar x) {
  return x.isFloat() || !x.isUnsigned() ? (x > 0).to(x.dtype()) - (x < 0).to(x.dtype())
                                        : x.toBool();
}

Scalar sigmoid(Scalar x) { return 1.0 / ((-x).apply<math::ExpOp>() + 1); }

static Scalar isInfinite(Scalar x) {
  return x.isFloat() ? equal(absolute(x), std::numeric_limits<double>::infinity()) : x.isNaN();
}

// The product of integers may wrap around although the result fits.

static Scalar addScaled(Scalar x, Scalar y, Scalar alpha) {
  return alpha.asConstant() == 1.0 ? x + y : wrappingSum(x, y * alpha);
}

static Scalar subtractScaled(Scalar x, Scalar y, Scalar alpha) {
  if (alpha.asConstant() == 1.0)
    return x - y;
  return x.isFloat() ? x - y * alpha : wrappingSum(x, y * -alpha);
}

/// Whether truncating division went past the floor.
static Scalar overshoots(Scalar remainder, Scalar divisor) {
  return ~equal(remainder, 0) & ((remainder < 0) ^ (divisor < 0));
}

Scalar floorRemainder(Scalar lhs, Scalar rhs) {
  Scalar remainder = lhs % rhs;
  // TOSA forbids an overflow even in a sum that is not selected.
  if (!lhs.isFloat())
    return remainder + overshoots(remainder, rhs).select(rhs, rhs.like(0));
  return overshoots(remainder, rhs).select(remainder + rhs, remainder);
}

Scalar floorDivide(Scalar lhs, Scalar rhs) {
  Scalar remainder = lhs % rhs, correction = overshoots(remainder, rhs).to(lhs.dtype());
  if (!lhs.isFloat())
    return lhs / rhs - correction;
  // floor(lhs / rhs) is off by one where the quotient rounds up to a whole number.
  Scalar quotient = ((lhs - remainder) / rhs - correction).apply<math::RoundEvenOp>();
  Scalar plain = lhs / rhs;
  quotient = equal(quotient, 0).select(quotient.apply<math::CopySignOp>(plain), quotient);
  return equal(rhs, 0).select(plain, quotient);
}

static Scalar truncateDivide(Scalar lhs, Scalar rhs) { return rounding<math::TruncOp>(lhs / rhs); }

static Scalar integerPower(Scalar base, Scalar exponent) {
  Scalar result = base.like(1), square = base, rest = exponent;
  for (unsigned bit = 0; bit < base.dtype().getIntOrFloatBitWidth() && rest.asConstant() != 0.0;
       ++bit) {
    result = (rest & rest.like(1)).toBool().select(result * square, result);
    square = square * square;
    rest = rest.apply<arith::ShRUIOp>(rest.like(1));
  }
  // A negative power truncates to zero, unless the base is 1 or -1.
  return ((exponent < 0) & ~equal(absolute(base), 1)).select(base.like(0), result);
}

Scalar power(Scalar base, Scalar exponent) {
  if (torch::isBool(base.dtype()))
    return base | ~exponent;
  if (!base.isFloat())
    return integerPower(base, exponent);
  // Eager treats the same exponents apart, and its edge values follow from that.
  double known = exponent.asConstant().value_or(std::numeric_limits<double>::quiet_NaN());
  if (known == 1 || known == 2 || known == 3)
    return known == 1 ? base : known == 2 ? base * base : base * base * base;
  if (known == 0.5)
    return base.apply<math::SqrtOp>();
  if (known == -0.5 || known == -1 || known == -2)
    return 1.0 / power(base, base.like(-known));
  return base.apply<math::PowFOp>(exponent);
}

static Scalar shiftIsTooFar(Scalar amount) {
  return (amount < 0) | (amount > amount.dtype().getIntOrFloatBitWidth() - 1.0);
}

Scalar shiftLeft(Scalar x, Scalar amount) {
  return shiftIsTooFar(amount).select(x.like(0), x.apply<arith::ShLIOp>(amount));
}

Scalar shiftRight(Scalar x, Scalar amount) {
  Scalar shifted =
      x.isUnsigned() ? x.apply<arith::ShRUIOp>(amount) : x.apply<arith::ShRSIOp>(amount);
  return shiftIsTooFar(amount).select((x < 0).select(x.like(-1), x.like(0)), shifted);
}

static Scalar clamp(Scalar x, Scalar low, Scalar high) {
  x = low.isPresent() ? max(x, low) : x;
  return high.isPresent() ? min(x, high) : x;
}

static Scalar elu(Scalar x, Scalar alpha, Scalar scale, Scalar inputScale) {
  return (x > 0).select(x, (x * inputScale).apply<math::ExpM1Op>() * alpha) * scale;
}

static Scalar exactGelu(Scalar x) {
  return x * 0.5 * ((x * (1 / std::numbers::sqrt2)).apply<math::ErfOp>() + 1);
}

static Scalar tanhGelu(Scalar x) {
  Scalar inner = (x + x * x * x * 0.044715) * (std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
  return x * 0.5 * (inner.apply<math::TanhOp>() + 1);
}

/// The text of an op's last operand, which is empty for None.
static std::optional<StringRef> mode(Operation *op) {
  StringRef text;
  Value last = op->getOperands().back();
  if (torch::isNone(last) || ConstantReader(op).read(last, text).empty())
    return text;
  return std::nullopt;
}

static Lowered gelu(Builder &b, Operation *op) {
  if (mode(op) != "none" && mode(op) != "tanh")
    return refuse("'approximate' must be \"none\" or \"tanh\"");
  return lowerPointwise(b, op, ToFloat, mode(op) == "tanh" ? tanhGelu : exactGelu);
}

static Scalar divide(Scalar lhs, Scalar rhs) { return lhs / rhs; }

static Lowered divideAndRound(Builder &b, Operation *op) {
  if (mode(op) == "")
    return lowerPointwise(b, op, ToFloat, divide);
  if (mode(op) != "floor" && mode(op) != "trunc")
    return refuse("'rounding_mode' must be None, \"floor\" or \"trunc\"");
  ScalarFunction function = mode(op) == "floor" ? floorDivide : truncateDivide;
  // Eager rounds a 16-bit quotient before it truncates, unless the divisor is one number.
  auto divisor = dyn_cast<torch::ValueTensorType>(op->getOperand(1).getType());
  if (Type dtype = b.resultDtype();
      mode(op) == "trunc" && torch::isFloat(dtype) && divisor && divisor.hasRankAndDtype() &&
      llvm::any_of(divisor.getSizes(), [](int64_t size) { return size != 1; }))
    function.call = [=](ArrayRef<Scalar> x) {
      return (x[0] / x[1]).to(dtype).to(x[0].dtype()).apply<math::TruncOp>();
    };
  return lowerPointwise(b, op, ToResultDividing, function);
}

static Lowered convert(Builder &b, Tensor input) { return b.convert(input, b.resultDtype()); }

static void addArithmetic(LinalgRules &rules) {
  auto add = [&](const Names &names, const ScalarFunction &function,
                 Promotion promotion = ToResult) {
    addOverloads(rules, names, promotion, function);
  };
  add("aten.add", addScaled);
  add("aten.sub", subtractScaled);
  add("aten.rsub", [](Scalar x, Scalar y, Scalar alpha) { return subtractScaled(y, x, alpha); });
  add("aten.mul", [](Scalar x, Scalar y) { return x * y; });
  add("aten.div", divide, ToFloat);
  add("aten.floor_divide", floorDivide, ToResultDividing);
  add("aten.remainder", floorRemainder, ToResultDividing);
  add("aten.fmod", [](Scalar x, Scalar y) { return x % y; }, ToResultDividing);
  add("aten.pow", power);
  add("aten.neg", [](Scalar x) { return -x; });
  add("aten.abs", absolute);
  add({"aten.sign", "aten.sgn"}, sign);
  add("aten.maximum", [](Scalar x, Scalar y) { return max(x, y); });
  add("aten.minimum", [](Scalar x, Scalar y) { return min(x, y); });
  add("aten.clamp_min", [](Scalar x, Scalar low) { return max(x, low); });
  add("aten.clamp_max", [](Scalar x, Scalar high) { return min(x, high); });
  add({"aten.clamp", "aten.hardtanh"}, clamp);
  add("aten.relu", [](Scalar x) { return (x < 0).select(x.like(0), x); });
  add("aten.leaky_relu", [](Scalar x, Scalar slope) { return (x > 0).select(x, x * slope); });
  add("aten.floor", rounding<math::FloorOp>);
  add("aten.ceil", rounding<math::CeilOp>);
  add("aten.trunc", rounding<math::TruncOp>);
  add("aten.round", rounding<math::RoundEvenOp>);
  rules.addRaw({"aten.div.Tensor_mode", "aten.div.Scalar_mode"}, divideAndRound);
  rules.add("aten.to.dtype", convert);
}

static void addFloatFunctions(LinalgRules &rules) {
  auto add = [&](const Names &names, const ScalarFunction &function) {
    addOverloads(rules, names, ToFloat, function);
  };
  add("aten.exp", unary<math::ExpOp>);
  add("aten.exp2", unary<math::Exp2Op>);
  add("aten.expm1", unary<math::ExpM1Op>);
  add("aten.log", unary<math::LogOp>);
  add("aten.log2", unary<math::Log2Op>);
  add("aten.log10", unary<math::Log10Op>);
  add("aten.log1p", unary<math::Log1pOp>);
  add("aten.sqrt", unary<math::SqrtOp>);
  add("aten.rsqrt", [](Scalar x) { return 1.0 / x.apply<math::SqrtOp>(); });
  add("aten.reciprocal", [](Scalar x) { return 1.0 / x; });
  add("aten.sin", unary<math::SinOp>);
  add("aten.cos", unary<math::CosOp>);
  add("aten.tan", unary<math::TanOp>);
  add("aten.asin", unary<math::AsinOp>);
  add("aten.acos", unary<math::AcosOp>);
  add("aten.atan", unary<math::AtanOp>);
  add("aten.atan2", [](Scalar y, Scalar x) { return y.apply<math::Atan2Op>(x); });
  add("aten.sinh", unary<math::SinhOp>);
  add("aten.cosh", unary<math::CoshOp>);
  add("aten.tanh", unary<math::TanhOp>);
  add("aten.asinh", unary<math::AsinhOp>);
  add("aten.acosh", unary<math::AcoshOp>);
  add("aten.atanh", unary<math::AtanhOp>);
  add("aten.erf", unary<math::ErfOp>);
  add("aten.copysign", [](Scalar x, Scalar y) { return x.apply<math::CopySignOp>(y); });
  add("aten.sigmoid", sigmoid);
  add("aten.silu", [](Scalar x) { return x / ((-x).apply<math::ExpOp>() + 1); });
  add("aten.elu", elu);
  rules.addRaw("aten.gelu", gelu);
}

static void addLogic(LinalgRules &rules) {
  auto add = [&](const Names &names, Promotion promotion, const ScalarFunction &function) {
    addOverloads(rules, names, promotion, function);
  };
  add("aten.eq", ToCommon, [](Scalar x, Scalar y) { return equal(x, y); });
  add("aten.ne", ToCommon, notEqual);
  add("aten.lt", ToCommon, [](Scalar x, Scalar y) { return x < y; });
  add("aten.le", ToCommon, [](Scalar x, Scalar y) { return x <= y; });
  add("aten.gt", ToCommon, [](Scalar x, Scalar y) { return x > y; });
  add("aten.ge", ToCommon, [](Scalar x, Scalar y) { return x >= y; });
  add("aten.isnan", ToCommon, [](Scalar x) { return x.isNaN(); });
  add("aten.isinf", ToCommon, isInfinite);
  add("aten.isfinite", ToCommon, [](Scalar x) { return ~(isInfinite(x) | x.isNaN()); });

  auto both = [](Scalar x, Scalar y) { return x & y; };
  auto either = [](Scalar x, Scalar y) { return x | y; };
  auto differ = [](Scalar x, Scalar y) { return x ^ y; };
  auto invert = [](Scalar x) { return ~x; };
  add("aten.logical_and", ToBool, both);
  add("aten.logical_or", ToBool, either);
  add("aten.logical_xor", ToBool, differ);
  add("aten.logical_not", ToBool, invert);
  add({"aten.bitwise_and", "aten.__and__"}, ToIntegral, both);
  add({"aten.bitwise_or", "aten.__or__"}, ToIntegral, either);
  add({"aten.bitwise_xor", "aten.__xor__"}, ToIntegral, differ);
  add("aten.bitwise_not", ToIntegral, invert);
  add({"aten.bitwise_left_shift", "aten.__lshift__"}, ToIntegral, shiftLeft);
  add({"aten.bitwise_right_shift", "aten.__rshift__"}, ToIntegral, shiftRight);

  add("aten.where", ConditionFirst,
      [](Scalar mask, Scalar x, Scalar y) { return mask.select(x, y); });
  add("aten.masked_fill", ConditionSecond,
      [](Scalar x, Scalar mask, Scalar fill) { return mask.select(fill, x); });
}

void addElementwiseRules(LinalgRules &rules) {
  addArithmetic(rules);
  addFloatFunctions(rules);
  addLogic(rules);
}

} // namespace kiln::to_linalg
