#pragma once

#include "kiln/Conversion/Stablehlo.h"
#include "kiln/Dialect/Torch/Torch.h"
#include "kiln/IREE/Iree.h"

namespace kiln {

#define GEN_PASS_DECL
#include "kiln/Passes.h.inc"

void registerPipelines();

/// The operators that convert-torch-to-linalg accepts, decomposed or directly, on real tensors or
/// on complex ones.
SmallVector<StringRef> operatorsLoweredToLinalg(bool onComplex);

} // namespace kiln
