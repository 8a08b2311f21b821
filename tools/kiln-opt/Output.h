#pragma once

#include "kiln/Upstream.h"

namespace kiln {

/// To standard output for "-". A file keeps its old content if this fails, after an error message.
LogicalResult writeOutput(StringRef path, StringRef text);

} // namespace kiln
