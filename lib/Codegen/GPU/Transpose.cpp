// A transpose by square tiles. Neighbouring threads read neighbouring memory, and after a turn in
// shared memory they also write it.
#include "kiln/Codegen/Common/ScalarKernels.h"
#include "kiln/Codegen/GPU/Workgroup.h"

namespace kiln {

constexpr int64_t kSide = 32, kTransposingThreads = 128;

/// The loops along which the sources and the result are contiguous, if those differ and are long.
static std::optional<std::array<int64_t, 2>> transposedLoops(const Shape &shape,
                                                             ArrayRef<Shape> sources) {
  auto isLong = [&](int64_t loop) {
    return !shape[loop].isStatic() || shape[loop].staticValue() >= kSide / 2;
  };
  int64_t written = std::ssize(shape) - 1;
  while (written >= 0 && shape[written].is(1))
    --written;
  for (int64_t read = 0; read < written && isLong(written); ++read) {
    auto isAcross = [&](const Shape &strides) {
      return strides[read].is(1) && !strides[written].is(0);
    };
    auto isBroadcast = [&](const Shape &strides) {
      return strides[read].is(0) || strides[written].is(0);
    };
    if (isLong(read) && llvm::any_of(sources, isAcross) &&
        llvm::all_of(sources, [&](const Shape &strides) {
          return isAcross(strides) || isBroadcast(strides);
        }))
      return std::array{read, written};
  }
  return std::nullopt;
}

Value emitTransposing(const KernelContext &context, const Shape &shape,
                      ArrayRef<Shape> sourceStrides, ArrayRef<iree::Buffer> inputs,
                      const iree::Buffer &result,
                      function_ref<Value(iree::KernelBody &, const Shape &)> element,
                      function_ref<Size(iree::KernelBody &, const Shape &)> position) {
  Type type = result.type.getElementType();
  auto loops = transposedLoops(shape, sourceStrides);
  if (context.target().isCpu() || !loops || !type.isIntOrFloat() ||
      type.getIntOrFloatBitWidth() > 32)
    return {};
  Type bits = context.b.getIntegerType(type.getIntOrFloatBitWidth()), word = context.b.getI32Type();
  Shape tiles = shape;
  for (int64_t loop : *loops)
    tiles[loop] = ceilDiv(shape[loop], kSide);
  auto emit = [&](Workgroup &workgroup) {
    iree::KernelBody &b = workgroup.b;
    // With one word of padding, a column lies in as many banks as a row.
    Value shared = workgroup.shared(kSide * (kSide + 1), word);
    Shape tile = b.unflatten(b.item, b.import(tiles));
    Shape own = b.unflatten(workgroup.thread, {workgroup.threads / kSide, kSide});
    for (bool writes : {false, true}) {
      for (int64_t first = 0; first < kSide; first += workgroup.threads / kSide) {
        OpBuilder::InsertionGuard guard(b);
        std::array within{own[1], own[0] + first};
        if (writes)
          std::swap(within[0], within[1]);
        Shape at = tile;
        for (auto [loop, index] : llvm::zip(*loops, within)) {
          at[loop] = tile[loop] * kSide + index;
          if (!isMultiple(shape[loop], kSide))
            b.enterIfBelow(at[loop], b.import(shape[loop]));
        }
        Size slot = within[0] * (kSide + 1) + within[1];
        if (writes) {
          Value stored = b.load(shared, slot, word);
          stored = bits == word ? stored : arith::TruncIOp::create(b, bits, stored);
          b.store(b.createOrFold<arith::BitcastOp>(type, stored), b.memory({}), position(b, at));
        } else {
          Value read = b.createOrFold<arith::BitcastOp>(bits, element(b, at));
          b.store(bits == word ? read : arith::ExtUIOp::create(b, word, read), shared, slot);
        }
      }
      workgroup.barrier();
    }
  };
  Value value = dispatchWorkgroups(context, "transpose", product(tiles), kTransposingThreads,
                                   inputs, result, emit)[0];
  context.views.noteShape(value, result.shape);
  return value;
}

} // namespace kiln
