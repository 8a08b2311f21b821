// The matrices of Winograd's method, and code that applies them.
#pragma once

#include "kiln/Codegen/Common/Dispatch.h"

namespace kiln {

using Matrix = SmallVector<SmallVector<double>, 6>;

/// Toom-Cook's matrices, which evaluate at the points and at infinity.
struct WinogradTransforms {
  WinogradTransforms() = default;
  WinogradTransforms(int64_t side, double factor);

  Matrix input, filter, output;
};

/// matrix * grid * transposed matrix, for a square grid of scalars or vectors, row by row.
Values transformed(ImplicitLocOpBuilder &b, const Matrix &matrix, Values grid);

} // namespace kiln
