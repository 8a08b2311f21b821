// Kernels whose work items compute single elements. Each function returns the replacement for its
// op's result, or null if IREE should compile the op.
#pragma once

#include "kiln/Codegen/Common/Dispatch.h"

namespace kiln {

/// Copies the scalar ops of a region into a kernel, where tensors have become memory.
class ScalarCode {
public:
  /// Runs on the host. Fails if the region does more with a tensor than read elements and sizes,
  /// unless it carries that tensor itself.
  static std::optional<ScalarCode> of(Views &views, Region &region);

  SmallVector<iree::Buffer> buffers() const;
  /// Whether it gathers elements that are neighbours along a loop of its linalg op.
  bool gathersAlong(int64_t loop) const;
  /// Adds what `op` uses from outside the region to `values`, and copies `op`.
  void copy(iree::KernelBody &b, Operation *op, IRMapping &values) const;
  Value lookup(iree::KernelBody &b, Value value, const IRMapping &values) const;

private:
  Region *region = nullptr;
  llvm::MapVector<Value, std::pair<View, Shape>> tensors;
};

/// The 32 bits of an i64 from bit `shift` on.
Value halfOf(ImplicitLocOpBuilder &b, Value whole, int64_t shift);
Value readView(iree::KernelBody &b, const View &view, ArrayRef<Size> indices);

/// Moves what does not change out of a loop that runs at least once. LLVM cannot tell that its
/// stores leave its inputs alone.
void hoistInvariants(scf::ForOp loop);

/// The positions of a shape as a CPU's work items: several whole rows, or a part of one.
class Sweep {
public:
  /// `cost` is the steps that one position takes.
  explicit Sweep(const Shape &shape, const Size &cost = 1);

  Size items() const { return groups * parts; }
  /// Builds the loops of one item, and stays inside them.
  void run(iree::KernelBody &b, const Size &item, function_ref<void(const Shape &at)> emit) const;

private:
  size_t rank;
  Shape leading;
  Size rows, width, rowsEach, columnsEach, groups, parts;
};

/// Builds a kernel that runs `emit` at each position of `shape`: in a thread of its own on a GPU,
/// and in loops for LLVM to vectorise on a CPU. `cost` is the steps that one position takes.
Value dispatchEach(const KernelContext &context, StringRef name, const Shape &shape,
                   ArrayRef<iree::Buffer> inputs, const iree::Buffer &result,
                   function_ref<void(iree::KernelBody &, const Shape &at)> emit,
                   const Size &cost = 1);

/// Whether `at`, a position in `whole`, lies in the box of `shape` that starts at `first`.
Value liesWithin(iree::KernelBody &b, const Shape &at, const Shape &first, const Shape &shape,
                 const Shape &whole);

/// Copies `source` into the elements of `target` from `offsets` on. An empty `steps` means 1.
Value emitInsert(const KernelContext &context, Value source, const iree::Buffer &target,
                 const Shape &offsets = {}, const Shape &steps = {});
/// A copy for a kernel to update. Left to itself, IREE would update the caller's own array.
iree::Buffer emitCopy(const KernelContext &context, Value tensor);
Value emitPad(const KernelContext &context, tensor::PadOp pad);
Value emitPut(const KernelContext &context, PutOp put);
/// IREE can run a dispatch that works in place before an earlier one that reads the old values.
/// So the target first passes through an empty kernel that takes those readers' results.
void awaitReaders(const KernelContext &context, Operation *put);

/// For a loop that updates a tensor element by element, such as a scatter. IREE would run that on
/// the host, and wait for the device at each step.
Value emitUpdateLoop(const KernelContext &context, scf::ForOp loop);

/// A linalg op as loops over strided memory.
class LoopNest {
public:
  static std::optional<LoopNest> of(const KernelContext &context, linalg::LinalgOp op);

  /// What an argument of the body reads: memory, with one stride for each loop, or one number.
  struct Source {
    std::optional<View> view;
    Value number;
  };

  Shape extentsOf(ArrayRef<int64_t> loops) const;
  SmallVector<iree::Buffer> inputs() const;
  /// The op that joins a term to the total, if terms may be joined in any order.
  Operation *combiner() const;
  Value initial(iree::KernelBody &b, const Shape &at) const;
  /// The total after the step `at`.
  Value evaluate(iree::KernelBody &b, const Shape &at, Value total) const;

  mutable linalg::LinalgOp op;
  Shape extents;
  /// The parallel loops in the result's order, and the reduction's.
  SmallVector<int64_t> outer, inner;
  /// One for each input, and the last for the initial value.
  SmallVector<Source, 2> sources;
  iree::Buffer result;
  ScalarCode code;

private:
  bool findLoops(Views &views);
  bool findSources(const KernelContext &context);
};

/// For a GPU: one thread for each element of the result, or for a small tile of a contraction's.
Value emitThreads(const KernelContext &context, const LoopNest &nest);
/// For a GPU, if the sources' memory runs along another loop than the result's, which runs along
/// the last. `element` computes one, and `position` tells where it goes.
Value emitTransposing(const KernelContext &context, const Shape &shape,
                      ArrayRef<Shape> sourceStrides, ArrayRef<iree::Buffer> inputs,
                      const iree::Buffer &result,
                      function_ref<Value(iree::KernelBody &, const Shape &at)> element,
                      function_ref<Size(iree::KernelBody &, const Shape &at)> position);
/// For a CPU. With `place`, whose strides are for the result's dimensions, it writes there instead.
Value emitLoops(const KernelContext &context, LoopNest nest, const std::optional<View> &place = {});
/// Null unless `from`, which has that `shape`, runs along another dimension than its last.
Value emitTransposingOnCpu(const KernelContext &context, const View &from, Shape shape,
                           const iree::Buffer &result);

} // namespace kiln
