// A training step has no memory for a second copy of its parameters and optimiser state, and a step
// of text generation has no time to copy its cache.
#include "kiln/Analysis/Views.h"
#include "kiln/Passes.h"

namespace kiln {
#define GEN_PASS_DEF_UPDATEINPLACE
#include "kiln/Passes.h.inc"

/// The argument that each op computes the new value of, from the last op. No other kind of op
/// depends on these, so they can wait for the end.
static llvm::MapVector<Operation *, Value> findUpdates(func::FuncOp function) {
  Operation *results = function.front().getTerminator();
  DenseMap<Operation *, Value> candidates;
  for (BlockArgument state : function.getArguments()) {
    std::optional<unsigned> number = updatingResult(state);
    if (!number || *number >= results->getNumOperands())
      continue;
    Value updated = results->getOperand(*number);
    auto op = updated.getDefiningOp<linalg::GenericOp>();
    if (isElementwise(op) && op.getIndexingMapsArray().back().isIdentity() &&
        updated.getType() == state.getType() && llvm::count(results->getOperands(), updated) == 1)
      candidates[op] = state;
  }
  llvm::MapVector<Operation *, Value> updates;
  for (Operation &op : llvm::reverse(function.front()))
    if (candidates.contains(&op) && llvm::all_of(op.getUsers(), [&](Operation *user) {
          return user == results || updates.contains(user);
        }))
      updates[&op] = candidates[&op];
  return updates;
}

/// Makes `op` start from `state`, and keep that unless `status` is 0.
static void startFrom(linalg::GenericOp op, Value state, Value status) {
  Block &body = *op.getBody();
  BlockArgument old = body.getArguments().back();
  for (OpOperand *input : op.getDpsInputOperands())
    if (input->get() == state && op.getMatchingIndexingMap(input).isIdentity())
      op.getMatchingBlockArgument(input).replaceAllUsesWith(old);
  op.getOutputsMutable().assign(state);

  ImplicitLocOpBuilder b(op.getLoc(), body.getTerminator());
  SmallVector<AffineMap> maps = op.getIndexingMapsArray();
  maps.insert(maps.end() - 1, AffineMap::get(op.getNumLoops(), 0, op.getContext()));
  op.setIndexingMapsAttr(b.getAffineMapArrayAttr(maps));
  op.getInputsMutable().append(status);
  Value number = body.insertArgument(old.getArgNumber(), b.getI32Type(), op.getLoc());
  Value passed = arith::CmpIOp::create(b, arith::CmpIPredicate::eq, number,
                                       arith::ConstantIntOp::create(b, 0, 32));
  OpOperand &stored = body.getTerminator()->getOpOperand(0);
  stored.set(arith::SelectOp::create(b, passed, stored.get(), old));
}

/// The puts that lead from an argument to its new value, from the last one for each argument.
static SmallVector<PutOp> findPuts(func::FuncOp function) {
  Operation *results = function.front().getTerminator();
  SmallVector<PutOp> all;
  for (BlockArgument state : function.getArguments()) {
    std::optional<unsigned> number = updatingResult(state);
    if (!number || *number >= results->getNumOperands())
      continue;
    SmallVector<PutOp> chain;
    Value tensor = results->getOperand(*number);
    for (; auto put = tensor.getDefiningOp<PutOp>(); tensor = chain.back().getTarget())
      chain.push_back(put);
    auto hasOwnTarget = [&](PutOp put) {
      return llvm::count_if(put.getTarget().getUsers(), llvm::IsaPred<PutOp, func::ReturnOp>) == 1;
    };
    if (tensor == state && llvm::all_of(chain, hasOwnTarget) &&
        llvm::count(results->getOperands(), results->getOperand(*number)) == 1)
      llvm::append_range(all, chain);
  }
  return all;
}

/// The elements that `put` is about to overwrite.
static Value saveOverwritten(PutOp put) {
  ImplicitLocOpBuilder b(put.getLoc(), put);
  Value flat = put.getTarget(), positions = put.getPositions();
  int64_t rank = put.getType().getRank();
  if (rank > 1)
    flat = tensor::CollapseShapeOp::create(
        b, flat, ArrayRef<ReassociationIndices>(llvm::to_vector<2>(llvm::seq(rank))));
  Value empty = tensor::EmptyOp::create(b, tensor::getMixedSizes(b, b.getLoc(), positions),
                                        put.getType().getElementType());
  AffineMap same = b.getMultiDimIdentityMap(put.getPositions().getType().getRank());
  SmallVector<utils::IteratorType> kinds(same.getNumDims(), utils::IteratorType::parallel);
  auto read = [&](OpBuilder &, Location, ValueRange at) {
    SmallVector<Value> index(rank > 0, arith::IndexCastOp::create(b, b.getIndexType(), at[0]));
    linalg::YieldOp::create(b, tensor::ExtractOp::create(b, flat, index).getResult());
  };
  return linalg::GenericOp::create(b, empty.getType(), positions, empty, ArrayRef{same, same},
                                   kinds, read)
      .getResult(0);
}

namespace {

struct UpdateInPlace : impl::UpdateInPlaceBase<UpdateInPlace> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!function.getBody().hasOneBlock() || function->hasAttr(kPrepareAttribute))
      return;
    llvm::MapVector<Operation *, Value> updates = findUpdates(function);
    SmallVector<PutOp> puts = findPuts(function);
    for (PutOp put : puts)
      put.setInPlace(true);
    llvm::erase_if(puts, [](PutOp put) {
      while (auto earlier = put.getTarget().getDefiningOp<PutOp>())
        put = earlier;
      return isUnrestored(put.getTarget());
    });
    if (updates.empty() && puts.empty())
      return;
    Operation *results = function.front().getTerminator();
    ImplicitLocOpBuilder b(function.getLoc(), results);
    auto type = RankedTensorType::get({}, b.getI32Type());
    Value status = iree::barrier(b, arith::ConstantOp::create(b, b.getZeroAttr(type)));
    status.getDefiningOp()->setAttr(kStatusAttribute, b.getUnitAttr());
    for (auto [op, state] : llvm::reverse(updates)) {
      op->moveBefore(results);
      startFrom(cast<linalg::GenericOp>(op), state, status);
    }
    // Later ops need what a put writes, so it cannot wait for the status. It is undone instead.
    OpOperand *returned = nullptr;
    for (PutOp put : puts) {
      for (OpOperand &use : put->getUses())
        returned = use.getOwner() == results ? &use : returned;
      returned->set(PutOp::create(b, put.getType(), returned->get(), saveOverwritten(put),
                                  put.getPositions(), status, put.getOrdered(), /*in_place=*/true));
    }
  }
};

} // namespace
} // namespace kiln
