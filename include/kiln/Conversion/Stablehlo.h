// kiln-opt does not link StableHLO, so its ops are unregistered ones in generic form.
#pragma once

#include "kiln/IREE/Iree.h"

namespace kiln::to_stablehlo {

inline constexpr StringLiteral kDialect = "stablehlo";
using StablehloDialect = iree::OpenDialect<kDialect>;

} // namespace kiln::to_stablehlo
