// Winograd's transforms mix all pixels of a tile. So a NaN, an infinity or the rounding error of a
// huge value would reach outputs whose window does not hold it. Such tiles are summed directly.
#pragma once

#include "Tiles.h"

namespace kiln {

/// The loops of a 3 x 3 convolution. Each of `taps` moves the window as its partner in `plane`
/// does. `slices` has the window's third dimension, if there is one.
struct ConvolutionLoops {
  Loops batch, plane, taps, slices;
  int64_t channel = -1;
};

/// One tile of outputs, for one vector of filters.
struct WinogradTile {
  int64_t side;
  /// Its first index in each loop of the group, and how many of its rows and columns exist.
  Shape corner, counts;
};

/// Whether the `outputs` that were made from `products` are as good as direct sums.
Value isAccurate(VectorCode &code, const WinogradTile &tile, const Values &products,
                 const Values &outputs);

/// Stores the tile's vectors in `sums`, row by row. `direct` has its filters packed.
void sumDirectly(VectorCode &code, const WinogradTile &tile, const ContractionGroup &group,
                 const ConvolutionLoops &loops, const TiledGroup &direct, Value sums);

} // namespace kiln
