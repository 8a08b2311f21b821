#include "kiln/Tuning/ScalarKernels.h"

namespace kiln {

/// A thread computes this many elements along each of two loops of a contraction.
constexpr int64_t kTile = 4;
/// Enough to keep a large GPU busy.
constexpr int64_t kBusyThreads = 1 << 16;

namespace {

/// What an argument of the body reads: memory, with one stride for each loop, or one number.
struct Source {
  std::optional<View> view;
  Value number;
};

class Threads {
public:
  Threads(const KernelContext &context, linalg::LinalgOp op) : context(context), op(op) {}

  Value emit(bool maySplit) {
    if (!findLoops() || !findSources())
      return {};
    chooseTiles();
    Value init = op.getDpsInits()[0];
    iree::Buffer result = context.views.buffer(init);
    result.value = {};
    Operation *combiner = maySplit ? splittingCombiner() : nullptr;
    lanes = combiner ? chooseLanes() : 1;
    if (lanes.is(1))
      return dispatch(result);

    neutral = arith::getNeutralElement(combiner).value_or(TypedAttr());
    result.shape.push_back(lanes);
    result.type = result.type.clone(llvm::to_vector(llvm::concat<const int64_t>(
        result.type.getShape(), ArrayRef<int64_t>{lanes.staticValue()})));
    return combineLanes(dispatch(result), init, combiner);
  }

private:
  bool findLoops() {
    AffineMap written = op.getIndexingMapsArray().back();
    std::optional<Shape> found = context.views.loopExtents(op);
    if (!found || op->getNumResults() != 1 ||
        !written.isProjectedPermutation(/*allowZeroInResults=*/true))
      return false;
    extents = *found;
    for (int64_t loop : llvm::seq(std::ssize(extents)))
      if (!written.isFunctionOfDim(loop))
        inner.push_back(loop);
    for (AffineExpr expression : written.getResults())
      if (auto loop = dyn_cast<AffineDimExpr>(expression))
        outer.push_back(loop.getPosition());
    return true;
  }

  bool findSources() {
    for (OpOperand &operand : op->getOpOperands()) {
      Value value = operand.get();
      Source &source = sources.emplace_back();
      if (auto fill = value.getDefiningOp<linalg::FillOp>())
        source.number = fill.value();
      else if (!isa<ShapedType>(value.getType()))
        source.number = value;
      else if (!op.payloadUsesValueFromOperand(&operand) || value.getDefiningOp<tensor::EmptyOp>())
        source.number = arith::ConstantOp::create(
            context.b, context.b.getZeroAttr(getElementTypeOrSelf(value)));
      else if (!(source.view = context.views.through(value, op.getMatchingIndexingMap(&operand))))
        return false;
    }
    std::optional<ScalarCode> found = ScalarCode::of(context.views, op->getRegion(0));
    code = found.value_or(ScalarCode());
    return found.has_value();
  }

  Shape extentsOf(ArrayRef<int64_t> loops) const {
    return llvm::map_to_vector<4>(loops, [&](int64_t loop) { return extents[loop]; });
  }

  /// For each of two inputs, the longest loop along which the reduction reads the same values.
  void chooseTiles() {
    auto length = [&](int64_t loop) {
      return extents[loop].isStatic() ? extents[loop].staticValue() : 4 * kTile;
    };
    for (const Source &source : ArrayRef(sources).drop_back()) {
      std::optional<int64_t> best;
      for (int64_t loop : outer)
        if (source.view && source.view->strides[loop].is(0) && !llvm::is_contained(tiled, loop) &&
            length(loop) >= (best ? length(*best) : 4 * kTile))
          best = loop;
      if (best && !inner.empty() && tiled.size() < 2 && op.getNumDpsInputs() > 1)
        tiled.push_back(*best);
    }
  }

  /// The threads along each parallel loop.
  Shape grid() const {
    return llvm::map_to_vector<4>(outer, [&](int64_t loop) {
      return llvm::is_contained(tiled, loop) ? ceilDiv(extents[loop], kTile) : extents[loop];
    });
  }

  /// The op that joins a term to the total, if terms may be joined in any order.
  Operation *splittingCombiner() {
    Value total = op.getBlock()->getArguments().back();
    Operation *last = op.getBlock()->getTerminator()->getOperand(0).getDefiningOp();
    bool joins = !inner.empty() && total.hasOneUse() && *total.user_begin() == last &&
                 last->hasOneUse() && arith::getNeutralElement(last);
    return joins ? last : nullptr;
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

  Value combineLanes(Value partial, Value init, Operation *combiner) {
    ImplicitLocOpBuilder &b = context.b;
    int64_t rank = cast<ShapedType>(init.getType()).getRank();
    auto last = linalg::ReduceOp::create(b, partial, init, ArrayRef(rank),
                                         [&](OpBuilder &, Location, ValueRange values) {
                                           Operation *joined = b.clone(*combiner);
                                           joined->setOperands(values);
                                           linalg::YieldOp::create(b, joined->getResult(0));
                                         });
    Value result = Threads(context, last).emit(/*maySplit=*/false);
    last.erase();
    return result;
  }

  Value dispatch(const iree::Buffer &result) {
    SmallVector<iree::Buffer> inputs = code.buffers();
    for (const Source &source : sources)
      if (source.view)
        inputs.push_back(source.view->buffer);
    Shape threads = grid();
    threads.push_back(lanes);
    StringRef name = inner.empty() ? "map" : tiled.empty() ? "reduce" : "contract";
    Value value =
        context.kernels.dispatch(context.b, name, product(threads), inputs, result,
                                 [&](iree::KernelBody &b) { emitThread(b, b.import(threads)); });
    context.views.noteShape(value, result.shape);
    return value;
  }

  static Value read(iree::KernelBody &b, const Source &source, const Shape &at) {
    return source.view ? readView(b, *source.view, at) : b.importNumber(source.number);
  }

  Value evaluate(iree::KernelBody &b, const Shape &at, Value total) {
    IRMapping values;
    for (auto [argument, source] : llvm::zip(op.getBlock()->getArguments().drop_back(), sources))
      values.map(argument, read(b, source, at));
    values.map(op.getBlock()->getArguments().back(), total);
    for (Operation &nested : op.getBlock()->without_terminator()) {
      if (auto index = dyn_cast<linalg::IndexOp>(nested))
        values.map(index, at[index.getDim()].materialize(b));
      else
        code.copy(b, &nested, values);
    }
    return code.lookup(b, op.getBlock()->getTerminator()->getOperand(0), values);
  }

  /// The elements of a tile lie far apart, so that neighbouring threads read neighbouring memory.
  /// Those past the end repeat the last.
  SmallVector<Shape> tilePoints(iree::KernelBody &b, const Shape &place, const Shape &threads) {
    SmallVector<Shape> points(1, Shape(extents.size(), 0));
    for (auto [loop, index, count] : llvm::zip(outer, place, threads)) {
      Size extent = b.import(extents[loop]);
      for (const Shape &point : std::exchange(points, {})) {
        for (int64_t part : llvm::seq(llvm::is_contained(tiled, loop) ? kTile : 1)) {
          bool fits = part == 0 || (extent.isStatic() && (extent % kTile).is(0));
          Size own = index + count * part;
          points.emplace_back(point)[loop] = fits ? own : min(own, extent - 1);
        }
      }
    }
    return points;
  }

  /// IREE emulates int64 for a Vulkan device without it, but not across the steps of a loop.
  bool carriesHalves() {
    return context.kernels.device == iree::Device::Vulkan &&
           getElementTypeOrSelf(op->getResult(0)).isInteger(64);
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
    Shape place = b.unflatten(b.item(), threads), bounds = b.import(extentsOf(inner));
    SmallVector<Shape> points = tilePoints(b, place, threads);
    SmallVector<Value> totals;
    for (const Shape &point : points)
      totals.push_back(neutral ? arith::ConstantOp::create(b, neutral)
                               : read(b, sources.back(), point));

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
  linalg::LinalgOp op;
  Shape extents;
  /// The parallel loops in the result's order, the reduction's, and the tile's.
  SmallVector<int64_t> outer, inner, tiled;
  /// One for each input, and the last for the initial value.
  SmallVector<Source, 2> sources;
  ScalarCode code;
  Size lanes = 1;
  /// What each lane starts from, if the reduction is split.
  TypedAttr neutral;
};

} // namespace

Value emitThreads(const KernelContext &context, linalg::LinalgOp op) {
  return Threads(context, op).emit(/*maySplit=*/true);
}

} // namespace kiln
