// Every op that has a PyTorch schema, such as torch.aten.add.Tensor, is one C++
// class. Its operands are checked against a table generated from the schemas.
#pragma once

#include "kiln/Dialect/Torch/Torch.h"

namespace kiln::torch {

struct Schema {
  const char *name;
  /// As in "Tensor self, int[]? dim".
  const char *parameters;
  /// As in "Tensor, Tensor".
  const char *returns;

  static const Schema *lookup(StringRef operatorName);
  StringRef parameterName(unsigned index) const;
  LogicalResult verify(Operation *op) const;
  void addEffects(SmallVectorImpl<MemoryEffects::EffectInstance> &effects) const;
};

template <typename ConcreteOp> struct HasSchema : OpTrait::TraitBase<ConcreteOp, HasSchema> {};

class SchemaOp
    : public Op<SchemaOp, OpTrait::ZeroRegions, OpTrait::VariadicResults, OpTrait::ZeroSuccessors,
                OpTrait::VariadicOperands, HasSchema, MemoryEffectOpInterface::Trait> {
public:
  using Op::Op;
  using Op::print;

  static bool classof(Operation *op) { return op->hasTrait<HasSchema>(); }
  static StringRef getOperationName() { return "torch.schema_op"; }

  static ParseResult parse(OpAsmParser &parser, OperationState &state);
  void print(OpAsmPrinter &printer);
  LogicalResult verify();
  LogicalResult fold(ArrayRef<Attribute> constants, SmallVectorImpl<OpFoldResult> &results);
  void getEffects(SmallVectorImpl<MemoryEffects::EffectInstance> &effects);
};

} // namespace kiln::torch
