// MLIR lowers TOSA's maxima and minima with the largest finite number as their start and padding,
// which hides an infinity. This runs while the program's own fills and pads are still TOSA ops.
#include "kiln/Passes.h"

namespace kiln {
#define GEN_PASS_DEF_STARTFROMINFINITY
#include "kiln/Passes.h.inc"

namespace {

struct StartFromInfinity : impl::StartFromInfinityBase<StartFromInfinity> {
  void runOnOperation() override {
    getOperation().walk([](Operation *op) {
      APFloat start(0.0);
      if (!isa<linalg::FillOp, tensor::YieldOp>(op) ||
          !isa<FloatType>(op->getOperand(0).getType()) ||
          !matchPattern(op->getOperand(0), m_ConstantFloat(&start)) || !start.isLargest() ||
          !APFloat::semanticsHasInf(start.getSemantics()))
        return;
      ImplicitLocOpBuilder b(op->getLoc(), op->getOperand(0).getDefiningOp());
      APFloat infinity = APFloat::getInf(start.getSemantics(), start.isNegative());
      op->setOperand(
          0, arith::ConstantOp::create(b, b.getFloatAttr(op->getOperand(0).getType(), infinity)));
    });
  }
};

} // namespace
} // namespace kiln
