#include "kiln/Tuning/Nest.h"

namespace kiln {

namespace {

/// Rebuilds the loop over memory. The result holds a copy of the carried tensor, and is updated in
/// place.
class UpdateEmitter {
public:
  UpdateEmitter(iree::KernelBody &b, scf::ForOp loop, ArrayRef<iree::Buffer> inputs)
      : b(b), loop(loop), inputs(inputs) {}

  void emit(const SetVector<Value> &captured) {
    for (Value value : captured) {
      if (matchPattern(value, m_Constant()) && !isa<TensorType>(value.getType()))
        b.clone(*value.getDefiningOp(), values);
      else if (value.getType().isIndex())
        values.map(value, b.import(Size(b, value)).materialize(b));
    }
    Value from = b.memory(inputs[0].value), result = b.memory({});
    for (const iree::Buffer &input : inputs)
      memories[input.value] = b.memory(input.value);
    memories[Value()] = result;
    scf::buildLoopNest(
        b, b.getLoc(), Size(0).materialize(b), product(b.import(inputs[0].shape)).materialize(b),
        Size(1).materialize(b), [&](OpBuilder &, Location, ValueRange at) {
          memref::StoreOp::create(b, memref::LoadOp::create(b, from, at), result, at);
        });
    rebuild(loop);
  }

private:
  /// The memory of `tensor`, and the position of an element in it.
  std::pair<Value, Value> address(Value tensor, ValueRange indices) {
    bool isCarried = loop->isAncestor(tensor.getParentBlock()->getParentOp());
    const iree::Buffer &buffer =
        isCarried ? inputs[0] : *llvm::find_if(inputs, [&](const iree::Buffer &input) {
          return input.value == tensor;
        });
    Size flat = 0;
    for (auto [index, size] : llvm::zip(indices, b.import(buffer.shape)))
      flat = flat * size + Size(b, values.lookup(index));
    return {memories[isCarried ? Value() : tensor], flat.materialize(b)};
  }

  void rebuild(Operation *op) {
    if (auto inner = dyn_cast<scf::ForOp>(op)) {
      auto copy =
          scf::ForOp::create(b, values.lookup(inner.getLowerBound()),
                             values.lookup(inner.getUpperBound()), values.lookup(inner.getStep()));
      OpBuilder::InsertionGuard guard(b);
      b.setInsertionPointToStart(copy.getBody());
      values.map(inner.getInductionVar(), copy.getInductionVar());
      for (Operation &nested : inner.getBody()->without_terminator())
        rebuild(&nested);
    } else if (auto read = dyn_cast<tensor::ExtractOp>(op)) {
      auto [memory, at] = address(read.getTensor(), read.getIndices());
      Value element = memref::LoadOp::create(b, memory, at);
      values.map(read.getResult(), read.getType().isInteger(1)
                                       ? arith::TruncIOp::create(b, read.getType(), element)
                                       : element);
    } else if (auto write = dyn_cast<tensor::InsertOp>(op)) {
      auto [memory, at] = address(write.getDest(), write.getIndices());
      Value element = values.lookup(write.getScalar());
      memref::StoreOp::create(b,
                              element.getType().isInteger(1)
                                  ? arith::ExtUIOp::create(b, b.getI8Type(), element)
                                  : element,
                              memory, at);
    } else {
      b.clone(*op, values);
    }
  }

  iree::KernelBody &b;
  scf::ForOp loop;
  ArrayRef<iree::Buffer> inputs;
  IRMapping values;
  DenseMap<Value, Value> memories;
};

} // namespace

Value emitUpdateLoop(ImplicitLocOpBuilder &b, Views &views, iree::Kernels &kernels,
                     scf::ForOp loop) {
  // One write, at the end of the innermost body, leaves no reader of an older value.
  WalkResult shape = loop.getRegion().walk([](Operation *op) {
    bool isLast = op->getNextNode() && op->getNextNode()->hasTrait<OpTrait::IsTerminator>();
    bool fits = isa<tensor::InsertOp, scf::ForOp>(op)
                    ? isLast && op->getNumResults() == 1
                    : isa<tensor::ExtractOp, scf::YieldOp>(op) ||
                          llvm::none_of(op->getOperandTypes(), llvm::IsaPred<TensorType>);
    return fits ? WalkResult::advance() : WalkResult::interrupt();
  });
  auto type = dyn_cast<RankedTensorType>(loop.getResult(0).getType());
  if (shape.wasInterrupted() || !type)
    return {};

  SetVector<Value> captured{loop->operand_begin(), loop->operand_end()};
  getUsedValuesDefinedAbove(loop.getRegion(), captured);
  SmallVector<iree::Buffer, 4> inputs{
      {loop.getInitArgs()[0], type, views.shape(loop.getInitArgs()[0])}};
  for (Value value : captured) {
    if (auto tensor = dyn_cast<RankedTensorType>(value.getType()))
      inputs.push_back({value, tensor, views.shape(value)});
    else if (!value.getType().isIndex() && !matchPattern(value, m_Constant()))
      return {};
  }
  Value result = kernels.dispatch(
      b, "update", 1, inputs, {{}, type, inputs[0].shape},
      [&](iree::KernelBody &body) { UpdateEmitter(body, loop, inputs).emit(captured); });
  views.noteShape(result, inputs[0].shape);
  return result;
}

} // namespace kiln
