#include "RowCode.h"
#include "kiln/Codegen/Common/Emitters.h"

#include <numeric>

namespace kiln {

/// Each lane sums blocks of this many terms, so that a long sum stays accurate.
constexpr int64_t kLaneBlock = 256;
/// Each term waits for the total before it, so a long row takes turns through several.
constexpr int64_t kLongRow = 1024, kTotals = 4;
/// A pass waits for the one before it. Going through a group of rows gives the core work meanwhile.
constexpr int64_t kGroupRows = 16, kGroupElements = 1 << 12;

/// Which of two zeros is the extreme depends on their order in eager too, and telling them apart
/// doubles the work.
static Value withAnyZero(Value joined) {
  if (isa<arith::MaximumFOp, arith::MinimumFOp>(joined.getDefiningOp()))
    joined.getDefiningOp()->setAttr(
        "fastmath", arith::FastMathFlagsAttr::get(joined.getContext(), arith::FastMathFlags::nsz));
  return joined;
}

RowCode::RowCode(iree::KernelBody &b, const RowReductionGroup &rows, Values outputs, Size offset,
                 Value overwritten)
    : VectorCode(b, int64_t{1} << llvm::Log2_64(b.target.lanes())), rows(rows),
      outputs(std::move(outputs)), offset(offset), overwritten(overwritten),
      columns(b.import(rows.columns)) {
  // A costly step waits in the last result's memory; the others are computed again in each pass.
  auto isCostly = [&](const RowReductionGroup::Step &step) {
    const RowReductionGroup::Step &last = rows.steps.back();
    return step.isWide && last.isWide &&
           getElementTypeOrSelf(step.result) == getElementTypeOrSelf(last.result) &&
           llvm::any_of(*step.stage.body, [](Operation &op) {
             return isa<math::LogOp>(op) || op.hasAttr(kWithinExpAttribute);
           });
  };
  costly = llvm::find_if(rows.steps, isCostly) - rows.steps.begin();
  auto mayReadOverwritten = [&](int64_t source) {
    const RowReductionGroup::Operand &operand = rows.operands[source];
    return operand.step ? *operand.step < costly && rows.steps[*operand.step].isWide
                        : operand.view.buffer.value == overwritten;
  };
  for (int64_t later = costly + 1; overwritten && later < std::ssize(rows.steps); ++later)
    if (llvm::any_of(rows.steps[later].stage.sources, mayReadOverwritten))
      costly = std::ssize(rows.steps);
}

void RowCode::run(const Span &span) {
  Size each = max(min(kGroupElements / max(columns, 1), kGroupRows), 1);
  repeat(0, ceilDiv(span.end - span.first, each), [&](const Size &group) {
    Size first = span.first + group * each;
    runGroup({first, min(first + each, span.end)});
  });
}

void RowCode::runGroup(const Span &group) {
  auto pass = [&](function_ref<void(const Size &slot)> body) {
    repeat(0, group.end - group.first, [&](const Size &slot) {
      enterRow(group.first + slot, slot);
      body(slot);
    });
    isKept = wasKept;
  };
  for (auto [number, step] : llvm::enumerate(rows.steps)) {
    Value values = step.isWide ? Value() : b.scratch(kGroupRows, getElementTypeOrSelf(step.result));
    if (values)
      pass([&](const Size &slot) {
        Place anywhere;
        Value value = step.combiner ? reduce(step) : compute(step, {}, anywhere);
        value = vector::ExtractOp::create(b, value, 0);
        b.store(value, values, slot);
        for (auto [stored, output] : llvm::zip(rows.stored, outputs))
          if (std::cmp_equal(stored, number))
            b.store(value, output, offset + group.first + slot);
      });
    kept.push_back(values);
  }
  auto isWide = [&](int64_t step) { return rows.steps[step].isWide; };
  if (llvm::none_of(rows.stored, isWide))
    return;
  pass([&](const Size &) {
    auto write = [&](Place place) {
      for (auto [step, output] : llvm::zip(rows.stored, outputs))
        if (isWide(step))
          store(valueOf(step, place), output, rowStart + place.column, place.mask);
    };
    repeat(0, columns / lanes, [&](const Size &vector) { write({vector * lanes, {}}); });
    if (!(columns % lanes).is(0))
      write(tail());
  });
}

void RowCode::enterRow(const Size &row, const Size &slot) {
  rowStart = offset + row * columns;
  narrow = llvm::map_to_vector(
      kept, [&](Value values) { return values ? load(values, slot, 0) : values; });
  inputs.clear();
  for (const RowReductionGroup::Operand &operand : rows.operands) {
    Memory &memory = inputs.emplace_back(outputs.back(), rowStart, Shape{1});
    if (operand.step || operand.view.buffer.value == overwritten)
      continue;
    Shape extents = operand.extents;
    joinLoops(extents, llvm::to_vector(llvm::seq(std::ssize(extents))), {&operand.view.strides});
    memory = import(operand.view);
    memory.offset = positionOf(memory.offset, memory.strides, b.unflatten(row, b.import(extents)));
  }
}

Value RowCode::compute(const RowReductionGroup::Step &step, Value total, Place &place) {
  return evaluate(step.stage, total, [&](int64_t index) {
    if (std::optional<int64_t> earlier = rows.operands[index].step)
      return valueOf(*earlier, place);
    const Memory &memory = inputs[index];
    return load(memory.memref, memory.offset + place.column * memory.strides.back(),
                memory.strides.back(), place.mask);
  });
}

Value RowCode::valueOf(int64_t index, Place &place) {
  if (!rows.steps[index].isWide)
    return narrow[index];
  if (Value known = place.computed.lookup(index))
    return known;
  if (index == costly && isKept)
    return place.computed[index] = load(outputs.back(), rowStart + place.column, 1, place.mask);
  Value value = compute(rows.steps[index], {}, place);
  if (index == costly && kept.size() < rows.steps.size()) {
    store(value, outputs.back(), rowStart + place.column, place.mask);
    wasKept = true;
  }
  return place.computed[index] = value;
}

/// The result is in every lane.
Value RowCode::reduce(const RowReductionGroup::Step &step) {
  auto combine = [&](Value lhs, Value rhs) {
    StringRef name = step.combiner->getName().getStringRef();
    return withAnyZero(iree::createOp(b, name, {lhs, rhs}, lhs.getType())->getResult(0));
  };
  Value neutral = splat(*arith::getNeutralElement(step.combiner));
  auto take = [&](const Size &first, const Values &totals) {
    return llvm::map_to_vector(llvm::seq(std::ssize(totals)), [&](int64_t number) {
      Place place{(first + number) * lanes, {}};
      return withAnyZero(compute(step, totals[number], place));
    });
  };
  auto along = [&](const Size &first, const Size &end) {
    Values totals{neutral};
    Size rounds = columns.staticValue() >= kLongRow ? (end - first) / kTotals : 0;
    if (!rounds.is(0)) {
      totals = repeat(0, rounds, Values(kTotals, neutral), [&](const Size &round, const Values &x) {
        return take(first + round * kTotals, x);
      });
      totals = {std::accumulate(totals.begin() + 1, totals.end(), totals[0], combine)};
    }
    return repeat(first + rounds * kTotals, end, totals, take)[0];
  };
  Size vectors = columns / lanes;
  auto addBlock = [&](const Size &block, const Values &sum) {
    Size first = block * kLaneBlock;
    return Values{combine(sum[0], along(first, min(first + kLaneBlock, vectors)))};
  };
  Value total = vectors.isStatic() && vectors.staticValue() <= kLaneBlock
                    ? along(0, vectors)
                    : repeat(0, ceilDiv(vectors, kLaneBlock), {neutral}, addBlock)[0];
  if (!(columns % lanes).is(0)) {
    Place place = tail();
    total = arith::SelectOp::create(b, place.mask, withAnyZero(compute(step, total, place)), total);
  }
  total = acrossLanes(total, combine);
  return combine(splat(step.initial), total);
}

Values emitOnCpu(const KernelContext &context, const RowReductionGroup &group) {
  Size rowsEach = max(kGrain / max(group.columns, 1), 1);
  auto emit = [&](iree::KernelBody &b) {
    Size first = b.item * b.import(rowsEach);
    auto outputs =
        llvm::map_to_vector(llvm::seq(group.outputs.size()), [&](size_t i) { return b.result(i); });
    RowCode(b, group, outputs).run({first, min(first + b.import(rowsEach), b.import(group.rows))});
  };
  Values results = context.dispatch("row_reduction", ceilDiv(group.rows, rowsEach), group.inputs(),
                                    group.outputs, emit);
  noteOperations(results[0], group.operations());
  return results;
}

} // namespace kiln
