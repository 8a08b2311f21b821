// A loop nest over strided memory: an optional reduction, then elementwise stages.
// Matmul, every kind of convolution, and pooling are all instances of it.
#pragma once

#include "kiln/Tuning/ScalarKernels.h"

namespace kiln {

struct CpuTarget {
  /// Floats in a vector register.
  int64_t lanes;
  int64_t registers;
  int64_t threads;
};

/// The body of a linalg op, and where each of its inputs comes from.
struct Stage {
  /// For the value of the stage before, and for an input that the body ignores.
  static constexpr int64_t kPrevious = -1, kUnused = -2;
  Block *body;
  /// Indices into Nest::inputs.
  SmallVector<int64_t> sources;
};

using Loops = SmallVector<int64_t>;

struct Nest {
  /// A loop with extent 1 takes no part.
  Shape extents;
  /// From the outermost.
  Loops reductionLoops;
  /// The parallel loop whose iterations fill the lanes of a vector.
  int64_t vectorLoop = 0;

  /// With one stride for each loop.
  SmallVector<View, 4> inputs;
  std::optional<Stage> reduction;
  TypedAttr initial;
  /// The input of the reduction that all rows of a tile share: the filter or right-hand matrix.
  std::optional<int64_t> shared;
  bool sharesWeights = false;
  /// Further shared inputs, from which the reduction decodes its weights: scales and zero points.
  SmallVector<int64_t> scales;
  /// If the reduction sums products of floats, the value in its body that the shared inputs give.
  Value weight;
  /// Whether the shared input holds those values, whatever the body says.
  bool isDecoded = false;
  SmallVector<Stage> epilogue;
  /// The padding that follows, if any. The nest then writes the inside of its result.
  tensor::PadOp border;

  /// The last value computed, and the loops that make up each of its dimensions.
  Value result;
  SmallVector<Loops> resultDims;

  Loops parallelLoops() const;
  bool isShared(int64_t input) const {
    return input == shared || llvm::is_contained(scales, input);
  }
  Size iterations(const Loops &loops) const;
};

/// Whether the body works unchanged on vectors.
bool isVectorizable(linalg::GenericOp op);

/// Whether it adds the product of an int8 and an int8 or int16 to an int32.
bool sumsByteProducts(Block &body);

/// The nest of `op` with the elementwise ops after it, or nothing if `op` is left to scalar loops.
/// The builder is left at the last op that the nest covers.
std::optional<Nest> matchNest(ImplicitLocOpBuilder &b, Views &views, linalg::GenericOp op,
                              const CpuTarget &target);

/// The one op that reads the elements of `value`, in its own block, or null.
Operation *onlyUser(Value value);
/// Whether just one op reads it, perhaps through reshapes.
bool hasOneReader(Value value);

} // namespace kiln
