#include "kiln/Codegen/CPU/Schedule.h"

#include <numeric>

namespace kiln {

constexpr int64_t kFloatBytes = 4;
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

// What stays in a core's L1 and L2 cache while other data passes through. Filling more of a large
// cache made convolutional networks 2% slower.
static int64_t nearBytes(Target target) {
  return std::min<int64_t>(target.getL1Bytes() / 2, 16 << 10);
}
static int64_t cachedBytes(Target target) {
  return std::min<int64_t>(target.getL2Bytes() / 2, 256 << 10);
}

int64_t panelsPerCacheLine(int64_t width) {
  return width % (kCacheLineFloats / 2) == 0 ? kCacheLineFloats / std::gcd(width, kCacheLineFloats)
                                             : 1;
}

/// Reading in place pays only for a small matrix whose rows are whole vectors already.
static bool needsPacking(const ContractionGroup &group, Target target) {
  if (!group.rhs || group.inputs[*group.rhs].strides[group.vectorLoop].is(0))
    return false;
  const View &rhs = group.inputs[*group.rhs];
  Size columns = group.extents[group.vectorLoop];
  return group.rhsIsWeight || !group.scales.empty() || !rhs.strides[group.vectorLoop].is(1) ||
         !columns.isStatic() || group.reductionLoops.size() != 1 ||
         estimate(rhs.strides[group.reductionLoops[0]], cachedBytes(target)) *
                 estimate(group.iterations(group.reductionLoops)) * kFloatBytes >
             cachedBytes(target);
}

/// Joins the loops that run through all memory as one, and orders the reduction by stride.
static void simplifyLoops(ContractionGroup &group, bool keepsColumns) {
  SmallVector<const Shape *> strides{&group.output.strides};
  for (const View &input : group.inputs)
    strides.push_back(&input.strides);
  group.resultDims = {joinLoops(group.extents, group.parallelLoops(), strides,
                                Loops(keepsColumns, group.vectorLoop))};

  if (!group.reduction)
    return;
  const View &lhs = group.inputs[group.lhs()];
  llvm::stable_sort(group.reductionLoops, [&](int64_t one, int64_t other) {
    return estimate(lhs.strides[one], 1 << 30) > estimate(lhs.strides[other], 1 << 30);
  });
  // Only a single loop can be cut into blocks, as a weight's gradient needs for its pixels.
  Shape joined = group.extents;
  Loops left = joinLoops(joined, group.reductionLoops, ArrayRef(strides).drop_front());
  if (left.size() == 1 && group.weight && group.scales.empty() && !group.rhsIsWeight &&
      !keepsColumns)
    std::tie(group.extents, group.reductionLoops) = std::tie(joined, left);
}

/// The instructions that one sum takes, as many as its floats in a row of the LHS.
static int64_t termsOf(const Schedule &s, const ContractionGroup &group,
                       int64_t typical = kTypicalSize) {
  return estimate(group.iterations(group.reductionLoops), typical) * s.packing.terms();
}

/// `width` fixes the number of vectors, unless it is 0. The panels are divided among `threads`.
static void chooseTile(Schedule &s, Target target, int64_t rows, int64_t tallest, int64_t width = 0,
                       int64_t threads = 1) {
  int64_t columns = estimate(s.columns, 8 * target.lanes());
  s.lanes = std::min(target.lanes(), columns);
  // Along a line, neighbouring sums read the same vectors, which need registers too.
  tallest = std::min<int64_t>(
      {rows, tallest, s.packing.kernel->mr, s.line ? target.getVectorRegisters() / 2 - 1 : rows});
  // For a product on its way to the sum, or a weight on its way to a float.
  int64_t spare = s.packing.type && !s.packing.type.isF32(), together = s.packing.rows();
  // That needs a vector of ones too.
  spare += s.packing.kernel->instruction == &kSmallDot;
  double best = std::numeric_limits<double>::infinity();
  for (int64_t vectors = 1; vectors <= s.packing.kernel->nr && vectors * s.lanes <= columns;
       ++vectors) {
    for (int64_t height = 1; height <= tallest; ++height) {
      // The sums, one row of the RHS, and one broadcast must fit the registers.
      int64_t held = llvm::divideCeilSigned(height, together) * together * vectors;
      if (held + (height > 1 ? together * vectors : 0) + 1 + spare > target.getVectorRegisters())
        break;
      // Two multiply-adds and two loads start in a cycle, and a sum is ready after four.
      auto loads = static_cast<double>(height + vectors);
      double cycles = std::max({static_cast<double>(held) / 2, loads / 2, 4.0}) + loads / 16;
      uint64_t panels = llvm::alignTo(llvm::divideCeil(columns, vectors * s.lanes), threads);
      double cost = cycles * static_cast<double>(llvm::divideCeil(rows, height) * panels);
      if (cost < best && (width == 0 || vectors == width))
        std::tie(best, s.mr, s.vectors) = std::tuple(cost, height, vectors);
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

static int64_t chooseBlocksOfK(const Schedule &s, const ContractionGroup &group) {
  if (group.reductionLoops.size() != 1 || !s.prefetches || estimate(s.rows) < 4 * s.mr)
    return 1;
  int64_t k = estimate(group.iterations(group.reductionLoops), 1);
  int64_t fewest = llvm::divideCeilSigned(k * s.nr() * s.packing.bytes(), kBlockBytes);
  if (int64_t terms = termsOf(s, group, 1); terms > kDeepestPlainSum)
    fewest = std::max(fewest, llvm::divideCeilSigned(terms, kTermsPerPartialSum));
  for (int64_t blocks = fewest; blocks <= 2 * fewest; ++blocks)
    if (k % blocks == 0)
      return blocks;
  // The last is shorter.
  return llvm::divideCeilSigned(k, llvm::divideCeilSigned(k, fewest));
}

static void chooseItems(Schedule &s, const ContractionGroup &group, Target target,
                        int64_t rhsBytes) {
  int64_t k = termsOf(s, group);
  // The rows are handed out in tiles, or in whole lines.
  int64_t unit = s.line ? s.line : s.mr;
  Size unitCount = ceilDiv(s.rows, unit);
  int64_t panels = estimate(s.panels, 8), units = estimate(unitCount, kTypicalSize / s.mr);
  int64_t perItem =
      std::max(estimate(s.batches, 8) * panels * units / (kItemsPerThread * target.getThreads()),
               kSmallestItem / (unit * s.nr() * (k + 8)) + 1);
  int64_t unitsPerItem = 0;
  if (rhsBytes <= cachedBytes(target)) {
    // The RHS stays in the cache, so go through the rows once.
    s.panelsPerItem = evenGroups(s.panels, std::min(panels, perItem));
    unitsPerItem =
        evenGroups(unitCount, std::min<int64_t>(perItem / panels, s.isTileMajor ? 64 : 8));
  } else {
    // It streams from memory, so use each panel for as many rows as possible.
    int64_t rowsInCache = std::max<int64_t>(cachedBytes(target) / (k * kFloatBytes), 200);
    unitsPerItem = evenGroups(unitCount, rowsInCache / unit);
    int64_t limit = std::min(perItem, kLargestItem / (unit * s.nr() * k));
    s.panelsPerItem =
        evenGroups(s.panels, std::min<int64_t>(limit / std::min(unitsPerItem, units), 16));
    s.prefetches = s.packs && !s.isTileMajor;
  }
  // A short reduction writes so often that sharing cache lines with a thread would slow it.
  if (k < kShortK)
    s.panelsPerItem = llvm::divideCeilSigned(s.panelsPerItem, panelsPerCacheLine(s.nr())) *
                      panelsPerCacheLine(s.nr());
  s.rowsPerItem = unitsPerItem * unit;
  s.panelGroups = ceilDiv(s.panels, s.panelsPerItem);
  s.rowGroups = ceilDiv(s.rows, s.rowsPerItem);
  s.prefetchesRows = !s.isTileMajor && s.mr > 1 &&
                     units * unit * panels * s.nr() * kFloatBytes > 4 * cachedBytes(target);
  s.blocksOfK = chooseBlocksOfK(s, group);
}

/// Whether the batches lie side by side in each row, and are as narrow as a cache line. So are the
/// groups of some convolutions.
static bool sharesCacheLines(const Schedule &s, const ContractionGroup &group) {
  return s.batchLoops.size() == 1 && s.batches.isStatic() && s.columns.isStatic() &&
         s.columns.staticValue() <= kCacheLineFloats && estimate(s.rows) >= 8 * s.mr &&
         group.output.strides[s.batchLoops[0]].sameAs(s.columns);
}

static Schedule chooseSchedule(const ContractionGroup &group, const Packing &packing, Target target,
                               int64_t bandRows) {
  constexpr int64_t kLongestLine = 1024;
  Schedule s{};
  s.packing = packing;
  for (int64_t loop : group.parallelLoops()) {
    bool isBatch = llvm::any_of(llvm::seq(std::ssize(group.inputs)), [&](int64_t input) {
      return group.isRhsOrScale(input) && !group.inputs[input].strides[loop].is(0);
    });
    if (loop != group.vectorLoop)
      (isBatch ? s.batchLoops : s.rowLoops).push_back(loop);
  }
  s.batches = group.iterations(s.batchLoops);
  s.rows = group.iterations(s.rowLoops);
  s.columns = group.extents[group.vectorLoop];
  s.packs = packing.steps > 1 || needsPacking(group, target);
  s.blocksOfK = 1;
  if (group.isChannelwise() && s.rowLoops.size() > 1)
    s.line = estimate(group.extents[s.rowLoops.back()], 0);
  if (s.line < 4 || s.line > kLongestLine || (bandRows && bandRows % s.line != 0))
    s.line = 0;

  int64_t width = s.line || (bandRows && group.isChannelwise()) ? 1 : 0;
  // Weights are packed alike for any number of rows, so that a model's programs can share them.
  if (!width && s.packs && group.rhsIsWeight) {
    // With one row, as in text generation, threads can only divide the panels.
    bool hasMany = estimate(s.columns) > 8 * target.lanes();
    chooseTile(s, target, kTypicalSize, packing.kernel->mr, 0, hasMany ? 2 : 1);
    width = s.vectors;
  }
  // Rows at an unknown distance each take an address register.
  bool isSpread = group.reduction && !s.rowLoops.empty() &&
                  !group.inputs[group.lhs()].strides[s.rowLoops.back()].isStatic();
  chooseTile(s, target,
             s.line     ? s.line
             : bandRows ? bandRows
                        : estimate(s.rows),
             isSpread ? 8 : packing.kernel->mr, width);
  s.panels = ceilDiv(s.columns, s.nr());
  int64_t panelFloats = termsOf(s, group) * s.nr();
  bool unpacksLevels = group.products && packing.kernel->instruction &&
                       (group.products->zero || packing.kernel->storage == Element::I4);
  bool stages = (group.dequantisesWeights() || unpacksLevels) && s.packs && !bandRows &&
                !group.isChannelwise() && estimate(s.rows) >= kFewestStagedTiles * s.mr &&
                panelFloats <= kMostScratchFloats;
  int64_t rhsBytes = !group.rhs ? 0
                     : stages   ? panelFloats * estimate(s.panels, 8) * kFloatBytes
                                : estimate(group.iterations(group.reductionLoops)) *
                                      estimate(s.panels, 8) * s.nr() * packing.bytes();
  // That reads and writes the rows in order. A band's are in the cache already.
  s.isTileMajor = s.line || rhsBytes <= (bandRows ? nearBytes(target) : cachedBytes(target) / 2);
  if (!bandRows)
    chooseItems(s, group, target, rhsBytes);
  if (!bandRows && s.isTileMajor && !s.line && sharesCacheLines(s, group)) {
    s.takesAllBatches = true;
    s.rowsPerItem =
        s.mr *
        evenGroups(ceilDiv(s.rows, s.mr),
                   std::min<int64_t>(estimate(s.rows) / (s.mr * target.getThreads() * 2), 4));
    s.rowGroups = ceilDiv(s.rows, s.rowsPerItem);
  }
  if (stages && s.rowsPerItem >= kFewestStagedTiles * s.mr)
    s.stagedPanels = s.isTileMajor ? s.panelsPerItem : 1;
  return s;
}

TiledGroup::TiledGroup(ContractionGroup given, Target target, int64_t bandRows)
    : group(std::move(given)) {
  // A band's scratch memory holds only some of the columns, so its rows never continue them.
  simplifyLoops(group, /*keepsColumns=*/bandRows > 0);
  k = group.iterations(group.reductionLoops);
  Packing packing = chooseMicrokernel(group, target);
  s = chooseSchedule(group, packing, target, bandRows);
}

} // namespace kiln
