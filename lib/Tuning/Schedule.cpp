#include "Schedule.h"

#include <numeric>

namespace kiln {

constexpr int64_t kFloatBytes = 4;
/// Half of a small L2 cache.
constexpr int64_t kCacheBytes = 256 << 10;
/// Half of an L1 cache.
constexpr int64_t kNearBytes = 16 << 10;
/// The block of a panel in use, and the one being fetched, leave room in L2 for the rows.
constexpr int64_t kBlockBytes = 96 << 10;
/// Fewer multiply-adds than this do not pay for handing out a work item.
constexpr int64_t kSmallestItem = 1 << 16;
/// Larger ones only leave threads idle at the end of a kernel.
constexpr int64_t kLargestItem = 1 << 22;
constexpr int64_t kItemsPerThread = 16;

/// A stand-in for a dynamic size, to choose between schedules.
constexpr int64_t kTypicalSize = 120;

static int64_t estimate(const Size &size, int64_t typical = kTypicalSize) {
  return size.isStatic() ? size.staticValue() : typical;
}

bool decodesWeights(const Nest &nest) {
  return nest.weight && nest.sharesWeights && !nest.isDecoded && !isa<BlockArgument>(nest.weight);
}

bool isChannelwise(const Nest &nest) {
  return nest.reduction && nest.inputs[streamedInput(nest)].strides[nest.vectorLoop].is(1);
}

int64_t panelsPerCacheLine(int64_t width) {
  return width % (kCacheLineFloats / 2) == 0 ? kCacheLineFloats / std::gcd(width, kCacheLineFloats)
                                             : 1;
}

/// Merges `outer` into `inner` if every view steps through them as through one loop.
static bool merge(Nest &nest, ArrayRef<const View *> views, int64_t outer, int64_t inner) {
  if (!llvm::all_of(views, [&](const View *view) {
        return continues(view->strides[outer], view->strides[inner], nest.extents[inner]);
      }))
    return false;
  nest.extents[inner] = nest.extents[inner] * std::exchange(nest.extents[outer], 1);
  return true;
}

static void mergeNeighbours(Nest &nest, ArrayRef<const View *> views, Loops &loops) {
  for (int64_t i = std::ssize(loops) - 2; i >= 0; --i)
    if (loops[i] != nest.vectorLoop && merge(nest, views, loops[i], loops[i + 1]))
      loops.erase(loops.begin() + i);
}

/// Reading in place pays only for a small matrix whose rows are whole vectors already.
static bool needsPacking(const Nest &nest) {
  if (!nest.shared || nest.inputs[*nest.shared].strides[nest.vectorLoop].is(0))
    return false;
  const View &shared = nest.inputs[*nest.shared];
  Size columns = nest.extents[nest.vectorLoop];
  return nest.sharesWeights || !nest.scales.empty() || !shared.strides[nest.vectorLoop].is(1) ||
         !columns.isStatic() || nest.reductionLoops.size() != 1 ||
         estimate(shared.strides[nest.reductionLoops[0]], kCacheBytes) *
                 estimate(nest.iterations(nest.reductionLoops)) * kFloatBytes >
             kCacheBytes;
}

void simplifyLoops(Nest &nest, View &output, bool keepsColumns) {
  SmallVector<const View *> views(llvm::make_pointer_range(nest.inputs));
  views.push_back(&output);
  Loops parallel = nest.parallelLoops();
  if (keepsColumns)
    llvm::erase(parallel, nest.vectorLoop);
  mergeNeighbours(nest, views, parallel);
  if (keepsColumns)
    parallel.push_back(nest.vectorLoop);
  nest.resultDims = {parallel};

  if (!nest.reduction)
    return;
  const View &streamed = nest.inputs[streamedInput(nest)];
  llvm::stable_sort(nest.reductionLoops, [&](int64_t lhs, int64_t rhs) {
    return estimate(streamed.strides[lhs], 1 << 30) > estimate(streamed.strides[rhs], 1 << 30);
  });
}

Words formWords(Nest &nest) {
  Words words;
  if (!nest.shared)
    return words;
  const View &shared = nest.inputs[*nest.shared], &streamed = nest.inputs[streamedInput(nest)];
  words.type = shared.buffer.type.getElementType();
  if (nest.reductionLoops.empty() || !words.type.isInteger() ||
      shared.strides[nest.vectorLoop].is(0))
    return words;
  int64_t last = nest.reductionLoops.back(), extent = nest.extents[last].staticValue();
  std::optional<int64_t> lowest =
      words.type.isInteger(8) ? lowestNibble(shared.buffer.value) : std::nullopt;
  if (sumsByteProducts(*nest.reduction->body)) {
    if (extent >= Words::kPair && streamed.strides[last].is(1) &&
        streamed.strides[nest.vectorLoop].is(0))
      words.steps = Words::kPair;
  } else if (lowest && extent > 0 && extent % Words::kNibbles == 0 &&
             llvm::all_of(nest.scales,
                          [&](int64_t scale) { return nest.inputs[scale].strides[last].is(0); })) {
    words.steps = Words::kNibbles;
    words.areSigned = *lowest < 0;
    words.type = IntegerType::get(words.type.getContext(), 32);
  }
  if (words.steps == 1)
    return words;
  words.isOdd = extent % words.steps != 0;
  words.loop = std::ssize(nest.extents);
  nest.extents[last] = llvm::divideCeilSigned(extent, words.steps);
  nest.extents.push_back(words.steps);
  for (View &view : nest.inputs) {
    view.strides.push_back(view.strides[last]);
    view.strides[last] = view.strides[last] * words.steps;
  }
  return words;
}

/// The instructions that one sum takes, as many as its floats in a row of the streamed input.
static int64_t depthOf(const Schedule &s, const Nest &nest, int64_t typical = kTypicalSize) {
  return estimate(nest.iterations(nest.reductionLoops), typical) * s.words.terms();
}

/// `width` fixes the number of vectors, unless it is 0.
static void chooseTile(Schedule &s, const CpuTarget &target, int64_t rows, int64_t tallest,
                       int64_t width = 0) {
  int64_t columns = estimate(s.columns, 8 * target.lanes);
  s.lanes = std::min(target.lanes, columns);
  // Along a line, neighbouring sums read the same vectors, which need registers too.
  tallest = std::min<int64_t>({rows, tallest, s.line ? target.registers / 2 - 1 : rows});
  // For a product on its way to the sum, or a weight on its way to a float.
  int64_t spare = s.words.type && !s.words.type.isF32();
  double best = std::numeric_limits<double>::infinity();
  for (int64_t vectors = 1; vectors <= 8 && vectors * s.lanes <= columns; ++vectors) {
    for (int64_t height = 1; height <= tallest; ++height) {
      // The sums, one row of the shared input, and one broadcast must fit the registers.
      if (height * vectors + (height > 1 ? vectors : 0) + 1 + spare > target.registers)
        break;
      // Two multiply-adds and two loads start in a cycle, and a sum is ready after four.
      auto loads = static_cast<double>(height + vectors);
      double cycles =
          std::max({static_cast<double>(height * vectors) / 2, loads / 2, 4.0}) + loads / 16;
      double cost = cycles * static_cast<double>(llvm::divideCeil(rows, height) *
                                                 llvm::divideCeil(columns, vectors * s.lanes));
      if (cost < best && (width == 0 || vectors == width))
        std::tie(best, s.tileRows, s.vectors) = std::tuple(cost, height, vectors);
    }
  }
}

/// The size of equal groups of `count` that are at most `limit`.
static int64_t evenGroups(const Size &count, int64_t limit) {
  limit = std::max<int64_t>(limit, 1);
  if (!count.isStatic())
    return limit;
  return llvm::divideCeilSigned(count.staticValue(),
                                llvm::divideCeilSigned(count.staticValue(), limit));
}

static int64_t chooseDepthBlocks(const Schedule &s, const Nest &nest) {
  if (nest.reductionLoops.size() != 1 || !s.prefetches || estimate(s.rows) < 4 * s.tileRows)
    return 1;
  int64_t depth = estimate(nest.iterations(nest.reductionLoops), 1);
  int64_t fewest = llvm::divideCeilSigned(depth * s.panelWidth() * s.words.bytes(), kBlockBytes);
  if (int64_t terms = depthOf(s, nest, 1); terms > kDeepestPlainSum)
    fewest = std::max(fewest, llvm::divideCeilSigned(terms, kTermsPerPartialSum));
  for (int64_t blocks = fewest; blocks <= 2 * fewest; ++blocks)
    if (depth % blocks == 0)
      return blocks;
  // The last is shorter.
  return llvm::divideCeilSigned(depth, llvm::divideCeilSigned(depth, fewest));
}

static void chooseItems(Schedule &s, const Nest &nest, const CpuTarget &target,
                        int64_t sharedBytes) {
  int64_t depth = depthOf(s, nest);
  // The rows are handed out in tiles, or in whole lines.
  int64_t unit = s.line ? s.line : s.tileRows;
  Size unitCount = ceilDiv(s.rows, unit);
  int64_t panels = estimate(s.panels, 8), units = estimate(unitCount, kTypicalSize / s.tileRows);
  int64_t perItem =
      std::max(estimate(s.batches, 8) * panels * units / (kItemsPerThread * target.threads),
               kSmallestItem / (unit * s.panelWidth() * (depth + 8)) + 1);
  int64_t unitsPerItem = 0;
  if (sharedBytes <= kCacheBytes) {
    // The shared input stays in the cache, so go through the rows once.
    s.panelsPerItem = evenGroups(s.panels, std::min(panels, perItem));
    unitsPerItem =
        evenGroups(unitCount, std::min<int64_t>(perItem / panels, s.isTileMajor ? 64 : 8));
  } else {
    // It streams from memory, so use each panel for as many rows as possible.
    int64_t rowsInCache = std::max<int64_t>(kCacheBytes / (depth * kFloatBytes), 200);
    unitsPerItem = evenGroups(unitCount, rowsInCache / unit);
    int64_t limit = std::min(perItem, kLargestItem / (unit * s.panelWidth() * depth));
    s.panelsPerItem =
        evenGroups(s.panels, std::min<int64_t>(limit / std::min(unitsPerItem, units), 16));
    s.prefetches = s.packs && !s.isTileMajor;
  }
  // A short reduction writes so often that sharing cache lines with a thread would slow it.
  if (depth < kShortDepth)
    s.panelsPerItem = llvm::divideCeilSigned(s.panelsPerItem, panelsPerCacheLine(s.panelWidth())) *
                      panelsPerCacheLine(s.panelWidth());
  s.rowsPerItem = unitsPerItem * unit;
  s.panelGroups = ceilDiv(s.panels, s.panelsPerItem);
  s.rowGroups = ceilDiv(s.rows, s.rowsPerItem);
  s.prefetchesRows = !s.isTileMajor && s.tileRows > 1 &&
                     units * unit * panels * s.panelWidth() * kFloatBytes > 4 * kCacheBytes;
  s.depthBlocks = chooseDepthBlocks(s, nest);
}

Schedule chooseSchedule(const Nest &nest, const Words &words, const CpuTarget &target,
                        int64_t bandRows) {
  constexpr int64_t kLongestLine = 1024;
  Schedule s{};
  s.words = words;
  for (int64_t loop : nest.parallelLoops()) {
    bool isBatch = llvm::any_of(llvm::seq(std::ssize(nest.inputs)), [&](int64_t input) {
      return nest.isShared(input) && !nest.inputs[input].strides[loop].is(0);
    });
    if (loop != nest.vectorLoop)
      (isBatch ? s.batchLoops : s.rowLoops).push_back(loop);
  }
  s.batches = nest.iterations(s.batchLoops);
  s.rows = nest.iterations(s.rowLoops);
  s.columns = nest.extents[nest.vectorLoop];
  s.packs = words.steps > 1 || needsPacking(nest);
  s.depthBlocks = 1;
  if (isChannelwise(nest) && s.rowLoops.size() > 1)
    s.line = estimate(nest.extents[s.rowLoops.back()], 0);
  if (s.line < 4 || s.line > kLongestLine || (bandRows && bandRows % s.line != 0))
    s.line = 0;

  int64_t width = s.line || (bandRows && isChannelwise(nest)) ? 1 : 0;
  // Weights are packed alike for any number of rows, so that a model's programs can share them.
  if (!width && s.packs && nest.sharesWeights) {
    chooseTile(s, target, kTypicalSize, kTallestTile);
    width = s.vectors;
  }
  // Rows at an unknown distance each take an address register.
  bool isSpread = nest.reduction && !s.rowLoops.empty() &&
                  !nest.inputs[streamedInput(nest)].strides[s.rowLoops.back()].isStatic();
  chooseTile(s, target,
             s.line     ? s.line
             : bandRows ? bandRows
                        : estimate(s.rows),
             isSpread ? 8 : kTallestTile, width);
  s.panels = ceilDiv(s.columns, s.panelWidth());
  int64_t panelFloats = depthOf(s, nest) * s.panelWidth();
  bool stages = decodesWeights(nest) && s.packs && !bandRows && !isChannelwise(nest) &&
                estimate(s.rows) >= kFewestStagedTiles * s.tileRows &&
                panelFloats <= kMostScratchFloats;
  int64_t sharedBytes = !nest.shared ? 0
                        : stages     ? panelFloats * estimate(s.panels, 8) * kFloatBytes
                                     : estimate(nest.iterations(nest.reductionLoops)) *
                                           estimate(s.panels, 8) * s.panelWidth() * words.bytes();
  // That reads and writes the rows in order. A band's are in the cache already.
  s.isTileMajor = s.line || sharedBytes <= (bandRows ? kNearBytes : kCacheBytes / 2);
  if (!bandRows)
    chooseItems(s, nest, target, sharedBytes);
  if (stages && s.rowsPerItem >= kFewestStagedTiles * s.tileRows)
    s.stagedPanels = s.isTileMajor ? s.panelsPerItem : 1;
  return s;
}

} // namespace kiln
