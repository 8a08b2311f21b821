// The ops on tensors that are not formulas, control flow, and checks.
#include "Translator.h"

#include "llvm/Support/SaveAndRestore.h"

namespace kiln::to_stablehlo {

void Translator::narrow(Array &x, Array &y) {
  auto source = [](const Array &factor) -> Value {
    Operation *op = factor.value.getDefiningOp();
    if (!op || op->getName().getStringRef() != "stablehlo.convert")
      return {};
    Type from = getElementTypeOrSelf(op->getOperand(0)), to = factor.element();
    bool widens = to.isInteger() ? from.isSignlessInteger(8) : from.isF16() || from.isBF16();
    return widens ? op->getOperand(0) : Value();
  };
  Value first = source(x), second = source(y);
  if (first && second && getElementTypeOrSelf(first) == getElementTypeOrSelf(second))
    std::tie(x.value, y.value) = std::pair(first, second);
}

Array Translator::combining(StringRef name, const Array &terms, const Shape &shape,
                            const Array &start, ArrayRef<NamedAttribute> attributes,
                            function_ref<Array(const Array &, const Array &)> combine) {
  Type element = terms.element();
  Operation *made = iree::createOp(
      *this, ("stablehlo." + name).str(), {natural(terms), natural(start)},
      RankedTensorType::get(staticShape(shape), element), attributes, /*hasBody=*/true);
  llvm::SaveAndRestore inside(isCombining, true);
  addScalarRegion(*this, made->getRegion(0), {element, element}, [&](ValueRange two) {
    return natural(combine(wrap(two[0], {}), wrap(two[1], {})));
  });
  return wrap(made->getResult(0), shape);
}

Array Translator::inserted(tensor::InsertSliceOp op) {
  Array source = arrayOf(op.getSource());
  Shape offsets = sizesOf(op.getMixedOffsets()), steps = sizesOf(op.getMixedStrides());
  Shape shape = views.shape(op.getDest()), after, gaps;
  for (auto [size, own, first, step] : llvm::zip(shape, source.shape, offsets, steps)) {
    gaps.push_back(step - 1);
    after.push_back(size - first - own - max(own - 1, 0) * gaps.back());
  }
  // XLA makes such padding before a convolution a part of it.
  if (auto fill = op.getDest().getDefiningOp<linalg::FillOp>();
      fill && ShapedType::isStaticShape(staticShape(offsets)))
    return spread(source, offsets, after, gaps, arrayOf(fill.value()));
  Array target = arrayOf(op.getDest());
  if (!product(steps).is(1)) {
    Array isInside = broadcast(splat(getBoolAttr(true), source.rank()), source.shape);
    return map("select",
               {spread(isInside, offsets, after, gaps, splat(getBoolAttr(false), 0)),
                spread(source, offsets, after, gaps, splat(getZeroAttr(source.element()), 0)),
                target});
  }
  SmallVector<Value> operands{stored(target, target.order), stored(source, target.order)};
  for (const Size &first : inOrder(offsets, target.order))
    operands.push_back(natural(size(first, 0)));
  return whole::Translator::op("dynamic_update_slice", target.element(), target.shape, target.order,
                               operands);
}

Array Translator::sorted(SortOp op) {
  Array keys = withSign(arrayOf(op->getOperand(0)), /*isSigned=*/false);
  SmallVector<Value> operands{natural(keys),
                              natural(broadcast(iota(keys.shape[1]).moved(1, 2), keys.shape))};
  Operation *made = iree::createOp(
      *this, "stablehlo.sort", operands, ValueRange(operands).getTypes(),
      {{"dimension", getI64IntegerAttr(1)}, {"is_stable", getBoolAttr(true)}}, /*hasBody=*/true);
  addScalarRegion(
      *this, made->getRegion(0), {keys.element(), keys.element(), getI64Type(), getI64Type()},
      [&](ValueRange two) { return natural(compare("LT", wrap(two[0], {}), wrap(two[1], {}))); });
  return stridedSlice(wrap(made->getResult(1), keys.shape), {0, 0}, views.shape(op.getInit()),
                      {1, 1});
}

/// A window that reaches back to the start, which XLA knows for a scan.
Array Translator::scanned(ScanOp op) {
  Array input = arrayOf(op.getInput());
  int64_t length = input.shape[1].staticValue();
  auto padding = DenseIntElementsAttr::get(RankedTensorType::get({3, 2}, getI64Type()),
                                           ArrayRef<int64_t>{0, 0, length - 1, 0, 0, 0});
  return combining(
      "reduce_window", input, input.shape, like(input, op.getMultiplies()).moved({-1, -1, -1}, 0),
      {{"window_dimensions", getDenseI64ArrayAttr({1, length, 1})}, {"padding", padding}},
      [&](const Array &x, const Array &y) {
        return op.getMultiplies() ? multiplied(x, y) : added(x, y);
      });
}

Array Translator::otherOp(Operation *op) {
  if (auto insertion = dyn_cast<tensor::InsertSliceOp>(op);
      insertion && insertion.getSourceType().getRank() == insertion.getType().getRank())
    return inserted(insertion);
  if (auto sort = dyn_cast<SortOp>(op))
    return sorted(sort);
  if (auto scan = dyn_cast<ScanOp>(op); scan && !scan.getInput().getType().isDynamicDim(1))
    return scanned(scan);
  if (op->getName().getDialectNamespace() != kDialect || op->getNumResults() != 1) {
    refuseOp(op);
    return size(0, 0);
  }
  auto operands = llvm::map_to_vector<3>(op->getOperands(), [&](Value x) { return arrayOf(x); });
  if (op->getName().stripDialect() == "convolution" && operands.size() == 2)
    narrow(operands[0], operands[1]);
  auto values = llvm::map_to_vector(operands, [&](const Array &x) { return natural(x); });
  Operation *copy = clone(*op);
  copy->setOperands(values);
  return wrap(copy->getResult(0), shapeOf(*this, op->getResult(0)));
}

// The regions see what is outside them. The status goes through them as one more value.
void Translator::controlFlow(Operation *op) {
  bool isLoop = isa<scf::WhileOp>(op);
  auto typeOf = [&](Type type) -> Type {
    auto tensor = dyn_cast<RankedTensorType>(type);
    return RankedTensorType::get(tensor ? tensor.getShape() : ArrayRef<int64_t>(), storageOf(type));
  };
  SmallVector<Type> types = llvm::map_to_vector(op->getResultTypes(), typeOf);
  if (status.value)
    types.push_back(status.value.getType());
  auto carried = [&](ValueRange originals) {
    auto values = llvm::map_to_vector(originals, [&](Value x) { return result(x); });
    if (status.value)
      values.push_back(natural(status));
    // Both ways into a place must know the same of its sizes.
    for (auto [value, type] : llvm::zip(values, types))
      if (value.getType() != type)
        value = iree::createOp(*this, "stablehlo.convert", value, type)->getResult(0);
    return values;
  };
  auto take = [&](ValueRange originals, ValueRange values) {
    for (auto [original, value] : llvm::zip(originals, values))
      bind(original, value);
    if (status.value)
      status = wrap(values.back(), {});
  };

  OperationState state(
      getLoc(), isLoop ? "stablehlo.while" : "stablehlo.if",
      isLoop ? carried(op->getOperands()) : SmallVector<Value>{result(op->getOperand(0))}, types);
  for (Region &region : op->getRegions()) {
    if (region.empty())
      return refuseOp(op);
    InsertionGuard guard(*this);
    auto outside = std::pair(arrays, status);
    Block *block = createBlock(state.addRegion());
    if (isLoop) {
      block->addArguments(types, SmallVector<Location>(types.size(), getLoc()));
      take(region.getArguments(), block->getArguments());
    }
    for (Operation &inner : region.front().without_terminator())
      translate(&inner);
    Operation *last = region.front().getTerminator();
    iree::createOp(*this, "stablehlo.return",
                   isa<scf::ConditionOp>(last) ? SmallVector<Value>{result(last->getOperand(0))}
                                               : carried(last->getOperands()));
    std::tie(arrays, status) = outside;
  }
  take(op->getResults(), OpBuilder::create(state)->getResults());
}

void Translator::check(cf::AssertOp original) {
  messages.push_back(original.getMsg());
  Array stays = map("or", {arrayOf(original.getArg()), compare("NE", status, like(status, 0))});
  status = map("select", {stays, status, like(status, static_cast<double>(messages.size()))});
}

} // namespace kiln::to_stablehlo
