// Writes the kernel of rows: one pass along the row for each reduction, and one for the result.
#include "Vectors.h"
#include "kiln/Tuning/Rows.h"

namespace kiln {

/// The elements that are worth a work item of their own.
constexpr int64_t kGrain = 1 << 13;
/// Each lane sums blocks of this many terms, so that a long sum stays accurate.
constexpr int64_t kBlock = 256;

namespace {

class RowEmitter : VectorCode {
public:
  RowEmitter(iree::KernelBody &b, const Rows &rows, int64_t lanes)
      : VectorCode(b, lanes), rows(rows), columns(b.import(rows.columns)) {
    // A costly step waits in the result's memory; the others are computed again in each pass.
    auto isCostly = [&](const Rows::Step &step) {
      const Rows::Step &last = rows.steps.back();
      return step.isWide && last.isWide &&
             getElementTypeOrSelf(step.result) == getElementTypeOrSelf(last.result) &&
             llvm::any_of(*step.stage.body, llvm::IsaPred<math::ExpOp, math::LogOp, math::TanhOp>);
    };
    costly = llvm::find_if(rows.steps, isCostly) - rows.steps.begin();
  }

  void emit(const Size &firstRow, const Size &endRow) {
    repeat(firstRow, endRow, [&](const Size &row) { emitRow(row); });
  }

private:
  /// A vector of columns, and the steps that have been computed for it.
  struct Place {
    Size column;
    Value mask;
    DenseMap<int64_t, Value> computed = DenseMap<int64_t, Value>();
  };

  void emitRow(const Size &row) {
    for (const Rows::Operand &operand : rows.operands) {
      Memory &memory = inputs.emplace_back();
      if (operand.step)
        continue;
      Shape extents = operand.extents;
      joinLoops(extents, llvm::to_vector(llvm::seq(std::ssize(extents))), {&operand.view.strides});
      memory = import(operand.view);
      memory.offset =
          positionOf(memory.offset, memory.strides, b.unflatten(row, b.import(extents)));
    }
    rowStart = row * columns;
    for (int64_t index : llvm::seq(std::ssize(rows.steps))) {
      const Rows::Step &step = rows.steps[index];
      Place anywhere;
      narrow.push_back(step.combiner ? reduce(step)
                       : step.isWide ? Value()
                                     : valueOf(index, anywhere));
      isKept = wasKept;
    }
    if (!rows.steps.back().isWide)
      return b.store(vector::ExtractOp::create(b, narrow.back(), 0), b.memory({}), row);
    auto write = [&](Place place) {
      store(valueOf(std::ssize(rows.steps) - 1, place), b.memory({}), rowStart + place.column,
            place.mask);
    };
    repeat(0, columns / lanes, [&](const Size &vector) { write({vector * lanes, {}}); });
    if (!(columns % lanes).is(0))
      write(tail());
  }

  Place tail() { return {columns / lanes * lanes, mask(columns % lanes)}; }

  Value run(const Rows::Step &step, Value total, Place &place) {
    return evaluate(step.stage, total, [&](int64_t index) {
      if (std::optional<int64_t> earlier = rows.operands[index].step)
        return valueOf(*earlier, place);
      const Memory &memory = inputs[index];
      return load(memory.memref, memory.offset + place.column * memory.strides.back(),
                  memory.strides.back(), place.mask);
    });
  }

  Value valueOf(int64_t index, Place &place) {
    if (index < std::ssize(narrow) && narrow[index])
      return narrow[index];
    if (Value known = place.computed.lookup(index))
      return known;
    if (index == costly && isKept)
      return place.computed[index] = load(b.memory({}), rowStart + place.column, 1, place.mask);
    Value value = run(rows.steps[index], {}, place);
    if (index == costly && narrow.size() < rows.steps.size()) {
      store(value, b.memory({}), rowStart + place.column, place.mask);
      wasKept = true;
    }
    return place.computed[index] = value;
  }

  /// The result is in every lane.
  Value reduce(const Rows::Step &step) {
    auto combine = [&](Value lhs, Value rhs) {
      return b
          .OpBuilder::create(b.getLoc(), step.combiner->getName().getIdentifier(), {lhs, rhs},
                             lhs.getType())
          ->getResult(0);
    };
    Value neutral = splat(*arith::getNeutralElement(step.combiner));
    auto along = [&](const Size &first, const Size &end) {
      return repeat(first, end, {neutral}, [&](const Size &vector, const Values &total) {
        Place place{vector * lanes, {}};
        return Values{run(step, total[0], place)};
      })[0];
    };
    Size vectors = columns / lanes;
    Value total =
        vectors.isStatic() && vectors.staticValue() <= kBlock
            ? along(0, vectors)
            : repeat(0, ceilDiv(vectors, kBlock), {neutral},
                     [&](const Size &block, const Values &sum) {
                       Size first = block * kBlock;
                       return Values{combine(sum[0], along(first, min(first + kBlock, vectors)))};
                     })[0];
    if (!(columns % lanes).is(0)) {
      Place place = tail();
      total = arith::SelectOp::create(b, place.mask, run(step, total, place), total);
    }
    for (int64_t span = lanes / 2; span > 0; span /= 2) {
      auto partners =
          llvm::map_to_vector(llvm::seq(lanes), [&](int64_t lane) { return lane ^ span; });
      total = combine(total, vector::ShuffleOp::create(b, total, total, partners));
    }
    return combine(splat(step.initial), total);
  }

  const Rows &rows;
  Size columns, rowStart;
  SmallVector<Memory, 0> inputs;
  /// For each step so far that has one value for the row.
  Values narrow;
  int64_t costly;
  /// Whether an earlier pass has stored the costly step, and whether any has.
  bool isKept = false, wasKept = false;
};

} // namespace

Value emitRows(const KernelContext &context, const Rows &rows, const CpuTarget &target) {
  SmallVector<iree::Buffer> inputs;
  for (const Rows::Operand &operand : rows.operands)
    if (!operand.step)
      inputs.push_back(operand.view.buffer);
  iree::Buffer result = context.views.buffer(rows.steps.back().result);
  result.value = {};
  Size rowsEach = max(kGrain / max(rows.columns, 1), 1), operations = 0;
  Value stored = context.kernels.dispatch(
      context.b, "rows", ceilDiv(rows.rows, rowsEach), inputs, result, [&](iree::KernelBody &b) {
        Size first = b.item() * b.import(rowsEach);
        RowEmitter(b, rows, int64_t{1} << llvm::Log2_64(target.lanes))
            .emit(first, min(first + b.import(rowsEach), b.import(rows.rows)));
      });
  for (const Rows::Step &step : rows.steps)
    operations = operations + floatOperations(*step.stage.body) *
                                  (step.isWide || step.combiner ? rows.columns : 1);
  noteOperations(stored, rows.rows * operations);
  context.views.noteShape(stored, result.shape);
  return stored;
}

} // namespace kiln
