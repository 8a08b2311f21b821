// A reduction along contiguous rows, with the ops that follow it row by row, as one kernel.
// Softmax and the normalisation layers are instances, however a model spells them.
#pragma once

#include "kiln/Tuning/Nest.h"

namespace kiln {

struct Rows {
  /// The result of an earlier step, or memory.
  struct Operand {
    std::optional<int64_t> step;
    /// With a stride for each of `extents`, which count the rows, and the last along a row.
    View view;
    Shape extents;
  };

  struct Step {
    /// Its sources are indices into `operands`.
    Stage stage;
    /// Whether it gives a value for each column, or one for the row.
    bool isWide = false;
    /// For a reduction: the op that joins a term to the total, and the first total.
    Operation *combiner = nullptr;
    TypedAttr initial;
    Value result;
  };

  Size rows, columns;
  SmallVector<Operand, 0> operands;
  /// Only the last one's result is used elsewhere.
  SmallVector<Step, 0> steps;
};

/// The place in its block of each op that may still join a kernel.
using Places = DenseMap<Operation *, size_t>;

/// The builder is left at the last op that the rows cover.
std::optional<Rows> matchRows(const KernelContext &context, linalg::GenericOp op,
                              const Places &available);

} // namespace kiln
