// Kernels whose work items compute single elements. Each function returns the replacement for its
// op's result, or null if IREE should compile the op.
#pragma once

#include "kiln/Tuning/Views.h"

namespace kiln {

/// The most steps of one GPU thread. Drivers end long kernels, and lavapipe cuts a loop off in
/// silence after 65535.
constexpr int64_t kMostThreadSteps = 1 << 14;

struct KernelContext {
  ImplicitLocOpBuilder &b;
  Views &views;
  iree::Kernels &kernels;
};

/// Copies the scalar ops of a region into a kernel, where tensors have become memory.
class ScalarCode {
public:
  /// Runs on the host. Fails if the region does more with a tensor than read elements and sizes,
  /// unless it carries that tensor itself.
  static std::optional<ScalarCode> of(Views &views, Region &region);

  SmallVector<iree::Buffer> buffers() const;
  /// Adds what `op` uses from outside the region to `values`, and copies `op`.
  void copy(iree::KernelBody &b, Operation *op, IRMapping &values) const;
  Value lookup(iree::KernelBody &b, Value value, const IRMapping &values) const;

private:
  Region *region = nullptr;
  llvm::MapVector<Value, std::pair<View, Shape>> tensors;
};

/// The 32 bits of an i64 from bit `shift` on.
Value halfOf(ImplicitLocOpBuilder &b, Value whole, int64_t shift);
Value readView(iree::KernelBody &b, const View &view, ArrayRef<Size> indices);

/// A copy for a kernel to update. Left to itself, IREE would update the caller's own array.
iree::Buffer emitCopy(const KernelContext &context, Value tensor);

/// For a loop that updates a tensor element by element, such as a scatter. IREE would run that on
/// the host, and wait for the device at each step.
Value emitUpdateLoop(const KernelContext &context, scf::ForOp loop);

/// For a GPU: one thread for each element of the result, or for a small tile of a contraction's.
Value emitThreads(const KernelContext &context, linalg::LinalgOp op);

} // namespace kiln
