// Asks the rules which ops share a kernel, and moves those into a kiln.group.
#include "Planner.h"
#include "kiln/Passes.h"

namespace kiln {
#define GEN_PASS_DEF_PLANFUSION
#include "kiln/Passes.h.inc"

using Members = SmallPtrSet<Operation *, 8>;

static bool isReadOutside(Value value, const Members &members) {
  return llvm::any_of(value.getUsers(), [&](Operation *user) {
    return !members.contains(value.getParentBlock()->findAncestorOpInBlock(*user)) &&
           (!isView(user) || isReadOutside(user->getResult(0), members));
  });
}

/// If `value` is a view of a member's result, makes a copy of that view for the group.
static Value viewInside(OpBuilder &inside, Value value, const Members &members, IRMapping &copies) {
  Operation *view = value.getDefiningOp();
  if (isView(view) && !members.contains(view) && !copies.contains(value) &&
      viewInside(inside, view->getOperand(0), members, copies).getParentBlock() ==
          inside.getBlock())
    inside.clone(*view, copies);
  return copies.lookupOrDefault(value);
}

/// Moves the views of a group's result that came before the group to just after it.
static void sinkViews(const Planner &planner, Value value, GroupOp group) {
  for (Operation *user : llvm::to_vector(value.getUsers())) {
    if (isView(user) && user->getBlock() == group->getBlock() &&
        planner.places.lookup(user) < planner.places.lookup(group) &&
        user->isBeforeInBlock(value.getDefiningOp())) {
      user->moveAfter(value.getDefiningOp());
      sinkViews(planner, user->getResult(0), group);
    }
  }
}

static void eraseUnusedViews(Planner &planner, Value value, GroupOp group) {
  for (Operation *user : SetVector<Operation *>(llvm::from_range, value.getUsers())) {
    if (group->isAncestor(user) || !isView(user))
      continue;
    eraseUnusedViews(planner, user->getResult(0), group);
    if (user->use_empty()) {
      planner.places.erase(user);
      user->erase();
    }
  }
}

/// The group stands where its last op stood, which has the given `place`.
static GroupOp formGroup(Planner &planner, const Fusion &fusion, size_t place) {
  Members members(llvm::from_range, fusion.ops);
  SmallVector<Value> results;
  for (Operation *op : fusion.ops)
    for (Value result : op->getResults())
      if (op == fusion.ops.back() || isReadOutside(result, members))
        results.push_back(result);
  planner.b.setInsertionPointAfter(fusion.ops.back());
  auto group = GroupOp::create(planner.b, ValueRange(results).getTypes(), fusion.kind);
  planner.places[group] = place;

  OpBuilder inside = OpBuilder::atBlockEnd(&group.getRegion().emplaceBlock());
  Operation *yield = YieldOp::create(inside, group.getLoc());
  IRMapping copies;
  for (Operation *op : fusion.ops) {
    op->moveBefore(yield);
    inside.setInsertionPoint(op);
    op->walk([&](Operation *user) {
      for (OpOperand &operand : user->getOpOperands())
        operand.set(viewInside(inside, operand.get(), members, copies));
    });
  }
  for (Operation *op : fusion.ops)
    for (Value result : op->getResults())
      eraseUnusedViews(planner, result, group);
  for (auto [own, result] : llvm::zip(results, group.getResults())) {
    own.replaceUsesWithIf(result,
                          [&](OpOperand &use) { return !group->isAncestor(use.getOwner()); });
    if (own != results.back())
      sinkViews(planner, result, group);
  }
  yield->setOperands(results);
  return group;
}

/// A group was matched for the strides that its inputs have now. So those that ops after its root
/// compute, which are not planned yet, must keep them.
static void fixLayouts(const Planner &planner, GroupOp group, size_t rootPlace) {
  for (Operation &op : *group.getBody()) {
    for (OpOperand &operand : op.getOpOperands()) {
      OpOperand *use = &operand;
      while (isView(use->get().getDefiningOp()))
        use = &use->get().getDefiningOp()->getOpOperand(0);
      Operation *producer = use->get().getDefiningOp();
      if (!isa_and_nonnull<linalg::GenericOp, tensor::PadOp, tensor::ConcatOp>(producer) ||
          group->isAncestor(producer) || planner.places.lookup(producer) <= rootPlace)
        continue;
      planner.b.setInsertionPointAfter(producer);
      auto users = use->get().getUsers();
      auto fixed = llvm::find_if(users, llvm::IsaPred<RowMajorOp>);
      use->set(fixed != users.end() ? cast<RowMajorOp>(*fixed)
                                    : RowMajorOp::create(planner.b, use->get()));
    }
  }
}

namespace {

struct PlanFusion : impl::PlanFusionBase<PlanFusion> {
  /// Tries the rules on each `Root` outside the groups, in the program's order.
  template <typename... Root> void sweep(Planner &planner) {
    SmallVector<std::pair<Operation *, size_t>> roots;
    planner.places.clear();
    getOperation().walk<WalkOrder::PreOrder>([&](Operation *op) {
      size_t place = planner.places.size() + 1;
      planner.places[op] = place;
      if (isa<Root...>(op) && !isView(op))
        roots.emplace_back(op, place);
      return isa<GroupOp, linalg::LinalgOp>(op) ? WalkResult::skip() : WalkResult::advance();
    });
    for (auto [root, place] : roots) {
      if (isa<GroupOp>(root->getParentOp()))
        continue;
      planner.b.setLoc(root->getLoc());
      planner.b.setInsertionPoint(root);
      std::optional<Fusion> fusion = findFusion(planner, root);
      if (!fusion) {
        keepLayout(planner, root);
        continue;
      }
      Operation *last = fusion->ops.back();
      if (!isIdentityPermutation(fusion->order))
        fusion->ops.push_back(
            storeInOrder(planner, last->getResult(0), fusion->order).getDefiningOp());
      fixLayouts(planner, formGroup(planner, *fusion, planner.places.lookup(last)), place);
    }
    // That includes the arithmetic on sizes that the rules left, wherever the builder stood.
    iree::eraseDeadOps(getOperation());
  }

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    ImplicitLocOpBuilder b(function.getLoc(), &getContext());
    Views views(b);
    Planner planner{b, views, Target::of(function), DenseMap<Operation *, size_t>()};
    if (failed(requireTensors(function)))
      return signalPassFailure();
    // @prepare runs on the host.
    if (function->hasAttr(kPrepareAttribute) && !planner.target.isCpu())
      return;
    // Asking for a tensor's size must not keep it in memory.
    function.walk([&](tensor::DimOp dim) {
      b.setInsertionPoint(dim);
      if (Value size = views.size(dim.getResult()).materialize(b); size != dim)
        dim.replaceAllUsesWith(size);
    });
    iree::eraseDeadOps(function);
    sweep<linalg::GenericOp, tensor::PadOp, tensor::ConcatOp>(planner);
    sweep<GroupOp>(planner);
  }
};

} // namespace
} // namespace kiln
