// Softmax and the normalisation layers, in terms of reductions and elementwise ops.
#include "kiln/Analysis/Ops.h"
#include "kiln/Transforms/Torch/TorchBuilder.h"

namespace kiln::decompose {

using OptionalTensor = std::optional<Tensor>;

/// What to subtract so that exponentials cannot overflow. Unlike amax, it takes an empty dimension.
static Tensor peakOf(Tensor input, const Ints &dims) {
  Tensor peak = input.amax(dims);
  if (llvm::any_of(dims, [&](int64_t dim) { return input.shape()[dim] < 1; }))
    Value(peak).getDefiningOp()->setAttr(kMayBeEmptyAttribute, input.builder().getUnitAttr());
  return peak;
}

Tensor softmax(Tensor input, const Ints &dims, bool zeroMaskedRows) {
  if (llvm::is_contained(input.shape(), 0))
    return input;
  Builder &b = input.builder();
  Tensor peak = peakOf(input, dims);
  if (zeroMaskedRows)
    peak = b.where(peak.compare("eq", -std::numeric_limits<double>::infinity()), 0, peak);
  Tensor weights = (input - peak).map("aten.exp"), total = weights.sum(dims);
  return weights / (zeroMaskedRows ? b.where(total.compare("eq", 0), 1, total) : total);
}

template <bool zeroMaskedRows> static Lowered softmaxOp(Builder &b, Tensor input, Dims dims) {
  return softmax(input.to(b.resultDtype()).widened(), dims, zeroMaskedRows).to(b.resultDtype());
}

static Lowered logSoftmax(Builder &b, Tensor input, Dims dims) {
  Tensor x = input.to(b.resultDtype()).widened();
  if (llvm::is_contained(x.shape(), 0))
    return x.to(b.resultDtype());
  Tensor shifted = x - peakOf(x, dims);
  return (shifted - shifted.map("aten.exp").sum(dims).map("aten.log")).to(b.resultDtype());
}

namespace {

struct Standardized {
  Standardized(Tensor input, const Ints &dims, double eps) {
    Tensor x = input.widened();
    mean = x.mean(dims);
    Tensor centered = x - mean;
    inverseDeviation = ((centered * centered).mean(dims) + eps).map("aten.rsqrt");
    values = centered * inverseDeviation;
  }
  Tensor values, mean, inverseDeviation;
};

} // namespace

static Value statistic(Builder &b, unsigned result, Tensor value) {
  return b.isResultUsed(result) ? value.to(b.resultType(result).getDtype()) : Value();
}

static Lowered layerNorm(Builder &b, Tensor input, Sizes normalized, OptionalTensor weight,
                         OptionalTensor bias, double eps) {
  int64_t first = input.rank() - std::ssize(normalized);
  if (first < 0)
    return refuse("'normalized_shape' is longer than the input's rank");
  Standardized x(input, llvm::to_vector(llvm::seq(first, input.rank())), eps);
  Tensor result = weight ? x.values * weight->widened() : x.values;
  result = bias ? result + bias->widened() : result;
  return {result.to(input.dtype()), statistic(b, 1, x.mean), statistic(b, 2, x.inverseDeviation)};
}

/// A CPU keeps an image with its channels last, where a group's elements are no row. So this takes
/// the mean and the squared distances from it in each channel, and then joins those.
static Lowered groupNormByChannel(Builder &b, Tensor input, OptionalTensor weight,
                                  OptionalTensor bias, const Sizes &groups, double eps) {
  // A larger image is taken line by line, which gives each thread some work.
  constexpr int64_t kMostPixelsAtOnce = 1024;
  Ints plane = llvm::to_vector(llvm::seq<int64_t>(2, input.rank()));
  bool isSmall = torch::constantInt(input.count(plane)).value_or(INT64_MAX) <= kMostPixelsAtOnce;
  Ints part = isSmall ? plane : Ints{plane.back()};
  Sizes grouped = groups;
  grouped.push_back(input.count(Ints(plane.begin(), plane.end() - std::ssize(part))));
  Value parts = b.product({grouped[2], grouped[3]});

  Tensor x = input.widened(), means = x.mean(part), centered = x - means;
  Tensor variances = (centered * centered).mean(part).view(grouped);
  Tensor mean = (means.view(grouped) / parts).sum({2, 3}), offsets = means.view(grouped) - mean;
  Tensor variance = ((variances + offsets * offsets) / parts).sum({2, 3});

  grouped.back() = b.value(1);
  Sizes channels(input.rank(), b.value(1));
  llvm::copy(ArrayRef(input.sizes()).take_front(2), channels.begin());
  Tensor scale = (variance.expand(grouped) + eps).map("aten.rsqrt");
  scale = weight ? scale * weight->widened().view({groups[1], groups[2], b.value(1)}) : scale;
  Tensor result = (x + mean.expand(grouped).map("aten.neg").view(channels)) * scale.view(channels);
  result = bias ? result + bias->widened().along(1, input.rank()) : result;
  return {result.to(input.dtype()), statistic(b, 1, mean.squeeze({2, 3})),
          statistic(b, 2, (variance + eps).map("aten.rsqrt").squeeze({2, 3}))};
}

static Lowered groupNorm(Builder &b, Tensor input, OptionalTensor weight, OptionalTensor bias,
                         Value batch, Value channels, Value area, int64_t groups, double eps) {
  if (input.rank() < 2 || groups <= 0)
    return refuse("it needs an input with channels, and at least one group");
  Value perGroup = b.integer("aten.floordiv.int", channels, groups);
  if (Target::isForCpu(b.replaced()) && input.rank() > 2 &&
      input.shape()[1] >= kFewestChannelsLast && !llvm::is_contained(input.shape(), 0))
    return groupNormByChannel(b, input, weight, bias, {batch, b.value(groups), perGroup}, eps);
  Standardized x(input.view({batch, b.value(groups), b.product({perGroup, area})}), {2}, eps);
  Tensor result = x.values.view(input.sizes());
  result = weight ? result * weight->widened().along(1, input.rank()) : result;
  result = bias ? result + bias->widened().along(1, input.rank()) : result;
  return {result.to(input.dtype()), statistic(b, 1, x.mean.squeeze({2})),
          statistic(b, 2, x.inverseDeviation.squeeze({2}))};
}

ChannelAffine batchNormAffine(OptionalTensor weight, OptionalTensor bias, Tensor mean,
                              Tensor variance, double eps) {
  Tensor scale = (variance.widened() + eps).map("aten.rsqrt");
  scale = weight ? scale * weight->widened() : scale;
  Tensor shift = (mean.widened() * scale).map("aten.neg");
  return {scale, bias ? shift + bias->widened() : shift};
}

static Lowered inferenceBatchNorm(Builder &b, Tensor input, OptionalTensor weight,
                                  OptionalTensor bias, Tensor mean, Tensor variance,
                                  Value /*momentum*/, double eps) {
  if (input.rank() < 2)
    return refuse("it needs an input with channels");
  auto [scale, shift] = batchNormAffine(weight, bias, mean, variance, eps);
  Tensor result = input.widened() * scale.along(1, input.rank()) + shift.along(1, input.rank());
  auto unsaved = [&](unsigned number) {
    return b.isResultUsed(number) ? b.full({b.value(0)}, 0, b.resultType(number).getDtype())
                                  : Value();
  };
  return {result.to(input.dtype()), unsaved(1), unsaved(2)};
}

static Lowered batchNorm(Builder &b, Tensor input, OptionalTensor weight, OptionalTensor bias,
                         OptionalTensor mean, OptionalTensor variance, bool training,
                         Value momentum, double eps) {
  if (training || !mean || !variance)
    return refuse("only inference, with running statistics, is supported");
  return inferenceBatchNorm(b, input, weight, bias, *mean, *variance, momentum, eps);
}

void addNormalizationDecompositions(Decompositions &rules) {
  rules.add({"aten._softmax", "aten.softmax.int"}, softmaxOp<false>);
  rules.add("aten._safe_softmax", softmaxOp<true>);
  rules.add({"aten._log_softmax", "aten.log_softmax.int"}, logSoftmax);
  rules.add({"aten.native_layer_norm", "aten.layer_norm"}, layerNorm);
  rules.add("aten.native_group_norm", groupNorm);
  rules.add("aten._native_batch_norm_legit_no_training", inferenceBatchNorm);
  rules.add({"aten.native_batch_norm", "aten.batch_norm"}, batchNorm);
}

} // namespace kiln::decompose
