// How a nest is cut into register tiles, and those into work items for the threads.
#pragma once

#include "kiln/Tuning/Nest.h"

namespace kiln {

/// The parallel loops form a batch of matrices, whose columns are the vector loop.
/// A tile is `tileRows` rows of one panel of columns.
struct Schedule {
  Loops batchLoops, rowLoops;
  Size batches, rows, columns;

  int64_t tileRows, vectors, lanes;
  int64_t panelWidth() const { return vectors * lanes; }

  Size panels, tiles;
  /// A work item covers this many panels, and this many tiles of each.
  int64_t panelsPerItem, tilesPerItem;
  Size panelGroups, tileGroups;
  Size items() const { return batches * tileGroups * panelGroups; }

  /// Whether the shared input is first copied into panels that are contiguous.
  bool packs;
  /// Whether to fetch the next panel from memory while working on this one.
  bool prefetches;
};

/// Merges the loops that run through all memory as one, and orders the reduction by stride.
void simplifyLoops(Nest &nest, View &output);

Schedule chooseSchedule(const Nest &nest, const CpuTarget &target);

// These build the kernels that write the nest's result to `output`, and return its buffer.

Value emitTiles(const KernelContext &context, Nest nest, View output, const CpuTarget &target);
/// Null unless the nest is a 3 x 3 convolution that Winograd's method makes quicker.
Value emitWinograd(const KernelContext &context, const Nest &nest, const View &output,
                   const CpuTarget &target);

} // namespace kiln
