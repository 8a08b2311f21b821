// Chooses the kernels of a contraction group.
#include "Tiles.h"
#include "kiln/Codegen/Common/Emitters.h"
#include "kiln/Codegen/Common/ScalarKernels.h"

namespace kiln {

void finishVector(VectorCode &code, const ContractionGroup &group, const Shape &at, Value sums) {
  for (const Stage &stage : group.epilogue)
    sums = code.evaluate(stage, sums, [&](int64_t input) {
      Memory memory = code.import(group.inputs[input]);
      return code.load(memory.memref, positionOf(memory.offset, memory.strides, at),
                       memory.strides[group.vectorLoop]);
    });
  Memory written = code.import(group.output);
  code.store(sums, written.memref, positionOf(written.offset, written.strides, at));
}

Value emitBorder(const KernelContext &context, const iree::Buffer &padded, const Shape &before,
                 const Shape &inner, Value element) {
  const Shape &shape = padded.shape;
  auto emit = [&](iree::KernelBody &b, const Shape &at) {
    auto fill = [&](OpBuilder &, Location) {
      {
        OpBuilder::InsertionGuard guard(b);
        Size first = positionOf(0, contiguousStrides(b.import(shape)), at);
        Size index(b, b.enterLoop(first, first + b.import(shape.back())).getInductionVar());
        b.store(b.importNumber(element), b.memory({}), index);
      }
      scf::YieldOp::create(b);
    };
    Value isInside = liesWithin(b, at, before, inner, shape);
    scf::IfOp::create(b, arith::XOrIOp::create(b, isInside, arith::ConstantIntOp::create(b, 1, 1)),
                      fill);
  };
  return dispatchEach(context, "border", Shape(shape.begin(), shape.end() - 1), {}, padded, emit);
}

Value withBorder(const KernelContext &context, const ContractionGroup &group, Value stored) {
  tensor::PadOp pad = group.border;
  if (!pad)
    return stored;
  return emitBorder(context, {stored, group.output.buffer.type, group.output.buffer.shape},
                    group.borderBefore,
                    applyPermutation(context.views.shape(pad.getSource()), group.order),
                    pad.getConstantPaddingValue());
}

Values emitOnCpu(const KernelContext &context, const ContractionGroup &group) {
  Value stored = emitWinograd(context, group);
  stored = stored ? stored : emitOuterProducts(context, group);
  return {
      withBorder(context, group, stored ? stored : emitTiles(context, {group, context.target()}))};
}

} // namespace kiln
