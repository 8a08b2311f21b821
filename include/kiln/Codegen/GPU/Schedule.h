// How a contraction group is cut into tiles, one for each workgroup.
#pragma once

#include "kiln/Codegen/Fusion/Contraction.h"
#include "kiln/Codegen/GPU/Microkernels.h"

namespace kiln {

/// A workgroup brings `rows` of the LHS and `columns` of the RHS into shared memory, `words` of K
/// at a time. Its teams form a grid over the three, so those along K each get a part of every sum.
struct GpuTile {
  /// With one chunk of padding, neighbouring rows start in different banks.
  int64_t stride() const { return words + kChunkWords; }
  int64_t stageWords() const { return (rows + columns) * stride(); }
  int64_t teams() const { return rowTeams * columnTeams * kTeams; }

  int64_t rows, columns, words;
  int64_t rowTeams, columnTeams, kTeams;
};

/// The parallel loops form a batch of matrices.
struct GpuSchedule {
  /// Nothing unless the group sums products, in matrices that are large enough for tiles.
  static std::optional<GpuSchedule> of(const ContractionGroup &group, Target target,
                                       const ContractionGroup *prologue = nullptr);

  Size rowTiles() const { return ceilDiv(rows, tile.rows); }
  Size columnTiles() const { return ceilDiv(columns, tile.columns); }
  bool hasEqualParts() const { return k.isStatic() && (k % partLength).is(0); }
  /// The steps of K in one stage of shared memory.
  int64_t stageLength() const { return tile.words * elementsInWord(factors[0].getType()); }

  Loops batchLoops, rowLoops, columnLoops;
  Size batches, rows, columns, k;
  /// The values in the reduction's body that the microkernel multiplies, for each side.
  std::array<Value, 2> factors;
  /// If the RHS is stored as int4: 0, or -8 if they have a sign.
  std::optional<int64_t> lowestNibble;
  /// It computes the LHS, if that is not in memory.
  const ContractionGroup *prologue = nullptr;
  /// Whether the rows are so few that no operand is staged. The tile then has all of them.
  bool isMatrixVector = false;
  const GpuMicrokernel *kernel = nullptr;
  GpuTile tile{};
  int64_t threads = 0;
  /// Split-K: if there are few tiles, workgroups take parts of K, and a second kernel adds them up.
  Size parts = 1, partLength;
};

/// Whether each run along `loop` is contiguous, and starts at a multiple of its length.
bool hasAlignedRuns(const ContractionGroup &group, const View &view, int64_t loop, int64_t length);
/// Whether the matmul is quicker to compute its LHS, once for each tile, than to wait for a kernel.
bool paysAsPrologue(const ContractionGroup &producer, const ContractionGroup &matmul,
                    Target target);
/// Whether tiles suit the group, or else its reduction is short enough for one thread.
bool suitsGpu(const ContractionGroup &group, Target target);

} // namespace kiln
