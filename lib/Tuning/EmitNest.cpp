// Writes the kernels of a nest in the scf and vector dialects.
#include "Schedule.h"

namespace kiln {

using Values = SmallVector<Value>;

namespace {

/// A view inside a kernel.
struct Memory {
  Value memref;
  Size offset;
  Shape strides;
};

/// What the packing kernel and the computing kernel share.
class Emitter {
public:
  Emitter(iree::KernelBody &b, const Nest &nest, const Schedule &schedule)
      : b(b), nest(nest), s(schedule), extents(b.import(nest.extents)),
        columns(b.import(s.columns)) {}

protected:
  Memory import(const View &view) {
    return {b.memory(view.buffer.value), b.import(view.offset), b.import(view.strides)};
  }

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

  Values repeat(const Size &begin, const Size &end, const Values &carried,
                function_ref<Values(const Size &, const Values &)> body) {
    if (begin.is(0) && end.is(1))
      return body(begin, carried);
    return scf::ForOp::create(b, begin.materialize(b), end.materialize(b), Size(1).materialize(b),
                              carried,
                              [&](OpBuilder &, Location, Value index, ValueRange values) {
                                scf::YieldOp::create(b, body(Size(b, index), values));
                              })
        .getResults();
  }

  void repeat(const Size &begin, const Size &end, function_ref<void(const Size &)> body) {
    repeat(begin, end, {},
           [&](const Size &index, const Values &) { return body(index), Values(); });
  }

  /// Runs `loops` inside one another. The body receives their indices.
  Values nested(const Shape &bounds, const Values &carried,
                function_ref<Values(const Shape &, const Values &)> body, const Shape &outer = {}) {
    if (outer.size() == bounds.size())
      return body(outer, carried);
    return repeat(0, bounds[outer.size()], carried, [&](const Size &index, const Values &values) {
      Shape indices = outer;
      indices.push_back(index);
      return nested(bounds, values, body, indices);
    });
  }

  Shape reductionExtents() {
    return llvm::map_to_vector<4>(nest.reductionLoops, [&](int64_t loop) { return extents[loop]; });
  }

  static Type elementOf(Value memref) {
    return cast<MemRefType>(memref.getType()).getElementType();
  }

  iree::KernelBody &b;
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
    auto type = VectorType::get(s.lanes, elementOf(packed));

    nested(bounds, {}, [&](const Shape &at, const Values &) {
      Size from = base + distance(source, nest.reductionLoops, at), row = item * product(bounds);
      for (auto [index, step] : llvm::zip(at, steps))
        row = row + index * step;
      for (int64_t start = 0; start < s.panelWidth(); start += s.lanes) {
        Values elements;
        for (int64_t lane : llvm::seq(start, start + s.lanes)) {
          Size column = columns.isStatic() ? first + lane : min(first + lane, columns - 1);
          Size index = from + column * source.strides[nest.vectorLoop];
          elements.push_back(memref::LoadOp::create(b, source.memref, index.materialize(b)));
        }
        vector::StoreOp::create(b, vector::FromElementsOp::create(b, type, elements), packed,
                                (row * s.panelWidth() + start).materialize(b));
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

  VectorType vectorOf(Type element) { return VectorType::get(s.lanes, element); }

  Value mask(int64_t vector) {
    return vector::CreateMaskOp::create(b, vectorOf(b.getI1Type()),
                                        (columns - column - vector * s.lanes).materialize(b));
  }

  /// Vector number `vector` of the panel, in the row that starts at `row`.
  Value load(int64_t input, const Size &row, int64_t vector, bool masked) {
    const Memory &memory = inputs[input];
    VectorType type = vectorOf(elementOf(memory.memref));
    if (memory.strides[nest.vectorLoop].is(0))
      return vector::BroadcastOp::create(
          b, type, memref::LoadOp::create(b, memory.memref, row.materialize(b)));
    Value index = (row + (isPacked(input) ? 0 : column) + vector * s.lanes).materialize(b);
    if (!masked || isPacked(input))
      return vector::LoadOp::create(b, type, memory.memref, index);
    return vector::MaskedLoadOp::create(b, type, memory.memref, index, mask(vector),
                                        arith::ConstantOp::create(b, b.getZeroAttr(type)));
  }

  Value splat(TypedAttr element) {
    return arith::ConstantOp::create(
        b, DenseElementsAttr::get(vectorOf(element.getType()), Attribute(element)));
  }

  /// Runs the stage's body on vectors. `previous` is also the accumulator of a reduction.
  Value evaluate(const Stage &stage, Value previous, function_ref<Value(int64_t)> read) {
    IRMapping values;
    values.map(stage.body->getArguments().back(), previous);
    for (auto [argument, source] : llvm::zip(stage.body->getArguments(), stage.sources)) {
      if (source == Stage::kUnused)
        continue;
      Value value = source == Stage::kPrevious ? previous : read(source);
      values.map(argument, value);
      if (argument.getType().isInteger(1))
        values.map(argument, arith::TruncIOp::create(b, vectorOf(argument.getType()), value));
    }
    auto vectorFor = [&](Value scalar) {
      TypedAttr constant;
      return matchPattern(scalar, m_Constant(&constant)) ? splat(constant) : values.lookup(scalar);
    };
    for (Operation &op : stage.body->without_terminator()) {
      Values operands = llvm::map_to_vector(op.getOperands(), vectorFor);
      auto term = isa<arith::AddFOp>(op) && op.getOperand(0) == stage.body->getArguments().back()
                      ? operands[1].getDefiningOp<arith::MulFOp>()
                      : nullptr;
      if (term) {
        values.map(op.getResult(0),
                   vector::FMAOp::create(b, term.getLhs(), term.getRhs(), operands[0]));
        continue;
      }
      Operation *copy = b.cloneWithoutRegions(op);
      copy->setOperands(operands);
      copy->getResult(0).setType(vectorOf(op.getResult(0).getType()));
      values.map(op.getResult(0), copy->getResult(0));
    }
    return vectorFor(stage.body->getTerminator()->getOperand(0));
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
            value = load(input, starts[input][row] + distance(inputs[input], loops, at), vector,
                         !columns.isStatic());
          return value;
        });
      }
      return next;
    });
    for (int64_t i : llvm::seq(std::ssize(totals)))
      vector::StoreOp::create(b, totals[i], sums, Size(i * s.lanes).materialize(b));
  }

  void finishRow(const Size &rowInTile, const Shape &at, bool masked) {
    for (int64_t vector : llvm::seq(s.vectors)) {
      Value value;
      if (nest.reduction)
        value =
            vector::LoadOp::create(b, vectorOf(elementOf(sums)), sums,
                                   (rowInTile * s.panelWidth() + vector * s.lanes).materialize(b));
      for (const Stage &stage : nest.epilogue)
        value = evaluate(stage, value, [&](int64_t input) {
          return load(input, inputs[input].offset + distance(inputs[input], s.rowLoops, at), vector,
                      masked);
        });
      Value index = (output.offset + distance(output, s.rowLoops, at) + column + vector * s.lanes)
                        .materialize(b);
      if (masked)
        vector::MaskedStoreOp::create(b, output.memref, index, mask(vector), value);
      else
        vector::StoreOp::create(b, value, output.memref, index);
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

/// The program's order of dimensions, with the one that holds the vector loop moved last.
static SmallVector<int64_t> storageOrder(const Nest &nest) {
  auto order = llvm::to_vector(llvm::seq(std::ssize(nest.resultDims)));
  auto *vectorDim = llvm::find_if(order, [&](int64_t dim) {
    return llvm::is_contained(nest.resultDims[dim], nest.vectorLoop);
  });
  if (!llvm::all_of(llvm::make_range(vectorDim + 1, order.end()),
                    [&](int64_t dim) { return nest.resultDims[dim].empty(); }))
    std::rotate(vectorDim, vectorDim + 1, order.end());
  return order;
}

static View outputView(const Nest &nest, ArrayRef<int64_t> order) {
  auto type = cast<RankedTensorType>(nest.result.getType());
  View view{{{}, type.clone(applyPermutation(type.getShape(), order)), {}},
            0,
            Shape(nest.extents.size(), 0)};
  for (const Loops &dim : nest.resultDims)
    view.buffer.shape.push_back(nest.iterations(dim));
  Loops loops = nest.parallelLoops();
  for (Size step = 1; int64_t loop : llvm::reverse(loops))
    view.strides[loop] = std::exchange(step, step * nest.extents[loop]);
  return view;
}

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

Value emitNest(ImplicitLocOpBuilder &b, Views &views, iree::Kernels &kernels, Nest nest,
               const CpuTarget &target) {
  SmallVector<int64_t> order = storageOrder(nest);
  nest.resultDims = applyPermutation(nest.resultDims, order);
  View output = outputView(nest, order);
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
  views.noteShape(stored, output.buffer.shape);
  return views.reordered(stored, order);
}

} // namespace kiln
