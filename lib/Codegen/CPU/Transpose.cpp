// A transposing copy, by squares that are turned in registers.
#include "kiln/Codegen/CPU/Vectors.h"
#include "kiln/Codegen/Common/ScalarKernels.h"

namespace kiln {

Value emitTransposingOnCpu(const KernelContext &context, const View &from, Shape shape,
                           const iree::Buffer &result) {
  int64_t lanes = context.target().lanes();
  Shape strides = contiguousStrides(shape);
  Loops loops = joinLoops(shape, llvm::to_vector(llvm::seq(std::ssize(shape))), {&from.strides});
  const int64_t *down = llvm::find_if(loops, [&](int64_t x) { return from.strides[x].is(1); });
  if (!llvm::isPowerOf2_64(lanes) || !result.type.getElementType().isF32() || down == loops.end() ||
      *down == loops.back() || shape[*down].staticValue() < lanes ||
      shape[loops.back()].staticValue() < lanes)
    return {};
  // Squares follow each other along the source, whose rows are often too short for the prefetcher.
  int64_t across = loops.back();
  Shape counts = shape;
  counts[across] = ceilDiv(shape[across], lanes);
  counts[*down] = 1;
  counts.push_back(ceilDiv(shape[*down], lanes));
  auto emit = [&](iree::KernelBody &b, Shape at) {
    VectorCode code(b, lanes);
    // The last square steps back over its neighbour.
    at[*down] = min(at.pop_back_val() * lanes, shape[*down] - lanes);
    at[across] = min(at[across] * lanes, shape[across] - lanes);
    Memory source = code.import(from);
    Size read = positionOf(source.offset, source.strides, at);
    Size written = positionOf(0, b.import(strides), at);
    auto rows = llvm::map_to_vector(llvm::seq(lanes), [&](int64_t row) {
      return code.load(source.memref, read + source.strides[across] * row);
    });
    for (int64_t row = 0; Value vector : code.transposed(rows))
      code.store(vector, b.memory({}), written + b.import(strides[*down]) * row++);
  };
  return dispatchEach(context, "transpose", counts, from.buffer, result, emit, lanes * lanes);
}

} // namespace kiln
