// How a contraction group is cut into register tiles, and those into work items for the threads.
#pragma once

#include "kiln/Codegen/CPU/Microkernels.h"
#include "kiln/Codegen/Common/Dispatch.h"

namespace kiln {

/// A large total rounds small terms away, so a deeper sum is made of partial sums.
constexpr int64_t kDeepestPlainSum = 4096, kTermsPerPartialSum = 256;

constexpr int64_t kCacheLineBytes = 64, kCacheLineFloats = 16;
/// After a longer reduction, the way in which a tile is written costs nothing to speak of.
constexpr int64_t kShortK = 256;

/// So many tiles must read a panel to pay for dequantising it ahead of them.
constexpr int64_t kFewestStagedTiles = 4;
/// It fits an L2 cache, and the local memory that the runtime gives each worker.
constexpr int64_t kMostScratchFloats = 80 << 10;

struct Span {
  Size first, end;
};

/// The parallel loops form a batch of matrices, whose columns are the vector loop.
/// A tile is `mr` rows of one panel, which is `nr` columns.
struct Schedule {
  Loops batchLoops, rowLoops;
  Size batches, rows, columns;
  Packing packing;

  int64_t mr, vectors, lanes;
  int64_t nr() const { return vectors * lanes; }

  /// If this is not 0, no tile reaches over a multiple of it: the innermost of the row loops.
  int64_t line;

  Size panels;
  /// A work item covers this many panels, and this many rows of each.
  int64_t panelsPerItem, rowsPerItem;
  Size panelGroups, rowGroups;
  /// Whether it covers those rows of every batch.
  bool takesAllBatches;
  Size items() const { return (takesAllBatches ? 1 : batches) * rowGroups * panelGroups; }
  /// Whether a tile's panels follow one another, instead of a panel's tiles.
  bool isTileMajor;
  /// The reduction is cut into this many blocks, so that a panel's block stays in the cache.
  int64_t blocksOfK;

  /// Whether the RHS is first copied into panels that are contiguous.
  bool packs;
  /// How many panels at a time are dequantised into scratch memory, for all tiles to read. With 0,
  /// each tile dequantises them in registers.
  int64_t stagedPanels;
  /// Whether to fetch the next panel from memory while working on this one.
  bool prefetches;
  /// Whether to fetch what a tile's epilogue reads and writes while it is summed.
  bool prefetchesRows;
};

/// The number of panels of `width` floats that end with a cache line, which threads must not share.
int64_t panelsPerCacheLine(int64_t width);

/// A group as a kernel runs it. A view without a buffer's type is scratch memory of that kernel.
struct TiledGroup {
  /// With `bandRows`, it is for a kernel that computes as few rows as that at a time, and makes its
  /// own work items.
  TiledGroup(ContractionGroup given, Target target, int64_t bandRows = 0);

  /// Builds the kernels that pack the RHS and its scales, if the schedule has them and they are
  /// missing.
  void pack(const KernelContext &context);
  bool isPacked(int64_t input) const;
  /// The reduction loops that a packed input holds. A scale needs only those along which it varies.
  Loops packedLoops(int64_t input) const;
  /// Its elements for one step of those loops.
  int64_t packedWidth(int64_t input) const;
  SmallVector<iree::Buffer> buffers() const;
  Size operations() const;
  /// Batches, rows, columns and K, for a kernel's name.
  std::string sizes() const;

  ContractionGroup group;

  Schedule s;
  /// The terms of each sum.
  Size k;
  DenseMap<int64_t, iree::Buffer> packed;
};

} // namespace kiln
