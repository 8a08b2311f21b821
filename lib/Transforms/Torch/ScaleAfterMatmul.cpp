// torchao quantises each row of a layer's input, and dequantises it again with plain arithmetic.
// Once the rows' scales come after the matmul, its operand holds only whole numbers.
#include "kiln/Analysis/Views.h"
#include "kiln/Passes.h"
#include "kiln/Transforms/Torch/TorchBuilder.h"

namespace kiln {
#define GEN_PASS_DEF_SCALEAFTERMATMUL
#include "kiln/Passes.h.inc"
} // namespace kiln

namespace kiln::decompose {

/// Whether `value` is an int8 tensor made float32, or the difference of two.
static bool holdsLevels(Value value) {
  auto isBytes = [](Value x) {
    Operation *op = x.getDefiningOp();
    return isNamed(op, {"aten._to_copy"}) && tensorProblem(op->getOperand(0)).empty() &&
           tensorProblem(x).empty() &&
           cast<torch::ValueTensorType>(x.getType()).getDtype().isF32() &&
           cast<torch::ValueTensorType>(op->getOperand(0).getType()).getDtype().isSignedInteger(8);
  };
  Operation *op = value.getDefiningOp();
  return isNamed(op, {"aten.sub.Tensor"}) ? llvm::all_of(op->getOperands().take_front(2), isBytes)
                                          : isBytes(value);
}

/// The product of levels and scales of which `value` is a view, or null.
static Operation *scaledLevels(Value value, std::initializer_list<StringRef> views) {
  Operation *op = value.getDefiningOp();
  if (isNamed(op, views))
    return scaledLevels(op->getOperand(0), views);
  auto isTensor = [](Value x) { return tensorProblem(x).empty(); };
  return isNamed(op, {"aten.mul.Tensor"}) && llvm::all_of(op->getOperands(), isTensor) &&
                 holdsLevels(op->getOperand(0))
             ? op
             : nullptr;
}

static Operation *scaledRows(Value value) {
  return scaledLevels(value, {"aten.view", "aten._unsafe_view"});
}

static bool holdsZeros(Value value) {
  Operation *op = value.getDefiningOp();
  if (isNamed(op, {"aten._to_copy", "aten.view"}))
    return holdsZeros(op->getOperand(0));
  return isNamed(op, {"aten.full"}) && torch::constantNumber(op->getOperand(1)) == 0.0;
}

/// A symmetric scheme still subtracts its zero points.
static Lowered withoutZeros(Builder &b, Tensor levels, Tensor zeros) {
  Value difference = b.replaced()->getResult(0);
  return holdsLevels(difference) && holdsZeros(zeros) && levels.type() == difference.getType()
             ? Lowered(levels)
             : refuse("it subtracts something");
}

static Lowered scaleAfter(Builder &b, Tensor lhs, Tensor rhs) {
  Operation *product = scaledRows(lhs);
  if (!product || !scaledLevels(rhs, {"aten.view", "aten.t"}) || rhs.rank() != 2 ||
      !lhs.dtype().isF32())
    return refuse("its operands are not quantised");
  Tensor levels(b, product->getOperand(0)), scale(b, product->getOperand(1));
  if (levels.type() != product->getResult(0).getType() || levels.rank() == 0 ||
      levels.shape().back() != lhs.shape().back() || lhs.shape().back() < 1 ||
      (scale.rank() > 0 && scale.shape().back() != 1))
    return refuse("its scales vary along the depth");
  Sizes before = levels.sizes(), after = lhs.sizes();
  before.back() = after.back() = b.value(1);
  return b.matmul(levels.view(lhs.sizes()), rhs) * scale.expand(before).view(after);
}

namespace {

struct ScaleAfterMatmul : impl::ScaleAfterMatmulBase<ScaleAfterMatmul> {
  void runOnOperation() override {
    decomposeAll(getOperation(), decompositions(), [](Operation *op) {
      return isNamed(op, {"aten.mm", "aten.addmm"}) && llvm::any_of(op->getOperands(), scaledRows);
    });
    Decompositions rules;
    rules.add("aten.sub.Tensor", withoutZeros);
    rules.add("aten.matmul", scaleAfter);
    decomposeAll(getOperation(), rules);
  }
};

} // namespace
} // namespace kiln::decompose
