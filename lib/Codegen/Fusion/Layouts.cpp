// A kernel stores its vector dimension last, and leaves a transpose that the next reads through.
// Padding, concatenation and scalar formulas keep that order, so that a convolutional network stays
// channels-last throughout.
#include "Planner.h"

namespace kiln {

/// An empty tensor whose dimension i is `order[i]` of `tensor`.
static Value emptyInOrder(const Planner &planner, Value tensor, ArrayRef<int64_t> order) {
  auto type = cast<RankedTensorType>(tensor.getType());
  Shape sizes = planner.views.shape(tensor);
  SmallVector<Value> dynamicSizes;
  for (int64_t dim : order)
    if (type.isDynamicDim(dim))
      dynamicSizes.push_back(sizes[dim].materialize(planner.b));
  return tensor::EmptyOp::create(planner.b, type.clone(applyPermutation(type.getShape(), order)),
                                 dynamicSizes);
}

static Operation *transpose(const Planner &planner, Value tensor, ArrayRef<int64_t> order) {
  return linalg::TransposeOp::create(planner.b, tensor, emptyInOrder(planner, tensor, order),
                                     order);
}

static Value inProgramOrder(const Planner &planner, Value stored, ArrayRef<int64_t> order) {
  Operation *back = transpose(planner, stored, invertPermutationVector(order));
  back->setAttr(kLayoutAttribute, planner.b.getUnitAttr());
  return back->getResult(0);
}

Value storeInOrder(const Planner &planner, Value tensor, ArrayRef<int64_t> order) {
  planner.b.setInsertionPointAfterValue(tensor);
  Operation *stored = transpose(planner, tensor, order);
  tensor.replaceAllUsesExcept(inProgramOrder(planner, stored->getResult(0), order), stored);
  return stored->getResult(0);
}

using Order = SmallVector<int64_t>;

static Order withLast(int64_t dim, int64_t rank) {
  Order order = llvm::to_vector(llvm::seq(rank));
  std::rotate(order.begin() + dim, order.begin() + dim + 1, order.end());
  return order;
}

/// The `order` of a tensor that inProgramOrder gave, or of a view of one that is read in the same
/// way. For any other it is empty.
static Order storedOrder(const Planner &planner, Value tensor) {
  auto back = tensor.getDefiningOp<linalg::TransposeOp>();
  if (back && back->hasAttr(kLayoutAttribute))
    return invertPermutationVector(back.getPermutation());
  View view = planner.views.of(tensor);
  Shape shape = planner.views.shape(tensor);
  bool hasChannelsLast = view.isReordered && shape.size() > 2 && view.strides[1].is(1) &&
                         !shape[1].is(1) && !product(ArrayRef(shape).drop_front(2)).is(1);
  return hasChannelsLast ? withLast(1, std::ssize(shape)) : Order();
}

/// `tensor` with its dimensions in `order`. That is a view, or the one copy that a reshape takes.
static Value storedValue(const Planner &planner, Value tensor, const Order &order) {
  auto back = tensor.getDefiningOp<linalg::TransposeOp>();
  if (back && invertPermutationVector(back.getPermutation()) == order)
    return back.getInput();
  auto collapse = tensor.getDefiningOp<tensor::CollapseShapeOp>();
  if (!collapse || planner.views.of(tensor).buffer.value != tensor)
    return transpose(planner, tensor, order)->getResult(0);
  Order inner;
  SmallVector<ReassociationIndices> joined;
  for (const ReassociationIndices &dims :
       applyPermutation(collapse.getReassociationIndices(), order)) {
    joined.push_back(
        llvm::to_vector<2>(llvm::seq(std::ssize(inner), std::ssize(inner) + std::ssize(dims))));
    llvm::append_range(inner, dims);
  }
  return tensor::CollapseShapeOp::create(
      planner.b, transpose(planner, collapse.getSrc(), inner)->getResult(0), joined);
}

/// Whether `use` is a convolution's of its image, perhaps by way of slices and groups of channels.
static bool isConvolved(OpOperand &use) {
  if (isa<tensor::ExtractSliceOp, tensor::ExpandShapeOp>(use.getOwner()))
    return llvm::all_of(use.getOwner()->getUses(), isConvolved);
  auto op = dyn_cast<linalg::GenericOp>(use.getOwner());
  return op && use.getOperandNumber() == 0 && op.getNumDpsInputs() > 1 &&
         op.getNumReductionLoops() > 1 && !op.getOperand(1).getDefiningOp<tensor::EmptyOp>() &&
         !op.getMatchingIndexingMap(&use).isProjectedPermutation(/*allowZeroInResults=*/true);
}

static Value padAsStored(const Planner &planner, tensor::PadOp pad) {
  Order order = storedOrder(planner, pad.getSource());
  ArrayRef<int64_t> shape = pad.getType().getShape();
  if (order.empty() && shape.size() > 2 && shape[1] >= kFewestChannelsLast &&
      llvm::all_of(pad->getUses(), isConvolved))
    order = withLast(1, std::ssize(shape));
  Value element = pad.getConstantPaddingValue();
  if (order.empty() || !element || pad.getRegion().isAncestor(element.getParentRegion()))
    return {};
  Type type = pad.getType().clone(applyPermutation(pad.getType().getShape(), order));
  Value stored =
      tensor::PadOp::create(planner.b, type, storedValue(planner, pad.getSource(), order),
                            applyPermutation(pad.getMixedLowPad(), order),
                            applyPermutation(pad.getMixedHighPad(), order), element);
  return inProgramOrder(planner, stored, order);
}

static Value concatAsStored(const Planner &planner, tensor::ConcatOp concat) {
  Order order;
  for (Value input : concat.getInputs())
    order = order.empty() ? storedOrder(planner, input) : order;
  if (order.empty())
    return {};
  Type type = concat.getType().clone(applyPermutation(concat.getType().getShape(), order));
  auto inputs = llvm::map_to_vector(concat.getInputs(),
                                    [&](Value x) { return storedValue(planner, x, order); });
  Value stored = tensor::ConcatOp::create(planner.b, type,
                                          invertPermutationVector(order)[concat.getDim()], inputs);
  return inProgramOrder(planner, stored, order);
}

static Value mapAsStored(const Planner &planner, linalg::GenericOp op) {
  SmallVector<AffineMap> maps = op.getIndexingMapsArray();
  if (!isElementwise(op) || !maps.back().isIdentity() ||
      llvm::any_of(op->getUsers(), llvm::IsaPred<func::ReturnOp>))
    return {};
  SmallVector<Value> alike;
  for (OpOperand *input : op.getDpsInputOperands())
    if (op.getMatchingIndexingMap(input).isMinorIdentityWithBroadcasting() &&
        op.getShape(input) == op.getShape(op.getDpsInitOperand(0)))
      alike.push_back(input->get());
  for (auto read : op.getBody()->getOps<tensor::ExtractOp>())
    alike.push_back(read.getTensor());
  for (Value input : alike) {
    Order order = storedOrder(planner, input);
    if (order.empty() || order.size() != op.getNumLoops())
      continue;
    Value empty = emptyInOrder(planner, op.getResult(0), order);
    auto stored = cast<linalg::GenericOp>(planner.b.clone(*op));
    maps.back() = AffineMap::getPermutationMap(order, op.getContext());
    stored.setIndexingMapsAttr(planner.b.getAffineMapArrayAttr(maps));
    stored.getOutputsMutable().assign(empty);
    stored.getResult(0).setType(empty.getType());
    return inProgramOrder(planner, stored.getResult(0), order);
  }
  return {};
}

void keepLayout(const Planner &planner, Operation *op) {
  Value replacement = TypeSwitch<Operation *, Value>(op)
                          .Case([&](tensor::PadOp op) { return padAsStored(planner, op); })
                          .Case([&](tensor::ConcatOp op) { return concatAsStored(planner, op); })
                          .Case([&](linalg::GenericOp op) { return mapAsStored(planner, op); })
                          .Default(Value());
  if (replacement)
    op->getResult(0).replaceAllUsesWith(replacement);
}

} // namespace kiln
