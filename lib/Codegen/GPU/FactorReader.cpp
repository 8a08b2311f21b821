#include "FactorReader.h"

namespace kiln {

FactorReader::FactorReader(const GroupCode &code, const GpuSchedule &s, Side side, int64_t length)
    : factor(s.factors[side == Side::Rhs]), length(length),
      inputs(side == Side::Lhs ? SmallVector<int64_t>() : code.group.scales), code(code), s(s),
      prologue(side == Side::Lhs ? s.prologue : nullptr) {
  inputs.push_back(side == Side::Lhs ? code.group.lhs() : *code.group.rhs);
}

bool FactorReader::isStoredAsIs() const {
  auto read = dyn_cast<BlockArgument>(factor);
  return read && !prologue && !holdsNibbles(inputs.back()) &&
         code.group.reduction->sources[read.getArgNumber()] == inputs.back();
}

void FactorReader::fetch(function_ref<Size(int64_t)> distanceOf, Values &fetched) const {
  iree::KernelBody &b = code.b;
  for (int64_t input : inputs) {
    const View &view = code.group.inputs[input];
    Size first = distanceOf(input);
    if (prologue) {
      fetched.append(GroupCode(b, *prologue).compute(b.import(view.offset) + first, length));
    } else if (holdsNibbles(input)) {
      b.peel(first, 2);
      fetched.append(b.loadRun(b.memory(view.buffer.value), first, length / 2, b.getI8Type()));
    } else {
      fetched.append(code.fetch(input, first, code.group.reductionLoops.back(), length));
    }
  }
}

Values FactorReader::take(ArrayRef<Value> &fetched) const {
  iree::KernelBody &b = code.b;
  DenseMap<int64_t, Values> runs;
  for (int64_t input : inputs) {
    int64_t count = holdsNibbles(input) ? length / 2 : length;
    for (Value value : fetched.take_front(count)) {
      if (!holdsNibbles(input)) {
        runs[input].push_back(value);
        continue;
      }
      Value four = arith::ConstantIntOp::create(b, 4, 8);
      for (Value high : {Value(arith::ShLIOp::create(b, value, four)), value})
        runs[input].push_back(*s.lowestNibble < 0 ? Value(arith::ShRSIOp::create(b, high, four))
                                                  : arith::ShRUIOp::create(b, high, four));
    }
    fetched = fetched.drop_front(count);
  }
  return llvm::map_to_vector(llvm::seq(length), [&](int64_t step) {
    return code.evaluate(*code.group.reduction, factor,
                         [&](int64_t input) { return runs[input][step]; });
  });
}

} // namespace kiln
