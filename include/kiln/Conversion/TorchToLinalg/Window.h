// The geometry that convolutions and poolings share.
#pragma once

#include "kiln/Conversion/TorchToLinalg/Builder.h"

namespace kiln::to_linalg {

/// A window that slides over the last dimensions of a padded tensor.
struct Window {
  Indices size;
  Ints stride, dilation;

  int64_t rank() const { return std::ssize(size); }
  /// The distance from the window's first element to its last, inclusive.
  Size span(int64_t dim) const { return (size[dim] - 1) * dilation[dim] + 1; }

  /// The position of element `offset` of the window that gives the result at `at`.
  Indices position(Indices at, const Indices &offset) const {
    int64_t first = std::ssize(at) - rank();
    for (int64_t dim : llvm::seq(rank()))
      at[first + dim] = at[first + dim] * stride[dim] + offset[dim] * dilation[dim];
    return at;
  }
};

} // namespace kiln::to_linalg
