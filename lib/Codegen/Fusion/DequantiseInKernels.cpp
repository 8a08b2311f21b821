// Narrow weights are widened or dequantised by elementwise ops, which hoisting leaves alone. Here
// those ops move into the contraction or lookup that reads them, so the wide weights never exist.
#include "kiln/Analysis/Views.h"
#include "kiln/Passes.h"

namespace kiln {
#define GEN_PASS_DEF_DEQUANTISEINKERNELS
#include "kiln/Passes.h.inc"

/// Levels, scales and zero points. More would leave no buffers for an epilogue.
constexpr size_t kMostWeights = 4;

/// The op, if each of its elements is a function of one element of each input.
static linalg::GenericOp elementwiseProducer(Value tensor) {
  auto op = tensor.getDefiningOp<linalg::GenericOp>();
  bool isPlain = isElementwise(op) && !op.hasDynamicShape() && !op.hasIndexSemantics() &&
                 op.getBody()->getOps<tensor::ExtractOp>().empty();
  return isPlain ? op : nullptr;
}

static bool isMadeOfWeights(Value tensor) {
  Operation *op = tensor.getDefiningOp();
  if (isReshape(op) || isa_and_nonnull<tensor::ExtractSliceOp>(op))
    return isMadeOfWeights(op->getOperand(0));
  linalg::GenericOp producer = elementwiseProducer(tensor);
  return producer ? llvm::all_of(producer.getInputs(), isMadeOfWeights) : isWeight(tensor);
}

/// From the indices of the op's result to those of `input`.
static AffineMap mapFromResult(linalg::GenericOp op, OpOperand *input) {
  return op.getMatchingIndexingMap(input).compose(
      inversePermutation(op.getIndexingMapsArray().back()));
}

/// Computes one element of a tensor that is made of weights.
static Value elementAt(ImplicitLocOpBuilder &b, Value tensor, const Shape &at) {
  if (Operation *op = tensor.getDefiningOp(); isReshape(op)) {
    Size flat = positionOf(0, contiguousStrides(shapeOf(b, tensor)), at);
    Shape sizes = shapeOf(b, op->getOperand(0)), source;
    for (auto [size, stride] : llvm::zip(sizes, contiguousStrides(sizes)))
      source.push_back(max(flat, 0) / stride % size);
    return elementAt(b, op->getOperand(0), source);
  }
  auto indices = llvm::map_to_vector(at, [&](const Size &index) { return index.materialize(b); });
  linalg::GenericOp producer = elementwiseProducer(tensor);
  auto isProjected = [](AffineMap map) { return map.isProjectedPermutation(true); };
  if (!producer || !llvm::all_of(producer.getIndexingMapsArray(), isProjected))
    return tensor::ExtractOp::create(b, tensor, indices);
  SmallVector<Value> elements;
  for (OpOperand *input : producer.getDpsInputOperands()) {
    Shape own;
    for (AffineExpr index : mapFromResult(producer, input).getResults())
      own.push_back(isa<AffineDimExpr>(index) ? at[cast<AffineDimExpr>(index).getPosition()] : 0);
    elements.push_back(elementAt(b, input->get(), own));
  }
  return copyBody(b, producer, elements);
}

namespace {

/// Rebuilds a contraction with the ops that dequantise one operand inside it. Where a scale holds
/// for a group of K, the loop over K is split into groups.
class Dequantiser {
public:
  Dequantiser(linalg::GenericOp op, unsigned dequantised)
      : b(op.getLoc(), op), views(b), op(op), dequantised(dequantised),
        extents(op.getStaticLoopRanges()), kinds(op.getIteratorTypesArray()),
        original(b.getMultiDimIdentityMap(op.getNumLoops())) {}

  void run() {
    std::optional<Element> element;
    for (size_t loops = 0; !element && std::exchange(loops, extents.size()) < extents.size();) {
      weights.clear();
      element = follow(op.getInputs()[dequantised], mapOf(dequantised));
    }
    if (element && weights.size() <= kMostWeights)
      replace(*element);
  }

private:
  struct Read {
    Value tensor;
    AffineMap map;
  };
  /// Builds an element, given those of the weights.
  using Element = std::function<Value(OpBuilder &, ValueRange)>;

  AffineMap mapOf(unsigned operand) { return op.getIndexingMapsArray()[operand].compose(original); }

  /// `loop` goes on over groups of `inner` steps, which a new last loop takes.
  void split(unsigned loop, int64_t inner) {
    unsigned count = extents.size();
    AffineExpr index = b.getAffineDimExpr(loop);
    original = original.replace(index, index * inner + b.getAffineDimExpr(count), count + 1, 0);
    extents[loop] /= inner;
    extents.push_back(inner);
    kinds.push_back(utils::IteratorType::reduction);
  }

  /// The indices into `shape` of the view's elements, or null, perhaps after a loop was split.
  AffineMap indicesOf(const View &view, ArrayRef<int64_t> shape) {
    SmallVector<int64_t> steps = computeStrides(shape), strides = staticShape(view.strides);
    if (!view.offset.isStatic() || !ShapedType::isStaticShape(strides))
      return {};
    SmallVector<int64_t> highest = delinearize(view.offset.staticValue(), steps);
    SmallVector<AffineExpr> indices = getAffineConstantExprs(highest, b.getContext());
    for (auto [loop, stride] : llvm::enumerate(strides)) {
      if (stride == 0 || extents[loop] == 1)
        continue;
      size_t dim =
          llvm::find_if(steps, [&](int64_t step) { return step <= stride; }) - steps.begin();
      if (dim == steps.size() || stride % steps[dim] != 0 || ShapedType::isDynamic(extents[loop]))
        return {};
      int64_t factor = stride / steps[dim], inner = shape[dim] / factor;
      if (inner > 1 && extents[loop] > inner && extents[loop] % inner == 0 &&
          linalg::isReductionIterator(kinds[loop]))
        return split(loop, inner), AffineMap();
      indices[dim] = indices[dim] + b.getAffineDimExpr(loop) * factor;
      if ((highest[dim] += (extents[loop] - 1) * factor) >= shape[dim])
        return {};
    }
    return AffineMap::get(extents.size(), 0, indices, b.getContext());
  }

  std::optional<Element> follow(Value tensor, AffineMap map) {
    std::optional<View> view = views.through(tensor, map);
    if (!view)
      return std::nullopt;
    Value source = beforeReshapes(view->buffer.value);
    linalg::GenericOp producer = elementwiseProducer(source);
    if (!producer) {
      weights.push_back({tensor, map});
      return [place = weights.size() - 1](OpBuilder &, ValueRange read) { return read[place]; };
    }
    AffineMap indices = indicesOf(*view, cast<ShapedType>(source.getType()).getShape());
    SmallVector<Element> inputs;
    for (OpOperand *input : producer.getDpsInputOperands()) {
      auto element = indices ? follow(input->get(), mapFromResult(producer, input).compose(indices))
                             : std::nullopt;
      if (!element)
        return std::nullopt;
      inputs.push_back(*element);
    }
    return [=](OpBuilder &inside, ValueRange read) {
      return copyBody(inside, producer, llvm::map_to_vector(inputs, [&](auto &input) {
                        return input(inside, read);
                      }));
    };
  }

  /// The steps in which a weight is read, to put the levels before their scales.
  int64_t stepsOf(const Read &read) {
    View view = *views.through(read.tensor, read.map);
    int64_t steps = 1;
    for (auto [stride, extent] : llvm::zip(view.strides, extents))
      steps *= stride.is(0) ? 1 : std::max<int64_t>(extent, 1);
    return steps;
  }

  /// A dimension that a loop indexes by itself must end with that loop.
  Value trimmed(const Read &read) {
    SmallVector<OpFoldResult> sizes = tensor::getMixedSizes(b, b.getLoc(), read.tensor);
    for (auto [size, index] : llvm::zip(sizes, read.map.getResults()))
      if (auto loop = dyn_cast<AffineDimExpr>(index);
          loop && ShapedType::isStatic(extents[loop.getPosition()]))
        size = b.getIndexAttr(extents[loop.getPosition()]);
    SmallVector<OpFoldResult> zeros(sizes.size(), b.getIndexAttr(0)),
        ones(sizes.size(), b.getIndexAttr(1));
    return b.createOrFold<tensor::ExtractSliceOp>(read.tensor, zeros, sizes, ones);
  }

  void replace(const Element &element) {
    if (weights.empty())
      return;
    auto order = llvm::to_vector(llvm::seq(std::ssize(weights)));
    llvm::stable_sort(order, [&](int64_t lhs, int64_t rhs) {
      return stepsOf(weights[lhs]) > stepsOf(weights[rhs]);
    });
    SmallVector<Value> inputs{op.getInputs()[1 - dequantised]};
    SmallVector<AffineMap> maps{mapOf(1 - dequantised)};
    for (const Read &read : applyPermutation(weights, order)) {
      inputs.push_back(trimmed(read));
      maps.push_back(read.map);
    }
    // An operand that is never read gives the reduction its extents.
    SmallVector<unsigned> inner;
    findPositionsOfType(kinds, utils::IteratorType::reduction, inner);
    maps.push_back(AffineMap::getMultiDimMapWithTargets(extents.size(), inner, b.getContext()));
    SmallVector<int64_t> depths = applyPermutationMap<int64_t>(maps.back(), extents);
    if (!ShapedType::isStaticShape(depths))
      return;
    inputs.push_back(tensor::EmptyOp::create(b, depths, b.getF32Type()));
    maps.push_back(mapOf(2));

    auto fused = linalg::GenericOp::create(
        b, op.getResultTypes(), inputs, op.getOutputs(), maps, kinds,
        [&](OpBuilder &inside, Location, ValueRange values) {
          auto read = llvm::to_vector(values.slice(1, weights.size()));
          SmallVector<Value> arguments{values[0], values[0], values.back()};
          arguments[dequantised] =
              element(inside, applyPermutation(read, invertPermutationVector(order)));
          linalg::YieldOp::create(inside, b.getLoc(), copyBody(inside, op, arguments));
        });
    fused->setAttr(kDequantisesAttribute, b.getUnitAttr());
    op->replaceAllUsesWith(fused);
    op.erase();
  }

  ImplicitLocOpBuilder b;
  Views views;
  linalg::GenericOp op;
  unsigned dequantised;
  SmallVector<int64_t> extents;
  SmallVector<utils::IteratorType> kinds;
  /// The op's own loops, in terms of the split ones.
  AffineMap original;
  SmallVector<Read> weights;
};

struct DequantiseInKernels : impl::DequantiseInKernelsBase<DequantiseInKernels> {
  static bool isDequantised(Value tensor) {
    return beforeViews(tensor).getDefiningOp() && isMadeOfWeights(beforeViews(tensor));
  }

  void runOnOperation() override {
    getOperation().walk([](tensor::ExtractOp read) {
      if (!isDequantised(read.getTensor()))
        return;
      ImplicitLocOpBuilder b(read.getLoc(), read);
      Shape at = llvm::map_to_vector<4>(read.getIndices(), [&](Value x) { return Size(b, x); });
      read.replaceAllUsesWith(elementAt(b, read.getTensor(), at));
      read.erase();
    });
    getOperation().walk([](linalg::GenericOp op) {
      if (op.getNumReductionLoops() == 0 || op.getNumDpsInputs() != 2 || op.getNumResults() != 1 ||
          op.hasIndexSemantics())
        return;
      // The image of a convolution is read through a window, and so is not the RHS.
      for (unsigned operand : {1, 0})
        if (isDequantised(op.getInputs()[operand]) &&
            op.getIndexingMapsArray()[operand].isProjectedPermutation(true))
          return Dequantiser(op, operand).run();
    });
  }
};

} // namespace
} // namespace kiln
