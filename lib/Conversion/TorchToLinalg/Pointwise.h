// Turns a function of scalars into a rule for tensors and numbers alike, with
// PyTorch's broadcasting and type promotion.
#pragma once

#include "kiln/Conversion/TorchToLinalg/Builder.h"

namespace kiln::to_linalg {

/// The dtype in which a scalar function receives its operands.
enum class Promotion : uint8_t {
  /// The result's dtype, widened to float32 if it is a 16-bit float.
  ToResult,
  /// The same, and an integer second operand must not be zero.
  ToResultDividing,
  /// As ToResult, but the result must be a float.
  ToFloat,
  /// As ToResult, but the result must not be a float.
  ToIntegral,
  /// The operands' common dtype, as for comparisons.
  ToCommon,
  ToBool,
  /// The result's dtype, except for the first operand, a condition.
  ConditionFirst,
  /// The result's dtype, except for the second operand, a condition.
  ConditionSecond,
};

/// A function of an op's leading operands. None arrives as an absent Scalar.
struct ScalarFunction {
  template <typename... Operands>
  ScalarFunction(Scalar (*function)(Operands...))
      : arity(sizeof...(Operands)), call([function](ArrayRef<Scalar> operands) {
          return [&]<size_t... I>(std::index_sequence<I...>) {
            return function(operands[I]...);
          }(std::index_sequence_for<Operands...>());
        }) {}
  template <typename Lambda> ScalarFunction(Lambda lambda) : ScalarFunction(+lambda) {}

  unsigned arity;
  std::function<Scalar(ArrayRef<Scalar>)> call;
};

Lowered lowerPointwise(Builder &b, Operation *op, Promotion promotion,
                       const ScalarFunction &function);

/// Adds rules for exactly these names.
void addPointwise(LinalgRules &rules, const Names &names, Promotion promotion,
                  const ScalarFunction &function);

/// Adds rules for every overload of these operators that takes tensors and
/// numbers and returns a tensor: "aten.mul" covers mul.Tensor and mul.Scalar.
void addOverloads(LinalgRules &rules, const Names &operators, Promotion promotion,
                  const ScalarFunction &function);

// Scalar functions that tensors and Python numbers share.
Scalar absolute(Scalar x);
Scalar shiftLeft(Scalar x, Scalar amount);
Scalar shiftRight(Scalar x, Scalar amount);
Scalar floorDivide(Scalar lhs, Scalar rhs);
Scalar floorRemainder(Scalar lhs, Scalar rhs);
Scalar power(Scalar base, Scalar exponent);

Scalar sigmoid(Scalar x);

} // namespace kiln::to_linalg
