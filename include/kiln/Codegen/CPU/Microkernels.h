// The ways in which a CPU multiplies a tile. Packing, tiling and the loops all read one row.
#pragma once

#include "kiln/Codegen/CPU/Instructions.h"
#include "kiln/Codegen/Fusion/Contraction.h"

namespace kiln {

struct Microkernel {
  StringLiteral name;
  /// The RHS in memory. In registers, it is widened or dequantised to the instruction's type.
  Element storage;
  /// Without one, each step runs the reduction's own body on vectors.
  const Instruction *instruction;
  /// The most rows of a tile, and the most columns, in vectors. Registers may allow fewer.
  int64_t mr, nr;
};

/// A group's microkernel, and how that has the RHS packed: in words, each with some consecutive
/// steps of K for one column.
struct Packing {
  const Microkernel *kernel;
  /// Of the packed tensor. int4 is packed in i32.
  Type type;
  int64_t steps = 1;
  /// A further loop of the group, over the steps within a word.
  int64_t loop = 0;
  /// If the steps do not divide K, the last word starts so many early, with weights of 0.
  int64_t overlap = 0;
  /// Whether the integers of the RHS have a sign, and those of the LHS.
  bool isSigned = true, isLhsSigned = true;

  int64_t kr() const { return kernel->instruction ? kernel->instruction->kr : 1; }
  /// The rows of a tile that one instruction takes.
  int64_t rows() const { return kernel->instruction ? kernel->instruction->rows : 1; }
  /// The instructions that one word feeds.
  int64_t terms() const { return steps / kr(); }
  /// The elements of `type` in a word.
  int64_t elements() const { return kernel->storage == Element::I4 ? 1 : kr(); }
  int64_t bytes() const {
    return elements() * llvm::divideCeilSigned(type.getIntOrFloatBitWidth(), 8);
  }
};

/// Takes the first row that fits, and makes the group's innermost reduction loop one over words.
Packing chooseMicrokernel(ContractionGroup &group, Target target);
/// Whether the target has an instruction for such factors, which widens neither.
bool multipliesAsStored(Target target, Element lhs, Element rhs);
/// What `widening`, one of a contraction's widenedFactors, reads from `tensor`.
Element elementOf(Operation *widening, Value tensor);

} // namespace kiln
