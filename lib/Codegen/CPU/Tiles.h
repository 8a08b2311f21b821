// The register-tiled code of a group.
#pragma once

#include "kiln/Codegen/CPU/Schedule.h"
#include "kiln/Codegen/CPU/Vectors.h"

namespace kiln {

/// What the packing kernel and the computing kernel share.
class PanelCode : protected VectorCode {
public:
  PanelCode(iree::KernelBody &b, const TiledGroup &tiled)
      : VectorCode(b, tiled.s.lanes), tiled(tiled), group(tiled.group), s(tiled.s),
        extents(b.import(group.extents)), columns(b.import(s.columns)) {}

  /// The last panel of a static size steps back over its neighbour, and so needs no mask.
  Size firstColumn(const Size &panel) {
    Size first = panel * s.nr();
    bool stepsBack = columns.isStatic() && !(columns % s.nr()).is(0);
    return stepsBack ? min(first, columns - s.nr()) : first;
  }

protected:
  /// The index of each of `loops` in iteration `flat` of them all.
  Shape unflatten(const Size &flat, const Loops &loops) {
    return b.unflatten(flat, extentsOf(loops));
  }

  static Size distance(const Memory &memory, const Loops &loops, const Shape &indices) {
    Size total = 0;
    for (auto [loop, index] : llvm::zip(loops, indices))
      total = total + index * memory.strides[loop];
    return total;
  }

  static int64_t elementsPerCacheLine(const Memory &memory) {
    return 8 * kCacheLineBytes / getElementTypeOrSelf(memory.memref).getIntOrFloatBitWidth();
  }

  Shape extentsOf(const Loops &loops) {
    return llvm::map_to_vector<4>(loops, [&](int64_t loop) { return extents[loop]; });
  }
  Shape reductionExtents() { return extentsOf(group.reductionLoops); }

  /// The steps by which a word starts early. Only the last one may.
  Size overlap(const Size &word) {
    return s.packing.overlap
               ? max(word - (extents[group.reductionLoops.back()] - 2), 0) * s.packing.overlap
               : 0;
  }

  const TiledGroup &tiled;
  const ContractionGroup &group;
  const Schedule &s;
  Shape extents;
  Size columns;
};

class TileCode : public PanelCode {
public:
  TileCode(iree::KernelBody &b, const TiledGroup &tiled, const Size &batch = 0);

  /// If the rows are static, the last tile steps back over earlier ones, even outside the span.
  void run(const Span &panels, const Span &rows);
  /// The same, by way of scratch memory if the schedule has it and the rows are enough.
  void runStaged(const Span &panels, const Span &rows);
  /// The dequantised weights of a panel from its column `first` on, where the reduction loops are
  /// `at`: the instruction's operand.
  Value weightsAt(const Size &panel, const Size &first, const Shape &at, int64_t term);

  SmallVector<Memory> inputs;
  Memory output;

private:
  struct Tile {
    /// Which of the span's tiles it is, and how many of its rows exist.
    Size number, count;
    int64_t height;
    /// The index in each row loop, for a row of the tile.
    function_ref<Shape(const Size &row)> at;
  };

  Size panelElements(int64_t input) {
    return product(extentsOf(tiled.packedLoops(input))) * tiled.packedWidth(input);
  }
  Size kc() { return ceilDiv(product(reductionExtents()), s.blocksOfK); }
  bool sumsLevels() const { return group.products && s.packing.kernel->instruction; }
  Value maskOf(int64_t vector) { return mask(columns - column - vector * s.lanes); }

  void eachTile(const Span &rows, function_ref<void(const Tile &)> body);
  Value read(int64_t input, const Size &row, int64_t vector, bool masked);
  /// The same for a term of the reduction, whose word starts at `row`.
  Value readTerm(int64_t input, const Size &row, int64_t vector, int64_t term);
  Value nibblesOf(Value words, int64_t term);
  /// What the instruction multiplies by, from what `read` gives of the RHS and its scales.
  Value rhsOperand(function_ref<Value(int64_t input)> read);
  void enterPanel(const Size &panel);
  std::pair<Loops, Shape> mergedReduction();
  void prefetch(const Memory &memory, const Size &position, int64_t count, int locality);
  void prefetchNextBlock(const Tile &tile, const Size &step, int64_t count);
  void prefetchForEpilogue(const Tile &tile);
  /// Where each input's rows start, for one step of the reduction.
  using Position = function_ref<Size(int64_t input, int64_t row)>;

  /// Between the order of rows and that of an instruction for two rows, in either direction. It
  /// adds a row to an odd number.
  Values regrouped(Values sums);
  /// `totals` may be several sets, of which the first takes the next term and then goes last.
  /// The word starts `early` steps before its own.
  Values addTerms(Position position, Values totals, int64_t height, const Size &early);
  /// Adds the integer sums of one group of K, times their scales.
  Values addScaled(Position position, Values totals, const Values &sums);
  Values reduce(const Tile &tile, const Size &block, const Values &initial);
  void finishRow(const Shape &at, bool masked, function_ref<Value(int64_t vector)> sum);
  void finishFromMemory(const Tile &tile, const Size &slot);
  void compute(const Tile &tile, const Size &block);

  /// Sums of tiles. Reading them back keeps the epilogue's code short.
  Value sums;
  /// The batch, its first panel, the first column of the current panel, and the tiles in the
  /// span.
  Size batch, batchPanel, column, tiles;
  /// The panel at the start of the RHS's memory.
  Size firstPanel;
  /// Where the next packed block starts.
  Size upcoming;
  /// Runs before each tile is summed.
  function_ref<void(const Tile &, const Size &tiles)> beforeTile;
};

// These build the kernels that write the group's result, and return its buffer.

Value emitTiles(const KernelContext &context, TiledGroup tiled);
/// Null unless the group is a 3 x 3 convolution that Winograd's method makes quicker.
Value emitWinograd(const KernelContext &context, const ContractionGroup &group);
/// Null unless both operands are float32 that lie across a long K, and neither is a weight.
Value emitOuterProducts(const KernelContext &context, const ContractionGroup &group);

/// Takes the vector of sums at `at`, an index for each loop, through the epilogue, and stores it.
void finishVector(VectorCode &code, const ContractionGroup &group, const Shape &at, Value sums);

/// Fills `padded` around the box of `inner` that starts at `before`, and spans its last dimension.
Value emitBorder(const KernelContext &context, const iree::Buffer &padded, const Shape &before,
                 const Shape &inner, Value element);
/// Fills in the padding around what those wrote, if the group has any.
Value withBorder(const KernelContext &context, const ContractionGroup &group, Value stored);

} // namespace kiln
