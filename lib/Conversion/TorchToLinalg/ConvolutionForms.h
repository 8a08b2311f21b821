// Other ways to write a convolution, for which the code generator has quicker kernels.
#pragma once

#include "kiln/Conversion/TorchToLinalg/Window.h"

namespace kiln::to_linalg {

/// Convolves an input that is already padded, and sums in `dtype`.
Tensor convolve(Builder &b, const Tensor &input, const Tensor &filter, const Window &window,
                const Indices &outputs, int64_t groups, Type dtype);
Tensor withBias(Builder &b, const Tensor &sums, const std::optional<Tensor> &bias, Type dtype);

// These give nothing where the plain form is as good.

/// A transposed convolution that multiplies no inserted zeros.
Tensor transposedByPhases(Builder &b, const Tensor &input, const Tensor &filter,
                          const std::optional<Tensor> &bias, const Window &window,
                          const Ints &padding, const Indices &outputs, int64_t groups);
/// A convolution of a padded input whose filters are too few to fill a CPU's vectors.
Tensor withTapsAsFilters(Builder &b, const Tensor &input, const Tensor &filter,
                         const Window &window, const Indices &outputs);

} // namespace kiln::to_linalg
