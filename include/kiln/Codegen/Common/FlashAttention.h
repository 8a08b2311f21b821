// The operands of a kiln.attention, for the kernels of any device. They go through the keys in
// blocks, and rescale what they have summed whenever a block raises the highest score so far: the
// online softmax of flash attention.
#pragma once

#include "kiln/Codegen/Common/Dispatch.h"

namespace kiln {

/// What the host knows of the op. The views have strides for the batch, the head, the position and
/// the feature, or for a mask the key.
struct FlashAttention {
  FlashAttention(const KernelContext &context, AttentionOp op);
  SmallVector<iree::Buffer> inputs() const;
  std::string sizes() const;

  View query, key, value;
  std::optional<View> mask;
  SmallVector<View, 2> bounds;
  /// Without a value.
  iree::Buffer result;
  Size batches, queries, keys;
  /// So many query heads share each of the keys' heads.
  int64_t heads, group;
  /// The features of a key, and of a value.
  int64_t depth, width;
  double scale;
  bool isCausal, isHeadsFirst;
};

} // namespace kiln
