// Builds the kernels of nests and rows. One may take over the work of the kernel that computes its
// input, which is then left unused.
#pragma once

#include "kiln/Tuning/Rows.h"

namespace kiln {

struct StoredNest {
  Nest nest;
  View output;
};

/// Work that the next kernel may take over: some nests, and perhaps rows after them.
struct OpenKernel {
  SmallVector<StoredNest, 0> nests;
  std::optional<Rows> rows;
  /// What the rows read of the nests.
  Value between;
  bool hasOneReader = false;
};

/// By the buffer that holds the result.
using OpenKernels = DenseMap<Value, OpenKernel>;

// These return the replacement for the last value computed.

Value emitNest(const KernelContext &context, Nest nest, const CpuTarget &target, OpenKernels &open);
Value emitRows(const KernelContext &context, const Rows &rows, const CpuTarget &target,
               OpenKernels &open);

} // namespace kiln
