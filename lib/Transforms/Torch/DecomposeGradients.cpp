// The backward ops of convolution and pooling, in terms of convolution and scatter.
#include "kiln/Analysis/Ops.h"
#include "kiln/Transforms/Torch/TorchBuilder.h"

namespace kiln::decompose {

namespace {

struct Convolution {
  Ints stride, padding, dilation;
  bool transposed;
  Ints outputPadding;
  int64_t groups;

  /// The conversion works out the sizes of the plane.
  Tensor operator()(Tensor input, Tensor filter) const {
    Ints shape(input.rank(), ShapedType::kDynamic);
    shape[0] = input.shape()[0];
    return input.builder().tensor("aten.convolution", shape, input.dtype(),
                                  {input, filter, std::nullopt, stride, padding, dilation,
                                   transposed, outputPadding, groups});
  }
};

} // namespace

static Sizes lastSizes(Tensor tensor, int64_t count) {
  return Sizes(ArrayRef(tensor.sizes()).take_back(count));
}

/// A convolution in which the batch is the channels, and stride and dilation change places.
static Tensor weightGradient(Builder &b, Tensor image, Tensor filters, const Sizes &window,
                             const Convolution &forward) {
  // Rows that no window reached would give further taps.
  Sizes reached;
  Ints skipped;
  for (auto [dim, taps] : llvm::enumerate(window)) {
    auto last = [&](Value count, int64_t step) {
      return b.integer("aten.mul.int", b.integer("aten.sub.int", count, 1), step);
    };
    Value windows = filters.size(static_cast<int64_t>(dim) + 2);
    Value end = b.integer("aten.add.int", last(windows, forward.stride[dim]),
                          last(taps, forward.dilation[dim]));
    reached.push_back(b.integer("aten.add.int", end, 1));
    skipped.push_back(-forward.padding[dim]);
  }
  image = image.fitted(reached, skipped);
  Sizes sizes = image.sizes(), grouped = sizes;
  grouped[1] = b.integer("aten.floordiv.int", sizes[1], forward.groups);
  grouped.insert(grouped.begin() + 1, b.value(forward.groups));
  sizes[1] = b.integer("aten.mul.int", sizes[0], forward.groups);
  sizes[0] = grouped[2];
  Convolution swapped{forward.dilation, {0}, forward.stride, false, {0}, forward.groups};
  return swapped(image.view(grouped).transpose(0, 2).view(sizes), filters.transpose(0, 1))
      .transpose(0, 1);
}

static Lowered convolutionBackward(Builder &b, Tensor grad, Tensor input, Tensor weight, Value,
                                   Ints stride, Ints padding, Ints dilation, bool transposed, Value,
                                   int64_t groups) {
  int64_t rank = input.rank() - 2;
  if (rank < 1 || grad.rank() != input.rank() || weight.rank() != input.rank() || groups < 1 ||
      !expandToRank(stride, rank, 1) || !expandToRank(padding, rank, 0) ||
      !expandToRank(dilation, rank, 1))
    return refuse("its tensors, window or groups do not fit one convolution");
  Convolution forward{stride, padding, dilation, transposed, Ints(rank, 0), groups};
  Lowered gradients = {Value(), Value(), Value()};
  if (b.isResultUsed(0)) {
    // The largest output padding covers every input; what lies beyond is cropped.
    Convolution opposite = forward;
    opposite.transposed = !transposed;
    for (auto [extra, step] : llvm::zip(opposite.outputPadding, stride))
      extra = transposed ? 0 : step - 1;
    gradients.values[0] = opposite(grad, weight).fitted(lastSizes(input, rank));
  }
  if (b.isResultUsed(1))
    gradients.values[1] = weightGradient(b, transposed ? grad : input, transposed ? input : grad,
                                         lastSizes(weight, rank), forward)
                              .fitted(lastSizes(weight, rank));
  if (b.isResultUsed(2)) {
    Ints others = llvm::to_vector(llvm::seq(grad.rank()));
    others.erase(others.begin() + 1);
    gradients.values[2] = grad.sum(others).squeeze(others);
  }
  return gradients;
}

template <int rank>
static Lowered gatheredAtMaxima(Builder &b, Tensor grad, Tensor input, Tensor indices) {
  if (input.rank() <= rank || grad.rank() != input.rank() || indices.rank() != input.rank())
    return refuse("its tensors must have one rank, above {0}", rank);
  auto flatSizes = [&](Tensor tensor) {
    Sizes sizes = tensor.sizes();
    sizes.pop_back_n(rank);
    sizes.push_back(b.product(lastSizes(tensor, rank)));
    return sizes;
  };
  Tensor terms = grad.widened().view(flatSizes(grad));
  Tensor places = indices.view(flatSizes(indices));
  auto scattered = [&](const Sizes &sizes) {
    Tensor zeros = b.full(sizes, 0, terms.dtype());
    return b.tensor("aten.scatter_add", zeros.shape(), zeros.dtype(), {zeros, -1, places, terms});
  };
  if (!Target::isForCpu(b.replaced()) || input.rank() != rank + 2 ||
      input.shape()[1] < kFewestChannelsLast)
    return scattered(flatSizes(input)).view(input.sizes()).to(input.dtype());

  // The convolutions around it store the channels last, so each image is one row in that order.
  Sizes sizes = flatSizes(input);
  auto asRows = [&](Tensor x) {
    return x.transpose(1, 2).view({sizes[0], b.product({x.size(2), sizes[1]})});
  };
  places = asRows(places * sizes[1] + b.arange(sizes[1]).along(1, 3));
  terms = asRows(terms);
  Tensor sums = scattered({sizes[0], b.product({sizes[2], sizes[1]})});
  return sums.view({sizes[0], sizes[2], sizes[1]})
      .transpose(1, 2)
      .view(input.sizes())
      .to(input.dtype());
}

template <int rank>
static Lowered maxPoolBackward(Builder &b, Tensor grad, Tensor input, Value, Value, Value, Value,
                               Value, Tensor indices) {
  return gatheredAtMaxima<rank>(b, grad, input, indices);
}

template <int rank>
static Lowered averagePoolBackward(Builder &b, Tensor grad, Tensor input, Ints kernel, Ints stride,
                                   Ints padding, bool ceilMode, bool countPadding, Value divisor) {
  if (stride.empty())
    stride = kernel;
  if (input.rank() <= rank || grad.rank() != input.rank() || !expandToRank(kernel, rank, 1) ||
      !expandToRank(stride, rank, 1) || !expandToRank(padding, rank, 0))
    return refuse("its tensors, window, strides or paddings are not valid for {0} dimensions",
                  rank);
  grad = grad.widened();
  auto asPlanes = [&](Value count, Sizes sizes) {
    sizes.insert(sizes.begin(), {count, b.value(1)});
    return sizes;
  };
  Value planes = b.product(ArrayRef(grad.sizes()).drop_back(rank));
  Tensor terms = grad.view(asPlanes(planes, lastSizes(grad, rank)));

  // Pooled ones give each window's divisor, whatever the options.
  Tensor ones = b.full(asPlanes(b.value(1), lastSizes(input, rank)), 1, grad.dtype());
  auto pooled = [&](bool counts, const Operand &by) {
    Ints shape(terms.shape());
    shape[0] = 1;
    return b.tensor(rank == 2 ? "aten.avg_pool2d" : "aten.avg_pool3d", shape, grad.dtype(),
                    {ones, kernel, stride, padding, ceilMode, counts, by});
  };
  Tensor counts = pooled(true, 1),
         divisors = (counts / pooled(countPadding, divisor)).map("aten.round");

  Sizes window = llvm::map_to_vector(kernel, [&](int64_t size) { return b.value(size); });
  Tensor filter = b.full(asPlanes(b.value(1), window), 1, grad.dtype());
  Tensor spread = Convolution{stride, {0}, {1}, true, {0}, 1}(terms / divisors, filter);
  return spread.fitted(lastSizes(input, rank), padding).view(input.sizes()).to(input.dtype());
}

void addGradientDecompositions(Decompositions &rules) {
  rules.add("aten.convolution_backward", convolutionBackward);
  rules.add("aten.max_pool2d_with_indices_backward", maxPoolBackward<2>);
  rules.add("aten.max_pool3d_with_indices_backward", maxPoolBackward<3>);
  rules.add("aten.adaptive_max_pool2d_backward", gatheredAtMaxima<2>);
  rules.add("aten.adaptive_max_pool3d_backward", gatheredAtMaxima<3>);
  rules.add("aten.avg_pool2d_backward", averagePoolBackward<2>);
  rules.add("aten.avg_pool3d_backward", averagePoolBackward<3>);
}

} // namespace kiln::decompose
