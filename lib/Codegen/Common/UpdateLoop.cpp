#include "kiln/Codegen/Common/UpdateNest.h"

namespace kiln {

static std::optional<UpdateNest> matchUpdates(scf::ForOp outermost) {
  UpdateNest nest;
  Value carried = outermost.getInitArgs()[0];
  Operation *last = outermost;
  while (auto loop = dyn_cast_if_present<scf::ForOp>(last)) {
    if (loop.getNumResults() != 1 || loop.getInitArgs()[0] != carried ||
        !loop.getInductionVar().getType().isIndex() || !isZeroInteger(loop.getLowerBound()) ||
        !isOneInteger(loop.getStep()) || !outermost.isDefinedOutsideOfLoop(loop.getUpperBound()) ||
        (!nest.loops.empty() && !llvm::hasNItems(nest.body(), 2)))
      return std::nullopt;
    nest.loops.push_back(loop);
    carried = loop.getRegionIterArg(0);
    last = loop.getYieldedValues()[0].getDefiningOp();
    if (last != nest.body().getTerminator()->getPrevNode())
      return std::nullopt;
  }
  // One write, at the very end, leaves no reader of an older value.
  nest.write = dyn_cast_if_present<tensor::InsertOp>(last);
  if (!nest.write || nest.write.getDest() != carried)
    return std::nullopt;
  for (Operation &op : nest.body().without_terminator())
    if (op.getNumRegions() > 0 ||
        (&op != last && llvm::any_of(op.getResultTypes(), llvm::IsaPred<ShapedType>)) ||
        (&op != last && !isa<tensor::ExtractOp>(op) &&
         llvm::any_of(op.getOperandTypes(), llvm::IsaPred<ShapedType>)))
      return std::nullopt;
  return nest;
}

void UpdateNest::mapStep(iree::KernelBody &b, ArrayRef<scf::ForOp> some, const Shape &extents,
                         const Size &flat, IRMapping &values) const {
  for (auto [loop, index] : llvm::zip(some, b.unflatten(flat, b.import(extents))))
    values.map(scf::ForOp(loop).getInductionVar(), index.materialize(b));
}

Size UpdateNest::copyStep(iree::KernelBody &b, const ScalarCode &code, const Shape &shape,
                          IRMapping &values, function_ref<Value(const Size &, Type)> old) {
  Shape strides = contiguousStrides(b.import(shape));
  auto position = [&](ValueRange indices) {
    auto own = [&](Value index) { return Size(b, code.lookup(b, index, values)); };
    return positionOf(0, strides, llvm::map_to_vector(indices, own));
  };
  for (Operation &op : body().without_terminator()) {
    auto read = dyn_cast<tensor::ExtractOp>(op);
    if (read && read.getTensor() == write.getDest())
      values.map(read, old(position(read.getIndices()), read.getType()));
    else if (&op != write)
      code.copy(b, &op, values);
  }
  return position(write.getIndices());
}

/// What the kernel may update. Where a while loop fills a tensor bit by bit, as a scan does, that
/// is copied once, before the first step.
static iree::Buffer ownTarget(const KernelContext &context, scf::ForOp loop) {
  Value target = loop.getInitArgs()[0];
  auto carried = dyn_cast<BlockArgument>(beforeReshapes(target));
  auto steps = dyn_cast<scf::WhileOp>(loop->getParentOp());
  if (!carried || !steps || carried.getOwner() != steps.getAfterBody())
    return emitCopy(context, target);
  auto passed = dyn_cast<BlockArgument>(steps.getConditionOp().getArgs()[carried.getArgNumber()]);
  if (!passed || passed.getOwner() != steps.getBeforeBody() ||
      beforeReshapes(steps.getYieldedValues()[passed.getArgNumber()]) != loop.getResult(0))
    return emitCopy(context, target);
  iree::Buffer own = context.views.buffer(target);
  OpBuilder::InsertionGuard guard(context.b);
  context.b.setInsertionPoint(steps);
  OpOperand &first = steps.getInitsMutable()[passed.getArgNumber()];
  first.set(emitCopy(context, first.get()).value);
  return own;
}

Value emitUpdateLoop(const KernelContext &context, scf::ForOp loop) {
  auto [b, views, kernels] = context;
  std::optional<UpdateNest> nest = loop.getNumResults() == 1 ? matchUpdates(loop) : std::nullopt;
  std::optional<ScalarCode> code = nest ? ScalarCode::of(views, loop.getRegion()) : std::nullopt;
  if (!nest || !code)
    return {};
  iree::Buffer target = ownTarget(context, loop);
  if (Value result = context.target().isCpu() ? emitUpdatesOnCpu(context, *nest, *code, target)
                                              : emitScatter(context, *nest, *code, target)) {
    views.noteShape(result, target.shape);
    return result;
  }
  // The loops that make up the work items, and then those that each item steps through.
  std::array<SmallVector<scf::ForOp>, 2> loops;
  std::array<Shape, 2> extents;
  for (scf::ForOp each : nest->loops) {
    size_t kind = nest->isParallel(each) ? 0 : 1;
    loops[kind].push_back(each);
    extents[kind].push_back(views.size(each.getUpperBound()));
  }

  auto run = [&](Value tensor, const Size &first, const Size &end) {
    auto emit = [&](iree::KernelBody &body) {
      scf::ForOp steps = body.enterLoop(body.import(first), body.import(end));
      IRMapping values;
      nest->mapStep(body, loops[0], extents[0], body.item, values);
      nest->mapStep(body, loops[1], extents[1], {body, steps.getInductionVar()}, values);
      Size position =
          nest->copyStep(body, *code, target.shape, values, [&](const Size &at, Type type) {
            return body.load(body.memory({}), at, type);
          });
      body.store(code->lookup(body, nest->write.getScalar(), values), body.memory({}), position);
    };
    return context.dispatch("update", product(extents[0]), code->buffers(),
                            iree::Buffer{tensor, target.type, target.shape}, emit)[0];
  };

  Size steps = product(extents[1]);
  Value result;
  if (steps.isStatic() && steps.staticValue() <= kMostThreadSteps) {
    result = run(target.value, 0, steps);
  } else {
    auto parts = scf::ForOp::create(b, Size(0).materialize(b), steps.materialize(b),
                                    Size(kMostThreadSteps).materialize(b), target.value);
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToStart(parts.getBody());
    Size first(b, parts.getInductionVar());
    Size end = min(first + kMostThreadSteps, steps);
    scf::YieldOp::create(b, run(parts.getRegionIterArg(0), first, end));
    result = parts.getResult(0);
  }
  views.noteShape(result, target.shape);
  return result;
}

} // namespace kiln
