// A batch of matmuls, the ops along its rows, and the matmuls that read those, as one kernel.
// It works on a block of rows at a time, so the matrix of scores is never whole in memory.
#pragma once

#include "kiln/Tuning/OpenKernels.h"

namespace kiln {

/// Null unless `last` reads the result of `earlier`'s rows, and one kernel can run them all.
Value emitAttention(const KernelContext &context, const OpenKernel &earlier, const StoredNest &last,
                    const CpuTarget &target);

} // namespace kiln
