// The part of a conversion that every target shares: the walk over a function,
// decomposition on demand, and the report of what could not be lowered.
#pragma once

#include "kiln/Support/Rules.h"

namespace kiln {

/// Builds an op's replacement, of builtin types, before it. Gives nothing if
/// the target has no rule for the op.
using LowerOp = function_ref<std::optional<Lowered>(Operation *)>;

/// Lowers every torch op of `function`, leaving torch_c casts at its edges.
/// Emits one error for each op that cannot be lowered.
/// Without `lower`, it only rewrites the ops on complex tensors as torch ops on real ones.
/// With `fixesLoops`, a loop's tensors must keep the static sizes that they start with.
LogicalResult convertFunction(func::FuncOp function, LowerOp lower, bool fixesLoops = false);

void eraseDeadOps(func::FuncOp function);

/// A builtin tensor as it was computed, before casts to a declared type that knows fewer sizes.
Value mostStatic(Value tensor);

/// Puts each torch op's name and types into its location, for a later stage that may refuse it.
void nameLocations(func::FuncOp function);
/// Starts the error for the torch op that such a location names.
InFlightDiagnostic emitRefusal(Location loc);

} // namespace kiln
