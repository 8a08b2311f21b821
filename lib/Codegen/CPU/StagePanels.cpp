// Where many tiles read the same narrow weights, a work item first dequantises them into its own
// cache.
#include "Tiles.h"

namespace kiln {

/// The group as it runs on those panels. They are float32, or for sums of levels int16.
static TiledGroup onDequantisedPanels(TiledGroup tiled, Target target) {
  ContractionGroup &group = tiled.group;
  Schedule &s = tiled.s;
  for (int64_t scale : Loops(group.scales)) {
    if (group.products && scale != group.products->zero)
      continue;
    group.inputs[scale] = {{}, 0, Shape(group.extents.size(), 0)};
    llvm::erase(group.scales, scale);
    tiled.packed.erase(scale);
  }
  if (group.products)
    group.products->zero.reset();
  if (s.packing.steps > 1)
    group.reductionLoops.push_back(s.packing.loop);
  group.isDequantised = true;
  tiled.packed[*group.rhs] = {};
  s.packing = chooseMicrokernel(group, target);
  s.prefetches = false;
  s.blocksOfK = 1;
  return tiled;
}

void TileCode::runStaged(const Span &panels, const Span &rows) {
  if (!s.stagedPanels)
    return run(panels, rows);
  TiledGroup dequantised = onDequantisedPanels(tiled, b.target);
  TileCode code(b, dequantised, batch);
  int64_t rhs = *group.rhs;
  Size wide = code.panelElements(rhs), narrow = panelElements(rhs);
  Value memory = b.scratch(s.stagedPanels * wide.staticValue(), dequantised.s.packing.type);
  code.inputs[rhs].memref = memory;

  auto dequantise = [&](const Size &panel, const Size &start) {
    Shape bounds = reductionExtents();
    nested(bounds, {}, [&](const Shape &at, const Values &) {
      Size position =
          start + positionOf(0, contiguousStrides(bounds), at) * (s.packing.steps * s.nr());
      for (int64_t term : llvm::seq(s.packing.terms()))
        for (int64_t vector : llvm::seq(s.vectors))
          store(weightsAt(panel, vector * lanes, at, term), memory,
                std::exchange(position, position + lanes * s.packing.kr()));
      return Values();
    });
  };
  auto runSome = [&](const Size &number) {
    Size first = panels.first + number * s.stagedPanels,
         end = min(first + s.stagedPanels, panels.end);
    repeat(first, end, [&](const Size &panel) { dequantise(panel, (panel - first) * wide); });
    // Each tile fetches its share of the next panel.
    auto fetch = [&](const Tile &tile, const Size &count) {
      int64_t line = elementsPerCacheLine(inputs[rhs]);
      Size share = ceilDiv(ceilDiv(narrow, line), count);
      repeat(tile.number * share, (tile.number + 1) * share, [&](const Size &part) {
        prefetch(inputs[rhs], (batchPanel + end) * narrow + part * line, 1, 2);
      });
    };
    if (s.prefetches)
      code.beforeTile = fetch;
    code.firstPanel = batchPanel + first;
    code.run({first, end}, rows);
  };
  auto staged = [&] { repeat(0, ceilDiv(panels.end - panels.first, s.stagedPanels), runSome); };
  if (s.rows.isStatic())
    return staged();
  branch(isAtMost(rows.first + kFewestStagedTiles * s.mr, rows.end), staged,
         [&] { run(panels, rows); });
}

} // namespace kiln
