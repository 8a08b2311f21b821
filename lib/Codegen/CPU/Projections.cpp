#include "RowCode.h"
#include "Tiles.h"
#include "kiln/Codegen/Common/Emitters.h"

namespace kiln {

/// A thread gets one work item for so many bytes of weights, up to a few.
constexpr int64_t kBytesPerItem = 2 << 20, kMostItemsPerThread = 4;

Values emitOnCpu(const KernelContext &context, ProjectionsGroup group) {
  SmallVector<iree::Buffer> inputs, results;
  if (group.prologue)
    inputs = group.prologue->inputs();
  // For each matmul, its inputs that the kernel itself computes, with their numbers in the group.
  SmallVector<SmallVector<std::pair<size_t, size_t>>> inside;
  Size operations = 0, columns = 0;
  int64_t bytes = 0;
  for (TiledGroup &matmul : group.matmuls) {
    inside.emplace_back();
    for (auto [input, view] : llvm::enumerate(matmul.group.inputs)) {
      if (std::optional<size_t> number = group.numberOf(view.buffer.value)) {
        inside.back().emplace_back(input, *number);
        view.buffer = {};
      }
    }
    // However small it is, a matrix that few rows read comes from memory each time.
    matmul.s.prefetches = matmul.s.packs;
    matmul.pack(context);
    llvm::append_range(inputs, matmul.buffers());
    results.push_back(matmul.group.output.buffer);
    operations = operations + matmul.operations();
    columns = columns + matmul.s.columns;
    const Packing &packing = matmul.s.packing;
    bytes += std::max<int64_t>((matmul.s.columns * matmul.k).staticValue(), 0) * packing.bytes() /
             packing.steps;
  }
  int64_t threads = context.target().getThreads();
  int64_t items =
      threads * std::clamp<int64_t>(bytes / threads / kBytesPerItem, 1, kMostItemsPerThread);
  if (operations.isStatic() && operations.staticValue() < 4 * kGrain)
    items = 1;

  auto emit = [&](iree::KernelBody &b) {
    Values memories =
        llvm::map_to_vector(llvm::seq(results.size()), [&](size_t i) { return b.result(i); });
    if (const auto &rows = group.prologue) {
      for (const iree::Buffer &output : rows->outputs)
        memories.push_back(
            b.scratch(product(output.shape).staticValue(), output.type.getElementType()));
      RowCode(b, *rows, Values(ArrayRef(memories).drop_front(results.size()))).run({0, rows->rows});
    }
    for (auto [number, matmul] : llvm::enumerate(group.matmuls)) {
      TileCode code(b, matmul);
      code.output.memref = memories[number];
      for (auto [input, source] : inside[number])
        code.inputs[input].memref = memories[source];
      auto share = [&](const Size &item) { return max(item, 0) * matmul.s.panels / items; };
      code.run({share(b.item), share(b.item + 1)}, {0, matmul.s.rows});
    }
  };
  const TiledGroup &first = group.matmuls[0];
  Values stored = context.dispatch("projections_" + spelled({first.s.rows, columns, first.k}),
                                   items, inputs, results, emit);
  stored[0].getDefiningOp()->setAttr("kiln.microkernel",
                                     context.b.getStringAttr(first.s.packing.kernel->name));
  noteOperations(stored[0], operations);
  return llvm::map_to_vector(group.yielded,
                             [&](Value x) { return stored[group.numberOf(x).value_or(0)]; });
}

} // namespace kiln
