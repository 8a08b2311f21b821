// A scatter's own loops, of which the threads divide one whose steps are independent.
#include "kiln/Codegen/CPU/Schedule.h"
#include "kiln/Codegen/Common/UpdateNest.h"

namespace kiln {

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
  auto emit = [&](iree::KernelBody &b) {
    IRMapping values;
    scf::ForOp inner;
    for (auto [loop, extent] : llvm::zip(nest.loops, b.import(extents))) {
      Size first = &loop == divided ? b.item * b.import(each) : 0;
      inner = b.enterLoop(first, &loop == divided ? min(first + b.import(each), extent) : extent);
      values.map(loop.getInductionVar(), inner.getInductionVar());
    }
    Size position = nest.copyStep(b, code, target.shape, values, [&](const Size &at, Type type) {
      return b.load(b.memory({}), at, type);
    });
    b.store(code.lookup(b, nest.write.getScalar(), values), b.memory({}), position);
    if (nest.isParallel(nest.loops.back()) && extents.back().staticValue() > 0)
      hoistInvariants(inner);
  };
  return context.dispatch("update", items, code.buffers(), target, emit)[0];
}

} // namespace kiln
