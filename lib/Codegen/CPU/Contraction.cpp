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
  // With the sizes as arguments, all layers share one kernel.
  iree::Buffer result = padded;
  result.shape = asArguments(context.b, padded.shape);
  Shape first = asArguments(context.b, before), box = asArguments(context.b, inner);
  size_t dim = padded.shape.size() - 2;
  // An item takes some lines. It fills each whole if it is outside the box, and otherwise its ends.
  Size lines = product(ArrayRef(padded.shape).take_front(dim));
  Size each = max(kGrain / max(padded.shape.back(), 1), 1), count = asArgument(context.b, lines),
       share = asArgument(context.b, each);
  auto emit = [&](iree::KernelBody &b) {
    Shape shape = b.import(result.shape);
    Size start = b.item * b.import(share);
    Size line(b,
              b.enterLoop(start, min(start + b.import(share), b.import(count))).getInductionVar());
    Shape at = b.unflatten(line, ArrayRef(shape).take_front(dim));
    Value isInside = liesWithin(b, at, first, box, result.shape);
    Size skipped(b, arith::SelectOp::create(b, isInside, b.import(box[dim]).materialize(b),
                                            Size(0).materialize(b)));
    Size side(b, b.enterLoop(0, 2).getInductionVar()), left = b.import(first[dim]);
    Size from = side * (left + skipped), to = left + side * (shape[dim] - left);
    Size index(b, b.enterLoop((line * shape[dim] + from) * shape.back(),
                              (line * shape[dim] + to) * shape.back())
                      .getInductionVar());
    b.store(b.importNumber(element), b.memory({}), index);
  };
  Value value = context.dispatch("border", ceilDiv(lines, each), {}, result, emit)[0];
  context.views.noteShape(value, padded.shape);
  return value;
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
