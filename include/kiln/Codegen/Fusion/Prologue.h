// On a GPU, a group whose elements the next kernel computes where it would have read them. That
// saves a launch, and the way through memory.
#pragma once

#include "kiln/Codegen/Fusion/RowReduction.h"

namespace kiln {

struct PrologueGroup {
  /// Nothing unless the two groups have one of these forms, and one kernel less is quicker.
  /// `yielded` are the results that others read.
  static std::optional<PrologueGroup> of(Views &views, ArrayRef<GroupOp> parts, ValueRange yielded);

  ContractionGroup producer;
  /// Its result, and whether others read that too.
  Value produced;
  bool isStored = false;
  /// Either the producer is a depthwise convolution or pooling, and gives this matmul its LHS.
  std::optional<ContractionGroup> matmul;
  /// Or it is a matmul whose K is split, and this norm or softmax adds up the parts.
  std::optional<RowReductionGroup> rows;
};

} // namespace kiln
