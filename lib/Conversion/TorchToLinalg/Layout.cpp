// Ops that move elements without computing: views, slices, concatenation and padding.
#include "kiln/Conversion/TorchToLinalg/Builder.h"

namespace kiln::to_linalg {

static Lowered staticInfoCast(Builder &, Tensor input) { return input; }

static Factors factorsOf(const Shape &shape) {
  Factors factors;
  for (const Size &size : shape)
    if (!size.is(-1))
      factors.multiply(size);
  return factors;
}

static Lowered view(Builder &b, Tensor input, Shape shape) {
  Ints requested = staticShape(shape);
  Factors missing = factorsOf(input.shape());
  bool divides = missing.divide(factorsOf(shape));
  if (llvm::count(requested, -1) == 1) {
    Size others = factorsOf(shape).product();
    if (!b.requireAtLeast(others, 1, "a view infers a size beside a size of 0"))
      return refuse("the size given as -1 is ambiguous");
    shape[llvm::find(requested, -1) - requested.begin()] =
        divides ? missing.product() : product(input.shape()) / others;
  } else {
    divides = divides && missing.isOne();
  }
  if (llvm::any_of(shape,
                   [](const Size &size) { return size.isStatic() && size.staticValue() < 0; }) ||
      (!divides && !b.requireEqual(product(input.shape()), product(shape))))
    return refuse("shape {0} cannot be viewed as {1}", describe(input.shape()), describe(shape));
  return b.reshape(input, shape);
}

static Lowered permute(Builder &b, Tensor input, Ints order) {
  for (int64_t &dim : order)
    dim = normalizeDim(dim, input.rank()).value_or(input.rank());
  if (std::ssize(order) != input.rank() || !isPermutationVector(order))
    return refuse("'dims' is not a permutation of the {0} dimensions", input.rank());
  return b.transpose(input, order);
}

static Lowered expand(Builder &b, Tensor input, Shape shape) {
  int64_t added = std::ssize(shape) - input.rank();
  bool fits = added >= 0, stretches = false;
  for (auto [size, own] : llvm::zip(llvm::reverse(shape), llvm::reverse(input.shape()))) {
    if (own.is(1) && !size.is(1) && !size.is(-1)) {
      stretches = true;
    } else if (size.is(-1) || b.requireEqual(size, own)) {
      size = own;
    } else {
      fits = false;
    }
  }
  for (const Size &size : shape)
    fits = fits && b.requireAtLeast(size, 0, "a size is negative");
  if (!fits)
    return refuse("shape {0} cannot be expanded to {1}", describe(input.shape()), describe(shape));
  if (!stretches && added == 0)
    return input;
  return b.generate(shape, input.dtype(), [&](const Indices &at) { return input.broadcast(at); });
}

namespace {

/// The part of a tensor that Python's slice(start, end, step) selects along `dim`.
struct Slice {
  Slice(const Tensor &input, Dim dim, std::optional<Size> start, std::optional<Size> end,
        Size step) {
    Size size = input.size(dim);
    auto clamped = [&](const Size &index) {
      return index.staticValue() >= 0 ? min(index, size)
                                      : min(index.ifNegative(max(index + size, 0)), size);
    };
    Size first = clamped(start.value_or(0)), last = end ? clamped(*end) : size;
    offsets = Indices(input.rank(), 0).with(dim, first);
    shape = input.shape().with(dim, ceilDiv(max(last - first, 0), step));
    steps = Indices(input.rank(), 1).with(dim, shape[dim].is(1) ? 1 : step);
  }
  Indices offsets, shape, steps;
};

} // namespace

static bool requirePositiveStep(Builder &b, const Size &step) {
  return b.requireAtLeast(step, 1, "a slice's step must be positive");
}

static Lowered slice(Builder &b, Tensor input, Dim dim, std::optional<Size> start,
                     std::optional<Size> end, Size step) {
  if (!requirePositiveStep(b, step))
    return refuse("'step' must be positive");
  Slice part(input, dim, start, end, step);
  return b.slice(input, part.offsets, part.shape, part.steps);
}

static bool requireSameShape(Builder &b, const Indices &lhs, const Indices &rhs) {
  return lhs.size() == rhs.size() &&
         llvm::all_of_zip(lhs, rhs, [&](const Size &left, const Size &right) {
           return b.requireEqual(left, right);
         });
}

static Lowered sliceScatter(Builder &b, Tensor input, Tensor source, Dim dim,
                            std::optional<Size> start, std::optional<Size> end, Size step) {
  if (!requirePositiveStep(b, step))
    return refuse("'step' must be positive");
  Slice part(input, dim, start, end, step);
  if (!requireSameShape(b, part.shape, source.shape()))
    return refuse("'src' has shape {0}, but the slice has {1}", describe(source.shape()),
                  describe(part.shape));
  if (b.isMarked(kWholeAttribute))
    return b.put(input, source, /*ordered=*/0, [&](const Indices &at) {
      return at.with(dim, part.offsets[dim] + at[dim] * step);
    });
  return b.insertSlice(b.convert(source, input.dtype()), input, part.offsets, part.steps);
}

static Lowered cat(Builder &b, SmallVector<Tensor, 4> inputs, int64_t requestedDim) {
  // PyTorch skips empty vectors, whatever the rank of the rest.
  llvm::erase_if(inputs, [](const Tensor &x) { return x.rank() == 1 && x.isEmpty(); });
  if (inputs.empty())
    return b.empty({0}, b.resultDtype());
  auto dim = normalizeDim(requestedDim, inputs[0].rank());
  if (!dim)
    return refuse("'dim' is out of range: {0} for tensors of rank {1}", requestedDim,
                  inputs[0].rank());

  for (Tensor &input : inputs) {
    if (input.rank() != inputs[0].rank() ||
        !requireSameShape(b, input.shape().with(*dim, 0), inputs[0].shape().with(*dim, 0)))
      return refuse("shapes {0} and {1} differ outside dimension {2}", describe(inputs[0].shape()),
                    describe(input.shape()), *dim);
    input = b.convert(input, b.resultDtype());
  }
  return b.concat(inputs, *dim);
}

static Lowered constantPad(Builder &b, Tensor input, Shape amounts, Scalar element) {
  if (amounts.size() % 2 != 0 || std::ssize(amounts) > 2 * input.rank())
    return refuse("'pad' needs two amounts for each of at most {0} dimensions", input.rank());
  Indices before(input.rank(), 0), after(input.rank(), 0);
  for (int64_t pair = 0; 2 * pair < std::ssize(amounts); ++pair) {
    int64_t dim = input.rank() - 1 - pair;
    before[dim] = amounts[2 * pair];
    after[dim] = amounts[2 * pair + 1];
    if (!b.requireAtLeast(input.size(dim) + before[dim] + after[dim], 0,
                          "padding cuts off too much"))
      return refuse("'pad' cuts off more than dimension {0} holds", dim);
  }
  return b.pad(input, before, after, element.to(input.dtype()));
}

static Lowered flip(Builder &b, Tensor input, Dims dims) {
  if (dims.wasEmptyList)
    return input;
  return b.generate(input.shape(), input.dtype(), [&](Indices at) {
    for (int64_t dim : dims)
      at[dim] = input.size(dim) - 1 - at[dim];
    return input[at];
  });
}

static Lowered diagonal(Builder &b, Tensor input, int64_t offset, Dim rows, Dim columns) {
  if (rows == columns)
    return refuse("'dim1' and 'dim2' are the same");
  Size down = std::max<int64_t>(-offset, 0), right = std::max<int64_t>(offset, 0);
  Ints others;
  Indices shape;
  for (int64_t dim : llvm::seq(input.rank())) {
    if (dim != rows && dim != columns) {
      others.push_back(dim);
      shape.push_back(input.size(dim));
    }
  }
  shape.push_back(max(min(input.size(rows) - down, input.size(columns) - right), 0));
  return b.generate(shape, input.dtype(), [&](const Indices &at) {
    Indices source = Indices(input.rank(), at.back() + down).with(columns, at.back() + right);
    for (auto [dim, index] : llvm::zip(others, at))
      source[dim] = index;
    return input.extract(source);
  });
}

static Lowered unfold(Builder &b, Tensor input, Dim dim, Size length, Size step) {
  Size room = input.size(dim) - length;
  if (!requirePositiveStep(b, step) ||
      !b.requireAtLeast(min(room, length), 0, "unfold's size does not fit the dimension"))
    return refuse("'step' must be positive, and 'size' must fit the dimension");
  return b.generate(
      input.shape().with(dim, room / step + 1) + length, input.dtype(), [&](const Indices &at) {
        return input.extract(at.slice(0, input.rank()).with(dim, at[dim] * step + at.back()));
      });
}

void addLayoutRules(LinalgRules &rules) {
  rules.add("tensor_static_info_cast", staticInfoCast);
  rules.add("aten.view", view);
  rules.add("aten.permute", permute);
  rules.add("aten.expand", expand);
  rules.add("aten.slice.Tensor", slice);
  rules.add("aten.slice_scatter", sliceScatter);
  rules.add("aten.cat", cat);
  rules.add("aten.constant_pad_nd", constantPad);
  rules.add("aten.flip", flip);
  rules.add("aten.diagonal", diagonal);
  rules.add("aten.unfold", unfold);
}

} // namespace kiln::to_linalg
