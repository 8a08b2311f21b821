// Gives each op outside the fusion plan's groups a kernel of scalar code.
//
// IREE's own code generators fail on many valid ops, and get some wrong in silence. So none is
// used.
#include "kiln/Codegen/Common/ScalarKernels.h"
#include "kiln/Passes.h"

namespace kiln {
#define GEN_PASS_DEF_EMITUNGROUPED
#include "kiln/Passes.h.inc"

static Value emitConcat(const KernelContext &context, tensor::ConcatOp concat) {
  iree::Buffer result{{}, concat.getType(), context.views.shape(concat)};
  Shape offsets(concat.getRank(), 0);
  for (Value input : concat.getInputs()) {
    result.value = emitInsert(context, input, result, offsets);
    Size &offset = offsets[concat.getDim()];
    offset = offset + context.views.shape(input)[concat.getDim()];
  }
  return result.value;
}

/// The result of an earlier op that holds the elements of `copy` in the same order, or null.
static Value alreadyStored(Views &views, Value copy) {
  View view = views.of(copy);
  Shape shape = views.shape(copy);
  Operation *producer = view.buffer.value.getDefiningOp();
  bool isSame = producer && iree::isDispatch(producer) && !iree::updatedTensor(producer) &&
                view.buffer.type == copy.getType() && view.offset.is(0) &&
                llvm::equal(view.buffer.shape, shape, areEqual);
  for (auto [size, own, dense] : llvm::zip(shape, view.strides, contiguousStrides(shape)))
    isSame &= size.is(1) || areEqual(own, dense);
  return isSame ? view.buffer.value : Value();
}

static Value emitLinalg(const KernelContext &context, linalg::LinalgOp op) {
  if (isCopy(op) && !updatingResult(op.getDpsInits()[0])) {
    Value copy = op->getResult(0), done = alreadyStored(context.views, copy);
    iree::Buffer result = context.views.buffer(copy);
    result.value = {};
    if (!done && context.target().isCpu())
      done = emitTransposingOnCpu(context, context.views.of(copy), result.shape, result);
    if (done)
      return done;
  }
  std::optional<LoopNest> nest = LoopNest::of(context, op);
  if (!nest)
    return {};
  Value result = context.target().isCpu() ? emitLoops(context, *nest) : emitThreads(context, *nest);
  if (result)
    noteOperations(result, product(nest->extents) * floatOperations(*op.getBlock()));
  return result;
}

/// IREE puts a kernel that works in place after the others that read the tensor. It is not trusted
/// to do so across waits for the host, or where they read it under another name.
static void copyUnsafeTargets(const KernelContext &context, Block &body) {
  auto flags = llvm::map_to_vector(body.getOps<cf::AssertOp>(), checkedFlag);
  bool waits = llvm::any_of(body, [&](Operation &op) {
    auto read = dyn_cast<tensor::ExtractOp>(op);
    return read ? !llvm::is_contained(flags, read.getTensor()) : isa<RegionBranchOpInterface>(op);
  });
  for (Operation &op : body) {
    Value target = iree::updatedTensor(&op);
    if (!target || !updatingResult(iree::beforeUpdates(target)))
      continue;
    auto comesFirst = [&](Operation *user) {
      return isa<tensor::DimOp>(user) || (iree::isDispatch(user) && user->isBeforeInBlock(&op));
    };
    if (!waits && llvm::count_if(target.getUsers(), std::not_fn(comesFirst)) == 1)
      continue;
    // The whole series of updates then works on the copy, since none would be undone in the state.
    Operation *first = &op;
    for (; target.getDefiningOp(); target = iree::updatedTensor(first))
      first = target.getDefiningOp();
    context.b.setInsertionPoint(first);
    iree::updatedOperand(first)->set(emitCopy(context, target).value);
  }
}

namespace {

struct EmitUngrouped : impl::EmitUngroupedBase<EmitUngrouped> {
  using Base::Base;
  Values puts;

  Value kernelsFor(const KernelContext &context, Operation *op) {
    Views &views = context.views;
    return TypeSwitch<Operation *, Value>(op)
        .Case([&](linalg::FillOp op) {
          // IREE would let all ops that start from a kernel without inputs update the same memory.
          bool startsSum = llvm::any_of(op->getUsers(), llvm::IsaPred<linalg::LinalgOp>);
          return startsSum ? Value() : emitLinalg(context, op);
        })
        .Case([&](linalg::LinalgOp op) { return emitLinalg(context, op); })
        .Case([&](scf::ForOp op) { return emitUpdateLoop(context, op); })
        .Case([&](PutOp op) { return puts.emplace_back(emitPut(context, op)); })
        .Case([&](tensor::ConcatOp op) { return emitConcat(context, op); })
        .Case([&](tensor::PadOp op) { return emitPad(context, op); })
        .Case([&](tensor::ExtractSliceOp op) { return emitCopy(context, op).value; })
        .Case([&](tensor::InsertSliceOp op) {
          return op.getSourceType().getRank() != op.getType().getRank()
                     ? Value()
                     : emitInsert(context, op.getSource(), emitCopy(context, op.getDest()),
                                  views.sizes(op.getMixedOffsets()),
                                  views.sizes(op.getMixedStrides()));
        })
        .Default(Value());
  }

  /// From the last op, so that views which all their users read through are dead when reached.
  void rewrite(const KernelContext &context, Block &block) {
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(llvm::reverse(block)))) {
      if (isOpTriviallyDead(op)) {
        op->erase();
        continue;
      }
      context.b.setLoc(op->getLoc());
      context.b.setInsertionPoint(op);
      if (Value replacement = kernelsFor(context, op)) {
        op->getResult(0).replaceAllUsesWith(replacement);
        op->erase();
      } else if (isa<scf::SCFDialect>(op->getDialect())) {
        for (Region &region : op->getRegions())
          for (Block &nested : region)
            rewrite(context, nested);
      }
    }
  }

  void runOnOperation() override {
    auto forward = getOperation().lookupSymbol<func::FuncOp>(entry);
    if (!forward || !forward.getBody().hasOneBlock()) {
      getOperation().emitError("expected a function @") << entry << " of one block";
      return signalPassFailure();
    }
    if (failed(requireTensors(forward)))
      return signalPassFailure();
    iree::Kernels kernels(getOperation());
    ImplicitLocOpBuilder b(forward.getLoc(), &getContext());
    Views views(b);
    rewrite({b, views, kernels}, forward.front());
    copyUnsafeTargets({b, views, kernels}, forward.front());
    for (Value put : std::exchange(puts, {}))
      if (put.getParentBlock() == &forward.front())
        awaitReaders({b, views, kernels}, put.getDefiningOp());
  }
};

} // namespace
} // namespace kiln
