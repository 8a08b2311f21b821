// Rules compute 16-bit floats in float32. The product of two such numbers is exact in float32, so a
// contraction that widens its operands itself gives the same result.
#include "kiln/Passes.h"
#include "kiln/Tuning/Views.h"

namespace kiln {
#define GEN_PASS_DEF_NARROWCONTRACTIONS
#include "kiln/Passes.h.inc"

static bool isView(Operation *op) {
  if (auto pad = dyn_cast_if_present<tensor::PadOp>(op))
    return pad.getConstantPaddingValue() &&
           matchPattern(pad.getConstantPaddingValue(), m_PosZeroFloat());
  return isCopy(op) || isa_and_nonnull<tensor::CastOp, tensor::CollapseShapeOp,
                                       tensor::ExpandShapeOp, tensor::ExtractSliceOp>(op);
}

/// The 16-bit type that `tensor` was widened from, with only views in between, or null.
static Type narrowElement(Value tensor) {
  Operation *op = tensor.getDefiningOp();
  if (isView(op))
    return narrowElement(op->getOperand(0));
  auto generic = dyn_cast_if_present<linalg::GenericOp>(op);
  if (!generic || generic.getNumDpsInputs() != 1 || generic.getNumResults() != 1 ||
      generic.getNumReductionLoops() > 0)
    return {};
  Value element = generic.getBody()->getArgument(0);
  auto widening = generic.getBody()->back().getOperand(0).getDefiningOp<arith::ExtFOp>();
  return widening && widening.getIn() == element && element.getType().getIntOrFloatBitWidth() == 16
             ? element.getType()
             : Type();
}

/// Builds `tensor` again, without the widening.
static Value narrowed(ImplicitLocOpBuilder &b, Value tensor, Type element) {
  Operation *op = tensor.getDefiningOp();
  Value source = isView(op) ? narrowed(b, op->getOperand(0), element) : op->getOperand(0);
  Type type = cast<RankedTensorType>(tensor.getType()).clone(element);
  if (auto pad = dyn_cast<tensor::PadOp>(op))
    return tensor::PadOp::create(b, type, source, pad.getMixedLowPad(), pad.getMixedHighPad(),
                                 arith::ConstantOp::create(b, b.getZeroAttr(element)).getResult());
  if (auto copy = dyn_cast<linalg::LinalgOp>(op)) {
    Value empty = tensor::EmptyOp::create(
        b, tensor::getMixedSizes(b, b.getLoc(), copy.getDpsInits()[0]), element);
    return linalg::GenericOp::create(b, type, source, empty, copy.getIndexingMapsArray(),
                                     copy.getIteratorTypesArray(),
                                     [&](OpBuilder &, Location, ValueRange values) {
                                       linalg::YieldOp::create(b, values[0]);
                                     })
        .getResult(0);
  }
  Operation *view = b.clone(*op);
  view->setOperand(0, source);
  view->getResult(0).setType(type);
  return view->getResult(0);
}

static void narrow(linalg::LinalgOp op) {
  if (op.getNumDpsInputs() != 2 || op.getNumReductionLoops() == 0)
    return;
  Type element = narrowElement(op->getOperand(0));
  if (!element || element != narrowElement(op->getOperand(1)))
    return;
  ImplicitLocOpBuilder b(op.getLoc(), op);
  for (unsigned index : {1, 0}) {
    b.setInsertionPoint(op);
    op->setOperand(index, narrowed(b, op->getOperand(index), element));
    BlockArgument argument = op.getBlock()->getArgument(index);
    b.setInsertionPointToStart(op.getBlock());
    auto widening = arith::ExtFOp::create(b, argument.getType(), argument);
    argument.replaceAllUsesExcept(widening, widening);
    argument.setType(element);
  }
}

namespace {

struct NarrowContractions : impl::NarrowContractionsBase<NarrowContractions> {
  void runOnOperation() override { getOperation().walk(narrow); }
};

} // namespace
} // namespace kiln
