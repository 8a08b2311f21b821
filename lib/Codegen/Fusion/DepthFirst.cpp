#include "kiln/Codegen/Fusion/DepthFirst.h"

namespace kiln {

/// What a float costs, in multiply-adds, when one kernel writes it and another reads it.
constexpr double kTraffic = 24;
constexpr int64_t kBandItemsPerThread = 8;

std::optional<DepthFirstGroup::Image> DepthFirstGroup::Image::of(const ContractionGroup &group) {
  Loops loops = group.parallelLoops();
  if (loops.size() < 3 || loops.size() > 4 || loops.back() != group.vectorLoop)
    return std::nullopt;
  Image image{{}, loops.end()[-3], loops.end()[-2], {loops.begin(), loops.end() - 3}};
  image.height = group.extents[image.y].staticValue();
  image.width = group.extents[image.x].staticValue();
  image.channels = group.extents[group.vectorLoop].staticValue();
  image.count = group.iterations(image.batch);
  return std::min({image.height, image.width, image.channels}) > 0 ? std::optional(image)
                                                                   : std::nullopt;
}

/// Whether it multiplies by weights that are the same for all its rows.
static bool isConvolution(const ContractionGroup &group) {
  return group.rhsIsWeight && group.inputs[group.lhs()].strides[group.vectorLoop].is(0);
}

/// Scratch memory is counted in floats.
static bool fitsFloat(const View &view) { return view.buffer.type.getElementTypeBitWidth() <= 32; }

/// The producer must write images of [row, column, channel], perhaps with a border.
bool DepthFirstGroup::findBorder() {
  const View &view = producer.output;
  int64_t rowStride = view.strides[in.y].staticValue(), offset = view.offset.staticValue();
  if (view.buffer.shape.size() != 4 || !view.buffer.shape[0].sameAs(in.count) ||
      !view.buffer.shape[3].is(in.channels) || !view.strides[in.x].is(in.channels))
    return false;
  paddedHeight = view.buffer.shape[1].staticValue();
  paddedWidth = view.buffer.shape[2].staticValue();
  if (paddedHeight < in.height || paddedWidth < in.width || rowStride != paddedWidth * in.channels)
    return false;
  std::tie(top, left) = std::pair(offset / rowStride, offset % rowStride / in.channels);
  return true;
}

/// Each loop of the window must move along the rows or the columns of that image, and stay
/// inside.
bool DepthFirstGroup::findWindow() {
  const ContractionGroup &group = window;
  const View &image = group.inputs[group.lhs()];
  int64_t rowStride = paddedWidth * in.channels, across = 0;
  Loops moving = group.reductionLoops;
  moving.push_back(out.x);
  for (int64_t loop : moving) {
    int64_t stride = image.strides[loop].staticValue(), steps = group.extents[loop].staticValue();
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
bool DepthFirstGroup::readsPixels() const {
  const ContractionGroup &group = *consumer;
  std::optional<Image> own = Image::of(group);
  if (!own || !isConvolution(group) || group.reductionLoops.size() != 1 ||
      !fitsFloat(window.output))
    return false;
  auto isDense = [&](const View &view, const Image &image, int64_t channel) {
    return view.offset.is(0) && view.strides[channel].is(1) &&
           view.strides[image.x].is(out.channels) &&
           view.strides[image.y].is(out.width * out.channels) &&
           llvm::all_of(image.batch, [&](int64_t loop) {
             return view.strides[loop].is(out.height * out.width * out.channels);
           });
  };
  return !window.border && own->height == out.height && own->width == out.width &&
         own->count.sameAs(out.count) && group.iterations(group.reductionLoops).is(out.channels) &&
         isDense(window.output, out, window.vectorLoop) &&
         isDense(group.inputs[group.lhs()], *own, group.reductionLoops[0]);
}

int64_t DepthFirstGroup::fewestProduced() const {
  int64_t fewest = in.height;
  for (int64_t first = 0; first < out.height; first += band) {
    Span rows = producedFor({first, std::min(first + band, out.height)});
    fewest = std::min(fewest, (rows.end - rows.first).staticValue());
  }
  return fewest;
}

/// The time for one channel of all images, in multiply-adds, or infinity if the band does not
/// fit.
double DepthFirstGroup::cost(bool withConsumer) const {
  if (chunkFloats() + (withConsumer ? bandFloats() : 0) > kMostScratchFloats ||
      fewestProduced() < 1)
    return std::numeric_limits<double>::infinity();
  auto number = [](const Size &size) {
    return static_cast<double>(std::max<int64_t>(size.staticValue(), 1));
  };
  double k = number(producer.iterations(producer.reductionLoops));
  double filters = consumer ? number(consumer->extents[consumer->vectorLoop]) : 0;
  double images = number(out.count), pixels = number(band * out.width),
         threads = number(target.getThreads());
  double produced =
      number(std::min(rowsUnder(band) - (bands == 2 ? top : 0), in.height) * in.width);
  double each = produced * (k + 4) + k * kTraffic / 4;
  double after = pixels * filters + (withConsumer ? filters * kTraffic / 4 : pixels * kTraffic);
  // The last items leave threads idle, and seldom end together.
  double items = images * number(bands * (withConsumer ? 1 : chunks));
  double delay = (std::ceil(items / threads) + 0.15) * threads / items;
  return images * number(bands) * (withConsumer ? (each + after) * delay : each * delay + after);
}

bool DepthFirstGroup::chooseBands() {
  TiledGroup alone(producer, target);
  auto isOneMatrix = [&](const ContractionGroup &each) {
    return TiledGroup(each, target).s.batches.is(1);
  };
  if (!alone.s.batches.is(1) || !isOneMatrix(window) || (consumer && !isOneMatrix(*consumer)))
    return false;
  chunk = alone.s.nr();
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
  int64_t k = producer.iterations(producer.reductionLoops).staticValue();
  double pair = best(false);
  if (consumer) {
    chunksPerItem = chunks;
    return best(true) < pair;
  }
  int64_t together = panelsPerCacheLine(chunk);
  chunksPerItem = std::clamp<int64_t>(images * bands * chunks /
                                          (kBandItemsPerThread * target.getThreads() * together),
                                      1, chunks) *
                  together;
  return pair <
         static_cast<double>(images) *
             (static_cast<double>(in.height * in.width) * (static_cast<double>(k) + 4 + kTraffic) +
              static_cast<double>(out.height * out.width + k) * kTraffic);
}

void DepthFirstGroup::setBand(int64_t rows) {
  band = rows;
  bands = llvm::divideCeilSigned(out.height, rows);
}

std::optional<DepthFirstGroup> DepthFirstGroup::of(Views &views, ArrayRef<GroupOp> parts) {
  if (parts.size() != 2 && parts.size() != 3)
    return std::nullopt;
  SmallVector<ContractionGroup, 3> groups;
  size_t tensors = 1;
  for (auto [number, part] : llvm::enumerate(parts)) {
    std::optional<ContractionGroup> group = ContractionGroup::of(views, part);
    if (!group || (number > 0 && !group->readsOnlyAsLhs(parts[number - 1]->getResult(0))))
      return std::nullopt;
    groups.push_back(*group);
    tensors += group->inputs.size() - (number > 0);
  }
  DepthFirstGroup found;
  std::tie(found.producer, found.window) = std::pair(groups[0], groups[1]);
  found.target = Target::of(parts[0]);
  std::optional<Image> first = Image::of(groups[0]), second = Image::of(groups[1]);
  if (!first || !second || !isConvolution(groups[0]) || !groups[1].isChannelwise() ||
      !fitsFloat(groups[0].output) || !first->count.sameAs(second->count) ||
      first->channels != second->channels || first->channels % found.target.lanes() != 0 ||
      tensors > found.target.maxTensors())
    return std::nullopt;
  std::tie(found.in, found.out) = std::pair(*first, *second);
  // The third must gain on the first two, which must gain by themselves.
  if (!found.findBorder() || !found.findWindow() || !found.chooseBands())
    return std::nullopt;
  if (groups.size() == 2)
    return found;
  found.consumer = groups[2];
  return found.readsPixels() && found.chooseBands() ? std::optional(found) : std::nullopt;
}

} // namespace kiln
