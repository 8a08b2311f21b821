// A contraction whose operands both lie across K, as in a weight's gradient, where K runs over the
// batch and the pixels. A tile would touch another page at each step. So a work item copies a block
// of K of both operands into scratch memory, and all its tiles multiply that.
#include "Tiles.h"

namespace kiln {
namespace {

constexpr int64_t kBlockSteps = 128, kMostBlockRows = 192, kMostBlockColumns = 128;
/// Threads divide K too if the result has too few blocks, but leave each part so many blocks of K.
constexpr int64_t kBlocksPerThread = 6, kFewestBlocksOfK = 4;

class OuterProducts {
public:
  OuterProducts(const KernelContext &context, const ContractionGroup &given)
      : context(context), tiled(given, context.target()), group(tiled.group), s(tiled.s),
        lhs(group.inputs[group.lhs()]), rhs(group.inputs[*group.rhs]), rowLoops(s.rowLoops) {}

  bool match() {
    auto runsAlong = [&](int64_t loop) { return lhs.strides[loop].is(1); };
    int64_t lanes = context.target().lanes();
    rows = s.rows.staticValue();
    columns = s.columns.staticValue();
    if (rows < lanes || columns < lanes || columns % lanes != 0 || s.lanes != lanes ||
        !rhs.strides[group.vectorLoop].is(1) || !lhs.strides[group.vectorLoop].is(0) ||
        llvm::any_of(group.reductionLoops, runsAlong) ||
        (tiled.k.isStatic() && tiled.k.staticValue() < 2 * kBlockSteps))
      return false;
    // Rows are numbered as they lie in memory.
    llvm::stable_sort(rowLoops, [&](int64_t x, int64_t y) { return runsAlong(x) < runsAlong(y); });
    run = runsAlong(rowLoops.back()) && (group.extents[rowLoops.back()] % lanes).is(0) ? lanes : 1;
    // Copying single numbers pays only where the tiles would read them badly too.
    if (run == 1 && (rows > kMostBlockRows || group.reductionLoops.size() == 1))
      return false;
    blockRows = evenBlocks(rows, kMostBlockRows, run);
    blockColumns =
        evenBlocks(columns, std::max(kMostBlockColumns / s.nr(), int64_t{1}) * s.nr(), s.nr());
    blocks = {s.batches, ceilDiv(rows, blockRows), ceilDiv(columns, blockColumns)};
    int64_t wanted = kBlocksPerThread * context.target().getThreads();
    int64_t count =
        std::max<int64_t>(s.batches.staticValue(), 1) * (blocks[1] * blocks[2]).staticValue();
    parts = count >= wanted ? 1
                            : max(min(tiled.k / (kFewestBlocksOfK * kBlockSteps),
                                      llvm::divideCeilSigned(wanted, count)),
                                  1);
    return true;
  }

  Value emit() {
    Shape shape{parts, s.batches, rows, columns};
    iree::Buffer partial{
        {}, RankedTensorType::get(staticShape(shape), context.b.getF32Type()), shape};
    auto emitItem = [&](iree::KernelBody &b) {
      Item(*this, b).emit([&](VectorCode &code, const Shape &at, Value sums) {
        if (parts.is(1))
          return finish(code, at, sums);
        code.store(sums, b.memory({}), positionOf(0, contiguousStrides(b.import(shape)), at));
      });
    };
    SmallVector<iree::Buffer> inputs = group.buffers();
    partial.value =
        context.dispatch("outer_products_" + tiled.sizes(), product(blocks) * parts, inputs,
                         parts.is(1) ? group.output.buffer : partial, emitItem)[0];
    noteOperations(partial.value, tiled.operations());
    if (parts.is(1))
      return partial.value;

    auto addParts = [&](iree::KernelBody &b) {
      VectorCode code(b, s.lanes);
      Shape counts = b.import({s.batches, rows}), row = b.unflatten(b.item, counts);
      code.repeat(0, columns / s.lanes, [&](const Size &vector) {
        auto add = [&](const Size &part, const Values &total) {
          Size position = (part * product(counts) + b.item) * columns + vector * s.lanes;
          return Values{
              arith::AddFOp::create(b, total[0], code.load(b.memory(partial.value), position))};
        };
        Value zero = code.splat(b.getF32FloatAttr(-0.0F));
        finish(code, {0, row[0], row[1], vector * s.lanes},
               code.repeat(0, b.import(parts), {zero}, add)[0]);
      });
    };
    inputs[0] = inputs[1] = partial;
    return context.dispatch("add_parts", s.batches * rows, inputs, group.output.buffer,
                            addParts)[0];
  }

private:
  /// The least multiple of `unit` with which as few blocks as of `most` cover `count`.
  static int64_t evenBlocks(int64_t count, int64_t most, int64_t unit) {
    return llvm::divideCeilSigned(count, llvm::divideCeilSigned(count, most) * unit) * unit;
  }

  /// `place` is a part, a batch, a row and a column.
  void finish(VectorCode &code, const Shape &place, Value sums) const {
    Shape at =
        group.moved(code.b, group.moved(code.b, {}, s.batchLoops, place[1]), rowLoops, place[2]);
    at[group.vectorLoop] = place[3];
    finishVector(code, group, at, arith::AddFOp::create(code.b, code.splat(group.initial), sums));
  }

  class Item : VectorCode {
  public:
    Item(const OuterProducts &whole, iree::KernelBody &b)
        : VectorCode(b, whole.s.lanes), whole(whole), s(whole.s), lhs(import(whole.lhs)),
          rhs(import(whole.rhs)), tiles(llvm::divideCeilSigned(whole.blockRows, s.mr)),
          panels(whole.blockColumns / s.nr()),
          runs(llvm::divideCeilSigned(tiles * s.mr, whole.run)),
          // With an odd number of cache lines, the steps use all sets of the cache.
          stride((llvm::divideCeilSigned(runs * whole.run, kCacheLineFloats) | 1) *
                 kCacheLineFloats),
          starts(b.scratch(runs, b.getI64Type())),
          left(b.scratch(kBlockSteps * stride, b.getF32Type())),
          right(b.scratch(kBlockSteps * whole.blockColumns, b.getF32Type())),
          sums(b.scratch(tiles * s.mr * whole.blockColumns, b.getF32Type())) {
      place = b.unflatten(
          b.item, b.import(Shape{whole.parts, whole.blocks[0], whole.blocks[1], whole.blocks[2]}));
      place[2] = place[2] * whole.blockRows;
      place[3] = place[3] * whole.blockColumns;
      Shape batch = whole.group.moved(b, {}, s.batchLoops, place[1]);
      for (Memory *memory : {&lhs, &rhs})
        memory->offset = positionOf(memory->offset, memory->strides, batch);
    }

    void emit(function_ref<void(VectorCode &, const Shape &, Value)> finish) {
      // Rows and columns past the end repeat the last.
      repeat(0, runs, [&](const Size &number) {
        Size row = min(place[2] + number * whole.run, whole.rows - whole.run);
        Size start = positionOf(0, lhs.strides, whole.group.moved(b, {}, whole.rowLoops, row));
        b.store(arith::IndexCastOp::create(b, b.getI64Type(), start.materialize(b)), starts,
                number);
      });
      repeat(0, tiles * s.mr * whole.blockColumns / lanes, [&](const Size &vector) {
        store(splat(b.getF32FloatAttr(-0.0F)), sums, vector * lanes);
      });
      Size k = b.import(whole.tiled.k), length = ceilDiv(k, b.import(whole.parts));
      Size first = place[0] * length, end = min(first + length, k);
      repeat(0, ceilDiv(max(end - first, 0), kBlockSteps), [&](const Size &block) {
        Size start = first + block * kBlockSteps, count = min(end - start, kBlockSteps);
        repeat(0, count, [&](const Size &step) { stage(start + step, step); });
        nested({panels, tiles}, {}, [&](const Shape &at, const Values &) {
          // Each tile fetches its share of the next block.
          int64_t share = llvm::divideCeilSigned(kBlockSteps, panels * tiles);
          Size next = start + kBlockSteps + (at[0] * tiles + at[1]) * share;
          repeat(next, min(next + share, end), [&](const Size &step) { prefetch(step); });
          multiply(at[0], at[1], count);
          return Values();
        });
      });
      Shape counts{min(whole.rows - place[2], whole.blockRows),
                   min(whole.columns - place[3], whole.blockColumns) / lanes};
      nested(counts, {}, [&](const Shape &at, const Values &) {
        finish(*this, {place[0], place[1], place[2] + at[0], place[3] + at[1] * lanes},
               load(sums, at[0] * whole.blockColumns + at[1] * lanes));
        return Values();
      });
    }

  private:
    std::pair<Size, Size> positionsOf(const Size &k) {
      Shape at = whole.group.moved(b, {}, whole.group.reductionLoops, k);
      return {positionOf(lhs.offset, lhs.strides, at), positionOf(rhs.offset, rhs.strides, at)};
    }
    Size startOf(const Size &run) {
      return {b,
              arith::IndexCastOp::create(b, b.getIndexType(), b.load(starts, run, b.getI64Type()))};
    }
    Size columnOf(int64_t first) { return min(place[3] + first, whole.columns - lanes); }

    void stage(const Size &k, const Size &step) {
      auto [rowsAt, columnsAt] = positionsOf(k);
      VectorCode copying(b, whole.run);
      repeat(0, runs, [&](const Size &run) {
        copying.store(copying.load(lhs.memref, rowsAt + startOf(run)), left,
                      step * stride + run * whole.run);
      });
      for (int64_t first = 0; first < whole.blockColumns; first += lanes)
        store(load(rhs.memref, columnsAt + columnOf(first)), right,
              (step + first / s.nr() * kBlockSteps) * s.nr() + first % s.nr());
    }

    void prefetch(const Size &k) {
      auto line = [&](const Memory &memory, const Size &position) {
        memref::PrefetchOp::create(b, memory.memref, position.materialize(b), /*isWrite=*/false, 2,
                                   /*isDataCache=*/true);
      };
      auto [rowsAt, columnsAt] = positionsOf(k);
      for (int64_t row = 0; whole.run > 1 && row < whole.blockRows; row += kCacheLineFloats)
        line(lhs, rowsAt + startOf(row / whole.run));
      for (int64_t first = 0; first < whole.blockColumns; first += kCacheLineFloats)
        line(rhs, columnsAt + columnOf(first));
    }

    void multiply(const Size &panel, const Size &tile, const Size &count) {
      auto addStep = [&](const Size &step, Values totals) {
        Values weights = llvm::map_to_vector(llvm::seq(s.vectors), [&](int64_t vector) {
          return load(right, (panel * kBlockSteps + step) * s.nr() + vector * lanes);
        });
        for (int64_t row : llvm::seq(s.mr)) {
          Value x = load(left, step * stride + tile * s.mr + row, 0);
          for (auto [total, weight] :
               llvm::zip(MutableArrayRef(totals).drop_front(row * s.vectors), weights))
            total = vector::FMAOp::create(b, x, weight, total);
        }
        return totals;
      };
      Values empty(s.mr * s.vectors, splat(b.getF32FloatAttr(-0.0F)));
      for (int64_t i = 0; Value total : repeat(0, count, empty, addStep)) {
        Size position = (tile * s.mr + i / s.vectors) * whole.blockColumns + panel * s.nr() +
                        i % s.vectors * lanes;
        store(arith::AddFOp::create(b, load(sums, position), total), sums, position);
        ++i;
      }
    }

    const OuterProducts &whole;
    const Schedule &s;
    Memory lhs, rhs;
    /// The tiles along both sides of the block, its runs of rows, and the floats between two steps.
    int64_t tiles, panels, runs, stride;
    /// Scratch memory: where each run starts in the LHS, the two operands, and the block's sums.
    Value starts, left, right, sums;
    /// The item's part and batch, and its first row and column.
    Shape place;
  };

  const KernelContext &context;
  TiledGroup tiled;
  const ContractionGroup &group;
  const Schedule &s;
  const View &lhs, &rhs;
  Loops rowLoops;
  /// A `run` of rows is contiguous: a vector, or just one.
  int64_t rows = 0, columns = 0, run = 1, blockRows = 0, blockColumns = 0;
  /// Of K.
  Size parts;
  /// Along the batch, the rows and the columns.
  Shape blocks;
};

} // namespace

Value emitOuterProducts(const KernelContext &context, const ContractionGroup &group) {
  auto isF32 = [&](int64_t input) {
    return group.inputs[input].buffer.type.getElementType().isF32();
  };
  if (!isa_and_present<BlockArgument>(group.weight) || group.rhsIsWeight || !isF32(0) || !isF32(1))
    return {};
  OuterProducts products(context, group);
  return products.match() ? products.emit() : Value();
}

} // namespace kiln
