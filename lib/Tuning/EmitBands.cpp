#include "Bands.h"
#include "Tiles.h"

namespace kiln {

/// What a float costs, in multiply-adds, when one kernel writes it and another reads it.
constexpr double kTraffic = 24;
constexpr int64_t kBandItemsPerThread = 8;

namespace {
/// The last three of a nest's parallel loops, and the loop over images.
struct Image {
  static std::optional<Image> of(const Nest &nest) {
    Loops loops = nest.parallelLoops();
    if (loops.size() < 3 || loops.size() > 4 || loops.back() != nest.vectorLoop)
      return std::nullopt;
    Image image{{}, loops.end()[-3], loops.end()[-2], {loops.begin(), loops.end() - 3}};
    image.height = nest.extents[image.y].staticValue();
    image.width = nest.extents[image.x].staticValue();
    image.channels = nest.extents[nest.vectorLoop].staticValue();
    image.count = nest.iterations(image.batch);
    return std::min({image.height, image.width, image.channels}) > 0 ? std::optional(image)
                                                                     : std::nullopt;
  }

  Size count;
  int64_t y, x;
  Loops batch;
  int64_t height = 0, width = 0, channels = 0;
};
} // namespace

/// Whether it multiplies by weights that are the same for all its rows.
static bool isConvolution(const Nest &nest) {
  return nest.sharesWeights && nest.inputs[streamedInput(nest)].strides[nest.vectorLoop].is(0);
}

static bool isF32(const View &view) { return view.buffer.type.getElementType().isF32(); }

namespace {

class Bands {
public:
  Bands(const StoredNest &producer, const StoredNest &window, const StoredNest *consumer,
        const CpuTarget &target)
      : producer(producer), window(window), consumer(consumer), target(target) {}

  bool match() {
    std::optional<Image> first = Image::of(producer.nest), second = Image::of(window.nest);
    if (!first || !second || !isConvolution(producer.nest) || !isChannelwise(window.nest) ||
        !isF32(producer.output) || !first->count.sameAs(second->count) ||
        first->channels != second->channels || first->channels % target.lanes != 0)
      return false;
    std::tie(in, out) = std::pair(*first, *second);
    size_t buffers = producer.nest.inputs.size() + window.nest.inputs.size() +
                     (consumer ? consumer->nest.inputs.size() : 0);
    return buffers <= kMostBuffers && findBorder() && findWindow() &&
           (!consumer || readsPixels()) && chooseBands();
  }

  Value emit(const KernelContext &context) {
    Nest reading = window.nest;
    View &image = reading.inputs[streamedInput(reading)], written = window.output;
    image = inChunk(image, reading, out.batch);
    if (consumer)
      written.buffer = {};
    int64_t fewestRows = out.height - (bands - 1) * band;
    SmallVector<TiledNest, 3> nests{{producer.nest,
                                     inChunk(producer.output, producer.nest, in.batch), target,
                                     fewestProduced() * in.width},
                                    {reading, written, target, fewestRows * out.width}};
    if (consumer) {
      Nest last = consumer->nest;
      last.inputs[streamedInput(last)].buffer = {};
      nests.emplace_back(last, consumer->output, target, fewestRows * out.width);
    }
    SmallVector<iree::Buffer> buffers;
    Size operations = 0;
    for (TiledNest &tiled : nests) {
      tiled.pack(context);
      llvm::append_range(buffers, tiled.buffers());
      operations = operations + tiled.operations();
    }
    Value stored =
        context.kernels.dispatch(context.b, "bands_" + nests[0].sizes(),
                                 out.count * bands * llvm::divideCeilSigned(chunks, chunksPerItem),
                                 buffers, (consumer ? *consumer : window).output.buffer,
                                 [&](iree::KernelBody &b) { emitItem(b, nests); });
    noteOperations(stored, operations);
    return stored;
  }

private:
  /// The producer must write images of [row, column, channel], perhaps with a border.
  bool findBorder() {
    const View &view = producer.output;
    int64_t rowStride = view.strides[in.y].staticValue(), offset = view.offset.staticValue();
    if (view.buffer.shape.size() != 4 || !view.buffer.shape[0].sameAs(in.count) ||
        !view.buffer.shape[3].is(in.channels) || !view.strides[in.x].is(in.channels))
      return false;
    paddedHeight = view.buffer.shape[1].staticValue();
    paddedWidth = view.buffer.shape[2].staticValue();
    if (paddedHeight < in.height || paddedWidth < in.width ||
        rowStride != paddedWidth * in.channels)
      return false;
    std::tie(top, left) = std::pair(offset / rowStride, offset % rowStride / in.channels);
    return true;
  }

  /// Each loop of the window must move along the rows or the columns of that image, and stay
  /// inside.
  bool findWindow() {
    const Nest &nest = window.nest;
    const View &image = nest.inputs[streamedInput(nest)];
    int64_t rowStride = paddedWidth * in.channels, across = 0;
    Loops moving = nest.reductionLoops;
    moving.push_back(out.x);
    for (int64_t loop : moving) {
      int64_t stride = image.strides[loop].staticValue(), steps = nest.extents[loop].staticValue();
      if (stride <= 0 || steps <= 0 || stride % in.channels != 0)
        return false;
      if (stride % rowStride == 0 && loop != out.x)
        span += (steps - 1) * (stride / rowStride);
      else
        across += (steps - 1) * (stride / in.channels);
    }
    int64_t down = image.strides[out.y].staticValue();
    rowStep = down / rowStride;
    return image.offset.is(0) && down > 0 && down % rowStride == 0 && across < paddedWidth &&
           rowsUnder(out.height) <= paddedHeight &&
           llvm::all_of(
               out.batch,
               [&](int64_t loop) { return image.strides[loop].is(paddedHeight * rowStride); });
  }

  /// Whether the consumer's rows are the window's pixels in order, and its reduction their
  /// channels.
  bool readsPixels() const {
    const Nest &nest = consumer->nest;
    std::optional<Image> own = Image::of(nest);
    if (!own || !isConvolution(nest) || nest.reductionLoops.size() != 1 || !isF32(window.output))
      return false;
    auto isDense = [&](const View &view, const Image &image, int64_t channel) {
      return view.offset.is(0) && view.strides[channel].is(1) &&
             view.strides[image.x].is(out.channels) &&
             view.strides[image.y].is(out.width * out.channels) &&
             llvm::all_of(image.batch, [&](int64_t loop) {
               return view.strides[loop].is(out.height * out.width * out.channels);
             });
    };
    return !window.nest.border && own->height == out.height && own->width == out.width &&
           own->count.sameAs(out.count) && nest.iterations(nest.reductionLoops).is(out.channels) &&
           isDense(window.output, out, window.nest.vectorLoop) &&
           isDense(nest.inputs[streamedInput(nest)], *own, nest.reductionLoops[0]);
  }

  /// The rows of the padded image that so many rows of windows cover.
  int64_t rowsUnder(int64_t rows) const { return (rows - 1) * rowStep + span; }

  /// The rows of the producer that a band needs, given the band's own.
  Span producedFor(const Span &rows) const {
    return {max(rows.first * rowStep - top, 0),
            min((rows.end - 1) * rowStep + span - top, in.height)};
  }

  int64_t fewestProduced() const {
    int64_t fewest = in.height;
    for (int64_t first = 0; first < out.height; first += band) {
      Span rows = producedFor({first, std::min(first + band, out.height)});
      fewest = std::min(fewest, (rows.end - rows.first).staticValue());
    }
    return fewest;
  }

  int64_t chunkFloats() const { return rowsUnder(band) * paddedWidth * chunk; }
  int64_t bandFloats() const { return band * out.width * out.channels; }

  /// The time for one channel of all images, in multiply-adds, or infinity if the band does not
  /// fit.
  double cost(bool withConsumer) const {
    if (chunkFloats() + (withConsumer ? bandFloats() : 0) > kMostScratchFloats ||
        fewestProduced() < 1)
      return std::numeric_limits<double>::infinity();
    auto number = [](const Size &size) {
      return static_cast<double>(std::max<int64_t>(size.staticValue(), 1));
    };
    double depth = number(producer.nest.iterations(producer.nest.reductionLoops));
    double filters = consumer ? number(consumer->nest.extents[consumer->nest.vectorLoop]) : 0;
    double images = number(out.count), pixels = number(band * out.width),
           threads = number(target.threads);
    double produced =
        number(std::min(rowsUnder(band) - (bands == 2 ? top : 0), in.height) * in.width);
    double each = produced * (depth + 4) + depth * kTraffic / 4;
    double after = pixels * filters + (withConsumer ? filters * kTraffic / 4 : pixels * kTraffic);
    // The last items leave threads idle, and seldom end together.
    double items = images * number(bands * (withConsumer ? 1 : chunks));
    double delay = (std::ceil(items / threads) + 0.15) * threads / items;
    return images * number(bands) * (withConsumer ? (each + after) * delay : each * delay + after);
  }

  bool chooseBands() {
    TiledNest alone(producer.nest, producer.output, target);
    auto isOneMatrix = [&](const StoredNest &each) {
      return TiledNest(each.nest, each.output, target).s.batches.is(1);
    };
    if (!alone.s.batches.is(1) || !isOneMatrix(window) || (consumer && !isOneMatrix(*consumer)))
      return false;
    chunk = alone.s.panelWidth();
    chunks = alone.s.panels.staticValue();
    auto best = [&](bool withConsumer) {
      std::pair<double, int64_t> found{std::numeric_limits<double>::infinity(), 1};
      for (int64_t rows : llvm::seq_inclusive<int64_t>(1, std::min<int64_t>(out.height, 64))) {
        setBand(rows);
        found = std::min(found, {cost(withConsumer), rows});
      }
      setBand(found.second);
      return found.first;
    };
    int64_t images = std::max<int64_t>(out.count.staticValue(), 1);
    int64_t depth = producer.nest.iterations(producer.nest.reductionLoops).staticValue();
    double pair = best(false);
    if (consumer) {
      chunksPerItem = chunks;
      return best(true) < pair;
    }
    int64_t together = panelsPerCacheLine(chunk);
    chunksPerItem = std::clamp<int64_t>(images * bands * chunks /
                                            (kBandItemsPerThread * target.threads * together),
                                        1, chunks) *
                    together;
    return pair < static_cast<double>(images) *
                      (static_cast<double>(in.height * in.width) *
                           (static_cast<double>(depth) + 4 + kTraffic) +
                       static_cast<double>(out.height * out.width + depth) * kTraffic);
  }

  void setBand(int64_t rows) {
    band = rows;
    bands = llvm::divideCeilSigned(out.height, rows);
  }

  /// A view of the producer's result becomes one of scratch memory, with a chunk of the channels.
  View inChunk(View view, const Nest &nest, const Loops &batch) const {
    for (int64_t loop : llvm::seq(std::ssize(view.strides)))
      if (loop != nest.vectorLoop)
        view.strides[loop] = llvm::is_contained(batch, loop) || nest.extents[loop].is(1)
                                 ? 0
                                 : view.strides[loop] / in.channels * chunk;
    view.buffer = {};
    return view;
  }

  /// Fills all of the chunk's memory that the producer will not write.
  void fillBorder(iree::KernelBody &b, Value memory, const Size &firstPixel,
                  const Size &rows) const {
    tensor::PadOp pad = producer.nest.border;
    TypedAttr element;
    if (!pad || !matchPattern(pad.getConstantPaddingValue(), m_Constant(&element)))
      return;
    VectorCode code(b, target.lanes);
    int64_t vectors = chunk / target.lanes;
    auto fill = [&](const Size &first, const Size &end) {
      code.repeat(first * vectors, end * vectors, [&](const Size &vector) {
        code.store(code.splat(element), memory, vector * target.lanes);
      });
    };
    fill(0, firstPixel);
    code.repeat(1, rows, [&](const Size &row) {
      Size next = firstPixel + row * paddedWidth;
      fill(next - (paddedWidth - in.width), next);
    });
    fill(firstPixel + (rows - 1) * paddedWidth + in.width, chunkFloats() / chunk);
  }

  void emitItem(iree::KernelBody &b, ArrayRef<TiledNest> nests) const {
    Size image = b.item();
    Size firstChunk = b.peel(image, llvm::divideCeilSigned(chunks, chunksPerItem)) * chunksPerItem;
    Size firstRow = b.peel(image, bands) * band;
    Span rows{firstRow, min(firstRow + band, out.height)}, produced = producedFor(rows);
    auto pixelsOf = [&](const Span &lines, const Image &sizes) -> Span {
      return {(image * sizes.height + lines.first) * sizes.width,
              (image * sizes.height + lines.end) * sizes.width};
    };
    Span pixels = pixelsOf(rows, out);

    TileCode producing(b, nests[0]), sliding(b, nests[1]);
    Memory &written = producing.output, &read = sliding.inputs[streamedInput(window.nest)];
    written.memref = read.memref = b.scratch(chunkFloats(), b.getF32Type());
    // The memory starts with the padded row under the band's first window.
    Size origin = 0 - firstRow * (rowStep * paddedWidth),
         corner = origin + (top * paddedWidth + left);
    fillBorder(b, written.memref, corner + produced.first * paddedWidth,
               produced.end - produced.first);
    if (consumer)
      sliding.output = {b.scratch(bandFloats(), b.getF32Type()), 0 - pixels.first * out.channels,
                        sliding.output.strides};

    VectorCode(b, target.lanes)
        .repeat(firstChunk, min(firstChunk + chunksPerItem, chunks), [&](const Size &panel) {
          Size column = producing.firstColumn(panel), first = panel * (chunk / target.lanes);
          written.offset = corner * chunk - column;
          read.offset = origin * chunk - column;
          producing.run({panel, panel + 1}, pixelsOf(produced, in));
          sliding.run({first, min(first + chunk / target.lanes, in.channels / target.lanes)},
                      pixels);
        });
    if (!consumer)
      return;
    TileCode consuming(b, nests[2]);
    Memory &source = consuming.inputs[streamedInput(consumer->nest)];
    std::tie(source.memref, source.offset) =
        std::pair(sliding.output.memref, sliding.output.offset);
    consuming.run({0, nests[2].s.panels}, pixels);
  }

  const StoredNest &producer, &window, *consumer;
  const CpuTarget &target;
  /// What the producer and the window compute.
  Image in, out;
  int64_t paddedHeight = 0, paddedWidth = 0, top = 0, left = 0;
  /// The rows that one window covers, and by how many it moves.
  int64_t span = 1, rowStep = 0;
  /// A band is some rows of the window's result, and a chunk the channels of one of the producer's
  /// panels.
  int64_t band = 0, bands = 0, chunk = 0, chunks = 0, chunksPerItem = 0;
};

} // namespace

Value emitBands(const KernelContext &context, ArrayRef<StoredNest> earlier, const StoredNest &last,
                const CpuTarget &target) {
  if (earlier.empty() || earlier.size() > 2)
    return {};
  bool isWindow = earlier.size() == 1;
  Bands bands(earlier[0], isWindow ? last : earlier[1], isWindow ? nullptr : &last, target);
  return bands.match() ? bands.emit(context) : Value();
}

} // namespace kiln
