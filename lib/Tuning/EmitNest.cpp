// Decides how the result of a nest is stored, and which kernels compute it.
#include "Attention.h"
#include "Bands.h"
#include "Tiles.h"

namespace kiln {

/// The program's order of dimensions, with the one that holds the vector loop moved last.
static SmallVector<int64_t> storageOrder(const Nest &nest) {
  auto order = llvm::to_vector(llvm::seq(std::ssize(nest.resultDims)));
  auto *vectorDim = llvm::find_if(order, [&](int64_t dim) {
    return llvm::is_contained(nest.resultDims[dim], nest.vectorLoop);
  });
  if (nest.border || !llvm::all_of(llvm::make_range(vectorDim + 1, order.end()),
                                   [&](int64_t dim) { return nest.resultDims[dim].empty(); }))
    std::rotate(vectorDim, vectorDim + 1, order.end());
  return order;
}

namespace {

/// The stored result, in which the nest writes the elements of `inner` from `before` on.
struct Layout {
  Layout(const Nest &nest, ArrayRef<int64_t> order) {
    auto type = cast<RankedTensorType>(nest.result.getType());
    view = {{{}, type.clone(applyPermutation(type.getShape(), order)), {}},
            0,
            Shape(nest.extents.size(), 0)};
    tensor::PadOp pad = nest.border;
    for (int64_t dim : order) {
      inner.push_back(nest.iterations(nest.resultDims[dim]));
      before.push_back(pad ? pad.getStaticLow()[dim] : 0);
      view.buffer.shape.push_back(inner.back() + before.back() +
                                  (pad ? pad.getStaticHigh()[dim] : 0));
    }
    Shape strides = contiguousStrides(view.buffer.shape);
    view.offset = positionOf(0, strides, before);
    for (auto [dim, stride] : llvm::zip(order, strides))
      for (Size step = stride; int64_t loop : llvm::reverse(nest.resultDims[dim]))
        view.strides[loop] = std::exchange(step, step * nest.extents[loop]);
  }

  View view;
  Shape inner, before;
};

} // namespace

/// The last dimension has no border.
static Value fillBorder(const KernelContext &context, Value stored, const Layout &layout,
                        Value element) {
  const Shape &shape = layout.view.buffer.shape;
  auto emit = [&](iree::KernelBody &b, const Shape &at) {
    auto fill = [&](OpBuilder &, Location) {
      {
        OpBuilder::InsertionGuard guard(b);
        Size first = positionOf(0, contiguousStrides(b.import(shape)), at);
        Size index(b, b.enterLoop(first, first + b.import(shape.back())).getInductionVar());
        b.store(b.importNumber(element), b.memory({}), index);
      }
      scf::YieldOp::create(b);
    };
    Value isInside = liesWithin(b, at, layout.before, layout.inner, shape);
    scf::IfOp::create(b, arith::XOrIOp::create(b, isInside, arith::ConstantIntOp::create(b, 1, 1)),
                      fill);
  };
  return dispatchEach(context, "border", Shape(shape.begin(), shape.end() - 1), {},
                      {stored, layout.view.buffer.type, shape}, emit);
}

Value emitNest(const KernelContext &context, Nest nest, const CpuTarget &target,
               OpenKernels &open) {
  SmallVector<int64_t> order = storageOrder(nest);
  Layout layout(nest, order);
  nest.resultDims = applyPermutation(nest.resultDims, order);
  StoredNest own{nest, layout.view};
  OpenKernel earlier, joined;
  joined.nests = {own};
  if (nest.reduction)
    earlier = open.lookup(nest.inputs[streamedInput(nest)].buffer.value);
  Value stored;
  if (earlier.rows)
    stored = emitAttention(context, earlier, own, target);
  else if (earlier.hasOneReader)
    stored = emitBands(context, earlier.nests, own, target);
  if (stored && !earlier.rows)
    joined.nests.insert(joined.nests.begin(), earlier.nests.begin(), earlier.nests.end());
  else if (stored || (stored = emitWinograd(context, nest, layout.view, target)))
    joined.nests.clear();
  else
    stored = emitTiles(context, {nest, layout.view, target});
  if (nest.border)
    stored = fillBorder(context, stored, layout, nest.border.getConstantPaddingValue());
  joined.hasOneReader = hasOneReader(nest.result);
  open[stored] = joined;
  context.views.noteShape(stored, layout.view.buffer.shape);
  return context.views.reordered(stored, order);
}

} // namespace kiln
