// Arrays, and the reshapes and transposes that they put off.
#include "kiln/Conversion/WholeTensors/Translator.h"

namespace kiln::whole {

Ints naturalOrder(int64_t rank) { return llvm::to_vector(llvm::seq(rank)); }

Shape inOrder(const Shape &shape, ArrayRef<int64_t> order) {
  return llvm::map_to_vector<4>(order, [&](int64_t dim) { return shape[dim]; });
}

/// The dimensions of `order` that have more than one element.
Ints significant(const Shape &shape, ArrayRef<int64_t> order) {
  return llvm::filter_to_vector(order, [&](int64_t dim) { return !shape[dim].is(1); });
}

bool areSame(const Shape &lhs, const Shape &rhs) {
  return llvm::equal(lhs, rhs,
                     [](const Size &left, const Size &right) { return left.sameAs(right); });
}

Array Array::moved(ArrayRef<int64_t> targets, int64_t newRank) const {
  Array result{value, held, Shape(newRank, 1), {}};
  for (int64_t dim : order) {
    if (targets[dim] >= 0) {
      result.shape[targets[dim]] = shape[dim];
      result.order.push_back(targets[dim]);
    }
  }
  for (int64_t dim : llvm::seq(newRank))
    if (!llvm::is_contained(result.order, dim))
      result.order.insert(llvm::find_if(result.order, [&](int64_t other) { return other > dim; }),
                          dim);
  return result;
}

void Translator::refuse(const Twine &reason) {
  if (refusal.empty())
    refusal = reason.str();
}

Array Translator::op(StringRef name, Type element, const Shape &shape, ArrayRef<int64_t> order,
                     ValueRange operands, ArrayRef<NamedAttribute> attributes) {
  Shape held = inOrder(shape, order);
  Type type = RankedTensorType::get(staticShape(held), element);
  Operation *created = OpBuilder::create(getLoc(), getStringAttr(title.lower() + "." + name),
                                         operands, type, attributes);
  return {created->getResult(0), held, shape, Ints(order)};
}

Value Translator::stored(const Array &x, ArrayRef<int64_t> order) {
  Ints from = significant(x.shape, x.order), to = significant(x.shape, order);
  if (from == to)
    return reshapedFrom(x.value, x.held, inOrder(x.shape, order));
  // Dimensions of size 1 stay, to save reshapes, unless they push the rank past the limit.
  if (x.rank() <= highestRank && std::ssize(order) == x.rank())
    std::tie(from, to) = std::pair(x.order, Ints(order));
  Ints dims;
  for (int64_t dim : to)
    dims.push_back(llvm::find(from, dim) - from.begin());
  Array result = op("transpose", x.element(), x.shape, to,
                    reshapedFrom(x.value, x.held, inOrder(x.shape, from)), permutation(dims));
  return reshapedFrom(result.value, result.held, inOrder(x.shape, order));
}

Array Translator::splat(TypedAttr element, int64_t rank) {
  return constant(DenseElementsAttr::get(RankedTensorType::get(Ints(rank, 1), element.getType()),
                                         Attribute(element)));
}

Array Translator::like(const Array &x, double number) {
  Type element = x.element();
  return splat(element.isInteger()
                   ? TypedAttr(getIntegerAttr(element, static_cast<int64_t>(number)))
                   : getFloatAttr(element, number),
               x.rank());
}

Array Translator::size(const Size &size, int64_t rank) {
  return size.isStatic()
             ? splat(getIntegerAttr(storageOf(getIndexType()), size.staticValue()), rank)
             : arrayOf(size.dynamicValue()).moved({}, rank);
}

std::pair<Shape, Ints> Translator::layoutOf(ArrayRef<Array> operands) {
  // The largest operand keeps its order, and the others follow it.
  const Array *lead = llvm::max_element(operands, [](const Array &lhs, const Array &rhs) {
    return significant(lhs.shape, lhs.order).size() < significant(rhs.shape, rhs.order).size();
  });
  Shape shape = lead->shape;
  for (const Array &operand : operands)
    for (auto [size, own] : llvm::zip(shape, operand.shape))
      if (size.is(1) || (own.isStatic() && !own.is(1)))
        size = own;
  return {shape, lead->order};
}

std::pair<Shape, SmallVector<Value>> Translator::joined(ArrayRef<Array> pieces, int64_t dim) {
  const Array &lead = pieces.front();
  Shape shape = lead.shape;
  shape[dim] = 0;
  SmallVector<Value> values;
  for (const Array &piece : pieces) {
    shape[dim] = shape[dim] + piece.shape[dim];
    values.push_back(stored(piece, lead.order));
  }
  return {shape, values};
}

Array Translator::reshape(const Array &x, const Shape &shape) {
  Ints from = significant(x.shape, naturalOrder(x.rank())),
       to = significant(shape, naturalOrder(std::ssize(shape)));
  if (areSame(inOrder(x.shape, from), inOrder(shape, to))) {
    Ints targets(x.rank(), -1);
    for (auto [dim, target] : llvm::zip(from, to))
      targets[dim] = target;
    return x.moved(targets, std::ssize(shape));
  }
  if (significant(x.shape, x.order) == from)
    return {x.value, x.held, shape, naturalOrder(std::ssize(shape))};
  return {natural(x), x.shape, shape, naturalOrder(std::ssize(shape))};
}

Array Translator::grouped(const Array &x, ArrayRef<Ints> groups) {
  Ints order;
  Shape sizes;
  for (const Ints &group : groups) {
    llvm::append_range(order, group);
    sizes.push_back(product(inOrder(x.shape, group)));
  }
  if (significant(x.shape, x.order) == significant(x.shape, order))
    return {x.value, x.held, sizes, naturalOrder(std::ssize(sizes))};
  return {stored(x, order), inOrder(x.shape, order), sizes, naturalOrder(std::ssize(sizes))};
}

Array Translator::ungrouped(const Array &x, ArrayRef<Ints> groups, const Shape &sizes) {
  Ints dims;
  for (const Ints &group : groups)
    llvm::append_range(dims, group);
  Shape shape = inOrder(sizes, dims);
  return Array{x.value, x.held, shape, naturalOrder(std::ssize(shape))}.moved(dims,
                                                                              std::ssize(sizes));
}

} // namespace kiln::whole
