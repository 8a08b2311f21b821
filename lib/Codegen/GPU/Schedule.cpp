#include "kiln/Codegen/GPU/Schedule.h"

namespace kiln {

// Rows, columns and words, and the teams along each.
constexpr GpuTile kGpuTiles[] = {
    {128, 128, 16, 4, 2, 1},
    {128, 128, 32, 4, 2, 1},
    {128, 64, 16, 4, 2, 1},
    {128, 64, 32, 4, 1, 2},
    {64, 64, 32, 2, 2, 2},
    {64, 64, 64, 2, 1, 4},
    {64, 64, 16, 2, 2, 1},
    {32, 64, 32, 1, 2, 4},
    {32, 64, 64, 1, 1, 8},
    {32, 32, 64, 1, 1, 8},
    {32, 32, 128, 1, 1, 8},
    {16, 32, 64, 1, 1, 8},
    {16, 32, 128, 1, 1, 8},
    {16, 16, 128, 1, 1, 8},
    {4, 8, 256, 1, 1, 8},
    // For devices with the least threads and shared memory.
    {64, 32, 16, 2, 1, 2},
    {16, 16, 32, 1, 1, 4},
    {8, 8, 16, 1, 1, 2},
};
/// A longer sum would round small terms away, or saturate mma.sync's int32.
constexpr int64_t kLongestPart = kMostThreadSteps;
constexpr int64_t kMostParts = 4096, kShortestDynamicPart = 2048;

constexpr double kLaunchCycles = 5000, kMemoryCycles = 500;
/// The terms of a depthwise convolution that a multiprocessor reads and adds in a cycle.
constexpr double kTermsPerCycle = 24;
constexpr int64_t kMostVectorRows = 4, kShortestVector = 128;

bool hasAlignedRuns(const ContractionGroup &group, const View &view, int64_t loop, int64_t length) {
  return view.strides[loop].is(1) && isMultiple(view.offset, length) &&
         llvm::all_of(llvm::seq(std::ssize(view.strides)), [&](int64_t other) {
           return other == loop || group.extents[other].is(1) ||
                  isMultiple(view.strides[other], length);
         });
}

static bool dependsOn(Value value, function_ref<bool(BlockArgument)> isWanted) {
  if (auto argument = dyn_cast<BlockArgument>(value))
    return isWanted(argument);
  return llvm::any_of(value.getDefiningOp()->getOperands(),
                      [&](Value operand) { return dependsOn(operand, isWanted); });
}

/// The `x` and `w` of a body that is total + x * w, where x is made of the LHS alone, and w without
/// it.
static std::optional<std::array<Value, 2>> factorsOf(const ContractionGroup &group) {
  Operation *sum = combinerOf(*group.reduction->body);
  if (!isa_and_nonnull<arith::AddFOp, arith::AddIOp>(sum))
    return std::nullopt;
  Operation *term = sum->getOperand(1).getDefiningOp();
  if (!isa_and_nonnull<arith::MulFOp, arith::MulIOp>(term))
    return std::nullopt;
  auto isLhs = [&](BlockArgument x) {
    return group.reduction->sources[x.getArgNumber()] == group.lhs();
  };
  for (unsigned first : {0, 1}) {
    Value x = term->getOperand(first), w = term->getOperand(1 - first);
    if (!dependsOn(x, std::not_fn(isLhs)) && !dependsOn(w, isLhs))
      return std::array{x, w};
  }
  return std::nullopt;
}

/// `factor` if it has the type, or what it was widened from if that has.
static Value withType(Value factor, StringRef type) {
  if (llvm::formatv("{0}", factor.getType()).str() == type)
    return factor;
  Operation *op = factor.getDefiningOp();
  return isa_and_nonnull<arith::ExtFOp, arith::ExtSIOp>(op) ? withType(op->getOperand(0), type)
                                                            : Value();
}

static bool fits(const GpuSchedule &s, Target target) {
  const GpuTile &tile = s.tile;
  const Multiplier &step = *s.kernel->multiplier;
  int64_t leastSums = tile.kTeams * tile.rowTeams * step.mr * (tile.columns + kChunkWords);
  return tile.rows % (tile.rowTeams * step.mr) == 0 &&
         tile.columns % (tile.columnTeams * step.nr) == 0 &&
         tile.words % (tile.kTeams * step.words) == 0 &&
         s.threads >= std::max({tile.rows, tile.columns, tile.words / kChunkWords}) &&
         s.threads <= target.getMaxWorkgroupThreads() &&
         4 * std::max(2 * tile.stageWords(), leastSums) <= target.getSharedMemoryBytes();
}

static double assumed(const Size &size, double ifDynamic = 256) {
  return size.isStatic() ? static_cast<double>(size.staticValue()) : ifDynamic;
}

static double termsOfEach(const ContractionGroup &group) {
  return assumed(group.iterations(group.reductionLoops));
}

/// Those of the busiest multiprocessor.
static double estimatedCycles(const GpuSchedule &s, Target target) {
  constexpr double kWordsPerCycle = 8, kWorkgroupsAtOnce = 2;
  // Starting and ending a tile take about as long as so many stages.
  constexpr double kFixedStages = 2;
  auto share = [](double whole, auto each) { return std::ceil(whole / static_cast<double>(each)); };
  const GpuTile &tile = s.tile;
  double tiles = assumed(s.batches, 8) * share(assumed(s.rows), tile.rows) *
                 share(assumed(s.columns), tile.columns);
  double workgroups = share(tiles * assumed(s.parts, 1), target.getMultiprocessors());
  double stages = share(assumed(s.partLength), s.stageLength()) + kFixedStages;
  double busy = share(static_cast<double>(tile.rows * tile.columns * tile.words), s.kernel->rate) +
                share(static_cast<double>((tile.rows + tile.columns) * tile.words), kWordsPerCycle);
  double waiting = target.has("async_copy") ? 200 : kMemoryCycles;
  if (s.prologue) {
    double elements = static_cast<double>(tile.rows * s.stageLength());
    // It does not run in the fixed stages.
    double part = 1 - kFixedStages / stages;
    busy += part * elements * termsOfEach(*s.prologue) / kTermsPerCycle;
    waiting += part * kMemoryCycles;
  }
  return stages * (workgroups * busy + share(workgroups, kWorkgroupsAtOnce) * waiting) +
         (s.parts.is(1) ? 0 : kLaunchCycles);
}

/// With each way to split K.
static SmallVector<GpuSchedule, 0> splits(GpuSchedule s, Target target) {
  SmallVector<GpuSchedule, 0> all;
  auto splitInto = [&](int64_t parts, int64_t shortest) {
    s.partLength = ceilDiv(max(ceilDiv(s.k, parts), shortest), s.stageLength()) * s.stageLength();
    s.parts = ceilDiv(s.k, s.partLength);
    all.push_back(s);
  };
  if (!s.k.isStatic())
    return splitInto(kMostParts, kShortestDynamicPart), all;
  int64_t k = s.k.staticValue(), fewest = llvm::divideCeilSigned(k, kLongestPart);
  if (target.getForcedParts())
    return splitInto(std::max(target.getForcedParts(), fewest), 1), all;
  // A prologue is there to save a kernel.
  int64_t most = s.prologue ? 1 : std::min(k / 64, kMostParts);
  for (int64_t parts = fewest; parts == fewest || parts <= most; parts *= 2)
    splitInto(parts, 1);
  return all;
}

static void sortLoops(GpuSchedule &s, const ContractionGroup &group) {
  for (int64_t loop : group.parallelLoops()) {
    auto varies = [&](int64_t input) { return !group.inputs[input].strides[loop].is(0); };
    bool isInRhs = varies(*group.rhs) || llvm::any_of(group.scales, varies);
    (!isInRhs ? s.rowLoops : varies(group.lhs()) ? s.batchLoops : s.columnLoops).push_back(loop);
  }
  s.batches = group.iterations(s.batchLoops);
  s.rows = group.iterations(s.rowLoops);
  s.columns = group.iterations(s.columnLoops);
  s.k = group.iterations(group.reductionLoops);
}

static bool suitsMatrixVector(const GpuSchedule &s, const ContractionGroup &group, Target target) {
  // Weights are stored along K.
  const View &rhs = group.inputs[*group.rhs];
  bool runsAlongK = (group.rhsIsWeight && rhs.buffer.type.hasStaticShape()) ||
                    rhs.strides[group.reductionLoops.back()].is(1);
  return s.rows.isStatic() && s.rows.staticValue() <= kMostVectorRows &&
         s.k.staticValue() >= kShortestVector && s.k.staticValue() <= 4 * kLongestPart &&
         runsAlongK && !group.border && !s.prologue && target.has("shuffle") &&
         !target.getForcedTile() && !target.getForcedParts();
}

static GpuSchedule asMatrixVector(GpuSchedule s, Target target) {
  // Columns of one workgroup share their reads of the LHS, but there must be workgroups enough.
  constexpr int64_t kMostSums = 8, kWorkgroupsEach = 8;
  double spare = assumed(s.batches, 8) * assumed(s.columns) /
                 static_cast<double>(kWorkgroupsEach * target.getMultiprocessors());
  s.isMatrixVector = true;
  s.tile.rows = s.rows.staticValue();
  s.tile.columns = std::min<int64_t>(spare < 2 ? 1 : spare < 4 ? 2 : 4, kMostSums / s.tile.rows);
  s.threads = std::min<int64_t>(target.getMaxWorkgroupThreads(), 128);
  return s;
}

std::optional<GpuSchedule> GpuSchedule::of(const ContractionGroup &group, Target target,
                                           const ContractionGroup *prologue) {
  auto factors = group.rhs && !group.isChannelwise() ? factorsOf(group) : std::nullopt;
  if (!factors)
    return std::nullopt;
  GpuSchedule s;
  s.prologue = prologue;
  sortLoops(s, group);
  double k = assumed(s.k);
  if (k < 8 || (k <= 64 && assumed(s.rows) * assumed(s.columns) <= 64))
    return std::nullopt;
  s.factors = *factors;
  if (suitsMatrixVector(s, group, target))
    return asMatrixVector(s, target);
  ArrayRef<GpuTile> tiles = kGpuTiles;
  if (size_t forced = target.getForcedTile())
    tiles = tiles.take_front(forced).drop_front(std::min(forced - 1, tiles.size()));
  auto product = combinerOf(*group.reduction->body)->getOperand(1).getDefiningOp<arith::MulFOp>();
  bool mayRound = product && product.getFastmath() == arith::FastMathFlags::afn;
  for (const GpuMicrokernel &kernel : gpuMicrokernels()) {
    s.kernel = &kernel;
    s.factors = {withType((*factors)[0], kernel.operand), withType((*factors)[1], kernel.operand)};
    if (!s.factors[0] || !s.factors[1] || withType((*factors)[0], kernel.sum) != (*factors)[0] ||
        (kernel.rounds && !mayRound) || !(kernel.feature.empty() || target.has(kernel.feature)))
      continue;
    SmallVector<GpuSchedule, 0> choices;
    for (const GpuTile &tile : tiles) {
      s.tile = tile;
      s.threads = tile.teams() * kernel.multiplier->lanes(target);
      if (fits(s, target))
        llvm::append_range(choices, splits(s, target));
    }
    if (!choices.empty())
      return *llvm::min_element(choices, [&](const GpuSchedule &lhs, const GpuSchedule &rhs) {
        return estimatedCycles(lhs, target) < estimatedCycles(rhs, target);
      });
  }
  return std::nullopt;
}

bool paysAsPrologue(const ContractionGroup &producer, const ContractionGroup &matmul,
                    Target target) {
  std::optional<GpuSchedule> alone = GpuSchedule::of(matmul, target),
                             fused = GpuSchedule::of(matmul, target, &producer);
  if (!alone || !fused || alone->isMatrixVector ||
      !producer.iterations(producer.reductionLoops).isStatic())
    return false;
  double terms = assumed(alone->batches, 8) * assumed(alone->rows) * assumed(alone->k) *
                 termsOfEach(producer) / static_cast<double>(target.getMultiprocessors());
  return estimatedCycles(*fused, target) <=
         estimatedCycles(*alone, target) + kLaunchCycles + kMemoryCycles + terms / kTermsPerCycle;
}

bool suitsGpu(const ContractionGroup &group, Target target) {
  // With few threads, a longer reduction is better split among more.
  double elements = assumed(group.iterations(group.parallelLoops()), 1 << 16);
  return GpuSchedule::of(group, target) || assumed(group.iterations(group.reductionLoops),
                                                   INFINITY) <= (elements < 1 << 16 ? 64 : 1024);
}

} // namespace kiln
