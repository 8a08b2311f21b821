// Matmuls of the same few rows with different weights, as one kernel: in a step of text generation,
// those for queries, keys and values, or for a gate and what it multiplies. Each work item takes a
// share of every matmul's columns. Before that, it can normalise or quantise the rows for itself.
#pragma once

#include "kiln/Codegen/CPU/Schedule.h"
#include "kiln/Codegen/Fusion/RowReduction.h"

namespace kiln {

struct ProjectionsGroup {
  /// Nothing unless the groups have that form. `yielded` are the results that others read.
  static std::optional<ProjectionsGroup> of(Views &views, ArrayRef<GroupOp> parts,
                                            ValueRange yielded = {});

  /// Where a tensor that the group computes stands among `computed`.
  std::optional<size_t> numberOf(Value tensor) const;

  std::optional<RowReductionGroup> prologue;
  SmallVector<TiledGroup, 0> matmuls;
  /// The result of each matmul, and then those of the prologue.
  SmallVector<Value> computed;
  SmallVector<Value> yielded;
};

} // namespace kiln
