#pragma once

#include "kiln/Upstream.h"

#include "kiln/TorchConversionDialect.h.inc"
#include "kiln/TorchDialect.h.inc"

#define GET_TYPEDEF_CLASSES
#include "kiln/TorchTypes.h.inc"

#define GET_OP_CLASSES
#include "kiln/TorchOps.h.inc"

namespace kiln::torch {

/// Whether `op` belongs to the torch dialect, not counting the torch_c casts.
bool isTorchOp(Operation *op);

/// The operator's name without the dialect, "aten.add.Tensor", also for a torch.operator.
StringRef operatorName(Operation *op);

/// Looks through torch.derefine.
Value unwrapped(Value value);

bool isNone(Value value);
std::optional<int64_t> constantInt(Value value);
std::optional<bool> constantBool(Value value);
/// A constant int or float.
std::optional<double> constantNumber(Value value);
std::optional<OperandRange> listElements(Value value);

/// Whether one tensor could have both types.
bool areCompatible(ValueTensorType lhs, ValueTensorType rhs);

/// The builtin type that holds a torch tensor or scalar, or null. Integers become signless.
Type builtinTypeOf(Type type);
/// Wraps `value` in the torch_c cast from or to `type`.
Value castAcrossDialects(OpBuilder &builder, Location loc, Value value, Type type);

} // namespace kiln::torch
