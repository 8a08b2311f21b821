#include "kiln/Passes.h"
#include "kiln/Tuning/Views.h"

namespace kiln {
#define GEN_PASS_DEF_FUSEELEMENTWISE
#include "kiln/Passes.h.inc"

/// Fuses only where no element is computed twice. Kernels read through copies by themselves.
static bool isWorthFusing(OpOperand *operand) {
  auto consumer = cast<linalg::GenericOp>(operand->getOwner());
  Operation *producer = operand->get().getDefiningOp();
  if (!producer || consumer.getNumReductionLoops() > 0 || !llvm::all_equal(producer->getUsers()))
    return false;
  if (isCopy(producer))
    return !isCopy(consumer) || producer->hasOneUse();
  AffineMap map = consumer.getMatchingIndexingMap(operand);
  return producer->hasOneUse() &&
         llvm::all_of(llvm::enumerate(consumer.getStaticLoopRanges()), [&](auto loop) {
           return loop.value() == 1 || map.isFunctionOfDim(loop.index());
         });
}

namespace {

struct FuseElementwise : impl::FuseElementwiseBase<FuseElementwise> {
  void runOnOperation() override {
    IRRewriter rewriter(&getContext());
    getOperation().walk([&](linalg::LinalgOp op) {
      rewriter.setInsertionPoint(op);
      if (!isa<linalg::FillOp, linalg::GenericOp>(op))
        (void)linalg::generalizeNamedOp(rewriter, op);
    });
    RewritePatternSet patterns(&getContext());
    linalg::populateElementwiseOpsFusionPatterns(patterns, isWorthFusing);
    (void)applyPatternsGreedily(getOperation(), std::move(patterns));
  }
};

} // namespace
} // namespace kiln
