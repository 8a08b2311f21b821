#include "kiln/Codegen/Common/Emitters.h"
#include "kiln/Passes.h"

namespace kiln {
#define GEN_PASS_DEF_EMITGROUPS
#include "kiln/Passes.h.inc"

/// Nothing if the target has no kernel for the group.
static Values emitGroup(const KernelContext &context, Operation *planned) {
  if (auto attention = dyn_cast<AttentionOp>(planned))
    return context.target().isCpu() ? emitOnCpu(context, attention) : emitOnGpu(context, attention);
  if (!isa<GroupOp>(planned))
    return TypeSwitch<Operation *, Values>(planned).Case<RecurrenceOp, SortOp, ScanOp>(
        [&](auto op) { return context.target().isCpu() ? emitOnCpu(context, op) : Values(); });
  auto op = cast<GroupOp>(planned);
  Views &views = context.views;
  auto parts = llvm::to_vector(op.getBody()->getOps<GroupOp>());
  auto onCpu = [&](const auto &group) {
    return group && context.target().isCpu() ? emitOnCpu(context, *group) : Values();
  };
  auto onEither = [&](const auto &group) {
    return group && !context.target().isCpu() ? emitOnGpu(context, *group) : onCpu(group);
  };
  switch (op.getKind()) {
  case GroupKind::Contraction:
  case GroupKind::Pooling:
  case GroupKind::Elementwise:
    return onEither(ContractionGroup::of(views, op));
  case GroupKind::RowReduction:
    return onEither(RowReductionGroup::of(views, op));
  case GroupKind::Attention:
    return onCpu(AttentionGroup::of(views, parts));
  case GroupKind::DepthFirst:
    return onCpu(DepthFirstGroup::of(views, parts));
  case GroupKind::Projections:
    return onCpu(ProjectionsGroup::of(views, parts, op.getYielded()));
  case GroupKind::Prologue: {
    std::optional<PrologueGroup> group =
        context.target().isCpu() ? std::nullopt : PrologueGroup::of(views, parts, op.getYielded());
    return group ? emitOnGpu(context, *group) : Values();
  }
  }
  return {};
}

namespace {

struct EmitGroups : impl::EmitGroupsBase<EmitGroups> {
  void runOnOperation() override {
    bool isCpu = Target::of(getOperation()).isCpu();
    SmallVector<Operation *> groups;
    DenseSet<Operation *> done;
    getOperation().walk<WalkOrder::PreOrder>([&](Operation *op) {
      if (!isa<GroupOp, AttentionOp, RecurrenceOp, SortOp, ScanOp>(op) &&
          !(isCpu && isa<tensor::ConcatOp>(op)))
        return WalkResult::advance();
      groups.push_back(op);
      return WalkResult::skip();
    });
    iree::Kernels kernels(getOperation());
    ImplicitLocOpBuilder b(getOperation().getLoc(), &getContext());
    Views views(b);
    // From the last, so that each sees its inputs as the plan did.
    for (Operation *op : llvm::reverse(groups)) {
      if (done.contains(op))
        continue;
      b.setLoc(op->getLoc());
      b.setInsertionPoint(op);
      if (auto concat = dyn_cast<tensor::ConcatOp>(op)) {
        done.insert_range(replaceOnCpu({b, views, kernels}, concat));
        continue;
      }
      Values results = emitGroup({b, views, kernels}, op);
      if (ValueRange(results).getTypes() != op->getResultTypes()) {
        op->emitOpError("does not hold what this target's kernel for its kind computes");
        return signalPassFailure();
      }
      op->replaceAllUsesWith(results);
      op->erase();
    }
    getOperation().walk([](RowMajorOp op) { op.replaceAllUsesWith(op.getSource()); });
    for (auto function : getOperation().getOps<func::FuncOp>())
      iree::eraseDeadOps(function);
  }
};

} // namespace
} // namespace kiln
