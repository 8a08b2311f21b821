// What kind of work an op on tensors does, and who reads its result.
#pragma once

#include "kiln/Dialect/Kiln/Kiln.h"

namespace kiln {

/// An image with so many channels is stored with them last, for the convolution that reads it.
constexpr int64_t kFewestChannelsLast = 16;

/// Whether it computes each element of its one result once, without the value that was there.
bool isElementwise(linalg::GenericOp op);
/// Whether the body works unchanged on vectors.
bool isVectorizable(linalg::GenericOp op);
/// Whether it only rearranges or broadcasts the elements of its one input.
bool isCopy(Operation *op);
/// Whether it gives the elements of its operand, in their order, another shape.
bool isReshape(Operation *op);
/// A copy, a reshape or a slice. Kernels read through these, by strides.
bool isView(Operation *op);
/// Whether it adds a static number of constant elements.
bool isBorder(tensor::PadOp op);

Value beforeReshapes(Value tensor);
Value beforeViews(Value tensor);
/// The ops that use `value` or a view of it. For a use inside an op of its block, it is that op.
SetVector<Operation *> readersOf(Value value);

/// Builds the op's scalar code for the given elements of its operands.
Value copyBody(OpBuilder &b, linalg::GenericOp op, ValueRange arguments);

/// The number that each of a reduction's totals starts from, or null unless that is a constant.
TypedAttr constantStart(linalg::GenericOp op);
/// The op that joins a term to the total in a reduction's body. Null if the total has another use,
/// as then the terms cannot be regrouped.
Operation *combinerOf(Block &body);
/// So many products of two differences of bytes still fit an int32.
constexpr int64_t kDeepestByteSum = 1 << 15;
/// The ops that widen a body's two inputs, if it adds the product of those to its total.
std::optional<std::array<Operation *, 2>> widenedFactors(Block &body);
/// Whether it adds the product of an int8 and another integer to an int32.
bool sumsByteProducts(Block &body, bool mayBeUnsigned = false);

/// A body that adds x * ((level - zero) * scale), where x is its first argument and the level and
/// the zero point are bytes. While the scale stays the same, it can sum integers.
struct ScaledProducts {
  static std::optional<ScaledProducts> of(Block &body);

  Value scale;
  /// The argument with the zero point, if there is one. The level is the second.
  std::optional<int64_t> zero;
};

} // namespace kiln
