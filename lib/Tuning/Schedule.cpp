#include "Schedule.h"

namespace kiln {

constexpr int64_t kFloatBytes = 4;
/// Half of a small L2 cache.
constexpr int64_t kCacheBytes = 256 << 10;
/// Fewer multiply-adds than this do not pay for handing out a work item.
constexpr int64_t kSmallestItem = 1 << 16;
constexpr int64_t kItemsPerThread = 16;

/// A stand-in for a dynamic size, to choose between schedules.
constexpr int64_t kTypicalSize = 120;

static int64_t estimate(const Size &size, int64_t typical = kTypicalSize) {
  return size.isStatic() ? size.staticValue() : typical;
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
  return nest.sharesWeights || !shared.strides[nest.vectorLoop].is(1) || !columns.isStatic() ||
         nest.reductionLoops.size() != 1 ||
         estimate(shared.strides[nest.reductionLoops[0]], kCacheBytes) *
                 estimate(nest.iterations(nest.reductionLoops)) * kFloatBytes >
             kCacheBytes;
}

void simplifyLoops(Nest &nest, View &output) {
  SmallVector<const View *> views(llvm::make_pointer_range(nest.inputs));
  views.push_back(&output);
  Loops parallel = nest.parallelLoops();
  mergeNeighbours(nest, views, parallel);
  nest.resultDims = {parallel};

  if (!nest.reduction)
    return;
  const View &streamed = nest.inputs[nest.shared == 0 ? 1 : 0];
  llvm::stable_sort(nest.reductionLoops, [&](int64_t lhs, int64_t rhs) {
    return estimate(streamed.strides[lhs], 1 << 30) > estimate(streamed.strides[rhs], 1 << 30);
  });
}

/// `width` fixes the number of vectors, unless it is 0.
static void chooseTile(Schedule &s, const CpuTarget &target, int64_t rows, int64_t width = 0) {
  int64_t columns = estimate(s.columns, 8 * target.lanes);
  s.lanes = std::min(target.lanes, columns);
  double best = std::numeric_limits<double>::infinity();
  for (int64_t vectors = 1; vectors <= 8 && vectors * s.lanes <= columns; ++vectors) {
    for (int64_t height = 1; height <= std::min<int64_t>(rows, 12); ++height) {
      // The sums, one row of the shared input, and one broadcast must fit the registers.
      if (height * vectors + (height > 1 ? vectors : 0) + 1 > target.registers)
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

static void chooseItems(Schedule &s, const Nest &nest, const CpuTarget &target) {
  int64_t depth = estimate(nest.iterations(nest.reductionLoops));
  int64_t panels = estimate(s.panels, 8), tiles = estimate(s.tiles, kTypicalSize / s.tileRows);
  int64_t tileWork = s.tileRows * s.panelWidth() * (depth + 8);
  int64_t perItem =
      std::max(estimate(s.batches, 8) * panels * tiles / (kItemsPerThread * target.threads),
               kSmallestItem / tileWork + 1);
  int64_t sharedBytes = nest.shared ? depth * panels * s.panelWidth() * kFloatBytes : 0;
  if (sharedBytes <= kCacheBytes) {
    // The shared input stays in the cache, so go through the rows once.
    s.panelsPerItem = evenGroups(s.panels, std::min(panels, perItem));
    s.tilesPerItem = evenGroups(s.tiles, std::min<int64_t>(perItem / panels, 8));
  } else {
    // It streams from memory, so use each panel for as many rows as possible.
    int64_t rowsInCache = std::max<int64_t>(kCacheBytes / (depth * kFloatBytes), 200);
    s.tilesPerItem = evenGroups(s.tiles, rowsInCache / s.tileRows);
    s.panelsPerItem =
        evenGroups(s.panels, std::min<int64_t>(perItem / std::min(s.tilesPerItem, tiles), 16));
  }
  s.prefetches = s.packs && sharedBytes > kCacheBytes;
  s.panelGroups = ceilDiv(s.panels, s.panelsPerItem);
  s.tileGroups = ceilDiv(s.tiles, s.tilesPerItem);
}

Schedule chooseSchedule(const Nest &nest, const CpuTarget &target) {
  Schedule s{};
  for (int64_t loop : nest.parallelLoops()) {
    bool isBatch = nest.shared && !nest.inputs[*nest.shared].strides[loop].is(0);
    if (loop != nest.vectorLoop)
      (isBatch ? s.batchLoops : s.rowLoops).push_back(loop);
  }
  s.batches = nest.iterations(s.batchLoops);
  s.rows = nest.iterations(s.rowLoops);
  s.columns = nest.extents[nest.vectorLoop];
  s.packs = needsPacking(nest);
  // Weights are packed alike for any number of rows, so that a model's programs can share them.
  bool packsWeight = s.packs && nest.sharesWeights;
  if (packsWeight)
    chooseTile(s, target, kTypicalSize);
  chooseTile(s, target, estimate(s.rows), packsWeight ? s.vectors : 0);
  s.panels = ceilDiv(s.columns, s.panelWidth());
  s.tiles = ceilDiv(s.rows, s.tileRows);
  chooseItems(s, nest, target);
  return s;
}

} // namespace kiln
