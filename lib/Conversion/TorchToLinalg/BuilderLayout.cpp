// The builder's reshapes, slices and padding.
#include "kiln/Analysis/Views.h"
#include "kiln/Conversion/TorchToLinalg/Window.h"

namespace kiln::to_linalg {

namespace {

/// Runs of dimensions of two shapes that hold equally many elements.
struct Regrouping {
  SmallVector<ReassociationIndices> from, to;
};

} // namespace

/// Finds the finest runs that the sizes prove equal. At worst there is one.
static Regrouping regroup(const Indices &from, const Indices &to) {
  auto productOf = [](const Indices &shape, int64_t begin, int64_t end) {
    Factors factors;
    for (const Size &size : shape.slice(begin, end))
      factors.multiply(size);
    return factors;
  };
  auto range = [](int64_t begin, int64_t end) { return llvm::to_vector<2>(llvm::seq(begin, end)); };

  Regrouping runs;
  int64_t fromRank = std::ssize(from), toRank = std::ssize(to), fromBegin = 0, toBegin = 0;
  for (int64_t fromEnd = 1; fromEnd < fromRank; ++fromEnd) {
    for (int64_t toEnd = toBegin + 1; toEnd < toRank; ++toEnd) {
      Factors head = productOf(from, fromBegin, fromEnd), tail = productOf(from, fromEnd, fromRank);
      if ((head.divide(productOf(to, toBegin, toEnd)) && head.isOne()) ||
          (tail.divide(productOf(to, toEnd, toRank)) && tail.isOne())) {
        runs.from.push_back(range(std::exchange(fromBegin, fromEnd), fromEnd));
        runs.to.push_back(range(std::exchange(toBegin, toEnd), toEnd));
        break;
      }
    }
  }
  runs.from.push_back(range(fromBegin, fromRank));
  runs.to.push_back(range(toBegin, toRank));
  return runs;
}

Tensor Builder::reshape(const Tensor &input, const Indices &shape) {
  if (input.isEmpty() || llvm::is_contained(staticShape(shape), 0))
    return empty(shape, input.dtype());
  Type element = torch::signless(input.dtype());
  auto typeOf = [&](ArrayRef<int64_t> sizes) { return RankedTensorType::get(sizes, element); };
  auto castTo = [&](Value value, Type type) { return createOrFold<tensor::CastOp>(type, value); };

  if (input.rank() == 0 || shape.empty()) {
    Value result = castTo(input, typeOf(Ints(input.rank(), 1)));
    Type ones = typeOf(Ints(shape.size(), 1));
    SmallVector<ReassociationIndices> none;
    if (input.rank() > 0)
      result = tensor::CollapseShapeOp::create(*this, ones, result, none);
    if (!shape.empty())
      result = tensor::ExpandShapeOp::create(*this, ones, result, none);
    return wrap(result, input.dtype(), shape);
  }

  Regrouping runs = regroup(input.shape(), shape);
  Value result = input;
  if (std::ssize(runs.from) < input.rank())
    result = tensor::CollapseShapeOp::create(*this, result, runs.from);
  if (runs.to.size() < shape.size()) {
    RankedTensorType expanded = typeOf(staticShape(shape));
    result = castTo(result, tensor::CollapseShapeOp::inferCollapsedType(expanded, runs.to));
    result =
        tensor::ExpandShapeOp::create(*this, expanded, result, runs.to, mixedSizes(*this, shape));
  }
  return wrap(result, input.dtype(), shape);
}

Tensor Builder::transpose(const Tensor &input, ArrayRef<int64_t> order) {
  if (isIdentityPermutation(order))
    return input;
  Tensor result =
      empty(Shape(applyPermutation(ArrayRef<Size>(input.shape()), order)), input.dtype());
  if (result.isEmpty())
    return result;
  return wrap(linalg::TransposeOp::create(*this, input, result, order)->getResult(0), input.dtype(),
              result.shape());
}

Tensor Builder::concat(ArrayRef<Tensor> inputs, int64_t dim) {
  Indices shape = inputs[0].shape().with(dim, 0);
  SmallVector<Value> pieces;
  for (const Tensor &input : inputs) {
    shape[dim] = shape[dim] + input.size(dim);
    if (!input.isEmpty())
      pieces.push_back(input);
  }
  if (pieces.empty())
    return empty(shape, inputs[0].dtype());
  return wrap(createOrFold<tensor::ConcatOp>(dim, pieces), inputs[0].dtype(), shape);
}

Tensor Builder::slice(const Tensor &input, const Indices &offsets, const Indices &shape,
                      const Indices &steps) {
  if (input.isEmpty() || llvm::is_contained(staticShape(shape), 0))
    return empty(shape, input.dtype());
  return wrap(createOrFold<tensor::ExtractSliceOp>(Value(input), mixedSizes(*this, offsets),
                                                   mixedSizes(*this, shape),
                                                   mixedSizes(*this, steps)),
              input.dtype(), shape);
}

Tensor Builder::insertSlice(const Tensor &source, const Tensor &target, const Indices &offsets,
                            const Indices &steps) {
  if (source.isEmpty())
    return target;
  if (llvm::equal(source.shape(), target.shape(), std::mem_fn(&Size::sameAs)))
    return source;
  auto spans = [&](int64_t dim) {
    return offsets[dim].is(0) && steps[dim].is(1) && source.size(dim).sameAs(target.size(dim));
  };
  // Every position reads the source, so one that may be empty needs an element to be read.
  Tensor readable = source;
  for (int64_t dim : llvm::seq(target.rank()))
    if (checksValues && !spans(dim) && !source.size(dim).isStatic())
      readable =
          concat({readable, fill(readable.shape().with(dim, 1), constant(0, source.dtype()))}, dim);
  // IREE gets tensor.insert_slice wrong where it has strides, or where the source is part of the
  // target.
  return generate(target.shape(), target.dtype(), [&](const Indices &at) {
    Indices from = at;
    Scalar isInside = constant(1, getI1Type());
    for (int64_t dim : llvm::seq(target.rank())) {
      if (spans(dim))
        continue;
      from[dim] = min(max(at[dim] - offsets[dim], 0) / steps[dim], source.size(dim) - 1);
      isInside = isInside & equal(scalar(from[dim] * steps[dim] + offsets[dim]), scalar(at[dim]));
      if (!source.size(dim).isStatic()) {
        isInside = isInside & (scalar(source.size(dim)) > 0);
        from[dim] = max(from[dim], 0);
      }
    }
    return isInside.select(readable.extract(from), target[at]);
  });
}

Tensor Builder::put(const Tensor &target, const Tensor &values, int64_t ordered,
                    function_ref<Indices(const Indices &at)> place) {
  if (target.isEmpty() || values.isEmpty())
    return target;
  Shape strides = contiguousStrides(target.shape());
  Tensor positions = generate(values.shape(), torch::int64Dtype(context), [&](const Indices &at) {
    return scalar(positionOf(0, strides, place(at)));
  });
  return wrap(PutOp::create(*this, Value(target).getType(), target, convert(values, target.dtype()),
                            positions, /*condition=*/Value(), ordered, /*in_place=*/false),
              target.dtype(), target.shape());
}

Tensor Builder::pad(const Tensor &input, const Indices &before, const Indices &after,
                    Scalar element) {
  Indices shape, offsets, kept, low, high;
  for (auto [size, first, last] : llvm::zip(input.shape(), before, after)) {
    shape.push_back(size + first + last);
    offsets.push_back(min(max(0 - first, 0), size));
    kept.push_back(max(size - offsets.back() + min(last, 0), 0));
    low.push_back(min(max(first, 0), shape.back()));
    high.push_back(shape.back() - low.back() - kept.back());
  }
  auto isZero = [](const Size &size) { return size.is(0); };
  auto isGrowth = [](const Size &size) { return size.staticValue() >= 0; };
  Tensor source = input;
  if (llvm::all_of(before + after, isGrowth))
    std::tie(low, high) = std::tie(before, after);
  else
    source = slice(input, offsets, kept, Indices(input.rank(), 1));

  if (source.isEmpty())
    return fill(shape, element);
  if (llvm::all_of(low + high, isZero))
    return source;
  return wrap(tensor::PadOp::create(*this, Type(), source, mixedSizes(*this, low),
                                    mixedSizes(*this, high), element),
              input.dtype(), shape);
}

std::pair<Tensor, Ints> Builder::padForWindow(const Tensor &input, const Window &window,
                                              const Indices &before, const Indices &shape,
                                              Scalar element) {
  Ints own;
  Indices low(input.rank(), 0), high = low;
  for (int64_t dim = 2; dim < input.rank(); ++dim) {
    Size reach = (shape[dim] - 1) * window.stride[dim - 2] + window.span(dim - 2);
    Size after = reach - before[dim] - input.size(dim);
    for (auto [amount, apart] : {std::pair(before[dim], &low[dim]), std::pair(after, &high[dim])}) {
      bool isOwn = amount.staticValue() >= 0;
      own.push_back(isOwn ? amount.staticValue() : 0);
      *apart = isOwn ? 0 : amount;
    }
  }
  return {pad(input, low, high, element), own};
}

} // namespace kiln::to_linalg
