#pragma once

#include "kiln/Analysis/Views.h"

namespace kiln {

/// A part of kiln-fuse-elementwise.
void fuseIntoScatters(func::FuncOp function);

} // namespace kiln
