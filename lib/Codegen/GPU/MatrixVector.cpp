// A matmul of a few rows, which the speed of memory bounds. Each weight is read once, so nothing is
// staged: a workgroup takes a few columns, and its threads take turns along K, 16 bytes at a time.
#include "FactorReader.h"

namespace kiln {
namespace {

class WorkgroupColumns {
public:
  WorkgroupColumns(const GroupCode &code, const GpuSchedule &s, int64_t length)
      : code(code), b(code.b), group(code.group), s(s), length(length) {
    Shape item = b.unflatten(b.item, b.import({s.batches, s.columnTiles()}));
    batch = code.moved(code.origin(), s.batchLoops, item[0]);
    firstColumn = item[1] * s.tile.columns;
  }

  void emit(Workgroup &workgroup) {
    Value zero = arith::ConstantOp::create(b, b.getZeroAttr(group.initial.getType()));
    Values sums = workgroup.forEach(
        b.import(s.k) / length, Values(s.tile.rows * s.tile.columns, zero),
        [&](const Size &run, const Values &before) { return step(run * length, before); });
    auto add = [&](Value lhs, Value rhs) { return added(b, {lhs}, rhs)[0]; };
    // Each of the first threads finishes one sum.
    Value own = zero;
    for (auto [number, sum] : llvm::enumerate(sums))
      own = arith::SelectOp::create(b, b.isBelow(workgroup.thread, static_cast<int64_t>(number)),
                                    own, workgroup.reduce(sum, add));
    OpBuilder::InsertionGuard guard(b);
    b.enterIfBelow(workgroup.thread, std::ssize(sums));
    Shape place = b.unflatten(workgroup.thread, {s.tile.rows, s.tile.columns});
    Size column = firstColumn + place[1];
    b.enterIfBelow(column, b.import(s.columns));
    code.finish(code.moved(code.moved(batch, s.rowLoops, place[0]), s.columnLoops, column),
                {add(arith::ConstantOp::create(b, group.initial), own)});
  }

private:
  Values factors(Side side, const Shape &at) const {
    FactorReader reader(code, s, side, length);
    Values fetched;
    reader.fetch([&](int64_t input) { return code.distance(input, at); }, fetched);
    fetched = iree::scalarsOf(b, fetched);
    ArrayRef<Value> rest = fetched;
    return reader.take(rest);
  }

  Values step(const Size &k, Values sums) const {
    Shape at = code.moved(batch, group.reductionLoops, k);
    auto rows = llvm::map_to_vector(llvm::seq(s.tile.rows), [&](int64_t row) {
      return factors(Side::Lhs, code.moved(at, s.rowLoops, row));
    });
    for (int64_t column : llvm::seq(s.tile.columns)) {
      // Columns past the end repeat the last.
      Size own = min(firstColumn + column, b.import(s.columns) - 1);
      Values weights = factors(Side::Rhs, code.moved(at, s.columnLoops, own));
      for (int64_t row : llvm::seq(s.tile.rows)) {
        Value &sum = sums[row * s.tile.columns + column];
        sum = addProducts(b, sum, rows[row], weights);
      }
    }
    return sums;
  }

  const GroupCode &code;
  iree::KernelBody &b;
  const ContractionGroup &group;
  const GpuSchedule &s;
  int64_t length;
  Shape batch;
  Size firstColumn;
};

} // namespace

Value emitMatrixVector(const KernelContext &context, const ContractionGroup &group,
                       const GpuSchedule &s) {
  int64_t perWord =
      s.lowestNibble ? 8 : 4 / iree::bytesOfElement(group.inputs[*group.rhs].buffer.type);
  int64_t length = runLength(group.extents[group.reductionLoops.back()],
                             kChunkWords * std::max<int64_t>(perWord, 1));
  auto threads = static_cast<int64_t>(
      llvm::bit_floor<uint64_t>(std::clamp<int64_t>(s.k.staticValue() / length, 32, s.threads)));
  auto emit = [&](Workgroup &workgroup) {
    GroupCode code(workgroup.b, group);
    WorkgroupColumns(code, s, length).emit(workgroup);
  };
  Value result = dispatchWorkgroups(context, "matrix_vector", s.batches * s.columnTiles(), threads,
                                    group.buffers(), group.output.buffer, emit)[0];
  noteOperations(result, s.batches * s.rows * s.columns * s.k * 2);
  return result;
}

} // namespace kiln
