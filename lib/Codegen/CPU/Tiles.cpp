// Writes the register-tiled kernel of a group in the scf and vector dialects.
#include "Tiles.h"

namespace kiln {

/// The most vector operations that a reduction's steps, or an epilogue, are unrolled to.
constexpr int64_t kMostUnrolled = 110;
constexpr int64_t kStepsAtOnce = 4;
/// A lone tile reads its panels as one stream. Fetching a whole panel ahead would waste the
/// memory's bandwidth at the end of each work item.
constexpr int64_t kStreamAheadBytes = 4096;
/// So many sums keep both multiply-add units busy.
constexpr size_t kFewestSums = 8;

static bool isFloatSum(const Stage &reduction) {
  return isa_and_nonnull<arith::AddFOp>(combinerOf(*reduction.body));
}

/// The value that changes no sum, not even the sign of a zero.
static TypedAttr emptySum(const ContractionGroup &group) {
  return FloatAttr::get(group.initial.getType(), -0.0);
}

static Values added(ImplicitLocOpBuilder &b, Values totals, const Values &parts) {
  for (auto [total, part] : llvm::zip(totals, parts))
    total = arith::AddFOp::create(b, total, part);
  return totals;
}

static int64_t epilogueOperations(const ContractionGroup &group) {
  int64_t count = 0;
  for (const Stage &stage : group.epilogue)
    count += floatOperations(*stage.body);
  return count;
}

SmallVector<iree::Buffer> TiledGroup::buffers() const {
  auto all = llvm::map_to_vector(group.inputs, [](const View &view) { return view.buffer; });
  for (const auto &[input, buffer] : packed)
    all[input] = buffer;
  llvm::erase_if(all, [](const iree::Buffer &buffer) { return !buffer.type; });
  return all;
}

Size TiledGroup::operations() const {
  Block *body = group.reduction ? group.reduction->body : nullptr;
  int64_t each = !body ? 0 : widenedFactors(*body) ? 2 : floatOperations(*body);
  return s.batches * s.rows * s.columns * (k * each + epilogueOperations(group));
}

std::string TiledGroup::sizes() const { return spelled({s.batches, s.rows, s.columns, k}); }

TileCode::TileCode(iree::KernelBody &b, const TiledGroup &tiled, const Size &batch)
    : PanelCode(b, tiled), output(import(group.output)), batch(batch),
      batchPanel(batch * b.import(s.panels)) {
  for (int64_t index : llvm::seq(std::ssize(group.inputs))) {
    if (!tiled.isPacked(index)) {
      inputs.push_back(import(group.inputs[index]));
      continue;
    }
    Shape strides(extents.size(), 0);
    Loops loops = tiled.packedLoops(index);
    for (auto [loop, step] : llvm::zip(loops, contiguousStrides(extentsOf(loops))))
      strides[loop] = step * tiled.packedWidth(index);
    strides[group.vectorLoop] = 1;
    inputs.push_back(import({tiled.packed.at(index), 0, {}}));
    inputs.back().strides = strides;
  }
  Shape batchAt = unflatten(batch, s.batchLoops);
  for (Memory &memory : llvm::concat<Memory>(inputs, MutableArrayRef(output)))
    memory.offset = memory.offset + distance(memory, s.batchLoops, batchAt);
  if (group.reduction)
    sums =
        b.scratch(((s.blocksOfK > 1 ? s.rowsPerItem : 0) + s.mr) * s.nr(), group.initial.getType());
}

void TileCode::enterPanel(const Size &panel) {
  column = firstColumn(panel);
  for (int64_t input : llvm::seq(std::ssize(inputs)))
    if (tiled.isPacked(input))
      inputs[input].offset =
          (batchPanel + panel - (input == group.rhs ? firstPanel : 0)) * panelElements(input);
}

void TileCode::run(const Span &panels, const Span &rows) {
  tiles = ceilDiv(s.line ? s.line : rows.end - rows.first, s.mr);
  auto eachBlock = [&](function_ref<void(const Size &)> body) {
    repeat(panels.first, panels.end, [&](const Size &panel) {
      enterPanel(panel);
      repeat(0, s.blocksOfK, [&](const Size &block) {
        if (s.prefetches && tiles.is(1) && s.blocksOfK == 1)
          upcoming = inputs[*group.rhs].offset +
                     kStreamAheadBytes / s.packing.bytes() * s.packing.elements();
        else if (s.prefetches)
          upcoming =
              inputs[*group.rhs].offset +
              min((block + 1) * kc() * tiled.packedWidth(*group.rhs), panelElements(*group.rhs));
        body(block);
      });
    });
  };
  if (s.isTileMajor)
    eachTile(rows, [&](const Tile &tile) {
      eachBlock([&](const Size &block) { compute(tile, block); });
    });
  else
    eachBlock([&](const Size &block) {
      eachTile(rows, [&](const Tile &tile) { compute(tile, block); });
    });
}

void TileCode::eachTile(const Span &rows, function_ref<void(const Tile &)> body) {
  if (s.line) {
    Loops outer(s.rowLoops.begin(), s.rowLoops.end() - 1);
    return repeat(rows.first / s.line, rows.end / s.line, [&](const Size &line) {
      Shape lineAt = unflatten(line, outer);
      repeat(0, tiles, [&](const Size &number) {
        Size first = min(number * s.mr, s.line - s.mr);
        body({number, s.mr, s.mr, [&](const Size &row) {
                Shape at = lineAt;
                at.push_back(first + row);
                return at;
              }});
      });
    });
  }
  bool stepsBack = s.rows.isStatic();
  Size whole = stepsBack ? tiles : (rows.end - rows.first) / s.mr;
  repeat(0, whole, [&](const Size &number) {
    Size first = rows.first + number * s.mr;
    if (stepsBack)
      first = min(first, rows.end - s.mr);
    body({number, s.mr, s.mr, [&](const Size &row) { return unflatten(first + row, s.rowLoops); }});
  });
  if (stepsBack || s.mr == 1)
    return;
  // What is left takes one or two lower tiles. Rows past the end repeat the last one, and are
  // dropped when the tile is finished.
  int64_t height = (s.mr + 1) / 2;
  Size left = rows.first + whole * s.mr;
  repeat(0, ceilDiv(rows.end - left, height), [&](const Size &number) {
    Size first = left + number * height, count = min(rows.end - first, height);
    body({whole + number, count, height,
          [&](const Size &row) { return unflatten(first + min(row, count - 1), s.rowLoops); }});
  });
}

/// Vector number `vector` of the panel, in the row that starts at `row`.
Value TileCode::read(int64_t input, const Size &row, int64_t vector, bool masked) {
  const Memory &memory = inputs[input];
  const Size &step = memory.strides[group.vectorLoop];
  return load(memory.memref, row + ((tiled.isPacked(input) ? 0 : column) + vector * s.lanes) * step,
              step, masked && !tiled.isPacked(input) && !step.is(0) ? maskOf(vector) : Value());
}

/// The reduction loops, where those that run through memory as one are merged.
std::pair<Loops, Shape> TileCode::mergedReduction() {
  Shape joined = extents;
  auto strides = llvm::map_to_vector(inputs, [](const Memory &x) { return &x.strides; });
  Loops loops =
      s.packing.overlap ? group.reductionLoops : joinLoops(joined, group.reductionLoops, strides);
  return {loops, llvm::map_to_vector<4>(loops, [&](int64_t loop) { return joined[loop]; })};
}

void TileCode::prefetch(const Memory &memory, const Size &position, int64_t count, int locality) {
  for (int64_t part = 0; part < count; part += elementsPerCacheLine(memory))
    memref::PrefetchOp::create(b, memory.memref, (position + part).materialize(b),
                               /*isWrite=*/false, locality, /*isDataCache=*/true);
}

/// The tiles of a work item each fetch their share of it. This is for `count` steps from `step`.
void TileCode::prefetchNextBlock(const Tile &tile, const Size &step, int64_t count) {
  Size width = tiled.packedWidth(*group.rhs), share = ceilDiv(width, tiles);
  prefetch(
      inputs[*group.rhs], upcoming + min(tile.number * share, width - share) * kc() + step * share,
      count * (share.isStatic() ? share.staticValue() : kCacheLineFloats / 2), tiles.is(1) ? 3 : 2);
}

/// The rows of a tile lie too far apart for the hardware to see them coming.
void TileCode::prefetchForEpilogue(const Tile &tile) {
  SmallVector<const Memory *> used{&output};
  for (const Stage &stage : group.epilogue)
    for (int64_t source : stage.sources)
      if (source >= 0 && inputs[source].strides[group.vectorLoop].is(1) &&
          !inputs[source].strides[s.rowLoops.back()].is(0))
        used.push_back(&inputs[source]);
  repeat(0, tile.count, [&](const Size &row) {
    Shape at = tile.at(row);
    for (const Memory *memory : used)
      prefetch(*memory, memory->offset + distance(*memory, s.rowLoops, at) + column, s.nr(), 3);
  });
}

Values TileCode::reduce(const Tile &tile, const Size &block, const Values &initial) {
  auto [loops, bounds] = mergedReduction();
  Shape blockAt(loops.size(), 0);
  if (s.blocksOfK > 1) {
    blockAt[0] = block * kc();
    bool isEven = (bounds[0] % s.blocksOfK).is(0);
    bounds[0] = isEven ? kc() : min(bounds[0] - blockAt[0], kc());
  }
  SmallVector<Shape> starts(inputs.size());
  int64_t height = std::ssize(initial) / s.vectors;
  for (int64_t row : llvm::seq(height)) {
    Shape at = tile.at(std::min(row, tile.height - 1));
    for (auto [start, memory] : llvm::zip(starts, inputs))
      start.push_back(memory.offset + distance(memory, s.rowLoops, at) +
                      distance(memory, loops, blockAt));
  }

  // Levels are summed as integers through the inner loops, along which the scales stay the same.
  size_t scaledLoops = 0;
  for (auto [depth, loop] : llvm::enumerate(loops))
    for (int64_t scale : group.scales)
      scaledLoops = sumsLevels() && !inputs[scale].strides[loop].is(0) ? depth + 1 : scaledLoops;

  // A long loop takes several steps at a time.
  bool isLong = loops.size() > scaledLoops && s.packing.terms() == 1 &&
                (bounds.back() % kStepsAtOnce).is(0) &&
                bounds.back().staticValue() >= (group.scales.empty() ? 32 : 4) * kStepsAtOnce &&
                (loops.size() == 1 || !group.scales.empty());
  int64_t together = isLong ? kStepsAtOnce : 1;
  auto step = [&](const Shape &at, const Values &totals) {
    Size early = at.empty() ? 0 : overlap(at.back());
    auto position = [&](int64_t input, int64_t row) {
      return starts[input][row] + distance(inputs[input], loops, at) -
             (group.isRhsOrScale(input) ? 0 : early);
    };
    return addTerms(position, totals, height, early);
  };
  auto steps = [&](Shape at, Values next) {
    if (s.prefetches)
      prefetchNextBlock(tile, positionOf(0, contiguousStrides(bounds), at), together);
    for (int64_t extra = 0; extra < together; ++extra) {
      next = step(at, next);
      if (together > 1)
        at.back() = at.back() + 1;
    }
    return next;
  };
  // The outermost loop starts at `first`.
  auto runLoops = [&](const Size &first, Shape counts, Values sums) {
    auto shifted = [&](Shape at, const Values &next) {
      if (!at.empty()) {
        at.back() = at.back() * together;
        at[0] = first + at[0];
      }
      return steps(at, next);
    };
    if (isLong)
      counts.back() = counts.back() / together;
    if (sumsLevels()) {
      Shape groups(counts.begin(), counts.begin() + scaledLoops);
      return nested(groups, sums, [&](Shape at, const Values &totals) {
        Values zeros(totals.size(), splat(b.getI32IntegerAttr(0)));
        Values levels = nested(counts, zeros, shifted, /*unrolled=*/1, at);
        if (!at.empty())
          at[0] = first + at[0];
        auto position = [&](int64_t input, int64_t) {
          return starts[input][0] + distance(inputs[input], loops, at);
        };
        return addScaled(position, totals, levels);
      });
    }
    // Each sum waits for its last term, so a small tile takes turns through several sets of them.
    size_t count = sums.size();
    if (together * s.packing.terms() > 1 && isFloatSum(*group.reduction) &&
        count <= kFewestSums / 2)
      sums.resize(kFewestSums / count * count, splat(emptySum(group)));
    // The short loops of a window would cost as much as their work.
    sums = nested(counts, sums, shifted,
                  loops.size() > 1
                      ? kMostUnrolled / (std::ssize(initial) * together * s.packing.terms())
                      : 1);
    Values totals(sums.begin(), sums.begin() + count);
    for (size_t set = count; set < sums.size(); set += count)
      totals = added(b, totals, Values(ArrayRef(sums).slice(set, count)));
    return totals;
  };
  Size k = product(bounds) * s.packing.terms();
  if (s.blocksOfK > 1 || !isFloatSum(*group.reduction) ||
      (k.isStatic() && k.staticValue() <= kDeepestPlainSum))
    return runLoops(0, bounds, initial);
  Size inner = product(ArrayRef(bounds).drop_front()) * s.packing.terms();
  int64_t each =
      inner.isStatic() ? llvm::divideCeilSigned(kTermsPerPartialSum, inner.staticValue()) : 1;
  return repeat(0, ceilDiv(bounds[0], each), initial, [&](const Size &part, const Values &totals) {
    Shape counts = bounds;
    counts[0] = min(bounds[0] - part * each, each);
    Values empty(totals.size(), splat(emptySum(group)));
    return added(b, totals, runLoops(part * each, counts, empty));
  });
}

void TileCode::finishRow(const Shape &at, bool masked, function_ref<Value(int64_t)> sum) {
  for (int64_t vector : llvm::seq(s.vectors)) {
    Value value = group.reduction ? sum(vector) : Value();
    for (const Stage &stage : group.epilogue)
      value = evaluate(stage, value, [&](int64_t input) {
        return read(input, inputs[input].offset + distance(inputs[input], s.rowLoops, at), vector,
                    masked);
      });
    store(value, output.memref,
          output.offset + distance(output, s.rowLoops, at) + column + vector * s.lanes,
          masked ? maskOf(vector) : Value());
  }
}

void TileCode::finishFromMemory(const Tile &tile, const Size &slot) {
  auto finishRows = [&](bool masked) {
    repeat(0, tile.count, [&](const Size &row) {
      finishRow(tile.at(row), masked,
                [&](int64_t vector) { return load(sums, slot + row * s.nr() + vector * s.lanes); });
    });
  };
  if (columns.isStatic())
    return finishRows(false);
  // Masked stores are slow, so only the last panel uses them.
  branch(isAtMost(column + s.nr(), columns), [&] { finishRows(false); }, [&] { finishRows(true); });
}

void TileCode::compute(const Tile &tile, const Size &block) {
  if (!group.reduction)
    return finishFromMemory(tile, 0);
  if (beforeTile)
    beforeTile(tile, tiles);
  if (s.prefetchesRows)
    prefetchForEpilogue(tile);
  int64_t count = tile.height * s.vectors;
  bool isCut = s.blocksOfK > 1;
  Size slot = isCut ? tile.number * (s.mr * s.nr()) : 0;
  auto soFar = [&] {
    Values values(count, splat(group.initial));
    for (int64_t i : llvm::seq(isCut ? count : 0))
      values[i] =
          arith::SelectOp::create(b, isAtMost(block, 0), values[i], load(sums, slot + i * s.lanes));
    return values;
  };
  bool isPartial = isCut && isFloatSum(*group.reduction);
  Values totals = isPartial ? Values(count, splat(emptySum(group))) : soFar();
  totals = regrouped(reduce(tile, block, regrouped(totals)));
  if (isPartial)
    totals = added(b, soFar(), totals);

  Size k = product(reductionExtents());
  if (!isCut && tile.count.isStatic() && columns.isStatic() && k.staticValue() <= kShortK &&
      count * epilogueOperations(group) <= kMostUnrolled) {
    for (int64_t row : llvm::seq(tile.height))
      finishRow(tile.at(row), false,
                [&](int64_t vector) { return totals[row * s.vectors + vector]; });
    return;
  }
  for (int64_t i : llvm::seq(count))
    store(totals[i], sums, slot + i * s.lanes);
  if (isCut)
    branch(isAtMost(s.blocksOfK - 1, block), [&] { finishFromMemory(tile, slot); }, [] {});
  else
    finishFromMemory(tile, slot);
}

Value emitTiles(const KernelContext &context, TiledGroup tiled) {
  tiled.pack(context);
  const ContractionGroup &group = tiled.group;
  const Schedule &s = tiled.s;
  auto emit = [&](iree::KernelBody &b) {
    Size batch = b.item;
    auto nextSpan = [&](const Size &groups, int64_t each, const Size &total) -> Span {
      Size first = b.peel(batch, b.import(groups)) * each;
      return {first, (total % each).is(0) ? first + each : min(first + each, b.import(total))};
    };
    Span panels = nextSpan(s.panelGroups, s.panelsPerItem, s.panels);
    Span rows = nextSpan(s.rowGroups, s.rowsPerItem, s.rows);
    if (s.takesAllBatches)
      batch = {b, b.enterLoop(0, s.batches).getInductionVar()};
    TileCode(b, tiled, batch).runStaged(panels, rows);
  };
  std::string kind = group.rhs ? "contract_" : group.reduction ? "reduce_" : "map_";
  Value stored = context.dispatch(kind + tiled.sizes(), s.items(), tiled.buffers(),
                                  group.output.buffer, emit)[0];
  stored.getDefiningOp()->setAttr("kiln.microkernel",
                                  context.b.getStringAttr(s.packing.kernel->name));
  noteOperations(stored, tiled.operations());
  return stored;
}

} // namespace kiln
