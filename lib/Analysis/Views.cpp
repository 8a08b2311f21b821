#include "kiln/Analysis/Views.h"

namespace kiln {

static Attribute argumentAttribute(Value value, StringRef name) {
  auto argument = dyn_cast<BlockArgument>(value);
  auto function = argument ? dyn_cast<func::FuncOp>(argument.getOwner()->getParentOp()) : nullptr;
  return function ? function.getArgAttr(argument.getArgNumber(), name) : nullptr;
}

bool isWeight(Value value) { return argumentAttribute(value, kWeightAttribute) != nullptr; }

std::optional<int64_t> lowestNibble(Value weight) {
  auto lowest = dyn_cast_if_present<IntegerAttr>(argumentAttribute(weight, kNibblesAttribute));
  return lowest ? std::optional(lowest.getValue().getSExtValue()) : std::nullopt;
}

bool hasSevenBits(Value weight) {
  return argumentAttribute(weight, kSevenBitsAttribute) != nullptr;
}

std::optional<unsigned> updatingResult(Value value) {
  auto number = dyn_cast_if_present<IntegerAttr>(argumentAttribute(value, kUpdatedAttribute));
  return number ? std::optional<unsigned>(number.getValue().getLimitedValue(~0U)) : std::nullopt;
}

bool isUnrestored(Value state) { return argumentAttribute(state, kUnrestoredAttribute) != nullptr; }

Value checkedFlag(cf::AssertOp check) {
  auto comparison = check.getArg().getDefiningOp<arith::CmpIOp>();
  if (!comparison || comparison.getPredicate() != arith::CmpIPredicate::eq ||
      !matchPattern(comparison.getRhs(), m_Zero()))
    return {};
  auto read = comparison.getLhs().getDefiningOp<tensor::ExtractOp>();
  return read && read.getIndices().empty() && read.getType().isInteger(32) ? read.getTensor()
                                                                           : Value();
}

/// With the constants and empty tensors that it needs.
static void moveToStart(Operation *op, Block *body) {
  op->moveBefore(body, body->begin());
  for (Value operand : op->getOperands())
    if (Operation *producer = operand.getDefiningOp())
      moveToStart(producer, body);
}

void lookUpInCopy(Value weight, Operation *copy,
                  function_ref<Shape(ImplicitLocOpBuilder &, const Shape &at)> place) {
  for (Operation *user : llvm::to_vector(weight.getUsers())) {
    auto read = dyn_cast<tensor::ExtractOp>(user);
    if (!read)
      continue;
    moveToStart(copy, weight.getParentBlock());
    ImplicitLocOpBuilder b(read.getLoc(), read);
    Shape at = llvm::map_to_vector<4>(read.getIndices(), [&](Value x) { return Size(b, x); });
    SmallVector<Value> operands{copy->getResult(0)};
    for (const Size &index : place(b, at))
      operands.push_back(index.materialize(b));
    read->setOperands(operands);
  }
}

bool continues(const Size &outer, const Size &inner, const Size &extent) {
  if (outer.is(0) || inner.is(0))
    return outer.is(0) && inner.is(0);
  Factors whole, parts;
  whole.multiply(outer);
  parts.multiply(inner);
  parts.multiply(extent);
  return whole.divide(parts) && whole.isOne();
}

Size positionOf(const Size &offset, ArrayRef<Size> strides, ArrayRef<Size> indices) {
  Size position = offset;
  for (auto [stride, index] : llvm::zip(strides, indices))
    position = position + index * stride;
  return position;
}

Shape contiguousStrides(ArrayRef<Size> shape) {
  Shape strides(shape.size(), 1);
  for (int64_t dim = std::ssize(shape) - 2; dim >= 0; --dim)
    strides[dim] = strides[dim + 1] * shape[dim + 1];
  return strides;
}

Loops joinLoops(Shape &extents, ArrayRef<int64_t> loops, ArrayRef<const Shape *> strides,
                ArrayRef<int64_t> pinned) {
  Loops left;
  for (int64_t inner : loops) {
    auto runsOn = [&](const Shape *each) {
      return continues((*each)[left.back()], (*each)[inner], extents[inner]);
    };
    if (extents[inner].is(1))
      continue;
    if (!left.empty() && !llvm::is_contained(pinned, left.back()) &&
        !llvm::is_contained(pinned, inner) && llvm::all_of(strides, runsOn))
      extents[inner] = std::exchange(extents[left.pop_back_val()], 1) * extents[inner];
    left.push_back(inner);
  }
  return left;
}

template <typename Vector>
static Vector dropDims(const Vector &all, const llvm::SmallBitVector &dropped) {
  Vector kept;
  for (auto [dim, element] : llvm::enumerate(all))
    if (!dropped[dim])
      kept.push_back(element);
  return kept;
}

Size Views::size(OpFoldResult mixed) {
  auto value = dyn_cast<Value>(mixed);
  if (!value)
    return *getConstantIntValue(mixed);
  if (auto dim = value.getDefiningOp<tensor::DimOp>(); dim && dim.getSource().getDefiningOp())
    if (auto index = dim.getConstantIndex())
      return size(dim.getSource(), *index);
  return {b, value};
}

Shape Views::sizes(ArrayRef<OpFoldResult> mixed) {
  return llvm::map_to_vector<4>(mixed, [&](OpFoldResult each) { return size(each); });
}

Size Views::size(Value tensor, int64_t dim) {
  auto type = cast<RankedTensorType>(tensor.getType());
  if (!type.isDynamicDim(dim))
    return type.getDimSize(dim);
  if (auto group = tensor.getDefiningOp<GroupOp>())
    return size(group.getYielded()[cast<OpResult>(tensor).getResultNumber()], dim);
  if (auto known = noted.find(tensor); known != noted.end())
    return known->second[dim];
  auto measured = [&] { return Size(b, tensor::DimOp::create(b, tensor, dim)); };
  if (!tensor.getDefiningOp())
    return measured();
  return TypeSwitch<Operation *, Size>(tensor.getDefiningOp())
      .Case([&](DestinationStyleOpInterface op) {
        return size(op.getTiedOpOperand(cast<OpResult>(tensor))->get(), dim);
      })
      .Case([&](tensor::EmptyOp op) { return size(op.getMixedSizes()[dim]); })
      .Case<tensor::CastOp, RowMajorOp>([&](auto op) { return size(op.getSource(), dim); })
      .Case([&](tensor::ExpandShapeOp op) { return size(op.getMixedOutputShape()[dim]); })
      .Case([&](tensor::CollapseShapeOp op) {
        Size total = 1;
        for (ReassociationIndices group = op.getReassociationIndices()[dim]; int64_t part : group)
          total = total * size(op.getSrc(), part);
        return total;
      })
      .Case([&](tensor::ExtractSliceOp op) {
        return size(dropDims(op.getMixedSizes(), op.getDroppedDims())[dim]);
      })
      .Case([&](tensor::ConcatOp op) {
        Size total = size(op.getInputs()[0], dim);
        for (Value input : op.getInputs().drop_front())
          total = dim == static_cast<int64_t>(op.getDim()) ? total + size(input, dim) : total;
        return total;
      })
      .Case([&](tensor::PadOp op) {
        return size(op.getSource(), dim) + size(op.getMixedLowPad()[dim]) +
               size(op.getMixedHighPad()[dim]);
      })
      .Default([&](Operation *) { return measured(); });
}

Shape Views::shape(Value tensor) {
  return llvm::map_to_vector<4>(llvm::seq(cast<RankedTensorType>(tensor.getType()).getRank()),
                                [&](int64_t dim) { return size(tensor, dim); });
}

std::optional<Shape> Views::loopExtents(linalg::LinalgOp op) {
  Shape extents;
  for (unsigned loop : llvm::seq(op.getNumLoops())) {
    std::optional<Size> extent;
    for (OpOperand &operand : op->getOpOperands()) {
      auto dim = op.getMatchingIndexingMap(&operand).getResultPosition(b.getAffineDimExpr(loop));
      if (dim && !(extent && extent->isStatic()))
        extent = size(operand.get(), *dim);
    }
    if (!extent)
      return std::nullopt;
    extents.push_back(*extent);
  }
  return extents;
}

/// Adds `scale * expression` to the view, whose strides are per loop.
static bool addLinear(AffineExpr expression, const Size &scale, View &view) {
  if (auto constant = dyn_cast<AffineConstantExpr>(expression)) {
    view.offset = view.offset + scale * constant.getValue();
    return true;
  }
  if (auto loop = dyn_cast<AffineDimExpr>(expression)) {
    view.strides[loop.getPosition()] = view.strides[loop.getPosition()] + scale;
    return true;
  }
  auto binary = dyn_cast<AffineBinaryOpExpr>(expression);
  if (binary && binary.getKind() == AffineExprKind::Add)
    return addLinear(binary.getLHS(), scale, view) && addLinear(binary.getRHS(), scale, view);
  auto factor = binary ? dyn_cast<AffineConstantExpr>(binary.getRHS()) : nullptr;
  return factor && binary.getKind() == AffineExprKind::Mul &&
         addLinear(binary.getLHS(), scale * factor.getValue(), view);
}

std::optional<View> Views::through(Value tensor, AffineMap map) {
  View view = of(tensor);
  Shape strides = std::exchange(view.strides, Shape(map.getNumDims(), 0));
  for (auto [expression, stride] : llvm::zip(map.getResults(), strides))
    if (!addLinear(expression, stride, view))
      return std::nullopt;
  // An image that the caller passes with its channels last.
  view.isReordered |= isa<BlockArgument>(tensor) && !isWeight(tensor) && map.getNumDims() >= 4 &&
                      map.isPermutation() && map.getDimPosition(0) == 0 &&
                      map.getDimPosition(map.getNumDims() - 1) == 1 && map.getDimPosition(1) == 2 &&
                      map.getDimPosition(2) == 3;
  return view;
}

std::optional<View> Views::ofProducer(Operation *op) {
  if (isCopy(op)) {
    auto maps = cast<linalg::LinalgOp>(op).getIndexingMapsArray();
    return through(op->getOperand(0), maps[0].compose(inversePermutation(maps[1])));
  }
  if (!isView(op))
    return std::nullopt;

  View view = of(op->getOperand(0));
  Shape strides = view.strides;
  if (auto slice = dyn_cast<tensor::ExtractSliceOp>(op)) {
    for (auto [stride, start, step] :
         llvm::zip(view.strides, slice.getMixedOffsets(), slice.getMixedStrides())) {
      view.offset = view.offset + stride * size(start);
      stride = stride * size(step);
    }
    view.strides = dropDims(view.strides, slice.getDroppedDims());
  } else if (auto expand = dyn_cast<tensor::ExpandShapeOp>(op)) {
    Shape sizes = shape(expand);
    view.strides.assign(sizes.size(), 0);
    for (auto [stride, group] : llvm::zip(strides, expand.getReassociationIndices()))
      for (Size step = stride; int64_t dim : llvm::reverse(group))
        view.strides[dim] = std::exchange(step, step * sizes[dim]);
  } else if (auto collapse = dyn_cast<tensor::CollapseShapeOp>(op)) {
    Shape sizes = shape(collapse.getSrc());
    view.strides.clear();
    for (ReassociationIndices group : collapse.getReassociationIndices()) {
      llvm::erase_if(group, [&](int64_t dim) { return sizes[dim].is(1); });
      for (auto [outer, inner] : llvm::zip(group, llvm::drop_begin(group, !group.empty())))
        if (!continues(strides[outer], strides[inner], sizes[inner]))
          return std::nullopt;
      view.strides.push_back(group.empty() ? 0 : strides[group.back()]);
    }
  }
  return view;
}

iree::Buffer Views::buffer(Value tensor) {
  return {tensor, cast<RankedTensorType>(tensor.getType()), shape(tensor)};
}

View Views::of(Value tensor) {
  if (Operation *producer = tensor.getDefiningOp()) {
    if (std::optional<View> view = ofProducer(producer)) {
      view->isReordered |= producer->hasAttr(kLayoutAttribute);
      return *view;
    }
  }
  iree::Buffer whole = buffer(tensor);
  return {whole, 0, contiguousStrides(whole.shape)};
}

LogicalResult requireTensors(func::FuncOp function) {
  WalkResult found = function.walk([](linalg::LinalgOp op) -> WalkResult {
    if (op.hasPureTensorSemantics())
      return success();
    return emitError(op.getLoc(), "cannot compile linalg on memrefs; use tensors");
  });
  return failure(found.wasInterrupted());
}

} // namespace kiln
