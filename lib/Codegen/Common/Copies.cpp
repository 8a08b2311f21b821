// Kernels that visit each position of a shape, and the copies that are built on them.
#include "kiln/Codegen/Common/ScalarKernels.h"

namespace kiln {

void hoistInvariants(scf::ForOp loop) {
  for (Operation &op : llvm::make_early_inc_range(loop.getBody()->without_terminator())) {
    auto load = dyn_cast<memref::LoadOp>(op);
    bool isFixed = load ? !load.getMemRef().getDefiningOp<memref::AllocaOp>()
                        : op.getNumRegions() == 0 && isMemoryEffectFree(&op);
    if (isFixed && llvm::all_of(op.getOperands(), [&](Value operand) {
          return loop.isDefinedOutsideOfLoop(operand);
        }))
      op.moveBefore(loop);
  }
}

Sweep::Sweep(const Shape &shape, const Size &cost) : rank(shape.size()), leading(shape) {
  while (leading.size() > 1 && leading.back().is(1))
    leading.pop_back();
  width = leading.pop_back_val();
  rows = product(leading);
  columnsEach = max(kGrain / max(cost, 1), 1);
  rowsEach = max(columnsEach / max(width, 1), 1);
  parts = ceilDiv(width, columnsEach);
  groups = ceilDiv(rows, rowsEach);
}

void Sweep::run(iree::KernelBody &b, const Size &item,
                function_ref<void(const Shape &at)> emit) const {
  Shape counts = b.import({groups, parts}), place = b.unflatten(item, counts);
  auto loopOver = [&](int64_t axis, const Size &each, const Size &extent) {
    Size first = counts[axis].is(1) ? 0 : place[axis] * b.import(each);
    return b.enterLoop(first, counts[axis].is(1) ? b.import(extent)
                                                 : min(first + b.import(each), b.import(extent)));
  };
  Size row(b, loopOver(0, rowsEach, rows).getInductionVar());
  Shape at = b.unflatten(row, b.import(leading));
  scf::ForOp columns = loopOver(1, columnsEach, width);
  at.emplace_back(b, columns.getInductionVar());
  at.resize(rank, 0);
  emit(at);
  hoistInvariants(columns);
}

Value dispatchEach(const KernelContext &context, StringRef name, const Shape &shape,
                   ArrayRef<iree::Buffer> inputs, const iree::Buffer &result,
                   function_ref<void(iree::KernelBody &, const Shape &at)> emit, const Size &cost) {
  auto dispatch = [&](const Size &items, function_ref<void(iree::KernelBody &)> emitItem) {
    Value value = context.dispatch(name, items, inputs, result, emitItem)[0];
    context.views.noteShape(value, result.shape);
    return value;
  };
  if (!context.target().isCpu() || product(shape).is(1))
    return dispatch(product(shape), [&](iree::KernelBody &b) {
      emit(b, product(shape).is(1) ? Shape(shape.size(), 0) : b.unflatten(b.item, b.import(shape)));
    });

  Sweep sweep(shape, cost);
  return dispatch(sweep.items(), [&](iree::KernelBody &b) {
    sweep.run(b, b.item, [&](const Shape &at) { emit(b, at); });
  });
}

Value emitInsert(const KernelContext &context, Value source, const iree::Buffer &target,
                 const Shape &offsets, const Shape &steps) {
  View from = context.views.of(source);
  Shape shape = context.views.shape(source), strides = contiguousStrides(target.shape);
  Size first = positionOf(0, strides, offsets);
  for (auto [stride, step] : llvm::zip(strides, steps))
    stride = stride * step;
  joinLoops(shape, llvm::to_vector(llvm::seq(std::ssize(shape))), {&from.strides, &strides});
  auto element = [&](iree::KernelBody &b, const Shape &at) { return readView(b, from, at); };
  auto position = [&](iree::KernelBody &b, const Shape &at) {
    return positionOf(b.import(first), b.import(strides), at);
  };
  if (Value result =
          emitTransposing(context, shape, from.strides, from.buffer, target, element, position))
    return result;
  return dispatchEach(context, "copy", shape, from.buffer, target,
                      [&](iree::KernelBody &b, const Shape &at) {
                        Value value = element(b, at);
                        b.store(value, b.memory({}), position(b, at));
                      });
}

iree::Buffer emitCopy(const KernelContext &context, Value tensor) {
  iree::Buffer copy = context.views.buffer(tensor);
  copy.value = emitInsert(context, tensor, {{}, copy.type, copy.shape});
  return copy;
}

Value liesWithin(iree::KernelBody &b, const Shape &at, const Shape &first, const Shape &shape,
                 const Shape &whole) {
  Value isInside = arith::ConstantIntOp::create(b, 1, 1);
  for (auto [index, start, size, padded] : llvm::zip(at, first, shape, whole)) {
    if (size.sameAs(padded))
      continue;
    Value distance = (index - b.import(start)).materialize(b);
    Value fits = arith::CmpIOp::create(b, arith::CmpIPredicate::ult, distance,
                                       b.import(size).materialize(b));
    isInside = arith::AndIOp::create(b, isInside, fits);
  }
  return isInside;
}

Value emitPad(const KernelContext &context, tensor::PadOp pad) {
  Value element = pad.getConstantPaddingValue();
  if (!element || (pad.getRegion().isAncestor(element.getParentRegion()) &&
                   !matchPattern(element, m_Constant())))
    return {};
  Views &views = context.views;
  iree::Buffer result{{}, pad.getType(), views.shape(pad)};
  View source = views.of(pad.getSource());
  Shape shape = views.shape(pad.getSource()), before = views.sizes(pad.getMixedLowPad());
  auto emit = [&](iree::KernelBody &b, const Shape &to) {
    Shape at = to;
    for (auto [index, first] : llvm::zip(at, before))
      index = index - b.import(first);
    Value isInside = liesWithin(b, to, before, shape, result.shape);
    Size position = positionOf(0, contiguousStrides(b.import(result.shape)), to);
    auto finish = [&](Value value) {
      b.store(value, b.memory({}), position);
      scf::YieldOp::create(b);
    };
    scf::IfOp::create(
        b, isInside, [&](OpBuilder &, Location) { finish(readView(b, source, at)); },
        [&](OpBuilder &, Location) { finish(b.importNumber(element)); });
  };
  return dispatchEach(context, "pad", result.shape, source.buffer, result, emit);
}

} // namespace kiln
