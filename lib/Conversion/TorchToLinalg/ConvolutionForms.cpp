#include "ConvolutionForms.h"
#include "kiln/Analysis/Ops.h"

namespace kiln::to_linalg {
namespace {

/// Output `q * stride + phase` of a transposed convolution sums input `q - tap` times the filter's
/// element `tap * stride + phase`. So each phase is a plain convolution with a part of the filter.
class Phases {
public:
  Phases(Builder &b, const Tensor &given, const Tensor &filter, const std::optional<Tensor> &bias,
         const Window &window, const Ints &padding, const Indices &outputs, int64_t groups)
      : b(b), filter(filter), bias(bias), window(window), groups(groups) {
    Indices before = {0, 0}, after = {0, 0};
    for (int64_t dim : llvm::seq(window.rank())) {
      int64_t stride = window.stride[dim];
      counts.push_back(ceilDiv(outputs[dim] + padding[dim] % stride, stride));
      before.push_back(mostTaps(dim) - 1 - padding[dim] / stride);
      after.push_back(counts[dim] + padding[dim] / stride - given.size(dim + 2));
    }
    input = b.pad(given, before, after, b.constant(0, given.dtype()));
  }

  /// [batch, channel, q * stride + phase, ...]
  Tensor interleaved() {
    Indices shape{input.size(0), filter.size(1) * groups};
    for (auto [count, stride] : llvm::zip(counts, window.stride))
      shape.push_back(count * stride);
    return b.reshape(joined({}), shape);
  }

private:
  /// Neighbouring phases of one dimension that have as many taps.
  struct Run {
    int64_t first, phases, taps;
  };

  Size mostTaps(int64_t dim) const { return ceilDiv(window.size[dim], window.stride[dim]); }

  /// [batch, channel, q, phase, ...], with all phases of the dimensions after `chosen`.
  Tensor joined(const SmallVector<Run> &chosen) {
    int64_t dim = std::ssize(chosen);
    if (dim == window.rank())
      return convolved(chosen);
    int64_t stride = window.stride[dim], size = window.size[dim].staticValue();
    SmallVector<Tensor> parts;
    for (Run run : {Run{0, size % stride, size / stride + 1},
                    Run{size % stride, stride - size % stride, size / stride}}) {
      SmallVector<Run> more = chosen;
      more.push_back(run);
      if (run.phases > 0)
        parts.push_back(joined(more));
    }
    return b.concat(parts, 3 + 2 * dim);
  }

  Tensor convolved(ArrayRef<Run> runs) {
    Size batch = input.size(0), channels = filter.size(0) / groups, filters = filter.size(1);
    Indices plane, phases, taps, skipped = {0, 0}, read = input.shape().slice(0, 2);
    for (int64_t dim = 0; const Run &run : runs) {
      plane.append({counts[dim], run.phases});
      phases.push_back(run.phases);
      taps.push_back(run.taps);
      skipped.push_back(mostTaps(dim) - run.taps);
      read.push_back(counts[dim++] + run.taps - 1);
    }
    Tensor sums = b.fill(Indices{batch, groups, filters} + plane, b.constant(0, input.dtype()));
    if (!product(taps).is(0)) {
      Tensor x = b.reshape(b.slice(input, skipped, read, Indices(input.rank(), 1)),
                           Indices{batch, groups, channels} + read.slice(2));
      Indices shape = Indices{groups, filters} + phases + channels + taps;
      int64_t rank = window.rank();
      Tensor part = b.generate(shape, filter.dtype(), [&](const Indices &at) {
        Indices source{at[0] * channels + at[2 + rank], at[1]};
        for (int64_t dim : llvm::seq(rank))
          source.push_back((runs[dim].taps - 1 - at[3 + rank + dim]) * window.stride[dim] +
                           runs[dim].first + at[2 + dim]);
        return filter.extract(source);
      });
      part = b.widen(part);
      auto step = [&](const Indices &at, const Indices &inner, Scalar total) {
        Indices pixel{at[0], at[1], inner[0]}, weight{at[1], at[2]};
        for (int64_t dim : llvm::seq(rank)) {
          pixel.push_back(at[3 + 2 * dim] + inner[1 + dim]);
          weight.push_back(at[4 + 2 * dim]);
        }
        Scalar element = x.window(pixel);
        return total + element * part[weight + inner];
      };
      sums = b.reduce(sums, Indices{channels} + taps, step);
    }
    return withBias(b, b.reshape(sums, Indices{batch, filters * groups} + plane), bias,
                    b.resultDtype());
  }

  Builder &b;
  Tensor input;
  const Tensor &filter;
  const std::optional<Tensor> &bias;
  const Window &window;
  int64_t groups;
  /// The values of q along each dimension.
  Indices counts;
};

} // namespace

Tensor transposedByPhases(Builder &b, const Tensor &input, const Tensor &filter,
                          const std::optional<Tensor> &bias, const Window &window,
                          const Ints &padding, const Indices &outputs, int64_t groups) {
  auto isOne = [](int64_t step) { return step == 1; };
  bool isDepthwise = groups > 1 && filter.size(1).is(1);
  if (!Target::isAttached(b.replaced()) || isDepthwise || input.isEmpty() ||
      llvm::all_of(window.stride, isOne) || !llvm::all_of(window.dilation, isOne) ||
      !product(filter.shape()).isStatic())
    return {};
  Tensor whole = Phases(b, input, filter, bias, window, padding, outputs, groups).interleaved();
  Indices skipped = {0, 0};
  for (auto [amount, stride] : llvm::zip(padding, window.stride))
    skipped.push_back(amount % stride);
  return b.slice(whole, skipped, whole.shape().slice(0, 2) + outputs, Indices(whole.rank(), 1));
}

/// Each tap along the last dimension becomes a filter of its own, and their results are then added.
Tensor withTapsAsFilters(Builder &b, const Tensor &input, const Tensor &filter,
                         const Window &window, const Indices &outputs) {
  Target target = Target::of(b.replaced());
  int64_t filters = filter.size(0).staticValue(), taps = window.size.back().staticValue();
  if (!Target::isForCpu(b.replaced()) || !input.dtype().isF32() ||
      !product(filter.shape()).isStatic() || input.isEmpty() || 2 * filters > target.lanes() ||
      filter.size(1).staticValue() < kFewestChannelsLast || taps == 1 || window.stride.back() != 1)
    return {};
  int64_t last = filter.rank() - 1, used = taps * filters;
  Indices shape =
      filter.shape().with(0, ceilDiv(used, target.lanes()) * target.lanes()).with(last, 1);
  Tensor spread = b.generate(shape, filter.dtype(), [&](const Indices &at) {
    Size number = min(at[0], used - 1);
    return filter.extract(at.with(0, number % filters).with(last, number / filters));
  });
  Window column = window;
  column.size.back() = 1;
  Tensor parts = convolve(b, input, spread, column, outputs.with(last - 2, input.size(last)), 1,
                          input.dtype());
  Tensor zeros = b.fill(Indices{input.size(0), filters} + outputs, b.constant(0, input.dtype()));
  return b.reduce(zeros, {taps}, [&](const Indices &at, const Indices &tap, Scalar total) {
    return total + parts.window(at.with(1, tap[0] * filters + at[1])
                                    .with(last, at[last] + tap[0] * window.dilation.back()));
  });
}

} // namespace kiln::to_linalg
