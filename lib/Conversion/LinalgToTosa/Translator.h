// What the translation of whole tensors does for TOSA in particular.
#pragma once

#include "Emitter.h"
#include "kiln/Analysis/Views.h"

namespace kiln::to_tosa {

/// The bounds of each integer value of a function, and whether int32 is enough for its int64 ones.
class IntegerRanges {
public:
  /// With `narrowInputs`, int64 inputs are int32 in the signature.
  IntegerRanges(func::FuncOp function, bool narrowInputs);
  bool fitsInt32(Value value) const;
  /// Whether the sum behind an int64 is sure not to overflow.
  bool fitsInt64(Value value) const;
  /// The ops that would see or return a truncated value. Indices and masks do not count.
  SmallVector<Operation *> victims;

  struct Range {
    double low, high;
    /// Whether it derives from a value that int32 may not hold.
    bool mayBeTruncated = false;
  };

private:
  Range rangeOf(Value value) const;
  Range compute(Operation *op) const;
  void visit(Operation *op);
  void visitFormula(linalg::GenericOp generic);

  DenseMap<Value, Range> ranges;
  bool narrowInputs;
};

/// Rewrites scalar ops in terms of those that TOSA has.
void legalizeScalars(func::FuncOp function, const IntegerRanges *wideIntegers);
/// Keeps the reciprocals of subnormal divisors finite, on a device that does not flush those.
void scaleDivisors(func::FuncOp function);

class Translator : public Emitter {
public:
  Translator(MLIRContext *context, bool hasInt64) : Emitter(context), hasInt64(hasInt64) {}

  Type storageOf(Type type) override;
  Array scalarOp(Operation *op, function_ref<Array(Value)> operand) override;

private:
  class Formula;
  Array formula(linalg::GenericOp generic) override;
  Array otherOp(Operation *op) override;
  void controlFlow(Operation *op) override;
  void check(cf::AssertOp original) override;
  Array integerOp(Operation *op, SmallVector<Array, 3> operands);
  Array wrappingAdd(const Array &x, const Array &y);
  Array floatOp(Operation *op, function_ref<Array(Value)> operand);

  bool hasInt64;
};

} // namespace kiln::to_tosa
