#include "kiln/Tuning/ScalarKernels.h"

namespace kiln {

static bool isOutside(Value value, Region &region) {
  return !region.isAncestor(value.getParentRegion());
}

std::optional<ScalarCode> ScalarCode::of(Views &views, Region &region) {
  ScalarCode code;
  code.region = &region;
  bool fits = true;
  visitUsedValuesDefinedAbove(region, region, [&](OpOperand *use) {
    Value value = use->get();
    if (!isa<ShapedType>(value.getType()))
      return;
    auto dim = dyn_cast<tensor::DimOp>(use->getOwner());
    fits &= dim ? dim.getConstantIndex().has_value() : isa<tensor::ExtractOp>(use->getOwner());
    if (fits && !code.tensors.contains(value))
      code.tensors[value] = {views.of(value), views.shape(value)};
  });
  return fits ? std::optional(code) : std::nullopt;
}

SmallVector<iree::Buffer> ScalarCode::buffers() const {
  return llvm::map_to_vector(tensors, [](const auto &entry) { return entry.second.first.buffer; });
}

Value halfOf(ImplicitLocOpBuilder &b, Value whole, int64_t shift) {
  Value bits = arith::ShRUIOp::create(b, whole, arith::ConstantIntOp::create(b, shift, 64));
  return arith::TruncIOp::create(b, b.getI32Type(), bits);
}

Value readView(iree::KernelBody &b, const View &view, ArrayRef<Size> indices) {
  Size position = positionOf(b.import(view.offset), b.import(view.strides), indices);
  return b.load(b.memory(view.buffer.value), position, view.buffer.type.getElementType());
}

iree::Buffer emitCopy(const KernelContext &context, Value tensor) {
  iree::Buffer source = context.views.buffer(tensor), copy{{}, source.type, source.shape};
  int64_t perItem = context.kernels.device == iree::Device::Cpu ? 1 << 14 : 1;
  Size count = product(source.shape);
  auto emit = [&](iree::KernelBody &b) {
    Size first = b.item() * perItem, end = min(first + perItem, b.import(count));
    auto loop =
        scf::ForOp::create(b, first.materialize(b), end.materialize(b), Size(1).materialize(b));
    b.setInsertionPointToStart(loop.getBody());
    Size at(b, loop.getInductionVar());
    b.store(b.load(b.memory(tensor), at, source.type.getElementType()), b.memory({}), at);
  };
  copy.value =
      context.kernels.dispatch(context.b, "copy", ceilDiv(count, perItem), source, copy, emit);
  return copy;
}

Value ScalarCode::lookup(iree::KernelBody &b, Value value, const IRMapping &values) const {
  return isOutside(value, *region) ? b.importNumber(value) : values.lookup(value);
}

void ScalarCode::copy(iree::KernelBody &b, Operation *op, IRMapping &values) const {
  if (auto dim = dyn_cast<tensor::DimOp>(op)) {
    const Shape &shape = tensors.find(dim.getSource())->second.second;
    return values.map(dim, b.import(shape[dim.getConstantIndex().value_or(0)]).materialize(b));
  }
  if (auto read = dyn_cast<tensor::ExtractOp>(op)) {
    Shape at;
    for (Value index : read.getIndices())
      at.emplace_back(b, lookup(b, index, values));
    return values.map(read, readView(b, tensors.find(read.getTensor())->second.first, at));
  }
  for (Value operand : op->getOperands())
    values.map(operand, lookup(b, operand, values));
  Operation *copied = b.insert(op->cloneWithoutRegions(values));
  OpBuilder::InsertionGuard guard(b);
  for (auto [from, to] : llvm::zip(op->getRegions(), copied->getRegions())) {
    for (Block &block : from) {
      b.createBlock(&to);
      for (BlockArgument argument : block.getArguments())
        values.map(argument, to.back().addArgument(argument.getType(), argument.getLoc()));
      for (Operation &nested : block)
        copy(b, &nested, values);
    }
  }
}

} // namespace kiln
