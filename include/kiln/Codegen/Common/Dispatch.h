// Builds a kernel from work items: pieces of work that may run in any order, and in parallel.
#pragma once

#include "kiln/Analysis/Views.h"
#include "kiln/IREE/Kernels.h"

namespace kiln {

using Values = SmallVector<Value>;

/// The steps that are worth a work item of their own on a CPU.
constexpr int64_t kGrain = 1 << 13;
/// The most steps of one GPU thread. Drivers end long kernels, and lavapipe cuts a loop off in
/// silence after 65535.
constexpr int64_t kMostThreadSteps = 1 << 14;

struct KernelContext {
  Target target() const { return kernels.target; }

  /// Runs `emit`'s code for each of `items`: in a workgroup on a CPU, and in a thread on a GPU.
  Values dispatch(StringRef name, const Size &items, ArrayRef<iree::Buffer> inputs,
                  ArrayRef<iree::Buffer> results,
                  function_ref<void(iree::KernelBody &)> emit) const;

  ImplicitLocOpBuilder &b;
  Views &views;
  iree::Kernels &kernels;
};

/// The same number, which a kernel then takes as an argument. Layers that differ only in such
/// numbers, as in their place in a cache, share one kernel.
Size asArgument(ImplicitLocOpBuilder &b, const Size &number);
/// The same for each but 0 and 1, which simplify the code.
Shape asArguments(ImplicitLocOpBuilder &b, ArrayRef<Size> numbers);
/// Like "4xDx64", for a kernel's name.
std::string spelled(ArrayRef<Size> sizes);

/// Marks the steps of an exp that is written out, but for the last. Schedules take it for one op.
constexpr StringLiteral kWithinExpAttribute = "kiln.within_exp";
/// The number of ops in `body` that compute on floats.
int64_t floatOperations(Block &body);
/// Records for profiles how many of them the kernel behind `result` runs, if that is static.
void noteOperations(Value result, const Size &count);

} // namespace kiln
