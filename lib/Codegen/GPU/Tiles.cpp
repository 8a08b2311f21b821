// Matmul and convolution by tiles. A workgroup goes along K in stages: while its teams multiply one
// stage in shared memory, the next ones are on their way from global memory.
#include "StageLoader.h"

namespace kiln {
namespace {

constexpr int64_t kMostStages = 4;

class WorkgroupTile {
public:
  WorkgroupTile(const GroupCode &code, const GpuSchedule &s, Workgroup &workgroup)
      : code(code), b(code.b), s(s), tile(s.tile), workgroup(workgroup),
        step(*s.kernel->multiplier), sumStride(tile.columns + kChunkWords), passRows(tile.rows),
        place(b.unflatten(workgroup.thread,
                          {tile.kTeams, tile.rowTeams, tile.columnTeams, step.lanes(b.target)})),
        team{b, place[3], {}, s.factors[0].getType(), code.group.initial.getType()},
        blocks{step,
               team,
               {place[1], tile.rowTeams, tile.rows / tile.rowTeams / step.mr},
               {place[2], tile.columnTeams, tile.columns / tile.columnTeams / step.nr}} {
    // Asynchronous copies run several stages ahead.
    if (b.target.has("async_copy"))
      stages = std::clamp<int64_t>(b.target.getSharedMemoryBytes() / 4 / tile.stageWords(), 2,
                                   kMostStages);
    if (s.partLength.isStatic())
      stages = std::min(stages, s.partLength.staticValue() / s.stageLength() + 1);
    // The sums leave through the memory of the stages, in passes if that is too small.
    int64_t words = stages * tile.stageWords();
    while (passRows > tile.rowTeams * step.mr && sumWords() > words)
      passRows /= 2;
    team.shared = workgroup.shared(std::max(words, sumWords()), b.getI32Type());
  }

  void emit() {
    Shape item = b.unflatten(b.item, b.import({s.parts, s.batches, s.rowTiles(), s.columnTiles()}));
    Shape at = code.moved(code.origin(), s.batchLoops, item[1]);
    Size firstRow = item[2] * tile.rows, firstColumn = item[3] * tile.columns;
    Size firstK = item[0] * b.import(s.partLength);
    Values sums = sumAlongK({StageLoader(code, s, workgroup, Side::Lhs, at, firstRow),
                             StageLoader(code, s, workgroup, Side::Rhs, at, firstColumn)},
                            firstK, min(firstK + b.import(s.partLength), b.import(s.k)));
    if (!s.parts.is(1))
      at.back() = item[0];
    for (int64_t row = 0; row < tile.rows; row += passRows) {
      int64_t height = tile.rowTeams * step.mr;
      blocks.store(sums, place[0] * passRows * sumStride, sumStride, row / height,
                   passRows / height);
      workgroup.barrier();
      finish(at, firstRow + row, firstColumn);
      workgroup.barrier();
    }
  }

private:
  int64_t sumWords() const { return tile.kTeams * passRows * sumStride; }

  /// The stages take turns in shared memory, so one barrier for each is enough.
  Values sumAlongK(const std::array<StageLoader, 2> &loaders, const Size &firstK,
                   const Size &endK) {
    bool copies = loaders[0].copiesAsync() || loaders[1].copiesAsync();
    auto kOf = [&](const Size &stage) { return firstK + stage * s.stageLength(); };
    auto startOf = [&](Size stage) { return b.peel(stage, stages) * tile.stageWords(); };
    auto copy = [&](const Size &stage) {
      for (const StageLoader &loader : loaders)
        loader.copy(kOf(stage), endK, team.shared, startOf(stage));
      if (copies)
        workgroup.commitCopies();
    };
    auto fetch = [&](const Size &stage) {
      Values fetched;
      for (const StageLoader &loader : loaders)
        loader.fetch(kOf(stage), fetched);
      return fetched;
    };
    for (int64_t stage : llvm::seq(stages - 1))
      copy(stage);
    Values start = fetch(0);
    size_t fetches = start.size();
    start.append(blocks.zeros());

    auto body = [&](OpBuilder &, Location, Value index, ValueRange carried) {
      Size stage(b, index);
      Values scalars = iree::scalarsOf(b, carried.take_front(fetches));
      for (ArrayRef<Value> rest = scalars; const StageLoader &loader : loaders)
        loader.store(kOf(stage), rest, team.shared, startOf(stage));
      Values next = fetch(stage + 1), sums = carried.drop_front(fetches);
      if (copies)
        workgroup.awaitCopies(stages - 2);
      workgroup.barrier();
      copy(stage + (stages - 1));
      multiplyStage(sums, startOf(stage));
      next.append(sums);
      scf::YieldOp::create(b, next);
    };
    Size count = ceilDiv(s.hasEqualParts() ? s.partLength : endK - firstK, s.stageLength());
    auto loop = scf::ForOp::create(b, Size(0).materialize(b), count.materialize(b),
                                   Size(1).materialize(b), start, body);
    if (copies)
      workgroup.awaitCopies(0);
    workgroup.barrier();
    return loop.getResults().drop_front(fetches);
  }

  void multiplyStage(Values &sums, const Size &stage) const {
    for (int64_t word = 0; word < tile.words; word += tile.kTeams * step.words) {
      Size first = stage + place[0] * step.words + word;
      blocks.multiply(sums, first, first + tile.rows * tile.stride(), tile.stride());
    }
  }

  /// Adds the sums of the teams along K, and gives them to the epilogue.
  void finish(const Shape &batch, const Size &firstRow, const Size &firstColumn) {
    int64_t length = runLength(code.group.extents[code.group.vectorLoop], kChunkWords);
    workgroup.forEach(passRows * tile.columns / length, {}, [&](const Size &run, const Values &) {
      OpBuilder::InsertionGuard guard(b);
      Shape own = b.unflatten(run, {passRows, tile.columns / length});
      Size row = firstRow + own[0], column = firstColumn + own[1] * length;
      b.enterIfBelow(row, b.import(s.rows));
      b.enterIfBelow(column, b.import(s.columns));
      Values totals(length, arith::ConstantOp::create(b, code.group.initial));
      for (int64_t part : llvm::seq(tile.kTeams)) {
        Size position = (own[0] + part * passRows) * sumStride + own[1] * length;
        totals = added(b, totals, loadWords(b, team.shared, position, length, team.sum));
      }
      code.finish(code.moved(code.moved(batch, s.rowLoops, row), s.columnLoops, column), totals);
      return Values();
    });
  }

  const GroupCode &code;
  iree::KernelBody &b;
  const GpuSchedule &s;
  const GpuTile &tile;
  Workgroup &workgroup;
  const Multiplier &step;
  int64_t sumStride, passRows, stages = 2;
  /// The thread's team along K, the rows and the columns, and its lane.
  Shape place;
  Team team;
  TeamBlocks blocks;
};

} // namespace

Value emitGpuTiles(const KernelContext &context, const ContractionGroup &group,
                   const GpuSchedule &s) {
  // Further workgroups fill the border.
  int64_t borderShare = 8 * s.threads;
  Size tiles = s.parts * s.batches * s.rowTiles() * s.columnTiles();
  auto emit = [&](Workgroup &workgroup) {
    iree::KernelBody &b = workgroup.b;
    // Left to itself, ptxas spills a few registers to make room for more workgroups. Without tensor
    // cores, the largest tile needs more than half of them.
    b.expectWorkgroups(s.kernel->feature.empty() ? 1 : 2);
    GroupCode code(b, group);
    if (group.border) {
      scf::IfOp isTile = b.enterIfBelow(b.item, b.import(tiles));
      b.setInsertionPointToStart(isTile.elseBlock());
      workgroup.forEach(borderShare, {}, [&](const Size &index, const Values &) {
        code.storeBorder((b.item - b.import(tiles)) * borderShare + index);
        return Values();
      });
      b.setInsertionPointToStart(isTile.thenBlock());
    }
    WorkgroupTile(code, s, workgroup).emit();
  };
  SmallVector<iree::Buffer> inputs = group.buffers();
  if (s.prologue) {
    Value lhs = group.inputs[group.lhs()].buffer.value;
    llvm::erase_if(inputs, [&](const iree::Buffer &input) { return input.value == lhs; });
    inputs.append(s.prologue->buffers());
  }
  std::string name = llvm::formatv("{0}matmul_{1}_{2}x{3}", s.prologue ? "window_" : "",
                                   s.kernel->name, s.tile.rows, s.tile.columns);
  Value result = dispatchWorkgroups(context, name, tiles + ceilDiv(borderCount(group), borderShare),
                                    s.threads, inputs, group.output.buffer, emit)[0];
  noteOperations(result, s.batches * s.rows * s.columns * s.k * 2);
  return result;
}

} // namespace kiln
