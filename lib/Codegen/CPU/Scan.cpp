// Running sums and products in one pass. Floats are carried as float64, as in eager.
#include "kiln/Codegen/CPU/Vectors.h"
#include "kiln/Codegen/Common/Emitters.h"
#include "kiln/Codegen/Common/ScalarKernels.h"

namespace kiln {

Values emitOnCpu(const KernelContext &context, ScanOp op) {
  constexpr int64_t kColumns = 64;
  View input = context.views.of(op.getInput());
  iree::Buffer result = context.views.buffer(op.getResult());
  result.value = {};
  const Shape &shape = result.shape;
  Type element = result.type.getElementType();
  auto emit = [&](iree::KernelBody &b, const Shape &place) {
    auto dtypeOf = [&](Type type) {
      return type.isInteger() ? b.getIntegerType(type.getIntOrFloatBitWidth(), true) : type;
    };
    Type wide = element.isInteger() ? element : b.getF64Type();
    Shape sizes = b.import(shape);
    Size first = shape[2].is(1) ? 0 : place[1] * kColumns, count = min(sizes[2] - first, kColumns);
    Value totals = b.scratch(shape[2].is(1) ? 1 : kColumns, wide);
    VectorCode code(b, 1);
    code.repeat(0, count, [&](const Size &column) {
      b.store(Scalar::constant(b, op.getMultiplies(), dtypeOf(wide)), totals, column);
    });
    code.nested({sizes[1], count}, {}, [&](const Shape &step, const Values &) {
      Shape at{place[0], step[0], first + step[1]};
      Scalar term = Scalar(b, readView(b, input, at), dtypeOf(element)).to(dtypeOf(wide));
      Scalar total(b, b.load(totals, step[1], wide), term.dtype());
      total = op.getMultiplies() ? total * term : total + term;
      b.store(total, totals, step[1]);
      b.store(total.to(dtypeOf(element)), b.memory({}),
              positionOf(0, contiguousStrides(sizes), at));
      return Values();
    });
  };
  return {dispatchEach(context, "scan", {shape[0], ceilDiv(shape[2], kColumns)}, input.buffer,
                       result, emit, shape[1] * min(shape[2], kColumns))};
}

} // namespace kiln
