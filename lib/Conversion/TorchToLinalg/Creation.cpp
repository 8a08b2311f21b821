#include "kiln/Conversion/TorchToLinalg/Builder.h"

namespace kiln::to_linalg {

static Lowered full(Builder &b, Shape shape, Scalar element) {
  for (const Size &size : shape)
    if (!b.requireAtLeast(size, 0, "a size is negative"))
      return refuse("a size is negative in {0}", describe(shape));
  return b.fill(shape, element.to(b.resultDtype()));
}

static Lowered arange(Builder &b, Scalar start, Scalar end, Scalar step) {
  if (!std::isfinite(start.asConstant().value_or(0)) ||
      !std::isfinite(end.asConstant().value_or(0)))
    return refuse("'start' and 'end' must be finite");
  // Eager counts in doubles, except for an int64 result.
  if (b.resultDtype().isInteger(64))
    for (Scalar *number : {&start, &end, &step})
      *number = number->to(b.resultDtype());
  if (step.asConstant() == 0.0)
    return refuse("'step' is zero");
  bool isWhole = !start.isFloat() && !end.isFloat() && !step.isFloat();
  Size count;
  if (!isWhole) {
    auto real = [&](Scalar x) { return x.to(b.getF64Type()); };
    count = ((real(end) - real(start)) / real(step)).apply<math::CeilOp>().toSize();
  } else if (step.asConstant() > 0.0) {
    count = ceilDiv(end.toSize() - start.toSize(), step.toSize());
  } else if (step.asConstant()) {
    count = ceilDiv(start.toSize() - end.toSize(), 0 - step.toSize());
  } else {
    count = 0 - (start.toSize() - end.toSize()) / step.toSize();
  }
  if (!b.requireAtLeast(count, 0, "arange's step leads away from its end"))
    return refuse("'step' leads away from 'end'");

  Type exact = isWhole || !torch::isFloat(b.resultDtype()) ? torch::int64Dtype(b.getContext())
                                                           : b.getF64Type();
  return b.generate({count}, b.resultDtype(), [&](const Indices &at) {
    return start.to(exact) + b.scalar(at[0]).to(exact) * step.to(exact);
  });
}

/// The bytes of a number run from its low end.
static Lowered reinterpret(Builder &b, Tensor input) {
  Type dtype = b.resultDtype();
  int64_t from = input.dtype().getIntOrFloatBitWidth(), to = dtype.getIntOrFloatBitWidth();
  if (from == to)
    return b.generate(input.shape(), dtype,
                      [&](const Indices &at) { return input[at].bitcast(dtype); });
  int64_t last = input.rank() - 1, narrow = std::min(from, to), parts = std::max(from, to) / narrow;
  if (last < 0 || narrow == 1 || !b.requireEqual(input.size(last) * from % to, 0))
    return refuse("the last dimension does not hold a whole number of the new elements");
  Type word = b.getIntegerType(parts * narrow, false);
  auto bitsAt = [&](const Indices &at, const Size &index) {
    return input.extract(at.with(last, index)).bitcast(b.getIntegerType(from, false)).to(word);
  };
  Indices shape = input.shape().with(last, input.size(last) * from / to);
  return b.generate(shape, dtype, [&](const Indices &at) {
    Scalar bits = b.constant(0, word);
    auto shift = [&](const Size &part) { return b.scalar(part * narrow).to(word); };
    if (from > to)
      bits = bitsAt(at, at[last] / parts).apply<arith::ShRUIOp>(shift(at[last] % parts));
    for (int64_t part = 0; from < to && part < parts; ++part)
      bits = bits | bitsAt(at, at[last] * parts + part).apply<arith::ShLIOp>(shift(part));
    return bits.to(b.getIntegerType(to, false)).bitcast(dtype);
  });
}

static Lowered literal(Builder &b, Operation *op) {
  ElementsAttr elements = cast<torch::LiteralOp>(op).getValue();
  ShapedType type = elements.getShapedType().clone(torch::signless(b.resultDtype()));
  if (auto dense = dyn_cast<DenseElementsAttr>(elements))
    elements = dense.bitcast(type.getElementType());
  else if (auto resource = dyn_cast<DenseResourceElementsAttr>(elements))
    elements = DenseResourceElementsAttr::get(type, resource.getRawHandle());
  else
    return refuse("only dense and dense_resource values are supported");
  return arith::ConstantOp::create(b, elements).getResult();
}

void addCreationRules(LinalgRules &rules) {
  rules.add("aten.full", full);
  rules.add("aten.arange.start_step", arange);
  rules.add("aten.view.dtype", reinterpret);
  rules.addRaw("vtensor.literal", literal);
}

} // namespace kiln::to_linalg
