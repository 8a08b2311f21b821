// Each builds the kernels of a group of the fusion plan, and returns its results.
#pragma once

#include "kiln/Codegen/Common/Dispatch.h"
#include "kiln/Codegen/Fusion/Attention.h"
#include "kiln/Codegen/Fusion/DepthFirst.h"
#include "kiln/Codegen/Fusion/Projections.h"
#include "kiln/Codegen/Fusion/Prologue.h"

namespace kiln {

Values emitOnCpu(const KernelContext &context, const ContractionGroup &group);
Values emitOnCpu(const KernelContext &context, const RowReductionGroup &group);
Values emitOnCpu(const KernelContext &context, AttentionGroup group);
Values emitOnCpu(const KernelContext &context, const DepthFirstGroup &group);
Values emitOnCpu(const KernelContext &context, ProjectionsGroup group);
Values emitOnCpu(const KernelContext &context, AttentionOp op);
Values emitOnCpu(const KernelContext &context, RecurrenceOp op);
Values emitOnCpu(const KernelContext &context, SortOp op);
Values emitOnCpu(const KernelContext &context, ScanOp op);
/// Erases `concat`. Gives the groups whose kernels it has built too, which are left without a use.
SmallVector<Operation *> replaceOnCpu(const KernelContext &context, tensor::ConcatOp concat);

Values emitOnGpu(const KernelContext &context, const ContractionGroup &group);
Values emitOnGpu(const KernelContext &context, PrologueGroup group);
Values emitOnGpu(const KernelContext &context, const RowReductionGroup &group);
Values emitOnGpu(const KernelContext &context, AttentionOp op);

} // namespace kiln
