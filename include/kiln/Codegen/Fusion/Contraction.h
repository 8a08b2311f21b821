// A contraction and its epilogue, as one nest of loops over strided memory. Matmul and every kind
// of convolution fit it. So does pooling, which has no RHS, and an epilogue with no reduction.
#pragma once

#include "kiln/Analysis/Views.h"
#include "kiln/IREE/Kernels.h"

namespace kiln {

/// The body of a linalg op, and where each of its inputs comes from.
struct Stage {
  /// For the value of the stage before, and for an input that the body ignores.
  static constexpr int64_t kPrevious = -1, kUnused = -2;
  /// Null for a reduction that just adds up its one input.
  Block *body;
  /// Indices into the group's inputs.
  SmallVector<int64_t> sources;
};

struct ContractionGroup {
  /// `root` with as many of the ops after it as one kernel can take, or nothing if it suits scalar
  /// loops better.
  static std::optional<ContractionGroup> from(Views &views, linalg::GenericOp root);
  /// Reads a group of the plan.
  static std::optional<ContractionGroup> of(Views &views, GroupOp op);

  /// The input of the reduction that differs between the rows of a tile: the activations.
  int64_t lhs() const { return rhs == 0 ? 1 : 0; }
  bool isRhsOrScale(int64_t input) const {
    return input == rhs || llvm::is_contained(scales, input);
  }
  /// Whether each column reduces over its own elements, as in pooling and depthwise convolution.
  bool isChannelwise() const { return reduction && inputs[lhs()].strides[vectorLoop].is(1); }
  /// Whether it multiplies by float32 values that it makes from narrower weights.
  bool dequantisesWeights() const {
    return weight && rhsIsWeight && !isDequantised && !isa<BlockArgument>(weight);
  }
  /// Whether the LHS is `tensor`, and no other input is made of that.
  bool readsOnlyAsLhs(Value tensor) const;
  /// Those that its stages read.
  SmallVector<iree::Buffer> buffers() const;
  Loops parallelLoops() const;
  Size iterations(const Loops &loops) const;
  /// `at`, which has an index for each loop or none, moved to iteration `flat` of `loops`.
  Shape moved(iree::KernelBody &b, Shape at, const Loops &loops, const Size &flat) const;
  /// Makes it write its result into a part of `buffer`, from `offsets` on.
  void storeInto(iree::Buffer buffer, const Shape &offsets);

  /// In the program's order.
  SmallVector<Operation *> ops;
  /// A loop with extent 1 takes no part.
  Shape extents;
  Loops reductionLoops;
  /// The parallel loop whose iterations fill the lanes of a vector: N, or the channels.
  int64_t vectorLoop = 0;

  /// With one stride for each loop.
  SmallVector<View, 4> inputs;
  std::optional<Stage> reduction;
  TypedAttr initial;
  /// The input of the reduction that all rows of a tile share: the filter or right-hand matrix.
  std::optional<int64_t> rhs;
  bool rhsIsWeight = false;
  /// The inputs with which the reduction dequantises its RHS: scales and zero points.
  SmallVector<int64_t> scales;
  /// If the reduction sums products of floats, the value in its body that the RHS and scales give.
  Value weight;
  /// Instead of that, if the LHS has int16 levels. `zero` is then one of the inputs.
  std::optional<ScaledProducts> products;
  /// Whether the RHS holds the weights, or the levels less their zero points, whatever the body
  /// says.
  bool isDequantised = false;
  SmallVector<Stage> epilogue;
  /// The padding that follows, if any. The kernel then writes the inside of its result.
  tensor::PadOp border;

  /// The dimensions of the last op's result, in the order in which they are stored.
  SmallVector<int64_t> order;
  /// The loops that make up each stored dimension, and the border before it.
  SmallVector<Loops> resultDims;
  Shape borderBefore;
  View output;
};

} // namespace kiln
