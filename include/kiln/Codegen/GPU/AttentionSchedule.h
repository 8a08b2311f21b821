// How a GPU divides a kiln.attention, and what a workgroup holds in shared memory.
#pragma once

#include "kiln/Codegen/GPU/Microkernels.h"

namespace kiln {

/// A matrix in shared memory. With one chunk of padding, neighbouring rows start in other banks.
struct SharedMatrix {
  int64_t stride() const { return words + kChunkWords; }
  int64_t end() const { return start + rows * stride(); }
  Size at(const Size &row, const Size &word) const { return row * stride() + word + start; }

  int64_t start, rows, words;
};

/// A workgroup takes `queries` of them, and `keys` at a time.
struct AttentionTile {
  int64_t threadsPerQuery() const { return threads / queries; }

  int64_t queries, keys, threads;
};

struct AttentionSchedule : AttentionTile {
  /// Those within the target's limits, from the largest tile, for so many features of a key and of
  /// a value.
  static SmallVector<AttentionSchedule, 0> fitting(Target target, Type dtype, int64_t depth,
                                                   int64_t width);

  const GpuMicrokernel *kernel;
  /// What that multiplies: the operands' type, or float32.
  Type operand;
  /// The values are transposed. The last holds the scores, and then the weighted sums.
  SharedMatrix query, key, value, weights, products;
};

} // namespace kiln
