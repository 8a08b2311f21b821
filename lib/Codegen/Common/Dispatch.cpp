#include "kiln/Codegen/GPU/Workgroup.h"

namespace kiln {

/// Once there are so many workgroups for each CPU thread, IREE hands them out in runs of that
/// length. Of 24, one thread would then run 16.
constexpr int64_t kRunLength = 8;

/// The number of runs that gives each thread as many, with their items spread evenly and the rest
/// of each run idle; or 0 if the items need no spreading.
static Size runsFor(const Size &items, int64_t threads) {
  constexpr int64_t kItemsPerRun = 4, kManyRuns = 32;
  int64_t each = items.staticValue() / (kRunLength * threads);
  if (threads == 1 || (items.isStatic() && (each == 0 || each >= kManyRuns)))
    return 0;
  return ceilDiv(items, kItemsPerRun * threads) * threads;
}

Values KernelContext::dispatch(StringRef name, const Size &items, ArrayRef<iree::Buffer> inputs,
                               ArrayRef<iree::Buffer> results,
                               function_ref<void(iree::KernelBody &)> emit) const {
  if (!target().isCpu())
    return dispatchThreads(*this, name, items, inputs, results, emit);
  Size runs = runsFor(items, target().getThreads());
  if (runs.is(0))
    return kernels.dispatch(b, name, {items}, inputs, results, emit);
  return kernels.dispatch(b, name, {runs * kRunLength}, inputs, results,
                          [&](iree::KernelBody &body) {
                            Size run = body.item, place = body.peel(run, kRunLength);
                            Size count = body.import(items), divisor = max(body.import(runs), 1);
                            Size first = run * count / divisor + place,
                                 end = min(first + 1, (run + 1) * count / divisor);
                            body.item = {body, body.enterLoop(first, end).getInductionVar()};
                            emit(body);
                          });
}

Size asArgument(ImplicitLocOpBuilder &b, const Size &number) {
  if (!number.isStatic())
    return number;
  Value integer = arith::ConstantIntOp::create(b, number.staticValue(), 64);
  return {b, arith::IndexCastOp::create(b, b.getIndexType(), integer)};
}

Shape asArguments(ImplicitLocOpBuilder &b, ArrayRef<Size> numbers) {
  return llvm::map_to_vector<4>(numbers, [&](const Size &number) {
    return number.is(0) || number.is(1) ? number : asArgument(b, number);
  });
}

std::string spelled(ArrayRef<Size> sizes) {
  auto text = [](const Size &size) {
    return size.isStatic() ? std::to_string(size.staticValue()) : "D";
  };
  return llvm::join(llvm::map_range(sizes, text), "x");
}

int64_t floatOperations(Block &body) {
  return llvm::count_if(body, [](Operation &op) {
    return op.hasTrait<OpTrait::Elementwise>() && !isa<CastOpInterface>(op) &&
           isa<FloatType>(op.getOperand(0).getType()) && !op.hasAttr(kWithinExpAttribute);
  });
}

void noteOperations(Value result, const Size &count) {
  Operation *op = result.getDefiningOp();
  if (count.isStatic() && iree::isDispatch(op))
    op->setAttr("kiln.operations", Builder(op).getI64IntegerAttr(count.staticValue()));
}

} // namespace kiln
