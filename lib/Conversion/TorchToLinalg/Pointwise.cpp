#include "Pointwise.h"

namespace kiln::to_linalg {

namespace {

/// A tensor, a number or None.
struct PointwiseOperand {
  std::optional<Tensor> tensor;
  Scalar number;
};

} // namespace

static Type numberDtype(Type type) {
  Type builtin = torch::builtinTypeOf(type);
  return builtin && builtin.isInteger(64) ? torch::int64Dtype(type.getContext()) : builtin;
}

static Type commonDtype(ValueRange values, ArrayRef<PointwiseOperand> operands) {
  if (llvm::any_of(operands, [](const auto &operand) { return operand.tensor.has_value(); }))
    return torch::resultDtype(values.getTypes());
  Type common;
  for (const PointwiseOperand &operand : operands)
    common = torch::promoteDtypes(common, operand.number.dtype());
  return common;
}

static void requireNonZero(Builder &b, const PointwiseOperand &divisor, Type dtype) {
  StringRef message = "integer division by zero";
  if (divisor.tensor)
    b.requireNone(*divisor.tensor, [&](Scalar x) { return equal(x.to(dtype), 0); }, message);
  else
    b.require(~equal(divisor.number.to(dtype), 0), message);
}

Lowered lowerPointwise(Builder &b, Operation *op, Promotion promotion,
                       const ScalarFunction &function) {
  OperandReader<Builder> reader(b, op);
  SmallVector<Value> values =
      llvm::map_to_vector(op->getOperands().take_front(function.arity), torch::unwrapped);
  SmallVector<PointwiseOperand> operands(function.arity);
  Indices shape;
  for (auto [index, value, operand] : llvm::enumerate(values, operands)) {
    if (torch::isNone(value))
      continue;
    bool isTensor = isa<torch::ValueTensorType, torch::MutableTensorType>(value.getType());
    std::string problem =
        isTensor ? reader.read(value, operand.tensor) : reader.read(value, operand.number);
    if (!problem.empty())
      return reader.refuseOperand(index, problem);
    auto common = isTensor ? b.broadcastShapes(shape, operand.tensor->shape()) : shape;
    if (!common)
      return refuse("shapes {0} and {1} do not broadcast", describe(shape),
                    describe(operand.tensor->shape()));
    shape = *common;
  }

  Type resultType = op->getResult(0).getType();
  bool givesTensor = isa<torch::ValueTensorType>(resultType);
  Type result = givesTensor ? b.resultDtype() : numberDtype(resultType);
  if (!result || (promotion == Promotion::ToFloat && !torch::isFloat(result)) ||
      (promotion == Promotion::ToIntegral && torch::isFloat(result)))
    return refuse("the result cannot be {0}", resultType);
  Type common = promotion == Promotion::ToCommon ? commonDtype(values, operands)
                : promotion == Promotion::ToBool ? b.getI1Type()
                                                 : result;
  if (promotion == Promotion::ToResultDividing && !torch::isFloat(common))
    requireNonZero(b, operands[1], common);

  auto formula = [&](const Indices &at) {
    SmallVector<Scalar> scalars;
    for (auto [index, operand] : llvm::enumerate(operands)) {
      Scalar x = operand.tensor ? operand.tensor->broadcast(at) : operand.number;
      bool isCondition = (promotion == Promotion::ConditionFirst && index == 0) ||
                         (promotion == Promotion::ConditionSecond && index == 1);
      // Arithmetic sees a number at full precision; comparisons see it rounded.
      if (x.isPresent() && !isCondition && (operand.tensor || promotion == Promotion::ToCommon))
        x = x.to(common);
      scalars.push_back(!x.isPresent() ? x
                        : isCondition  ? x.toBool()
                                       : x.to(torch::computeDtype(common)));
    }
    return function.call(scalars);
  };
  return givesTensor ? Lowered(b.generate(shape, result, formula))
                     : Lowered(formula({}).to(result));
}

void addPointwise(LinalgRules &rules, const Names &names, Promotion promotion,
                  const ScalarFunction &function) {
  rules.addRaw(
      names, [=](Builder &b, Operation *op) { return lowerPointwise(b, op, promotion, function); });
}

void addOverloads(LinalgRules &rules, const Names &operators, Promotion promotion,
                  const ScalarFunction &function) {
  for (StringRef name : operators)
    for (const char *overload : {"", ".Tensor", ".Scalar", ".Tensor_Tensor", ".Tensor_Scalar",
                                 ".Scalar_Tensor", ".self", ".ScalarSelf", ".ScalarOther"}) {
      const auto *schema = torch::Schema::lookup((name + overload).str());
      if (schema && StringRef(schema->returns) == "Tensor" &&
          StringRef(schema->parameters).count(',') + 1 == function.arity)
        addPointwise(rules, schema->name, promotion, function);
    }
}

} // namespace kiln::to_linalg
