// Writes the register-tiled kernel of a nest in the scf and vector dialects.
#include "Schedule.h"
#include "Vectors.h"

namespace kiln {

namespace {

/// What the packing kernel and the computing kernel share.
class Emitter : protected VectorCode {
public:
  Emitter(iree::KernelBody &b, const Nest &nest, const Schedule &schedule)
      : VectorCode(b, schedule.lanes), nest(nest), s(schedule), extents(b.import(nest.extents)),
        columns(b.import(s.columns)) {}

protected:
  /// The index of each of `loops` in iteration `flat` of them all.
  Shape unflatten(const Size &flat, const Loops &loops) {
    return b.unflatten(flat, llvm::map_to_vector(loops, [&](int64_t i) { return extents[i]; }));
  }

  static Size distance(const Memory &memory, const Loops &loops, const Shape &indices) {
    Size total = 0;
    for (auto [loop, index] : llvm::zip(loops, indices))
      total = total + index * memory.strides[loop];
    return total;
  }

  /// The last panel of a static size steps back over its neighbour, and so needs no mask.
  Size firstColumn(const Size &panel) {
    Size first = panel * s.panelWidth();
    bool stepsBack = columns.isStatic() && !(columns % s.panelWidth()).is(0);
    return stepsBack ? min(first, columns - s.panelWidth()) : first;
  }

  Shape reductionExtents() {
    return llvm::map_to_vector<4>(nest.reductionLoops, [&](int64_t loop) { return extents[loop]; });
  }

  const Nest &nest;
  const Schedule &s;
  Shape extents;
  Size columns;
};

/// Copies one panel of the shared input. The result is [batch, panel, reduction, column].
class PackEmitter : Emitter {
public:
  using Emitter::Emitter;

  void emit() {
    Memory source = import(nest.inputs[*nest.shared]);
    Value packed = b.memory({});
    Shape bounds = reductionExtents(), steps = contiguousStrides(bounds);
    Size item = b.item(), batch = item, first = firstColumn(b.peel(batch, b.import(s.panels)));
    Size base = source.offset + distance(source, s.batchLoops, unflatten(batch, s.batchLoops));
    VectorType type = vectorOf(getElementTypeOrSelf(packed));

    nested(bounds, {}, [&](const Shape &at, const Values &) {
      Size from = base + distance(source, nest.reductionLoops, at), row = item * product(bounds);
      for (auto [index, step] : llvm::zip(at, steps))
        row = row + index * step;
      for (int64_t start = 0; start < s.panelWidth(); start += s.lanes) {
        Value vector;
        if (source.strides[nest.vectorLoop].is(1)) {
          vector = load(source.memref, from + first + start, 1,
                        columns.isStatic() ? Value() : mask(columns - first - start));
        } else {
          Values elements;
          for (int64_t lane : llvm::seq(start, start + s.lanes)) {
            Size column = columns.isStatic() ? first + lane : min(first + lane, columns - 1);
            Size index = from + column * source.strides[nest.vectorLoop];
            elements.push_back(memref::LoadOp::create(b, source.memref, index.materialize(b)));
          }
          vector = vector::FromElementsOp::create(b, type, elements);
        }
        store(vector, packed, row * s.panelWidth() + start);
      }
      return Values();
    });
  }
};

class TileEmitter : Emitter {
public:
  using Emitter::Emitter;

  /// `packed` replaces the shared input if the schedule packs it.
  void emit(const View &outputView, Value packed) {
    for (auto [index, view] : llvm::enumerate(nest.inputs))
      inputs.push_back(isPacked(static_cast<int64_t>(index)) ? packedMemory(packed) : import(view));
    output = import(outputView);
    if (nest.reduction)
      sums = memref::AllocaOp::create(
          b, MemRefType::get(s.tileRows * s.panelWidth(), nest.initial.getType()),
          b.getI64IntegerAttr(64));

    Size batch = b.item(), panels = b.import(s.panels), tiles = b.import(s.tiles);
    Size firstPanel = b.peel(batch, b.import(s.panelGroups)) * s.panelsPerItem;
    Size firstTile = b.peel(batch, b.import(s.tileGroups)) * s.tilesPerItem;
    Shape batchAt = unflatten(batch, s.batchLoops);
    for (Memory &memory : llvm::concat<Memory>(inputs, MutableArrayRef(output)))
      memory.offset = memory.offset + distance(memory, s.batchLoops, batchAt);

    repeat(firstPanel, min(firstPanel + s.panelsPerItem, panels), [&](const Size &panel) {
      column = firstColumn(panel);
      if (s.packs)
        inputs[*nest.shared].offset = (batch * panels + panel) * panelElements();
      repeat(firstTile, min(firstTile + s.tilesPerItem, tiles), [&](const Size &tile) {
        if (nest.reduction)
          reduceTile(tile, tile - firstTile);
        finishTile(tile);
      });
    });
  }

private:
  bool isPacked(int64_t input) const { return s.packs && input == nest.shared; }
  Size panelElements() { return product(reductionExtents()) * s.panelWidth(); }

  Memory packedMemory(Value packed) {
    Memory memory{b.memory(packed), 0, Shape(extents.size(), 0)};
    for (auto [loop, step] : llvm::zip(nest.reductionLoops, contiguousStrides(reductionExtents())))
      memory.strides[loop] = step * s.panelWidth();
    memory.strides[nest.vectorLoop] = 1;
    return memory;
  }

  Value maskOf(int64_t vector) { return mask(columns - column - vector * s.lanes); }

  /// Vector number `vector` of the panel, in the row that starts at `row`.
  Value read(int64_t input, const Size &row, int64_t vector, bool masked) {
    const Memory &memory = inputs[input];
    const Size &step = memory.strides[nest.vectorLoop];
    return load(memory.memref, row + ((isPacked(input) ? 0 : column) + vector * s.lanes) * step,
                step, masked && !isPacked(input) && !step.is(0) ? maskOf(vector) : Value());
  }

  /// The reduction loops, where those that run through memory as one are merged.
  std::pair<Loops, Shape> mergedReduction() {
    Loops loops;
    Shape bounds;
    for (int64_t loop : nest.reductionLoops) {
      Size bound = extents[loop];
      if (!loops.empty() && llvm::all_of(inputs, [&](const Memory &memory) {
            return continues(memory.strides[loops.back()], memory.strides[loop], bound);
          })) {
        loops.pop_back();
        bound = bound * bounds.pop_back_val();
      }
      loops.push_back(loop);
      bounds.push_back(bound);
    }
    return {loops, bounds};
  }

  /// The tiles of a work item each fetch their share of the next panel.
  void prefetch(const Size &tileInItem, const Size &position) {
    const Memory &panel = inputs[*nest.shared];
    int64_t shares = std::min(s.tilesPerItem, s.panelWidth());
    while (s.panelWidth() % shares != 0)
      --shares;
    Size share = product(reductionExtents()) * (s.panelWidth() / shares);
    Size index = panel.offset + panelElements() + min(tileInItem, shares - 1) * share +
                 position * (s.panelWidth() / shares);
    memref::PrefetchOp::create(b, panel.memref, index.materialize(b), /*isWrite=*/false,
                               /*localityHint=*/2, /*isDataCache=*/true);
  }

  void reduceTile(const Size &tile, const Size &tileInItem) {
    // Rows past the end repeat the last one, and are dropped when the tile is finished.
    Size rows = b.import(s.rows);
    bool isRagged = !rows.isStatic() || !(rows % s.tileRows).is(0);
    SmallVector<Shape> starts(inputs.size());
    for (int64_t row : llvm::seq(s.tileRows)) {
      Size flat = tile * s.tileRows + row;
      Shape at = unflatten(isRagged && row > 0 ? min(flat, rows - 1) : flat, s.rowLoops);
      for (auto [start, memory] : llvm::zip(starts, inputs))
        start.push_back(memory.offset + distance(memory, s.rowLoops, at));
    }

    auto [loops, bounds] = mergedReduction();
    Values initial(s.tileRows * s.vectors, splat(nest.initial));
    Values totals = nested(bounds, initial, [&](const Shape &at, Values next) {
      if (s.prefetches) {
        Size position = 0;
        for (auto [index, step] : llvm::zip(at, contiguousStrides(bounds)))
          position = position + index * step;
        prefetch(tileInItem, position);
      }
      // An input that does not vary along the rows, or along the lanes, is loaded once for them.
      DenseMap<std::tuple<int64_t, int64_t, int64_t>, Value> loaded;
      for (int64_t i : llvm::seq(std::ssize(next))) {
        next[i] = evaluate(*nest.reduction, next[i], [&](int64_t input) {
          int64_t row = input == nest.shared ? 0 : i / s.vectors;
          int64_t vector = inputs[input].strides[nest.vectorLoop].is(0) ? 0 : i % s.vectors;
          Value &value = loaded[{input, row, vector}];
          if (!value)
            value = read(input, starts[input][row] + distance(inputs[input], loops, at), vector,
                         !columns.isStatic());
          return value;
        });
      }
      return next;
    });
    for (int64_t i : llvm::seq(std::ssize(totals)))
      store(totals[i], sums, i * s.lanes);
  }

  void finishRow(const Size &rowInTile, const Shape &at, bool masked) {
    for (int64_t vector : llvm::seq(s.vectors)) {
      Value value;
      if (nest.reduction)
        value = load(sums, rowInTile * s.panelWidth() + vector * s.lanes);
      for (const Stage &stage : nest.epilogue)
        value = evaluate(stage, value, [&](int64_t input) {
          return read(input, inputs[input].offset + distance(inputs[input], s.rowLoops, at), vector,
                      masked);
        });
      store(value, output.memref,
            output.offset + distance(output, s.rowLoops, at) + column + vector * s.lanes,
            masked ? maskOf(vector) : Value());
    }
  }

  void finishTile(const Size &tile) {
    Size first = tile * s.tileRows, count = min(b.import(s.rows) - first, s.tileRows);
    auto finishRows = [&](bool masked) {
      repeat(0, count,
             [&](const Size &row) { finishRow(row, unflatten(first + row, s.rowLoops), masked); });
    };
    if (columns.isStatic())
      return finishRows(false);
    // Masked stores are slow, so only the last panel uses them.
    auto branch = [&](bool masked) {
      return [&, masked](OpBuilder &, Location) {
        finishRows(masked);
        scf::YieldOp::create(b);
      };
    };
    Value isWhole =
        arith::CmpIOp::create(b, arith::CmpIPredicate::sle,
                              (column + s.panelWidth()).materialize(b), columns.materialize(b));
    scf::IfOp::create(b, isWhole, branch(false), branch(true));
  }

  SmallVector<Memory> inputs;
  Memory output;
  /// The finished sums of a tile, on the stack. Reading them back keeps the epilogue's code short.
  Value sums;
  /// The first column of the current panel.
  Size column;
};

} // namespace

/// If a row of a weight has become a column of `packed`, lookups of rows read it there.
static void shareTable(const Nest &nest, const Schedule &s, Value packed) {
  const View &view = nest.inputs[*nest.shared];
  const Shape &table = view.buffer.shape;
  if (!isWeight(view.buffer.value) || table.size() != 2 || !view.buffer.type.hasStaticShape() ||
      !s.batches.is(1) || !s.columns.sameAs(table[0]) || nest.reductionLoops.size() != 1 ||
      !view.strides[nest.vectorLoop].sameAs(table[1]) ||
      !view.strides[nest.reductionLoops[0]].is(1) ||
      !nest.extents[nest.reductionLoops[0]].sameAs(table[1]))
    return;
  lookUpInCopy(view.buffer.value, packed.getDefiningOp(), [&](auto &, const Shape &at) {
    Size panel = max(at[0], 0) / s.panelWidth();
    return Shape{0, panel, at[1], at[0] - min(panel * s.panelWidth(), s.columns - s.panelWidth())};
  });
}

Value emitTiles(const KernelContext &context, Nest nest, View output, const CpuTarget &target) {
  auto [b, views, kernels] = context;
  simplifyLoops(nest, output);
  Schedule s = chooseSchedule(nest, target);

  auto buffers = llvm::map_to_vector(nest.inputs, [](const View &view) { return view.buffer; });
  Size depth = nest.iterations(nest.reductionLoops);
  Value packed;
  if (s.packs) {
    iree::Buffer &shared = buffers[*nest.shared];
    Shape shape{s.batches, s.panels, depth, s.panelWidth()};
    iree::Buffer result{{}, shared.type.clone(staticShape(shape)), shape};
    packed = result.value =
        kernels.dispatch(b, "pack", s.batches * s.panels, shared, result,
                         [&](iree::KernelBody &body) { PackEmitter(body, nest, s).emit(); });
    shareTable(nest, s, packed);
    shared = result;
  }

  auto text = [](const Size &size) {
    return size.isStatic() ? std::to_string(size.staticValue()) : "D";
  };
  std::string name = llvm::formatv("{0}_{1}x{2}x{3}x{4}",
                                   nest.shared      ? "contract"
                                   : nest.reduction ? "reduce"
                                                    : "map",
                                   text(s.batches), text(s.rows), text(s.columns), text(depth));
  Value stored =
      kernels.dispatch(b, name, s.items(), buffers, output.buffer, [&](iree::KernelBody &body) {
        TileEmitter(body, nest, s).emit(output, packed);
      });
  Size steps = depth * (nest.reduction ? floatOperations(*nest.reduction->body) : 0);
  for (const Stage &stage : nest.epilogue)
    steps = steps + floatOperations(*stage.body);
  noteOperations(stored, s.batches * s.rows * s.columns * steps);
  return stored;
}

} // namespace kiln
