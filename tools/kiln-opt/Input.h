#pragma once

#include "kiln/Upstream.h"

#include "llvm/Support/MemoryBuffer.h"

namespace kiln {

/// The file, or standard input for "-", as MLIR's parser can take it. Null after an error message.
std::unique_ptr<llvm::MemoryBuffer> readInput(StringRef path);

} // namespace kiln
