// The kernel of a kiln.put. It also computes the values and positions, if they are formulas.
#include "kiln/Codegen/Common/ScalarKernels.h"

namespace kiln {

namespace {

/// An operand's elements, from memory or from the op that computes them.
class Elements {
public:
  Elements(const KernelContext &context, Value tensor, bool mayCompute)
      : view(context.views.of(tensor)) {
    auto op = tensor.getDefiningOp<linalg::GenericOp>();
    if (mayCompute && isElementwise(op) && !isCopy(op))
      nest = LoopNest::of(context, op);
    // The kernel's buffers must do for both operands.
    if (nest && 2 * nest->inputs().size() + 2 > context.target().maxTensors())
      nest.reset();
  }

  SmallVector<iree::Buffer> buffers() const {
    return nest ? nest->inputs() : SmallVector<iree::Buffer>{view.buffer};
  }

  Value operator()(iree::KernelBody &b, const Shape &index) const {
    if (!nest)
      return readView(b, view, index);
    Shape at(nest->extents.size(), 0);
    for (auto [loop, own] : llvm::zip(nest->outer, index))
      at[loop] = own;
    return nest->evaluate(b, at, nest->initial(b, at));
  }

private:
  View view;
  std::optional<LoopNest> nest;
};

} // namespace

/// A copy of the formula for the positions, with its strides and offsets as the kernel's arguments.
static Value withArguments(ImplicitLocOpBuilder &b, Value positions) {
  auto op = positions.getDefiningOp<linalg::GenericOp>();
  if (!isElementwise(op))
    return positions;
  IRMapping numbers;
  visitUsedValuesDefinedAbove(op.getRegion(), [&](OpOperand *use) {
    if (use->get().getType().isIndex() && isa<arith::AddIOp, arith::MulIOp>(use->getOwner()))
      numbers.map(use->get(), asArgument(b, {b, use->get()}).dynamicValue());
  });
  return b.clone(*op, numbers)->getResult(0);
}

Value emitPut(const KernelContext &context, PutOp put) {
  Views &views = context.views;
  // The values that undo a put were read from the target, which has changed since.
  Value condition = put.getCondition();
  Elements values(context, put.getValues(), !condition),
      positions(context, withArguments(context.b, put.getPositions()), true);
  SmallVector<iree::Buffer> inputs = values.buffers();
  llvm::append_range(inputs, positions.buffers());
  if (condition)
    inputs.push_back(views.buffer(condition));

  // Each work item goes through all of the ordered dimensions, and on a CPU through the last one.
  Shape shape = views.shape(put.getValues());
  auto first = static_cast<int64_t>(put.getOrdered());
  int64_t end = std::max(first, std::ssize(shape) - context.target().isCpu());
  Shape spread(shape.begin() + first, shape.begin() + end);
  Size cost = product(ArrayRef(shape).take_front(first)) * product(ArrayRef(shape).drop_front(end));
  auto emit = [&](iree::KernelBody &b, const Shape &place) {
    OpBuilder::InsertionGuard guard(b);
    if (condition) {
      Value status = b.load(b.memory(condition), 0, b.getI32Type());
      b.enterIfBelow(0, {b, arith::IndexCastUIOp::create(b, b.getIndexType(), status)});
    }
    Shape at;
    for (int64_t dim : llvm::seq(std::ssize(shape)))
      at.push_back(dim >= first && dim < end
                       ? place[dim - first]
                       : Size(b, b.enterLoop(0, b.import(shape[dim])).getInductionVar()));
    Size position(b, arith::IndexCastOp::create(b, b.getIndexType(), positions(b, at)));
    b.store(values(b, at), b.memory({}), position);
  };
  Value target = put.getTarget();
  return dispatchEach(context, "put", spread, inputs,
                      put.getInPlace() ? views.buffer(target) : emitCopy(context, target), emit,
                      cost);
}

/// Whether `op` needs a result of `earlier`.
static bool dependsOn(Operation *op, Operation *earlier) {
  SetVector<Operation *> needed(llvm::from_range, ArrayRef(op));
  for (size_t next = 0; next < needed.size() && !needed.contains(earlier); ++next)
    for (Value operand : needed[next]->getOperands())
      if (Operation *producer = operand.getDefiningOp();
          producer && !producer->isBeforeInBlock(earlier))
        needed.insert(producer);
  return needed.contains(earlier);
}

void awaitReaders(const KernelContext &context, Operation *put) {
  OpOperand &target = *iree::updatedOperand(put);
  context.b.setInsertionPoint(put);
  SmallVector<iree::Buffer> results;
  for (Operation *reader : readersOf(target.get()))
    if (iree::isDispatch(reader) && reader->isBeforeInBlock(put) && !dependsOn(put, reader))
      results.push_back(context.views.buffer(reader->getResult(0)));
  for (ArrayRef<iree::Buffer> left = results; !left.empty();) {
    auto some = left.take_front(context.target().maxTensors() - 1);
    target.set(context.dispatch("await", 1, some, context.views.buffer(target.get()),
                                [](iree::KernelBody &) {})[0]);
    left = left.drop_front(some.size());
  }
}

} // namespace kiln
