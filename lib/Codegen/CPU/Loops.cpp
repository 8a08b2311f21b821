// Any linalg op as scalar loops for a CPU, in an order that lets LLVM vectorise the innermost.
#include "kiln/Codegen/Common/ScalarKernels.h"

namespace kiln {

/// A reduction across rows keeps the totals of this many columns on the stack.
constexpr int64_t kColumns = 64;
/// Floats are summed in blocks of this many, so that a long sum stays accurate.
constexpr int64_t kBlock = 512;
constexpr int64_t kStrip = 16;

namespace {

class LoopCode : LoopNest {
public:
  LoopCode(const KernelContext &context, LoopNest nest)
      : LoopNest(std::move(nest)), context(context), written(extents.size(), 0) {}

  Value emit(const std::optional<View> &place) {
    if (place)
      std::tie(result, start) = std::tie(place->buffer, place->offset);
    for (auto [loop, stride] :
         llvm::zip(outer, place ? place->strides : contiguousStrides(extentsOf(outer))))
      written[loop] = stride;
    join();
    if (inner.empty())
      return emitMap();

    chooseColumns();
    Shape tiles = extentsOf(outer);
    if (columns)
      tiles[llvm::find(outer, *columns) - outer.begin()] = ceilDiv(extents[*columns], kColumns);
    return dispatchEach(
        context, "reduce", tiles, inputs(), result,
        [&](iree::KernelBody &b, const Shape &place) { reduceTile(b, pointAt(place)); },
        product(extentsOf(inner)) * (columns ? min(extents[*columns], kColumns) : 1));
  }

private:
  /// If a source is read across its rows, a strip of columns goes down them while they are cached.
  Value emitMap() {
    Shape shape = extentsOf(outer);
    std::optional<int64_t> strips = transposedDimension();
    if (strips) {
      shape.insert(shape.begin() + *strips, ceilDiv(shape.back(), kStrip));
      shape.back() = kStrip;
    }
    return dispatchEach(
        context, "map", shape, inputs(), result, [&](iree::KernelBody &b, Shape place) {
          if (strips) {
            place.back() =
                place.back() + min(place[*strips] * kStrip, extents[outer.back()] - kStrip);
            place.erase(place.begin() + *strips);
          }
          Shape at = pointAt(place);
          write(b, at, evaluate(b, at, initial(b, at)));
        });
  }

  std::optional<int64_t> transposedDimension() const {
    if (outer.empty() || extents[outer.back()].staticValue() < 4 * kStrip)
      return std::nullopt;
    // The last strip steps back, and would update some elements twice.
    if (result.value && !(extents[outer.back()] % kStrip).is(0))
      return std::nullopt;
    for (const Source &source : sources)
      for (auto [dimension, loop] : llvm::enumerate(outer))
        if (source.view && source.view->strides[outer.back()].staticValue() >= kStrip &&
            source.view->strides[loop].is(1) && !extents[loop].is(1))
          return dimension;
    return std::nullopt;
  }

  void join() {
    SmallVector<const Shape *> strides{&written};
    for (const Source &source : sources)
      if (source.view)
        strides.push_back(&source.view->strides);
    SmallVector<int64_t> pinned;
    op.getBlock()->walk(
        [&](linalg::IndexOp index) { pinned.push_back(index.getDimAttr().getInt()); });
    joinLoops(extents, outer, strides, pinned);
    inner = joinLoops(extents, inner, strides, pinned);
  }

  bool readsNeighbours(int64_t loop) const {
    bool moves = code.gathersAlong(loop);
    for (const Source &source : sources) {
      Size stride = source.view ? source.view->strides[loop] : 0;
      if (!stride.is(0) && !stride.is(1))
        return false;
      moves |= stride.is(1);
    }
    return moves && !(extents[loop].isStatic() && extents[loop].staticValue() < 8);
  }

  void chooseColumns() {
    for (int64_t loop : outer)
      if (readsNeighbours(loop) && (code.gathersAlong(loop) || !readsNeighbours(inner.back())))
        columns = loop;
  }

  Shape pointAt(const Shape &place) const {
    Shape at(extents.size(), 0);
    for (auto [loop, index] : llvm::zip(outer, place))
      at[loop] = index;
    return at;
  }

  void write(iree::KernelBody &b, const Shape &at, Value element) const {
    b.store(element, b.memory({}), positionOf(b.import(start), b.import(written), at));
  }

  void reduceTile(iree::KernelBody &b, Shape at) {
    Type element = result.type.getElementType();
    Size first = columns ? at[*columns] * kColumns : 0;
    Size count = columns ? min(b.import(extents[*columns]) - first, kColumns) : 1;
    auto eachColumn = [&](function_ref<void(const Size &slot)> step) {
      OpBuilder::InsertionGuard guard(b);
      Size slot = columns ? Size(b, b.enterLoop(0, count).getInductionVar()) : 0;
      if (columns)
        at[*columns] = first + slot;
      step(slot);
    };
    auto stepThrough = [&](const Size &begin, const Size &end, Value into) {
      OpBuilder::InsertionGuard guard(b);
      at[inner.back()] = {b, b.enterLoop(begin, end).getInductionVar()};
      eachColumn([&](const Size &slot) {
        Value next = evaluate(b, at, b.load(into, slot, element));
        if (isa_and_nonnull<arith::AddFOp>(combiner()) && !columns)
          next.getDefiningOp<arith::AddFOp>().setFastmath(arith::FastMathFlags::reassoc);
        b.store(next, into, slot);
      });
    };

    Value totals = b.scratch(columns ? kColumns : 1, element);
    eachColumn([&](const Size &slot) { b.store(initial(b, at), totals, slot); });
    {
      OpBuilder::InsertionGuard guard(b);
      for (int64_t loop : ArrayRef(inner).drop_back())
        at[loop] = {b, b.enterLoop(0, b.import(extents[loop])).getInductionVar()};
      Size length = b.import(extents[inner.back()]), steps = product(extentsOf(inner));
      if (!isa_and_nonnull<arith::AddFOp>(combiner()) ||
          (steps.isStatic() && steps.staticValue() <= 2 * kBlock)) {
        stepThrough(0, length, totals);
      } else {
        Value sums = b.scratch(columns ? kColumns : 1, element);
        Value zero = arith::ConstantOp::create(b, b.getZeroAttr(element));
        Size begin = Size(b, b.enterLoop(0, ceilDiv(length, kBlock)).getInductionVar()) * kBlock;
        eachColumn([&](const Size &slot) { b.store(zero, sums, slot); });
        stepThrough(begin, min(begin + kBlock, length), sums);
        eachColumn([&](const Size &slot) {
          Value sum = b.load(sums, slot, element);
          b.store(arith::AddFOp::create(b, b.load(totals, slot, element), sum), totals, slot);
        });
      }
    }
    for (int64_t loop : inner)
      at[loop] = 0;
    eachColumn([&](const Size &slot) { write(b, at, b.load(totals, slot, element)); });
  }

  const KernelContext &context;
  /// The result's first position, and its stride for each loop.
  Size start;
  Shape written;
  /// The parallel loop that runs innermost in a reduction, if the reduction's own does not.
  std::optional<int64_t> columns;
};

} // namespace

Value emitLoops(const KernelContext &context, LoopNest nest, const std::optional<View> &place) {
  return LoopCode(context, std::move(nest)).emit(place);
}

} // namespace kiln
