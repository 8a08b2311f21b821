// A workgroup for each row. Its threads go along the row once for each reduction, and once more
// for the results. A short row stays in their registers meanwhile.
#include "GroupCode.h"
#include "kiln/Codegen/Common/Emitters.h"
#include "kiln/Codegen/Common/ScalarKernels.h"

namespace kiln {
namespace {

constexpr int64_t kLongestRun = 8, kMostHeldColumns = 16;

/// An input that is not in memory, since the kernel computes it.
struct ComputedInput {
  Value tensor;
  const ContractionGroup *group = nullptr;
  /// If so, it is the kernel's first result.
  bool isStored = false;
};

class WorkgroupRow {
public:
  WorkgroupRow(Workgroup &workgroup, const RowReductionGroup &group, const ComputedInput &computed,
               int64_t length)
      : workgroup(workgroup), b(workgroup.b), group(group), computed(computed),
        columns(group.columns.staticValue()), length(length), runs(columns / length),
        narrow(newColumn()) {}

  void emit() {
    // All loads start at once, so the threads wait for memory only once.
    if (columns <= kMostHeldColumns * workgroup.threads)
      for (int64_t first = 0; first < runs; first += workgroup.threads)
        held.push_back(load(workgroup.thread + first, first + workgroup.threads > runs));
    for (auto [number, step] : llvm::enumerate(group.steps))
      if (!step.isWide)
        narrow.steps[number] = step.combiner ? reduce(step) : compute(step, {}, narrow);

    eachRun({}, [&](Run &run, const Values &) {
      if (computed.isStored)
        store(run, run.computed, 0);
      for (auto [result, step] : llvm::enumerate(group.stored)) {
        if (!group.steps[step].isWide)
          continue;
        Values values;
        for (Column &column : run.columns)
          values.push_back(valueOf(step, column));
        store(run, values, computed.isStored + result);
      }
      return Values();
    });
    OpBuilder::InsertionGuard guard(b);
    b.enterIfBelow(workgroup.thread, 1);
    for (auto [result, step] : llvm::enumerate(group.stored))
      if (!group.steps[step].isWide)
        b.store(narrow.steps[step], b.result(computed.isStored + result), b.item);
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
    Values computed = {};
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
    if (const ContractionGroup *producer = computed.group) {
      int64_t piece = runLength(producer->extents[producer->vectorLoop], length);
      for (int64_t start = 0; start < length; start += piece)
        run.computed.append(
            GroupCode(b, *producer).compute(b.item * columns + first + start, piece));
    }
    for (auto [index, operand] : llvm::enumerate(group.operands)) {
      const View &view = operand.view;
      if (operand.step || view.strides.back().is(0))
        continue;
      int64_t piece = alignedLength(view, length);
      Values values = view.buffer.value == computed.tensor ? run.computed : Values();
      for (int64_t start = std::ssize(values); start < length; start += piece)
        values.append(b.loadRun(b.memory(view.buffer.value), rowStart(operand) + first + start,
                                piece, view.buffer.type.getElementType()));
      for (auto [column, value] : llvm::zip(run.columns, iree::scalarsOf(b, values)))
        column.operands[index] = value;
    }
    return run;
  }

  void store(const Run &run, ValueRange values, size_t result) const {
    OpBuilder::InsertionGuard guard(b);
    if (run.exists)
      b.enterIfBelow(run.number, runs);
    b.storeRun(values, b.result(result), b.item * columns + run.number * length);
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
  const ComputedInput &computed;
  /// A row has so many `runs` of `length` columns.
  int64_t columns, length, runs;
  /// It has the steps that have one value for the row.
  Column narrow;
  /// This thread's runs, unless the row is too long.
  SmallVector<Run, 0> held;
};

} // namespace

static Values emitRows(const KernelContext &context, const RowReductionGroup &group,
                       const ComputedInput &computed) {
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
  SmallVector<iree::Buffer> inputs = group.inputs(computed.tensor), outputs;
  if (computed.group)
    inputs.append(computed.group->buffers());
  if (computed.isStored)
    outputs.push_back(computed.group->output.buffer);
  llvm::append_range(outputs, group.outputs);
  Values results =
      dispatchWorkgroups(context, computed.group ? "add_parts_of_rows" : "row_reduction",
                         group.rows, threads, inputs, outputs, [&](Workgroup &workgroup) {
                           WorkgroupRow(workgroup, group, computed, length).emit();
                         });
  noteOperations(results[0], group.operations());
  return results;
}

Values emitOnGpu(const KernelContext &context, const RowReductionGroup &group) {
  return emitRows(context, group, {});
}

Values emitRowsOfParts(const KernelContext &context, const PrologueGroup &group,
                       const ContractionGroup &adding) {
  return group.rows ? emitRows(context, *group.rows, {group.produced, &adding, group.isStored})
                    : Values();
}

} // namespace kiln
