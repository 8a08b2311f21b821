// A convolution, the depthwise convolution or pooling after it, and perhaps a 1 x 1 convolution
// after that, as one kernel. It works on bands of image rows, whose intermediate values stay in
// the core's own cache.
#pragma once

#include "kiln/Tuning/OpenKernels.h"

namespace kiln {

/// Null unless `nest` reads the result of the last of `earlier`, and one kernel is quicker.
Value emitBands(const KernelContext &context, ArrayRef<StoredNest> earlier, const StoredNest &last,
                const CpuTarget &target);

} // namespace kiln
