// Chooses the kernels of a contraction group on a GPU, and the order of its loops and weights.
#include "GroupCode.h"
#include "kiln/Codegen/Common/Emitters.h"
#include "kiln/Support/Scalar.h"

namespace kiln {

/// Stores the RHS, if it is a weight, with its loops in the given order. The copy stands at the
/// start of the function, from where it is hoisted. With `asNibbles`, two elements share a byte,
/// and the view's strides still count elements. Returns whether it has made a copy.
static bool packWeight(const KernelContext &context, ContractionGroup &group, const Loops &order,
                       bool asNibbles = false) {
  View &view = group.inputs[*group.rhs];
  auto varies = [&](int64_t loop) { return !view.strides[loop].is(0); };
  Loops loops = llvm::filter_to_vector(order, varies);
  Shape shape, strides;
  for (int64_t loop : loops) {
    shape.push_back(group.extents[loop]);
    strides.push_back(view.strides[loop]);
  }
  RankedTensorType type = view.buffer.type;
  if (!group.rhsIsWeight || loops.empty() || (strides.back().is(1) && !asNibbles) ||
      !type.hasStaticShape() || !product(shape).isStatic() || !view.offset.isStatic() ||
      !ShapedType::isStaticShape(staticShape(strides)))
    return false;

  auto b =
      ImplicitLocOpBuilder::atBlockBegin(context.b.getLoc(), view.buffer.value.getParentBlock());
  int64_t each = asNibbles ? 2 : 1;
  Shape stored = shape;
  stored.back() = shape.back() / each;
  AffineExpr position = b.getAffineConstantExpr(view.offset.staticValue());
  for (auto [dim, stride] : llvm::enumerate(strides))
    position = position + b.getAffineDimExpr(dim) *
                              (stride.staticValue() * (dim + 1 == loops.size() ? each : 1));
  SmallVector<AffineMap> maps;
  for (int64_t part : llvm::seq(each))
    maps.push_back(AffineMap::get(loops.size(), 0, position + part * strides.back().staticValue()));
  maps.push_back(b.getMultiDimIdentityMap(loops.size()));
  SmallVector<ReassociationIndices> all{llvm::to_vector<2>(llvm::seq(type.getRank()))};
  Value flat = b.createOrFold<tensor::CollapseShapeOp>(view.buffer.value, all);
  auto packed = type.clone(staticShape(stored));
  auto formula = [&](OpBuilder &, Location, ValueRange values) {
    Scalar low(b, values[0], b.getIntegerType(8, /*isSigned=*/false)),
        high(b, values[1], low.dtype());
    linalg::YieldOp::create(b, asNibbles ? Value((low & low.like(15)) | high * 16) : values[0]);
  };
  auto copy = linalg::GenericOp::create(
      b, packed, Values(each, flat), Value(tensor::EmptyOp::create(b, packed, ValueRange())), maps,
      SmallVector<utils::IteratorType>(loops.size(), utils::IteratorType::parallel), formula);
  view = {{copy.getResult(0), packed, stored}, 0, Shape(group.extents.size(), 0)};
  for (auto [loop, stride] : llvm::zip(loops, contiguousStrides(shape)))
    view.strides[loop] = stride;
  return true;
}

/// K runs in the order of the LHS, so that channels come last in a convolution.
static void sortReduction(ContractionGroup &group) {
  auto stride = [&](int64_t loop) {
    const Size &size = group.inputs[group.lhs()].strides[loop];
    return size.isStatic() && !size.is(0) ? size.staticValue() : INT64_MAX;
  };
  llvm::stable_sort(group.reductionLoops,
                    [&](int64_t lhs, int64_t rhs) { return stride(lhs) > stride(rhs); });
}

/// Fewer loops take fewer divisions to find an index.
static Loops joined(ContractionGroup &group, const Loops &loops) {
  SmallVector<const Shape *> strides{&group.output.strides};
  for (const View &view : group.inputs)
    strides.push_back(&view.strides);
  return joinLoops(group.extents, loops, strides);
}

/// With a thread for each run of the result, and each element of its border.
static Value emitRuns(const KernelContext &context, StringRef name, const ContractionGroup &group) {
  int64_t length = runLength(group.extents[group.vectorLoop], kChunkWords);
  Size runs = group.iterations(group.parallelLoops()) / length;
  auto emit = [&](iree::KernelBody &b) {
    GroupCode code(b, group);
    if (group.border) {
      scf::IfOp isInside = b.enterIfBelow(b.item, b.import(runs));
      b.setInsertionPointToStart(isInside.elseBlock());
      code.storeBorder(b.item - b.import(runs));
      b.setInsertionPointToStart(isInside.thenBlock());
    }
    Shape at = code.moved(code.origin(), group.parallelLoops(), b.item * length);
    code.finish(at, code.totals(at, length));
  };
  return dispatchThreads(context, name, runs + borderCount(group), group.buffers(),
                         group.output.buffer, emit)[0];
}

/// Neighbouring threads then read neighbouring weights.
static ContractionGroup packedForRuns(const KernelContext &context, ContractionGroup group) {
  if (group.rhs)
    packWeight(context, group,
               llvm::to_vector(llvm::concat<int64_t>(group.reductionLoops, group.parallelLoops())));
  return group;
}

static void packForTiles(const KernelContext &context, ContractionGroup &group, GpuSchedule &s) {
  sortReduction(group);
  const View &rhs = group.inputs[*group.rhs];
  int64_t k = group.reductionLoops.back();
  std::optional<int64_t> lowest = lowestNibble(rhs.buffer.value);
  bool asNibbles = lowest && isMultiple(group.extents[k], 2) && !rhs.strides[k].is(0);
  Loops order = llvm::to_vector(llvm::concat<int64_t>(group.parallelLoops(), group.reductionLoops));
  if (packWeight(context, group, order, asNibbles) && asNibbles)
    s.lowestNibble = lowest;
  for (Loops *loops : {&s.batchLoops, &s.rowLoops, &s.columnLoops, &group.reductionLoops})
    *loops = joined(group, *loops);
}

/// Builds the kernel for the parts of K. Returns the group that adds them up, with the epilogue.
static ContractionGroup emitParts(const KernelContext &context, ContractionGroup group,
                                  const GpuSchedule &s) {
  // The parts are one more loop, and their sums are stored without a border.
  ContractionGroup parts = group;
  Size count = 1;
  for (Loops loops = group.parallelLoops(); int64_t loop : llvm::reverse(loops))
    parts.output.strides[loop] = std::exchange(count, count * group.extents[loop]);
  Shape shape{s.parts * count};
  parts.output.buffer = {
      {}, RankedTensorType::get(staticShape(shape), group.initial.getType()), shape};
  parts.output.offset = 0;
  parts.initial = context.b.getZeroAttr(group.initial.getType());
  parts.epilogue.clear();
  parts.border = nullptr;
  parts.order.clear();
  for (ContractionGroup *each : {&parts, &group}) {
    each->extents.push_back(s.parts);
    each->output.strides.push_back(each == &parts ? count : 0);
    for (View &view : each->inputs)
      view.strides.push_back(0);
  }
  parts.output.buffer.value = emitGpuTiles(context, parts, s);

  group.reduction = {nullptr, {std::ssize(group.inputs)}};
  group.reductionLoops = {std::ssize(group.extents) - 1};
  group.inputs.push_back(parts.output);
  return group;
}

static Value emitProducts(const KernelContext &context, ContractionGroup group, GpuSchedule s) {
  packForTiles(context, group, s);
  return s.isMatrixVector ? emitMatrixVector(context, group, s)
         : s.parts.is(1)  ? emitGpuTiles(context, group, s)
                          : emitRuns(context, "add_parts", emitParts(context, group, s));
}

Values emitOnGpu(const KernelContext &context, const ContractionGroup &group) {
  if (std::optional<GpuSchedule> s = GpuSchedule::of(group, context.target()))
    return {emitProducts(context, group, *s)};
  return {emitRuns(context, group.reduction ? "reduce_runs" : "map_runs",
                   packedForRuns(context, group))};
}

Values emitOnGpu(const KernelContext &context, PrologueGroup group) {
  if (group.matmul) {
    ContractionGroup prologue = packedForRuns(context, group.producer);
    std::optional<GpuSchedule> s = GpuSchedule::of(*group.matmul, context.target(), &prologue);
    return s ? Values{emitProducts(context, *group.matmul, *s)} : Values();
  }
  std::optional<GpuSchedule> s = GpuSchedule::of(group.producer, context.target());
  if (!s)
    return {};
  packForTiles(context, group.producer, *s);
  return emitRowsOfParts(context, group, emitParts(context, group.producer, *s));
}

} // namespace kiln
