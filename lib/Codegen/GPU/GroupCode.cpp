#include "GroupCode.h"

namespace kiln {

/// The shape of the padding on both sides of one stored dimension, laid together.
static Shape borderShape(const ContractionGroup &group, size_t dim) {
  tensor::PadOp pad = group.border;
  Shape shape = group.output.buffer.shape;
  shape[dim] = group.borderBefore[dim] + (pad ? pad.getStaticHigh()[group.order[dim]] : 0);
  return shape;
}

Size borderCount(const ContractionGroup &group) {
  Size count = 0;
  for (size_t dim : llvm::seq(group.order.size()))
    count = count + product(borderShape(group, dim));
  return count;
}

Size GroupCode::distance(int64_t input, const Shape &at) const {
  return positionOf(0, b.import(group.inputs[input].strides), at);
}

Values GroupCode::fetch(int64_t input, const Size &distance, int64_t loop, int64_t length) const {
  const View &view = group.inputs[input];
  Value memory = b.memory(view.buffer.value);
  Type element = view.buffer.type.getElementType();
  Size first = b.import(view.offset) + distance, stride = b.import(view.strides[loop]);
  if (hasAlignedRuns(group, view, loop, length))
    return b.loadRun(memory, first, length, element);
  Values run;
  for (int64_t step : llvm::seq(length))
    run.push_back(step > 0 && stride.is(0) ? run[0]
                                           : b.load(memory, first + stride * step, element));
  return run;
}

Values GroupCode::read(int64_t input, const Shape &at, int64_t length) const {
  return iree::scalarsOf(b, fetch(input, distance(input, at), group.vectorLoop, length));
}

Value GroupCode::evaluate(const Stage &stage, Value wanted, function_ref<Value(int64_t)> element,
                          Value carried) const {
  IRMapping values;
  auto compute = [&](auto &self, Value value) -> Value {
    if (auto argument = dyn_cast<BlockArgument>(value)) {
      size_t number = argument.getArgNumber();
      bool isInput = number < stage.sources.size() && stage.sources[number] >= 0;
      values.map(value, isInput ? element(stage.sources[number]) : carried);
    } else if (!values.contains(value)) {
      for (Value operand : value.getDefiningOp()->getOperands())
        self(self, operand);
      b.clone(*value.getDefiningOp(), values);
    }
    return values.lookup(value);
  };
  return compute(compute, wanted);
}

Values GroupCode::evaluateRun(const Stage &stage, const Shape &at, Values carried) const {
  DenseMap<int64_t, Values> runs;
  for (int64_t input : stage.sources)
    if (input >= 0)
      runs[input] = read(input, at, std::ssize(carried));
  for (size_t step : llvm::seq(carried.size()))
    carried[step] = evaluate(
        stage, stage.body->getTerminator()->getOperand(0),
        [&](int64_t input) { return runs[input][step]; }, carried[step]);
  return carried;
}

Values GroupCode::totals(const Shape &at, int64_t length) const {
  if (!group.reduction)
    return Values(length);
  const Stage &stage = *group.reduction;
  auto body = [&](OpBuilder &, Location, Value index, ValueRange before) {
    Shape step = moved(at, group.reductionLoops, Size(b, index));
    scf::YieldOp::create(b, stage.body ? evaluateRun(stage, step, before)
                                       : added(b, before, read(stage.sources[0], step, length)));
  };
  Size count = b.import(group.iterations(group.reductionLoops));
  return scf::ForOp::create(b, Size(0).materialize(b), count.materialize(b), Size(1).materialize(b),
                            Values(length, arith::ConstantOp::create(b, group.initial)), body)
      .getResults();
}

Values GroupCode::compute(const Size &position, int64_t length) const {
  Shape at = moved(origin(), group.parallelLoops(), position);
  Values values = totals(at, length);
  for (const Stage &stage : group.epilogue)
    values = evaluateRun(stage, at, values);
  return values;
}

void GroupCode::finish(const Shape &at, Values totals) const {
  for (const Stage &stage : group.epilogue)
    totals = evaluateRun(stage, at, totals);
  const View &view = group.output;
  Size first = positionOf(b.import(view.offset), b.import(view.strides), at);
  if (hasAlignedRuns(group, view, group.vectorLoop, std::ssize(totals)))
    return b.storeRun(totals, b.memory({}), first);
  for (int64_t step : llvm::seq(std::ssize(totals)))
    b.store(totals[step], b.memory({}), first + b.import(view.strides[group.vectorLoop]) * step);
}

void GroupCode::storeBorder(Size index) const {
  OpBuilder::InsertionGuard guard(b);
  tensor::PadOp pad = group.border;
  Shape whole = b.import(group.output.buffer.shape);
  for (size_t dim : llvm::seq(whole.size())) {
    Shape shape = b.import(borderShape(group, dim));
    if (shape[dim].is(0))
      continue;
    scf::IfOp branch = b.enterIfBelow(index, product(shape));
    Shape at = b.unflatten(index, shape);
    Size isAfter = min(max(at[dim] - group.borderBefore[dim] + 1, 0), 1);
    at[dim] = at[dim] + isAfter * (whole[dim] - shape[dim]);
    b.store(b.importNumber(pad.getConstantPaddingValue()), b.memory({}),
            positionOf(0, contiguousStrides(whole), at));
    b.setInsertionPointToStart(branch.elseBlock());
    index = index - product(shape);
  }
}

} // namespace kiln
