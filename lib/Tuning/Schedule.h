// How a nest is cut into register tiles, and those into work items for the threads.
#pragma once

#include "kiln/Tuning/Nest.h"

namespace kiln {

/// A large total rounds small terms away, so a deeper sum is made of partial sums.
constexpr int64_t kDeepestPlainSum = 4096, kTermsPerPartialSum = 256;

constexpr int64_t kCacheLineBytes = 64, kCacheLineFloats = 16;
/// After a longer reduction, the way in which a tile is written costs nothing to speak of.
constexpr int64_t kShortDepth = 256;
constexpr int64_t kTallestTile = 12;
/// So many tiles must read a panel to pay for decoding it ahead of them.
constexpr int64_t kFewestStagedTiles = 4;
/// IREE limits the buffers of one kernel.
constexpr size_t kMostBuffers = 24;
/// It fits an L2 cache, and the local memory that the runtime gives each worker.
constexpr int64_t kMostScratchFloats = 80 << 10;

/// How the shared input is packed if a word of it holds several steps of the innermost
/// reduction loop: two bytes that one instruction multiplies and adds, or eight nibbles.
struct Words {
  static constexpr int64_t kPair = 2, kNibbles = 8;
  int64_t steps = 1;
  /// A further loop of the nest, over the steps within a word.
  int64_t loop = 0;
  /// The last pair of an odd count starts one step early, with a weight of 0.
  bool isOdd = false;
  bool areSigned = true;
  /// Of the packed elements. A pair is two of them, since IREE drops the sign of a bitcast's
  /// result.
  Type type;

  /// How often a word adds to a sum.
  int64_t terms() const { return steps == kPair ? 1 : steps; }
  int64_t elements() const { return steps / terms(); }
  int64_t bytes() const {
    return elements() * llvm::divideCeilSigned(type.getIntOrFloatBitWidth(), 8);
  }
};

/// The parallel loops form a batch of matrices, whose columns are the vector loop.
/// A tile is `tileRows` rows of one panel of columns.
struct Schedule {
  Loops batchLoops, rowLoops;
  Size batches, rows, columns;
  Words words;

  int64_t tileRows, vectors, lanes;
  int64_t panelWidth() const { return vectors * lanes; }

  /// If this is not 0, no tile reaches over a multiple of it: the innermost of the row loops.
  int64_t line;

  Size panels;
  /// A work item covers this many panels, and this many rows of each.
  int64_t panelsPerItem, rowsPerItem;
  Size panelGroups, rowGroups;
  Size items() const { return batches * rowGroups * panelGroups; }
  /// Whether a tile's panels follow one another, instead of a panel's tiles.
  bool isTileMajor;
  /// The reduction is cut into this many blocks, so that a panel's block stays in the cache.
  int64_t depthBlocks;

  /// Whether the shared input is first copied into panels that are contiguous.
  bool packs;
  /// How many panels at a time are decoded into scratch memory, for all tiles to read. With 0, each
  /// tile decodes them in registers.
  int64_t stagedPanels;
  /// Whether to fetch the next panel from memory while working on this one.
  bool prefetches;
  /// Whether to fetch what a tile's epilogue reads and writes while it is summed.
  bool prefetchesRows;
};

/// The input of the reduction that is not shared.
inline int64_t streamedInput(const Nest &nest) { return nest.shared == 0 ? 1 : 0; }
/// Whether the nest multiplies by float32 values that it makes from narrower weights.
bool decodesWeights(const Nest &nest);
/// Whether each column reduces over its own elements, as in pooling and depthwise convolution.
bool isChannelwise(const Nest &nest);
/// The number of panels of `width` floats that end with a cache line, which threads must not share.
int64_t panelsPerCacheLine(int64_t width);

/// Merges the loops that run through all memory as one, and orders the reduction by stride.
void simplifyLoops(Nest &nest, View &output, bool keepsColumns);

/// Makes the innermost reduction loop one over words, where the nest allows.
Words formWords(Nest &nest);

/// With `bandRows`, it is for a kernel that computes as few rows as that at a time, and makes its
/// own work items.
Schedule chooseSchedule(const Nest &nest, const Words &words, const CpuTarget &target,
                        int64_t bandRows);

} // namespace kiln
