// The loops of a scatter, which update a tensor element by element.
#pragma once

#include "kiln/Codegen/Common/ScalarKernels.h"

namespace kiln {

/// Loops from 0 in steps of 1, directly inside each other, that end in one write.
struct UpdateNest {
  SmallVector<scf::ForOp> loops;
  tensor::InsertOp write;

  Block &body() { return *loops.back().getBody(); }

  /// Whether the steps of `loop` touch different elements, and so may run at the same time.
  bool isParallel(scf::ForOp loop) {
    auto found = llvm::find(write.getIndices(), loop.getInductionVar());
    if (found == write.getIndices().end())
      return false;
    return llvm::all_of(write.getDest().getUsers(), [&](Operation *user) {
      auto read = dyn_cast<tensor::ExtractOp>(user);
      return !read || read.getIndices()[found - write.getIndices().begin()] == *found;
    });
  }

  /// Gives the variables of `some` loops their values in step `flat` of them all.
  void mapStep(iree::KernelBody &b, ArrayRef<scf::ForOp> some, const Shape &extents,
               const Size &flat, IRMapping &values) const;
  /// Copies one step but for its write, and gives the position that it writes. The target has
  /// `shape`, and `old` gives its element at a position.
  Size copyStep(iree::KernelBody &b, const ScalarCode &code, const Shape &shape, IRMapping &values,
                function_ref<Value(const Size &, Type)> old);
};

Value emitUpdatesOnCpu(const KernelContext &context, UpdateNest &nest, const ScalarCode &code,
                       const iree::Buffer &target);
/// With a GPU's thread for each step. Null if the steps are few, or must follow each other.
Value emitScatter(const KernelContext &context, UpdateNest &nest, const ScalarCode &code,
                  const iree::Buffer &target);

} // namespace kiln
