// The kernels of kiln.attention on a CPU.
#pragma once

#include "kiln/Codegen/CPU/Schedule.h"
#include "kiln/Codegen/CPU/Vectors.h"
#include "kiln/Codegen/Common/FlashAttention.h"

namespace kiln {

constexpr int64_t kKeysPerBlock = 64;

/// What the two kernels share.
class FlashCode : protected VectorCode {
protected:
  FlashCode(iree::KernelBody &b, const FlashAttention &a) : VectorCode(b, b.target.lanes()), a(a) {}

  /// A query, or a key.
  struct Row {
    Size batch, head, position;
  };

  Value number(double value) { return splat(b.getF32FloatAttr(static_cast<float>(value))); }
  int64_t vectorsFor(int64_t features) const { return llvm::divideCeilSigned(features, lanes); }
  /// Vector number `vector` of a row of `features`, as float32 with zeros after the row's end.
  Value read(const View &view, const Row &row, int64_t vector, int64_t features);
  /// What the mask adds to the scores of `count` keys from `key` on, as many as a vector holds.
  Value readMask(const Row &query, const Size &key, const Size &count);
  void writeResult(Value value, const Row &query, int64_t vector);
  /// The keys that any of `count` queries can see.
  Span visibleKeys(const Size &count, function_ref<Row(const Size &)> query);
  void eachBlock(const Span &keys, function_ref<void(const Size &first, const Size &count)> body);

  /// Where all keys are hidden, a peak of -inf would make NaN of their weights.
  Value lowestPeak() { return number(std::numeric_limits<float>::lowest()); }
  /// Ignores a score of NaN, which still spreads through its weight.
  Value higher(Value peak, Value score);
  Value weightOf(Value score, Value peak);
  /// What the weighted sums are divided by.
  Value divisorFor(Value total);

  const FlashAttention &a;
};

// These build the kernels, and return the result.

/// A vector holds one feature of several queries.
Value emitManyQueries(const KernelContext &context, const FlashAttention &a);
/// A vector holds several features of one query, and threads may divide the keys among them.
Value emitFewQueries(const KernelContext &context, const FlashAttention &a);

} // namespace kiln
