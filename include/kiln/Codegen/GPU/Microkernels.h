// The ways in which a GPU multiplies a tile. Both operands lie in shared memory as rows of 32-bit
// words that run along K, so a word holds one float32, two float16 or four int8.
#pragma once

#include "kiln/Codegen/GPU/Workgroup.h"

namespace kiln {

enum class Side : uint8_t { Lhs, Rhs };

/// Threads that multiply together: a subgroup for tensor cores, and otherwise any 32.
struct Team {
  iree::KernelBody &b;
  Size lane;
  Value shared;
  Type operand, sum;
};

/// One step multiplies `mr` rows of the LHS by `nr` of the RHS, over `words` words of K. A fragment
/// is what one thread holds of such a block. Blocks start at the word `first` of shared memory, and
/// their rows are `stride` words apart.
struct Multiplier {
  Multiplier(int64_t mr, int64_t nr, int64_t words) : mr(mr), nr(nr), words(words) {}
  virtual ~Multiplier() = default;

  virtual int64_t lanes(Target target) const { return target.getSubgroupSize(); }
  virtual Values zeros(const Team &team) const = 0;
  virtual Values load(const Team &team, Side side, const Size &first, int64_t stride) const = 0;
  virtual Values multiply(const Team &team, Values sums, ValueRange lhs, ValueRange rhs) const = 0;
  virtual void store(const Team &team, ValueRange sums, const Size &first,
                     int64_t stride) const = 0;

  const int64_t mr, nr, words;
};

/// The blocks of a product that one team computes. Those of the teams alternate.
struct TeamBlocks {
  struct Axis {
    Size blockOf(int64_t own) const { return team + own * teams; }

    Size team;
    /// Along this axis, and the blocks of each.
    int64_t teams, count;
  };

  Values zeros() const;
  /// Adds one step, from the words `lhs` and `rhs` of the first rows on.
  void multiply(Values &sums, const Size &lhs, const Size &rhs, int64_t stride) const;
  /// Stores `count` of the team's rows of blocks, from its `firstRow` on, as if those came first.
  void store(const Values &sums, const Size &first, int64_t stride, int64_t firstRow,
             int64_t count) const;

  const Multiplier &step;
  const Team &team;
  Axis rows, columns;
};

struct GpuMicrokernel {
  StringLiteral name;
  /// What the target must have, if anything.
  StringLiteral feature;
  /// By MLIR's names.
  StringLiteral operand, sum;
  const Multiplier *multiplier;
  /// The products of words that a multiprocessor sums in a cycle, as an H100 does.
  int64_t rate;
  /// Whether it loses bits of the operands, which the op must allow.
  bool rounds = false;
};

/// The preferred ones come first.
ArrayRef<GpuMicrokernel> gpuMicrokernels();

} // namespace kiln
