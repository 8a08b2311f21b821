#include "Tiles.h"
#include "kiln/Codegen/Common/Emitters.h"

namespace kiln {
namespace {

class DepthFirstCode : DepthFirstGroup {
public:
  explicit DepthFirstCode(const DepthFirstGroup &group) : DepthFirstGroup(group) {}

  Value emit(const KernelContext &context) {
    ContractionGroup producing = producer, reading = window;
    producing.output = inChunk(producer.output, producer, in.batch);
    View &image = reading.inputs[reading.lhs()];
    image = inChunk(image, reading, out.batch);
    if (consumer)
      reading.output.buffer = {};
    int64_t fewestRows = out.height - (bands - 1) * band;
    SmallVector<TiledGroup, 3> groups{{producing, target, fewestProduced() * in.width},
                                      {reading, target, fewestRows * out.width}};
    if (consumer) {
      ContractionGroup last = *consumer;
      last.inputs[last.lhs()].buffer = {};
      groups.emplace_back(last, target, fewestRows * out.width);
    }
    SmallVector<iree::Buffer> buffers;
    Size operations = 0;
    for (TiledGroup &tiled : groups) {
      tiled.pack(context);
      llvm::append_range(buffers, tiled.buffers());
      operations = operations + tiled.operations();
    }
    Value stored =
        context.dispatch("depth_first_" + groups[0].sizes(),
                         out.count * bands * llvm::divideCeilSigned(chunks, chunksPerItem), buffers,
                         (consumer ? *consumer : window).output.buffer,
                         [&](iree::KernelBody &b) { emitItem(b, groups); })[0];
    noteOperations(stored, operations);
    return withBorder(context, consumer ? *consumer : window, stored);
  }

private:
  /// A view of the producer's result becomes one of scratch memory, with a chunk of the channels.
  View inChunk(View view, const ContractionGroup &group, const Loops &batch) const {
    for (int64_t loop : llvm::seq(std::ssize(view.strides)))
      if (loop != group.vectorLoop)
        view.strides[loop] = llvm::is_contained(batch, loop) || group.extents[loop].is(1)
                                 ? 0
                                 : view.strides[loop] / in.channels * chunk;
    view.buffer = {};
    return view;
  }

  /// Fills all of the chunk's memory that the producer will not write.
  void fillBorder(iree::KernelBody &b, Value memory, const Size &firstPixel,
                  const Size &rows) const {
    tensor::PadOp pad = producer.border;
    TypedAttr element;
    if (!pad || !matchPattern(pad.getConstantPaddingValue(), m_Constant(&element)))
      return;
    VectorCode code(b, target.lanes());
    int64_t vectors = chunk / target.lanes();
    auto fill = [&](const Size &first, const Size &end) {
      code.repeat(first * vectors, end * vectors, [&](const Size &vector) {
        code.store(code.splat(element), memory, vector * target.lanes());
      });
    };
    fill(0, firstPixel);
    code.repeat(1, rows, [&](const Size &row) {
      Size next = firstPixel + row * paddedWidth;
      fill(next - (paddedWidth - in.width), next);
    });
    fill(firstPixel + (rows - 1) * paddedWidth + in.width, chunkFloats() / chunk);
  }

  void emitItem(iree::KernelBody &b, ArrayRef<TiledGroup> groups) const {
    Size image = b.item;
    Size firstChunk = b.peel(image, llvm::divideCeilSigned(chunks, chunksPerItem)) * chunksPerItem;
    Size firstRow = b.peel(image, bands) * band;
    Span rows{firstRow, min(firstRow + band, out.height)}, produced = producedFor(rows);
    auto pixelsOf = [&](const Span &lines, const Image &sizes) -> Span {
      return {(image * sizes.height + lines.first) * sizes.width,
              (image * sizes.height + lines.end) * sizes.width};
    };
    Span pixels = pixelsOf(rows, out);

    TileCode producing(b, groups[0]), sliding(b, groups[1]);
    Memory &written = producing.output, &read = sliding.inputs[window.lhs()];
    written.memref = read.memref =
        b.scratch(chunkFloats(), producer.output.buffer.type.getElementType());
    // The memory starts with the padded row under the band's first window.
    Size origin = 0 - firstRow * (rowStep * paddedWidth),
         corner = origin + (top * paddedWidth + left);
    fillBorder(b, written.memref, corner + produced.first * paddedWidth,
               produced.end - produced.first);
    if (consumer)
      sliding.output = {b.scratch(bandFloats(), window.output.buffer.type.getElementType()),
                        0 - pixels.first * out.channels, sliding.output.strides};

    VectorCode(b, target.lanes())
        .repeat(firstChunk, min(firstChunk + chunksPerItem, chunks), [&](const Size &panel) {
          Size column = producing.firstColumn(panel), first = panel * (chunk / target.lanes());
          written.offset = corner * chunk - column;
          read.offset = origin * chunk - column;
          producing.run({panel, panel + 1}, pixelsOf(produced, in));
          sliding.run({first, min(first + chunk / target.lanes(), in.channels / target.lanes())},
                      pixels);
        });
    if (!consumer)
      return;
    TileCode consuming(b, groups[2]);
    Memory &source = consuming.inputs[consumer->lhs()];
    std::tie(source.memref, source.offset) =
        std::pair(sliding.output.memref, sliding.output.offset);
    consuming.run({0, groups[2].s.panels}, pixels);
  }
};

} // namespace

Values emitOnCpu(const KernelContext &context, const DepthFirstGroup &group) {
  return {DepthFirstCode(group).emit(context)};
}

} // namespace kiln
