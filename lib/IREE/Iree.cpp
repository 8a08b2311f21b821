#include "kiln/IREE/Iree.h"

namespace kiln::iree {

Operation *createOp(ImplicitLocOpBuilder &b, StringRef name, ValueRange operands, TypeRange results,
                    ArrayRef<NamedAttribute> attributes, bool hasBody) {
  OperationState state(b.getLoc(), name, operands, results, attributes);
  if (hasBody)
    state.addRegion()->emplaceBlock();
  return b.OpBuilder::create(state);
}

bool isDispatch(Operation *op) { return op->getName().getStringRef() == "flow.dispatch"; }

OpOperand *updatedOperand(Operation *op) {
  auto tied = op ? op->getAttrOfType<ArrayAttr>("tied_operands") : nullptr;
  int64_t number = tied && isDispatch(op) ? cast<IntegerAttr>(tied[0]).getInt() : -1;
  return number < 0 ? nullptr : &op->getOpOperand(1 + number);
}

Value updatedTensor(Operation *op) {
  OpOperand *operand = updatedOperand(op);
  return operand ? operand->get() : Value();
}

Value beforeUpdates(Value tensor) {
  while (Value earlier = updatedTensor(tensor.getDefiningOp()))
    tensor = earlier;
  return tensor;
}

Value barrier(ImplicitLocOpBuilder &b, Value value) {
  return createOp(b, "util.optimization_barrier", value, value.getType())->getResult(0);
}

void takeOver(ImplicitLocOpBuilder &b, BlockArgument argument) {
  auto type = cast<RankedTensorType>(argument.getType());
  auto uses = llvm::to_vector(llvm::make_pointer_range(argument.getUses()));
  argument.setType(OpaqueType::get(b.getStringAttr(kHal), "buffer_view"));
  SmallVector<Value> operands{argument};
  for (int64_t dim : llvm::seq(type.getRank()))
    if (type.isDynamicDim(dim))
      operands.push_back(createOp(b, "hal.buffer_view.dim", argument, b.getIndexType(),
                                  {{"index", b.getIndexAttr(dim)}})
                             ->getResult(0));
  auto sizes = static_cast<int32_t>(type.getNumDynamicDims());
  Operation *import = createOp(b, "hal.tensor.import", operands, type,
                               {{"consume", b.getUnitAttr()},
                                {"operandSegmentSizes", b.getDenseI32ArrayAttr({1, sizes, 0, 0})},
                                {"target_encoding", TypeAttr::get(type)}});
  for (OpOperand *use : uses)
    use->set(import->getResult(0));
}

void eraseDeadOps(Operation *root) {
  root->walk<WalkOrder::PostOrder, ReverseIterator>([&](Operation *op) {
    if (op != root && op->use_empty() && (isDispatch(op) || wouldOpBeTriviallyDead(op)))
      op->erase();
  });
}

Attribute opaque(Builder &b, StringRef dialect, const Twine &text, Type type) {
  return OpaqueAttr::get(b.getStringAttr(dialect), text.str(), type ? type : b.getNoneType());
}

Value readParameter(ImplicitLocOpBuilder &b, StringRef name, RankedTensorType type) {
  ImplicitLocOpBuilder outside(b.getLoc(), b.getBlock()->getParentOp());
  createOp(
      outside, "util.global", {}, {},
      {{"sym_name", b.getStringAttr(name)},
       {"sym_visibility", b.getStringAttr("private")},
       {"type", TypeAttr::get(type)},
       {"initial_value", opaque(b, kFlow, R"(parameter.named<"model"::")" + name + "\">", type)}});
  NamedAttribute global("global", FlatSymbolRefAttr::get(b.getContext(), name));
  return createOp(b, "util.global.load", {}, type, global)->getResult(0);
}

Value partOf(ImplicitLocOpBuilder &b, Value vector, int64_t start, RankedTensorType type) {
  Value first = Size(start).materialize(b), count = Size(type.getNumElements()).materialize(b);
  Value part =
      createOp(b, "flow.tensor.slice", {vector, first, count}, type.clone(type.getNumElements()),
               {{"operandSegmentSizes", b.getDenseI32ArrayAttr({1, 0, 1, 1, 0})}})
          ->getResult(0);
  return createOp(b, "flow.tensor.reshape", part, type,
                  {{"operandSegmentSizes", b.getDenseI32ArrayAttr({1, 0, 0})}})
      ->getResult(0);
}

} // namespace kiln::iree
