// arith and math ops, on whole arrays.
#include "Translator.h"
#include "kiln/Support/Math.h"

namespace kiln::to_stablehlo {

/// StableHLO's name for an op, or nothing.
static StringRef counterpartOf(Operation *op) {
  StringRef name = op->getName().stripDialect();
  return StringSwitch<StringRef>(name)
      .Cases({"addf", "addi"}, "add")
      .Cases({"subf", "subi"}, "subtract")
      .Cases({"mulf", "muli"}, "multiply")
      .Cases({"divf", "divsi", "divui"}, "divide")
      .Cases({"remf", "remsi", "remui"}, "remainder")
      .Cases({"maximumf", "maxsi", "maxui"}, "maximum")
      .Cases({"minimumf", "minsi", "minui"}, "minimum")
      .Cases({"andi", "ori", "xori", "absf"}, name.drop_back())
      .Cases({"select", "floor", "ceil", "sqrt", "log", "tan", "tanh", "atan2"}, name)
      .Cases({"extf", "truncf", "extsi", "extui", "trunci", "index_cast"}, "convert")
      .Cases({"sitofp", "uitofp", "fptosi"}, "convert")
      .Case("bitcast", "bitcast_convert")
      .Case("negf", "negate")
      .Case("shli", "shift_left")
      .Case("shrsi", "shift_right_arithmetic")
      .Case("shrui", "shift_right_logical")
      .Case("exp", "exponential")
      .Case("expm1", "exponential_minus_one")
      .Case("log1p", "log_plus_one")
      .Case("sin", "sine")
      .Case("cos", "cosine")
      .Case("powf", "power")
      .Case("roundeven", "round_nearest_even")
      .Default("");
}

static Scalar legalize(ImplicitLocOpBuilder &b, Operation *op) {
  Type type = op->getOperand(0).getType();
  auto operand = [&](Value value) { return Scalar(b, value, type); };
  Scalar x = operand(op->getOperand(0)), y = operand(op->getOperands().back());
  if (!x.isFloat())
    return {};
  if (isa<math::FmaOp>(op))
    return x * operand(op->getOperand(1)) + y;
  if (isa<math::TruncOp>(op))
    return (x < 0).select(x.apply<math::CeilOp>(), x.apply<math::FloorOp>());
  if (isa<math::AtanOp>(op))
    return x.apply<math::Atan2Op>(x.like(1));
  if (isa<math::Exp2Op>(op))
    return x.like(2).apply<math::PowFOp>(x);
  if (isa<math::Log2Op, math::Log10Op>(op))
    return logarithm(x, isa<math::Log2Op>(op) ? 2 : 10);
  if (isa<math::CopySignOp>(op)) {
    Type word = b.getIntegerType(type.getIntOrFloatBitWidth(), /*isSigned=*/true);
    return (y.bitcast(word) < 0).select(-magnitude(x), magnitude(x));
  }
  if (isa<math::ErfOp>(op))
    return type.isF32() ? float32Erf(x) : float64Math(op, x, y);
  return deriveMath(op, x, y);
}

void legalizeScalars(func::FuncOp function) {
  for (bool changed = true; std::exchange(changed, false);) {
    function.walk([&](Operation *op) {
      if (!isa_and_nonnull<math::MathDialect>(op->getDialect()) || !counterpartOf(op).empty())
        return;
      ImplicitLocOpBuilder b(op->getLoc(), op);
      if (Scalar expanded = legalize(b, op); expanded.isPresent()) {
        op->getResult(0).replaceAllUsesWith(expanded);
        op->erase();
        changed = true;
      }
    });
  }
}

/// A sum is -0 only if all its terms are, and a sum of products starts from 0.
static bool isNeverNegativeZero(Value value, int depth = 4) {
  Operation *op = value.getDefiningOp();
  StringRef name = op && depth > 0 ? op->getName().stripDialect() : "";
  if (name == "convolution" || name == "dot_general")
    return true;
  return llvm::is_contained({"add", "reshape", "transpose"}, name) &&
         llvm::any_of(op->getOperands(),
                      [&](Value x) { return isNeverNegativeZero(x, depth - 1); });
}

/// `x < 0 ? 0 : x`, which keeps the -0 that a maximum would not.
static bool isRelu(Operation *op) {
  auto test = isa<arith::SelectOp>(op) ? op->getOperand(0).getDefiningOp<arith::CmpFOp>() : nullptr;
  return test && test.getPredicate() == arith::CmpFPredicate::OLT &&
         test.getLhs() == op->getOperand(2) && matchPattern(test.getRhs(), m_PosZeroFloat()) &&
         matchPattern(op->getOperand(1), m_PosZeroFloat());
}

Array Translator::compare(StringRef direction, const Array &x, const Array &y) {
  return map("compare", {x, y}, getI1Type(),
             {{"comparison_direction",
               iree::opaque(*this, kDialect, "comparison_direction " + direction)}});
}

Array Translator::withSign(const Array &x, bool isSigned) {
  unsigned width = x.element().getIntOrFloatBitWidth();
  if (width == 1 || x.element().isUnsignedInteger() != isSigned)
    return x;
  return map("bitcast_convert", x, isSigned ? getIntegerType(width) : getIntegerType(width, false));
}

Array Translator::scalarOp(Operation *op, function_ref<Array(Value)> operand) {
  auto operands = llvm::map_to_vector<3>(op->getOperands(), operand);
  Type result = storageOf(op->getResult(0).getType());
  StringRef name = op->getName().stripDialect(), predicate;
  if (auto comparison = dyn_cast<arith::CmpIOp>(op))
    predicate = arith::stringifyCmpIPredicate(comparison.getPredicate());
  // Indices that are divided are not negative, and XLA folds sizes only if they have a sign.
  if (!op->getOperand(0).getType().isIndex() && name != "shrui" &&
      (name.ends_with("ui") || name == "uitofp" || predicate.starts_with("u")))
    for (Array &each : operands)
      each = withSign(each, /*isSigned=*/false);
  const Array &x = operands.front(), &y = operands.back();

  if (!predicate.empty())
    return compare(predicate.take_back(2).upper(), x, y);
  if (auto comparison = dyn_cast<arith::CmpFOp>(op)) {
    // StableHLO's NE holds for NaN, and its other directions do not.
    predicate = arith::stringifyCmpFPredicate(comparison.getPredicate());
    if (llvm::is_contained({"oeq", "une", "olt", "ole", "ogt", "oge"}, predicate))
      return compare(predicate.take_back(2).upper(), x, y);
  }
  // XLA makes faster kernels of a maximum.
  if (isRelu(op) && isNeverNegativeZero(y.value))
    return map("maximum", {y, operands[1]});
  if (name == "floordivsi") {
    Array rest = map("remainder", operands), zero = like(x, 0);
    Array isBelow = map(
        "select", {compare("LT", y, zero), compare("GT", rest, zero), compare("LT", rest, zero)});
    return map("subtract", {map("divide", operands), map("convert", isBelow, result)});
  }
  if (name == "trunci" && result.isInteger(1))
    return compare("NE", map("and", {x, like(x, 1)}), like(x, 0));
  StringRef translated = counterpartOf(op);
  if (translated.empty())
    refuseOp(op);
  if (isa<CastOpInterface>(op))
    return x.element() == result ? x : map(translated, x, result);
  // An Executable promises eager's answer. XLA would divide by a reciprocal, or cancel exp and log.
  if (status.value && isa<FloatType>(result) && name != "select" && !isCombining) {
    Shape shape = layoutOf(operands).first;
    for (Array &each : operands)
      each = map("optimization_barrier", name == "divf" ? broadcast(each, shape) : each);
  }
  Array value = map(translated, operands);
  return result.isInteger() ? withSign(value, /*isSigned=*/true) : value;
}

} // namespace kiln::to_stablehlo
