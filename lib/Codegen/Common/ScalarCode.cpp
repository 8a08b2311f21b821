#include "kiln/Codegen/Common/ScalarKernels.h"

namespace kiln {

static bool isOutside(Value value, Region &region) {
  return !region.isAncestor(value.getParentRegion());
}

std::optional<ScalarCode> ScalarCode::of(Views &views, Region &region) {
  ScalarCode code;
  code.region = &region;
  bool fits = true;
  visitUsedValuesDefinedAbove(region, region, [&](OpOperand *use) {
    Value value = use->get();
    if (!isa<ShapedType>(value.getType()))
      return;
    auto dim = dyn_cast<tensor::DimOp>(use->getOwner());
    fits &= dim ? dim.getConstantIndex().has_value() : isa<tensor::ExtractOp>(use->getOwner());
    if (fits && !code.tensors.contains(value))
      code.tensors[value] = {views.of(value), views.shape(value)};
  });
  return fits ? std::optional(code) : std::nullopt;
}

SmallVector<iree::Buffer> ScalarCode::buffers() const {
  return llvm::map_to_vector(tensors, [](const auto &entry) { return entry.second.first.buffer; });
}

bool ScalarCode::gathersAlong(int64_t loop) const {
  for (auto read : region->getOps<tensor::ExtractOp>())
    for (auto [index, stride] :
         llvm::zip(read.getIndices(), tensors.find(read.getTensor())->second.first.strides))
      if (auto own = index.getDefiningOp<linalg::IndexOp>(); own && stride.is(1))
        if (std::cmp_equal(own.getDim(), loop))
          return true;
  return false;
}

Value halfOf(ImplicitLocOpBuilder &b, Value whole, int64_t shift) {
  Value bits = arith::ShRUIOp::create(b, whole, arith::ConstantIntOp::create(b, shift, 64));
  return arith::TruncIOp::create(b, b.getI32Type(), bits);
}

Value readView(iree::KernelBody &b, const View &view, ArrayRef<Size> indices) {
  Size position = positionOf(b.import(view.offset), b.import(view.strides), indices);
  return b.load(b.memory(view.buffer.value), position, view.buffer.type.getElementType());
}

Value ScalarCode::lookup(iree::KernelBody &b, Value value, const IRMapping &values) const {
  return isOutside(value, *region) ? b.importNumber(value) : values.lookup(value);
}

void ScalarCode::copy(iree::KernelBody &b, Operation *op, IRMapping &values) const {
  if (auto dim = dyn_cast<tensor::DimOp>(op)) {
    const Shape &shape = tensors.find(dim.getSource())->second.second;
    return values.map(dim, b.import(shape[dim.getConstantIndex().value_or(0)]).materialize(b));
  }
  if (auto read = dyn_cast<tensor::ExtractOp>(op)) {
    Shape at;
    for (Value index : read.getIndices())
      at.emplace_back(b, lookup(b, index, values));
    return values.map(read, readView(b, tensors.find(read.getTensor())->second.first, at));
  }
  for (Value operand : op->getOperands())
    values.map(operand, lookup(b, operand, values));
  Operation *copied = b.insert(op->cloneWithoutRegions(values));
  OpBuilder::InsertionGuard guard(b);
  for (auto [from, to] : llvm::zip(op->getRegions(), copied->getRegions())) {
    for (Block &block : from) {
      b.createBlock(&to);
      for (BlockArgument argument : block.getArguments())
        values.map(argument, to.back().addArgument(argument.getType(), argument.getLoc()));
      for (Operation &nested : block)
        copy(b, &nested, values);
    }
  }
}

bool LoopNest::findLoops(Views &views) {
  AffineMap written = op.getIndexingMapsArray().back();
  std::optional<Shape> found = views.loopExtents(op);
  if (!found || op->getNumResults() != 1 ||
      !written.isProjectedPermutation(/*allowZeroInResults=*/true))
    return false;
  extents = *found;
  for (int64_t loop : llvm::seq(std::ssize(extents)))
    if (!written.isFunctionOfDim(loop))
      inner.push_back(loop);
  for (AffineExpr expression : written.getResults())
    if (auto loop = dyn_cast<AffineDimExpr>(expression))
      outer.push_back(loop.getPosition());
  return true;
}

bool LoopNest::findSources(const KernelContext &context) {
  for (OpOperand &operand : op->getOpOperands()) {
    Value value = operand.get();
    Source &source = sources.emplace_back();
    if (auto fill = value.getDefiningOp<linalg::FillOp>())
      source.number = fill.value();
    else if (!isa<ShapedType>(value.getType()))
      source.number = value;
    else if (!op.payloadUsesValueFromOperand(&operand) || value.getDefiningOp<tensor::EmptyOp>())
      source.number =
          arith::ConstantOp::create(context.b, context.b.getZeroAttr(getElementTypeOrSelf(value)));
    else if (!(source.view = context.views.through(value, op.getMatchingIndexingMap(&operand))))
      return false;
  }
  std::optional<ScalarCode> found = ScalarCode::of(context.views, op->getRegion(0));
  code = found.value_or(ScalarCode());
  return found.has_value();
}

std::optional<LoopNest> LoopNest::of(const KernelContext &context, linalg::LinalgOp op) {
  LoopNest nest;
  nest.op = op;
  if (!nest.findLoops(context.views) || !nest.findSources(context))
    return std::nullopt;
  nest.result = context.views.buffer(op.getDpsInits()[0]);
  std::optional<View> &start = nest.sources.back().view;
  if (start && nest.inner.empty() && updatingResult(nest.result.value))
    start->buffer.value = {};
  else
    nest.result.value = {};
  return nest;
}

Shape LoopNest::extentsOf(ArrayRef<int64_t> loops) const {
  return llvm::map_to_vector<4>(loops, [&](int64_t loop) { return extents[loop]; });
}

SmallVector<iree::Buffer> LoopNest::inputs() const {
  SmallVector<iree::Buffer> buffers = code.buffers();
  for (const Source &source : sources)
    if (source.view && source.view->buffer.value)
      buffers.push_back(source.view->buffer);
  return buffers;
}

Operation *LoopNest::combiner() const {
  Operation *last = inner.empty() ? nullptr : combinerOf(*op.getBlock());
  return last && arith::getNeutralElement(last) ? last : nullptr;
}

static Value read(iree::KernelBody &b, const LoopNest::Source &source, const Shape &at) {
  return source.view ? readView(b, *source.view, at) : b.importNumber(source.number);
}

Value LoopNest::initial(iree::KernelBody &b, const Shape &at) const {
  return read(b, sources.back(), at);
}

Value LoopNest::evaluate(iree::KernelBody &b, const Shape &at, Value total) const {
  IRMapping values;
  for (auto [argument, source] : llvm::zip(op.getBlock()->getArguments().drop_back(), sources))
    values.map(argument, read(b, source, at));
  values.map(op.getBlock()->getArguments().back(), total);
  for (Operation &nested : op.getBlock()->without_terminator()) {
    if (auto index = dyn_cast<linalg::IndexOp>(nested))
      values.map(index, at[index.getDim()].materialize(b));
    else
      code.copy(b, &nested, values);
  }
  return code.lookup(b, op.getBlock()->getTerminator()->getOperand(0), values);
}

} // namespace kiln
