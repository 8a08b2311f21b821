// A linalg op on a GPU, where no thread needs another.
#include "kiln/Codegen/Common/ScalarKernels.h"
#include "kiln/Codegen/GPU/Workgroup.h"

namespace kiln {

/// A thread computes this many elements along each of two loops of a contraction.
constexpr int64_t kThreadTile = 4;
/// Enough to keep a large GPU busy.
constexpr int64_t kBusyThreads = 1 << 16;

namespace {

class Threads : LoopNest {
public:
  Threads(const KernelContext &context, const LoopNest &nest) : LoopNest(nest), context(context) {}

  Value emit(bool maySplit) {
    chooseTiles();
    lanes = maySplit && combiner() ? chooseLanes() : 1;
    if (lanes.is(1))
      return dispatch();

    neutral = arith::getNeutralElement(combiner()).value_or(TypedAttr());
    if (int64_t threads = threadsOfOneWorkgroup())
      return dispatchInWorkgroups(threads);
    result.shape.push_back(lanes);
    result.type = result.type.clone(llvm::to_vector(llvm::concat<const int64_t>(
        result.type.getShape(), ArrayRef<int64_t>{lanes.staticValue()})));
    return combineLanes(dispatch());
  }

private:
  /// For each of two inputs, the longest loop along which the reduction reads the same values.
  void chooseTiles() {
    auto length = [&](int64_t loop) {
      return extents[loop].isStatic() ? extents[loop].staticValue() : 4 * kThreadTile;
    };
    for (const Source &source : ArrayRef(sources).drop_back()) {
      std::optional<int64_t> best;
      for (int64_t loop : outer)
        if (source.view && source.view->strides[loop].is(0) && !llvm::is_contained(tiled, loop) &&
            length(loop) >= (best ? length(*best) : 4 * kThreadTile))
          best = loop;
      if (best && !inner.empty() && tiled.size() < 2 && op.getNumDpsInputs() > 1)
        tiled.push_back(*best);
    }
  }

  /// The threads along each parallel loop.
  Shape grid() const {
    return llvm::map_to_vector<4>(outer, [&](int64_t loop) {
      return llvm::is_contained(tiled, loop) ? ceilDiv(extents[loop], kThreadTile) : extents[loop];
    });
  }

  /// How many threads share the reduction for one element.
  Size chooseLanes() const {
    Size steps = product(extentsOf(inner));
    Size idle = min(kBusyThreads / max(product(grid()), 1), 256);
    Size count = max(ceilDiv(steps, kMostThreadSteps), 1);
    return tiled.size() == 2 || (steps.isStatic() && steps.staticValue() < 64) ||
                   (!tiled.empty() && !idle.isStatic())
               ? count
               : max(count, min(steps / 32, idle));
  }

  /// Where that is enough for each element, no second kernel need join the lanes. Otherwise 0.
  int64_t threadsOfOneWorkgroup() const {
    constexpr int64_t kMostElements = 1 << 10, kMostSteps = 64;
    Size elements = product(grid()), steps = product(extentsOf(inner));
    Type type = result.type.getElementType();
    if (!tiled.empty() || !neutral || !(type.isF32() || type.isInteger(32)) ||
        !elements.isStatic() || !steps.isStatic() || elements.staticValue() > kMostElements)
      return 0;
    int64_t most = std::min({context.target().getMaxWorkgroupThreads(),
                             32 * Workgroup::lanesOf(context.target()), int64_t{256}});
    auto threads = static_cast<int64_t>(
        llvm::bit_floor<uint64_t>(std::clamp<int64_t>(steps.staticValue() / 4, 32, most)));
    return steps.staticValue() <= kMostSteps * threads ? threads : 0;
  }

  Value joined(ImplicitLocOpBuilder &b, Value lhs, Value rhs) const {
    Operation *joining = b.clone(*combiner());
    joining->setOperands({lhs, rhs});
    return joining->getResult(0);
  }

  Value dispatchInWorkgroups(int64_t threads) {
    auto emit = [&](Workgroup &workgroup) {
      iree::KernelBody &b = workgroup.b;
      Shape at = tilePoints(b, b.unflatten(b.item, grid()), grid())[0];
      Value start = initial(b, at);
      Values own = workgroup.forEach(
          product(extentsOf(inner)), {arith::ConstantOp::create(b, neutral)},
          [&](const Size &step, const Values &before) {
            for (auto [loop, index] : llvm::zip(inner, b.unflatten(step, extentsOf(inner))))
              at[loop] = index;
            return Values{evaluate(b, at, before[0])};
          });
      Value total = workgroup.reduce(own[0], [&](Value x, Value y) { return joined(b, x, y); });
      b.enterIfBelow(workgroup.thread, 1);
      b.store(joined(b, start, total), b.memory({}), b.item);
    };
    return dispatchWorkgroups(context, "reduce", product(grid()), threads, inputs(), result,
                              emit)[0];
  }

  Value combineLanes(Value partial) {
    ImplicitLocOpBuilder &b = context.b;
    Value init = op.getDpsInits()[0];
    int64_t rank = cast<ShapedType>(init.getType()).getRank();
    auto last = linalg::ReduceOp::create(
        b, partial, init, ArrayRef(rank), [&](OpBuilder &, Location, ValueRange values) {
          linalg::YieldOp::create(b, joined(b, values[0], values[1]));
        });
    std::optional<LoopNest> nest = LoopNest::of(context, last);
    Value total = nest ? Threads(context, *nest).emit(/*maySplit=*/false) : Value();
    last.erase();
    return total;
  }

  Value dispatch() {
    Shape threads = grid();
    threads.push_back(lanes);
    StringRef name = inner.empty() ? "map" : tiled.empty() ? "reduce" : "contract";
    Value value =
        dispatchThreads(context, name, product(threads), inputs(), result,
                        [&](iree::KernelBody &b) { emitThread(b, b.import(threads)); })[0];
    context.views.noteShape(value, result.shape);
    return value;
  }

  /// The elements of a tile lie far apart, so that neighbouring threads read neighbouring memory.
  /// Those past the end repeat the last.
  SmallVector<Shape> tilePoints(iree::KernelBody &b, const Shape &place, const Shape &threads) {
    SmallVector<Shape> points(1, Shape(extents.size(), 0));
    for (auto [loop, index, count] : llvm::zip(outer, place, threads)) {
      Size extent = b.import(extents[loop]);
      for (const Shape &point : std::exchange(points, {})) {
        for (int64_t part : llvm::seq(llvm::is_contained(tiled, loop) ? kThreadTile : 1)) {
          bool fits = part == 0 || (extent.isStatic() && (extent % kThreadTile).is(0));
          Size own = index + count * part;
          points.emplace_back(point)[loop] = fits ? own : min(own, extent - 1);
        }
      }
    }
    return points;
  }

  /// IREE emulates int64 for a Vulkan device without it, but not across the steps of a loop.
  bool carriesHalves() {
    return context.target().isVulkan() && getElementTypeOrSelf(op->getResult(0)).isInteger(64);
  }

  scf::ValueVector carry(iree::KernelBody &b, ValueRange totals) {
    if (!carriesHalves())
      return totals;
    scf::ValueVector halves;
    for (Value total : totals)
      for (int64_t shift : {0, 32})
        halves.push_back(halfOf(b, total, shift));
    return halves;
  }

  scf::ValueVector carriedTotals(iree::KernelBody &b, ValueRange carried) {
    if (!carriesHalves())
      return carried;
    scf::ValueVector totals;
    for (size_t at = 0; at < carried.size(); at += 2) {
      Value low = arith::ExtUIOp::create(b, b.getI64Type(), carried[at]);
      Value high = arith::ExtUIOp::create(b, b.getI64Type(), carried[at + 1]);
      high = arith::ShLIOp::create(b, high, arith::ConstantIntOp::create(b, 32, 64));
      totals.push_back(arith::OrIOp::create(b, high, low));
    }
    return totals;
  }

  void emitThread(iree::KernelBody &b, const Shape &threads) {
    Shape place = b.unflatten(b.item, threads), bounds = b.import(extentsOf(inner));
    SmallVector<Shape> points = tilePoints(b, place, threads);
    SmallVector<Value> totals;
    for (const Shape &point : points)
      totals.push_back(neutral ? arith::ConstantOp::create(b, neutral) : initial(b, point));

    // Lanes take turns through all the steps. A lone thread keeps the loops, and needs no division.
    auto values = [&](const Shape &sizes) {
      return llvm::map_to_vector(sizes, [&](const Size &size) { return size.materialize(b); });
    };
    scf::LoopNest loops = scf::buildLoopNest(
        b, b.getLoc(), values(neutral ? Shape{place.back()} : Shape(inner.size(), 0)),
        values(neutral ? Shape{product(bounds)} : bounds),
        values(neutral ? Shape{threads.back()} : Shape(inner.size(), 1)), carry(b, totals),
        [&](OpBuilder &, Location, ValueRange variables, ValueRange carried) {
          auto step = llvm::map_to_vector<4>(variables, [&](Value x) { return Size(b, x); });
          if (neutral)
            step = b.unflatten(step[0], bounds);
          scf::ValueVector next;
          for (auto [point, total] : llvm::zip(points, carriedTotals(b, carried))) {
            Shape at = point;
            for (auto [loop, index] : llvm::zip(inner, step))
              at[loop] = index;
            next.push_back(evaluate(b, at, total));
          }
          return carry(b, next);
        });

    for (auto [point, total] : llvm::zip(points, carriedTotals(b, loops.results))) {
      Size position = 0;
      for (int64_t loop : outer)
        position = position * b.import(extents[loop]) + point[loop];
      b.store(total, b.memory({}), position * threads.back() + (neutral ? place.back() : 0));
    }
  }

  const KernelContext &context;
  /// The loops along which a thread computes several elements.
  SmallVector<int64_t> tiled;
  Size lanes = 1;
  /// What each lane starts from, if the reduction is split.
  TypedAttr neutral;
};

} // namespace

static Value emitIfTransposing(const KernelContext &context, const LoopNest &nest) {
  Shape shape = nest.extentsOf(nest.outer);
  SmallVector<Shape> strides;
  for (const LoopNest::Source &source : nest.sources)
    if (source.view)
      strides.push_back(llvm::map_to_vector<4>(
          nest.outer, [&](int64_t loop) { return source.view->strides[loop]; }));
  auto element = [&](iree::KernelBody &b, const Shape &place) {
    Shape at(nest.extents.size(), 0);
    for (auto [loop, index] : llvm::zip(nest.outer, place))
      at[loop] = index;
    return nest.evaluate(b, at, nest.initial(b, at));
  };
  auto position = [&](iree::KernelBody &b, const Shape &at) {
    return positionOf(0, contiguousStrides(b.import(shape)), at);
  };
  return emitTransposing(context, shape, strides, nest.inputs(), nest.result, element, position);
}

Value emitThreads(const KernelContext &context, const LoopNest &nest) {
  if (Value result = nest.inner.empty() ? emitIfTransposing(context, nest) : Value())
    return result;
  return Threads(context, nest).emit(/*maySplit=*/true);
}

} // namespace kiln
