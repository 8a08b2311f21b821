// A scatter's own loops, of which the threads divide one whose steps are independent.
#include "kiln/Codegen/CPU/Schedule.h"
#include "kiln/Codegen/Common/UpdateNest.h"

namespace kiln {

/// The rows of a scatter lie where the hardware cannot foresee. So those of a later step are
/// fetched.
constexpr int64_t kStepsAhead = 8, kLongestFetchedRow = 256;

/// Fetches the floats that `block` loads. The loads themselves are left without a use.
static void prefetchInstead(iree::KernelBody &b, Block &block) {
  for (memref::LoadOp load : llvm::to_vector(block.getOps<memref::LoadOp>()))
    if (isa<FloatType>(load.getType()))
      memref::PrefetchOp::create(b, load.getMemRef(), load.getIndices(), /*isWrite=*/false,
                                 /*localityHint=*/3, /*isDataCache=*/true);
}

Value emitUpdatesOnCpu(const KernelContext &context, UpdateNest &nest, const ScalarCode &code,
                       const iree::Buffer &target) {
  Shape extents = llvm::map_to_vector<4>(
      nest.loops, [&](scf::ForOp loop) { return context.views.size(loop.getUpperBound()); });
  auto *divided = llvm::find_if(nest.loops, [&](scf::ForOp loop) { return nest.isParallel(loop); });
  Size items = 1, each;
  if (divided != nest.loops.end()) {
    Size extent = extents[divided - nest.loops.begin()];
    // Threads must not share the cache lines of a row.
    int64_t unit = *divided == nest.loops.back() ? kCacheLineFloats : 1;
    Size parts = max(min(product(extents) / (4 * kGrain), context.target().getThreads()), 1);
    each = max(ceilDiv(extent, parts * unit), 1) * unit;
    items = ceilDiv(extent, each);
  }
  bool movesRows = nest.isParallel(nest.loops.back()) && extents.back().staticValue() > 1;
  auto emit = [&](iree::KernelBody &b) {
    IRMapping values;
    auto copyStep = [&](IRMapping &own) {
      return nest.copyStep(b, code, target.shape, own, [&](const Size &at, Type type) {
        return b.load(b.memory({}), at, type);
      });
    };
    scf::ForOp inner;
    for (auto [loop, extent] : llvm::zip(nest.loops, b.import(extents))) {
      Size first = &loop == divided ? b.item * b.import(each) : 0;
      Size end = &loop == divided ? min(first + b.import(each), extent) : extent;
      if (loop == nest.loops.back() && inner && movesRows) {
        OpBuilder::InsertionGuard guard(b);
        IRMapping later = values;
        Size step =
            min(Size(b, inner.getInductionVar()) + kStepsAhead, Size(b, inner.getUpperBound()) - 1);
        later.map(nest.loops.end()[-2].getInductionVar(), step.materialize(b));
        scf::ForOp lines =
            b.enterLoop(first, min(end, first + kLongestFetchedRow), kCacheLineFloats);
        later.map(loop.getInductionVar(), lines.getInductionVar());
        copyStep(later);
        prefetchInstead(b, *lines.getBody());
        hoistInvariants(lines);
      }
      inner = b.enterLoop(first, end);
      values.map(loop.getInductionVar(), inner.getInductionVar());
    }
    Size position = copyStep(values);
    b.store(code.lookup(b, nest.write.getScalar(), values), b.memory({}), position);
    if (movesRows)
      hoistInvariants(inner);
  };
  return context.dispatch("update", items, code.buffers(), target, emit)[0];
}

} // namespace kiln
