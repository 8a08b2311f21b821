// StableHLO's ops that move elements. Most have one form for static sizes, and one for dynamic.
#include "Translator.h"

namespace kiln::to_stablehlo {

static bool isStatic(ArrayRef<Size> sizes) { return ShapedType::isStaticShape(staticShape(sizes)); }

std::string listed(ArrayRef<int64_t> numbers) {
  return llvm::formatv("[{0}]", llvm::make_range(numbers.begin(), numbers.end()));
}

NamedAttribute fullPrecision(Builder &b) {
  Attribute highest = iree::opaque(b, kDialect, "precision HIGHEST");
  return {"precision_config", b.getArrayAttr({highest, highest})};
}

void addScalarRegion(ImplicitLocOpBuilder &b, Region &region, TypeRange elements,
                     function_ref<Value(ValueRange)> body) {
  OpBuilder::InsertionGuard guard(b);
  Block *block = &region.front();
  b.setInsertionPointToStart(block);
  for (Type element : elements)
    block->addArgument(RankedTensorType::get({}, element), b.getLoc());
  iree::createOp(b, "stablehlo.return", body(block->getArguments()));
}

Type Translator::storageOf(Type type) {
  Type element = getElementTypeOrSelf(type);
  return element.isIndex() ? getI64Type() : element;
}

Array Translator::constant(ElementsAttr elements) {
  // StableHLO's serialiser takes no resources.
  if (DenseElementsAttr dense = torch::denseValues(elements))
    elements = dense;
  auto [known, isNew] = constants.try_emplace(elements);
  if (!isNew)
    return known->second;
  InsertionGuard guard(*this);
  setInsertionPointToStart(entry);
  ArrayRef<int64_t> sizes = elements.getShapedType().getShape();
  return known->second =
             op("constant", elements.getElementType(), Shape(sizes.begin(), sizes.end()),
                naturalOrder(std::ssize(sizes)), {}, {{"value", elements}});
}

/// Whether it takes more than integer arithmetic on the sizes of tensors.
static bool isBeyondSizes(Value number, DenseSet<Value> &seen) {
  Operation *op = number.getDefiningOp();
  if (!seen.insert(number).second || isa_and_nonnull<tensor::DimOp, arith::ConstantOp>(op))
    return false;
  return !op || isa<FloatType>(number.getType()) || !op->hasTrait<OpTrait::Elementwise>() ||
         llvm::any_of(op->getOperands(), [&](Value x) { return isBeyondSizes(x, seen); });
}

Value Translator::sizesValue(ArrayRef<Size> sizes) {
  if (isStatic(sizes))
    return constant(getI64TensorAttr(staticShape(sizes))).value;
  DenseSet<Value> seen;
  if (llvm::any_of(sizes, [&](const Size &x) {
        return !x.isStatic() && isBeyondSizes(x.dynamicValue(), seen);
      }))
    refuse("a size depends on data or on floats, and XLA computes sizes only from other sizes");
  return natural(
      concat(llvm::map_to_vector<4>(sizes, [&](const Size &x) { return size(x, 1); }), 0));
}

Array Translator::sizeOf(tensor::DimOp dim) {
  Array source = arrayOf(dim.getSource());
  if (!refusal.empty())
    return size(1, 0);
  Size own(*this, dim), known = source.shape[*dim.getConstantIndex()];
  if (known.dynamicValue() != dim && !known.sameAs(own))
    return size(known, 0);
  auto axis = llvm::find_if(source.held, [&](const Size &x) { return x.sameAs(own); }) -
              source.held.begin();
  return map("convert",
             op("get_dimension_size", getI32Type(), {}, {}, source.value,
                {{"dimension", getI64IntegerAttr(axis)}}),
             getI64Type());
}

Array Translator::iota(const Size &size) {
  NamedAttribute along("iota_dimension", getI64IntegerAttr(0));
  return size.isStatic() ? op("iota", getI64Type(), {size}, 0, {}, along)
                         : op("dynamic_iota", getI64Type(), {size}, 0, sizesValue(size), along);
}

NamedAttribute Translator::permutation(ArrayRef<int64_t> dims) {
  return {"permutation", getDenseI64ArrayAttr(dims)};
}

Value Translator::reshaped(Value value, const Shape &shape) {
  Type element = getElementTypeOrSelf(value);
  Ints order = naturalOrder(std::ssize(shape));
  Operation *producer = value.getDefiningOp();
  if (auto elements = producer ? producer->getAttrOfType<SplatElementsAttr>("value") : nullptr;
      elements && isStatic(shape))
    return constant(elements.reshape(elements.getType().clone(staticShape(shape)))).value;
  return (isStatic(shape)
              ? op("reshape", element, shape, order, value)
              : op("dynamic_reshape", element, shape, order, {value, sizesValue(shape)}))
      .value;
}

Value Translator::expanded(const Array &x, const Shape &shape, ArrayRef<int64_t> order) {
  if (significant(x.shape, order) == significant(shape, order))
    return stored(x, order);
  Ints own = significant(x.shape, order);
  auto place = [&](int64_t dim) -> int64_t { return llvm::find(order, dim) - order.begin(); };
  NamedAttribute dims("broadcast_dimensions",
                      getDenseI64ArrayAttr(llvm::map_to_vector(own, place)));
  Value source = stored(x, own);
  return (isStatic(shape) ? op("broadcast_in_dim", x.element(), shape, order, source, dims)
                          : op("dynamic_broadcast_in_dim", x.element(), shape, order,
                               {source, sizesValue(inOrder(shape, order))}, dims))
      .value;
}

Array Translator::broadcast(const Array &x, const Shape &shape) {
  Shape result = x.shape;
  for (auto [own, size] : llvm::zip(result, shape))
    own = own.is(1) ? size : own;
  if (whole::areSame(result, x.shape))
    return x;
  Ints order = significant(x.shape, x.order).size() < 2 ? naturalOrder(x.rank()) : x.order;
  return {expanded(x, result, order), inOrder(result, order), result, order};
}

Array Translator::map(StringRef name, ArrayRef<Array> operands, Type element,
                      ArrayRef<NamedAttribute> attributes) {
  auto [shape, all] = layoutOf(operands);
  // Where the first large operand has dimensions of size 1, so has the result, which saves
  // reshapes.
  Ints order =
      llvm::any_of(operands,
                   [&](const Array &x) { return whole::areSame(x.held, inOrder(shape, all)); })
          ? all
          : significant(shape, all);
  auto values =
      llvm::map_to_vector(operands, [&](const Array &x) { return expanded(x, shape, order); });
  Array result =
      op(name, element ? element : operands.back().element(), shape, order, values, attributes);
  result.order = all;
  return result;
}

Array Translator::stridedSlice(Array x, const Shape &offsets, const Shape &shape,
                               const Shape &steps) {
  if (whole::areSame(x.shape, shape))
    return x;
  Shape ends;
  for (auto [first, count, step] : llvm::zip(offsets, shape, steps))
    ends.push_back(first + (step.is(1) ? count : max((count - 1) * step + 1, 0)));
  SmallVector<Value> operands{stored(x, x.order)};
  auto list = [&](const Shape &sizes) {
    return getDenseI64ArrayAttr(staticShape(inOrder(sizes, x.order)));
  };
  if (isStatic(ends) && isStatic(offsets) && isStatic(steps))
    return op("slice", x.element(), shape, x.order, operands,
              {{"start_indices", list(offsets)},
               {"limit_indices", list(ends)},
               {"strides", list(steps)}});
  // Only this form may start where the data says.
  if (isStatic(shape) && product(steps).is(1)) {
    for (const Size &first : inOrder(offsets, x.order))
      operands.push_back(natural(size(first, 0)));
    return op("dynamic_slice", x.element(), shape, x.order, operands,
              {{"slice_sizes", list(shape)}});
  }
  for (const Shape &sizes : {offsets, ends, steps})
    operands.push_back(sizesValue(inOrder(sizes, x.order)));
  return op("real_dynamic_slice", x.element(), shape, x.order, operands);
}

Array Translator::spread(const Array &x, const Shape &before, const Shape &after, const Shape &gaps,
                         const Array &element) {
  Shape shape;
  for (auto [size, first, last, gap] : llvm::zip(x.shape, before, after, gaps))
    shape.push_back(size + first + last + max(size - 1, 0) * gap);
  SmallVector<Value> operands{stored(x, x.order), natural(element)};
  auto list = [&](const Shape &sizes) {
    return getDenseI64ArrayAttr(staticShape(inOrder(sizes, x.order)));
  };
  if (isStatic(before) && isStatic(after) && isStatic(gaps))
    return op("pad", x.element(), shape, x.order, operands,
              {{"edge_padding_low", list(before)},
               {"edge_padding_high", list(after)},
               {"interior_padding", list(gaps)}});
  for (const Shape &amounts : {before, after, gaps})
    operands.push_back(sizesValue(inOrder(amounts, x.order)));
  return op("dynamic_pad", x.element(), shape, x.order, operands);
}

Array Translator::concat(ArrayRef<Array> pieces, int64_t dim) {
  const Array &lead = pieces.front();
  if (pieces.size() == 1)
    return lead;
  auto [shape, values] = joined(pieces, dim);
  return op("concatenate", lead.element(), shape, lead.order, values,
            {{"dimension", getI64IntegerAttr(invertPermutationVector(lead.order)[dim])}});
}

} // namespace kiln::to_stablehlo
