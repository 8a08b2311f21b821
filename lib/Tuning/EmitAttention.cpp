#include "Attention.h"
#include "RowCode.h"
#include "Tiles.h"

namespace kiln {

/// A block has a multiple of this many rows where that fits, which most tiles divide.
constexpr int64_t kRowUnit = 24, kMostRows = 48;

/// Whether the view goes through memory in order, as loops of these extents run.
static bool isDense(const View &view, ArrayRef<Size> strides, ArrayRef<Size> extents) {
  return view.offset.is(0) && view.buffer.type.getElementType().isF32() &&
         llvm::all_of(llvm::zip_equal(strides, contiguousStrides(extents), extents), [](auto loop) {
           auto [stride, dense, extent] = loop;
           return extent.is(1) || continues(stride, dense, 1);
         });
}

/// Whether `view` is a dense [batch, row, column] of the nest, with `column` as its last loop.
static bool isMatrices(const TiledNest &tiled, const View &view, int64_t column) {
  Shape strides, extents;
  for (int64_t loop :
       llvm::concat<const int64_t>(tiled.s.batchLoops, tiled.s.rowLoops, ArrayRef(column))) {
    strides.push_back(view.strides[loop]);
    extents.push_back(tiled.nest.extents[loop]);
  }
  return isDense(view, strides, extents);
}

/// With weights, a block of rows would be too few to pay for reading them.
static bool isMatmul(const Nest &nest) {
  return nest.shared && !nest.sharesWeights && nest.reductionLoops.size() == 1 &&
         nest.inputs[streamedInput(nest)].strides[nest.vectorLoop].is(0);
}

/// Whether the rows turn the scores into the weights of the values, element for element.
static bool areChained(const TiledNest &scores, const OpenKernel &earlier,
                       const TiledNest &values) {
  const Rows &rows = *earlier.rows;
  const View &weights = values.nest.inputs[streamedInput(values.nest)];
  auto readsInOrder = [&](const Rows::Operand &operand) {
    Shape extents = operand.extents;
    extents.push_back(rows.columns);
    return operand.view.buffer.value != earlier.between ||
           isDense(operand.view, operand.view.strides, extents);
  };
  return rows.steps.back().isWide && areEqual(rows.rows, scores.s.batches * scores.s.rows) &&
         areEqual(rows.columns, scores.s.columns) && areEqual(values.s.rows, scores.s.rows) &&
         areEqual(values.s.batches, scores.s.batches) &&
         areEqual(values.nest.iterations(values.nest.reductionLoops), rows.columns) &&
         isMatrices(scores, scores.output, scores.nest.vectorLoop) &&
         isMatrices(values, weights, values.nest.reductionLoops[0]) &&
         llvm::all_of(rows.operands, readsInOrder);
}

Value emitAttention(const KernelContext &context, const OpenKernel &earlier, const StoredNest &last,
                    const CpuTarget &target) {
  const StoredNest &first = earlier.nests[0];
  const Rows &rows = *earlier.rows;
  if (!isMatmul(first.nest) || !isMatmul(last.nest) || first.nest.border ||
      first.nest.inputs.size() + rows.operands.size() + last.nest.inputs.size() > kMostBuffers)
    return {};
  Size queries = TiledNest(first.nest, first.output, target).s.rows;
  int64_t tiledRows = queries.isStatic() ? std::min(queries.staticValue(), kRowUnit) : kRowUnit;
  TiledNest scores(first.nest, first.output, target, tiledRows),
      values(last.nest, last.output, target, tiledRows);
  // If one row of a square matrix is too long for the scratch memory, the whole fits no machine.
  bool fits = rows.columns.isStatic() ? rows.columns.staticValue() * tiledRows <= kMostScratchFloats
                                      : areEqual(rows.columns, queries);
  if (!fits || !areChained(scores, earlier, values))
    return {};
  Size room = kMostScratchFloats / max(rows.columns, 1);
  Size block = min(max(room / kRowUnit * kRowUnit, max(min(room, kRowUnit), 1)), kMostRows);
  Size blocks = ceilDiv(queries, block), items = scores.s.batches * blocks;
  if (items.isStatic() && items.staticValue() < 2 * target.threads)
    return {};
  if (!room.isStatic())
    cf::AssertOp::create(context.b,
                         arith::CmpIOp::create(context.b, arith::CmpIPredicate::sgt,
                                               room.dynamicValue(), Size(0).materialize(context.b)),
                         "attention over a dynamic length takes at most " +
                             std::to_string(kMostScratchFloats) + " positions");

  int64_t weights = streamedInput(values.nest);
  scores.output.buffer = values.nest.inputs[weights].buffer = {};
  SmallVector<iree::Buffer> buffers = buffersOf(rows, earlier.between);
  for (TiledNest *tiled : {&scores, &values}) {
    tiled->pack(context);
    llvm::append_range(buffers, tiled->buffers());
  }
  auto emit = [&](iree::KernelBody &b) {
    Size batch = b.item(), count = b.import(queries);
    Size start = b.peel(batch, b.import(blocks)) * b.import(block);
    Span span{start, min(start + b.import(block), count)};
    // A static tile steps back from the end, and must stay within the block.
    if (count.isStatic())
      span.first = min(start, count - std::max(scores.s.tileRows, values.s.tileRows));
    Size base = batch * count, origin = 0 - (base + span.first) * b.import(rows.columns);
    Size floats = block * rows.columns;
    Value memory =
        b.scratch(floats.isStatic() ? floats.staticValue() : kMostScratchFloats, b.getF32Type());

    TileCode scoring(b, scores, batch), weighing(b, values, batch);
    for (Memory *shared : {&scoring.output, &weighing.inputs[weights]})
      std::tie(shared->memref, shared->offset) = std::pair(memory, shared->offset + origin);
    scoring.run({0, b.import(scores.s.panels)}, span);
    RowCode(b, rows, target, {memory, origin, {}}, earlier.between)
        .run({base + span.first, base + span.end});
    weighing.run({0, b.import(values.s.panels)}, span);
  };
  Value stored = context.kernels.dispatch(context.b, "attention_" + scores.sizes(), items, buffers,
                                          last.output.buffer, emit);
  noteOperations(stored, scores.operations() + operationsOf(rows) + values.operations());
  return stored;
}

} // namespace kiln
