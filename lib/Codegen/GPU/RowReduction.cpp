// A workgroup for each row. Its threads go along the row once for each reduction, and once more
// for the results. A short row stays in their registers meanwhile.
#include "kiln/Codegen/Common/Emitters.h"
#include "kiln/Codegen/Common/ScalarKernels.h"
#include "kiln/Codegen/GPU/Workgroup.h"

namespace kiln {
namespace {

constexpr int64_t kLongestRun = 8, kMostHeldColumns = 16;

class WorkgroupRow {
public:
  WorkgroupRow(Workgroup &workgroup, const RowReductionGroup &group, int64_t length)
      : workgroup(workgroup), b(workgroup.b), group(group), columns(group.columns.staticValue()),
        length(length), runs(columns / length), narrow(newColumn()) {}

  void emit() {
    // All loads start at once, so the threads wait for memory only once.
    if (columns <= kMostHeldColumns * workgroup.threads)
      for (int64_t first = 0; first < runs; first += workgroup.threads)
        held.push_back(load(workgroup.thread + first, first + workgroup.threads > runs));
    for (auto [number, step] : llvm::enumerate(group.steps))
      if (!step.isWide)
        narrow.steps[number] = step.combiner ? reduce(step) : compute(step, {}, narrow);

    eachRun({}, [&](Run &run, const Values &) {
      for (auto [result, step] : llvm::enumerate(group.stored)) {
        if (!group.steps[step].isWide)
          continue;
        Values values;
        for (Column &column : run.columns)
          values.push_back(valueOf(step, column));
        OpBuilder::InsertionGuard guard(b);
        if (run.exists)
          b.enterIfBelow(run.number, runs);
        b.storeRun(values, b.result(result), b.item * columns + run.number * length);
      }
      return Values();
    });
    OpBuilder::InsertionGuard guard(b);
    b.enterIfBelow(workgroup.thread, 1);
    for (auto [result, step] : llvm::enumerate(group.stored))
      if (!group.steps[step].isWide)
        b.store(narrow.steps[step], b.result(result), b.item);
  }

private:
  /// What is known so far of the operands that lie in memory, and of the steps.
  struct Column {
    Values operands, steps;
  };

  struct Run {
    Size number;
    /// Null if that is certain. A run past the end repeats the last.
    Value exists;
    SmallVector<Column, 0> columns;
  };

  Column newColumn() const { return {Values(group.operands.size()), Values(group.steps.size())}; }

  Size rowStart(const RowReductionGroup::Operand &operand) const {
    Shape at = b.unflatten(b.item, b.import(operand.extents));
    at.push_back(0);
    return positionOf(b.import(operand.view.offset), b.import(operand.view.strides), at);
  }

  Run load(const Size &number, bool mayBeMissing) const {
    Run run{number, mayBeMissing ? b.isBelow(number, runs) : Value(),
            SmallVector<Column, 0>(length, newColumn())};
    Size first = (mayBeMissing ? min(number, runs - 1) : number) * length;
    for (auto [index, operand] : llvm::enumerate(group.operands)) {
      const View &view = operand.view;
      if (operand.step || view.strides.back().is(0))
        continue;
      int64_t piece = alignedLength(view, length);
      Values values;
      for (int64_t start = 0; start < length; start += piece)
        values.append(b.loadRun(b.memory(view.buffer.value), rowStart(operand) + first + start,
                                piece, view.buffer.type.getElementType()));
      for (auto [column, value] : llvm::zip(run.columns, iree::scalarsOf(b, values)))
        column.operands[index] = value;
    }
    return run;
  }

  Values eachRun(Values carried, function_ref<Values(Run &, const Values &)> body) {
    for (Run &run : held)
      carried = body(run, carried);
    return !held.empty()
               ? carried
               : workgroup.forEach(runs, carried, [&](const Size &number, const Values &x) {
                   Run run = load(number, /*mayBeMissing=*/false);
                   return body(run, x);
                 });
  }

  Value valueOf(int64_t step, Column &column) {
    if (!group.steps[step].isWide)
      return narrow.steps[step];
    if (!column.steps[step])
      column.steps[step] = compute(group.steps[step], {}, column);
    return column.steps[step];
  }

  Value compute(const RowReductionGroup::Step &step, Value total, Column &column) {
    Block &body = *step.stage.body;
    IRMapping values;
    values.map(body.getArguments().back(), total);
    for (auto [argument, source] : llvm::zip(body.getArguments(), step.stage.sources)) {
      const RowReductionGroup::Operand &operand = group.operands[source];
      Value value = operand.step ? valueOf(*operand.step, column) : column.operands[source];
      values.map(argument, value ? value
                                 : b.load(b.memory(operand.view.buffer.value), rowStart(operand),
                                          argument.getType()));
    }
    visitUsedValuesDefinedAbove(*body.getParent(), [&](OpOperand *constant) {
      values.map(constant->get(), b.importNumber(constant->get()));
    });
    for (Operation &op : body.without_terminator())
      b.clone(op, values);
    return values.lookup(body.getTerminator()->getOperand(0));
  }

  Value reduce(const RowReductionGroup::Step &step) {
    auto combine = [&](Value lhs, Value rhs) {
      return iree::createOp(b, step.combiner->getName().getStringRef(), {lhs, rhs}, lhs.getType())
          ->getResult(0);
    };
    Value neutral = arith::ConstantOp::create(b, *arith::getNeutralElement(step.combiner));
    Values own = eachRun({neutral}, [&](Run &run, const Values &before) {
      Value total = before[0];
      for (Column &column : run.columns)
        total = compute(step, total, column);
      return Values{run.exists ? arith::SelectOp::create(b, run.exists, total, before[0]) : total};
    });
    return combine(arith::ConstantOp::create(b, step.initial), workgroup.reduce(own[0], combine));
  }

  Workgroup &workgroup;
  iree::KernelBody &b;
  const RowReductionGroup &group;
  /// A row has so many `runs` of `length` columns.
  int64_t columns, length, runs;
  /// It has the steps that have one value for the row.
  Column narrow;
  /// This thread's runs, unless the row is too long.
  SmallVector<Run, 0> held;
};

} // namespace

Values emitOnGpu(const KernelContext &context, const RowReductionGroup &group) {
  // Each thread reads every subgroup's part of a total.
  constexpr int64_t kFewestThreads = 32, kMostThreads = 512, kMostParts = 32;
  Target target = context.target();
  int64_t most = std::min(
      {kMostThreads, target.getMaxWorkgroupThreads(), kMostParts * Workgroup::lanesOf(target)});
  int64_t columns = group.columns.staticValue();
  auto threads = static_cast<int64_t>(
      llvm::bit_floor<uint64_t>(std::clamp(2 * columns / kLongestRun - 1, kFewestThreads, most)));
  int64_t length = runLength(
      columns, std::min<int64_t>(kLongestRun, static_cast<int64_t>(llvm::PowerOf2Ceil(
                                                  llvm::divideCeilSigned(columns, threads)))));
  Values results = dispatchWorkgroups(
      context, "row_reduction", group.rows, threads, group.inputs(), group.outputs,
      [&](Workgroup &workgroup) { WorkgroupRow(workgroup, group, length).emit(); });
  noteOperations(results[0], group.operations());
  return results;
}

} // namespace kiln
