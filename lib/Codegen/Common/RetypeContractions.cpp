// Gives the operands of contractions the element type that a device multiplies best.
#include "kiln/Codegen/CPU/Microkernels.h"
#include "kiln/Passes.h"

namespace kiln {
#define GEN_PASS_DEF_MULTIPLYLEVELS
#define GEN_PASS_DEF_NARROWCONTRACTIONS
#define GEN_PASS_DEF_WIDENBYTES
#include "kiln/Passes.h.inc"

/// The padding of `pad` as a constant of type `element`, if it is sure to be exact.
static TypedAttr paddingAs(tensor::PadOp pad, Type element, bool isSigned = true) {
  Value padding = pad.getConstantPaddingValue();
  if (APInt number; padding && element.isInteger() && matchPattern(padding, m_ConstantInt(&number)))
    return IntegerAttr::get(element, isSigned
                                         ? number.sextOrTrunc(element.getIntOrFloatBitWidth())
                                         : number.zextOrTrunc(element.getIntOrFloatBitWidth()));
  return padding && matchPattern(padding, m_PosZeroFloat()) ? FloatAttr::get(element, 0) : nullptr;
}

static bool isViewOrPad(Operation *op) {
  if (auto pad = dyn_cast_if_present<tensor::PadOp>(op))
    return paddingAs(pad, pad.getType().getElementType()) != nullptr;
  return isView(op);
}

static Value beforeViewsAndPads(Value tensor) {
  while (isViewOrPad(tensor.getDefiningOp()))
    tensor = tensor.getDefiningOp()->getOperand(0);
  return tensor;
}

/// An elementwise op of one input, with a result of the shape of `like`.
static Value mapped(ImplicitLocOpBuilder &b, Value source, Value like, ArrayRef<AffineMap> maps,
                    Type element, function_ref<Value(Value)> change) {
  Type type = cast<RankedTensorType>(like.getType()).clone(element);
  Value empty = b.createOrFold<tensor::CastOp>(
      type, tensor::EmptyOp::create(b, tensor::getMixedSizes(b, b.getLoc(), like), element));
  SmallVector<utils::IteratorType> kinds(maps[0].getNumDims(), utils::IteratorType::parallel);
  return linalg::GenericOp::create(b, type, source, empty, maps, kinds,
                                   [&](OpBuilder &, Location, ValueRange values) {
                                     linalg::YieldOp::create(b, change(values[0]));
                                   })
      .getResult(0);
}

/// Builds the views that lead to `tensor` again, from `start` and with its element type.
static Value viewedFrom(ImplicitLocOpBuilder &b, Value start, Value tensor, bool isSigned = true) {
  Operation *op = tensor.getDefiningOp();
  if (!isViewOrPad(op))
    return start;
  Value source = viewedFrom(b, start, op->getOperand(0), isSigned);
  Type element = getElementTypeOrSelf(start);
  Type type = cast<RankedTensorType>(tensor.getType()).clone(element);
  if (auto pad = dyn_cast<tensor::PadOp>(op))
    return tensor::PadOp::create(
        b, type, source, pad.getMixedLowPad(), pad.getMixedHighPad(),
        arith::ConstantOp::create(b, paddingAs(pad, element, isSigned)).getResult());
  if (auto copy = dyn_cast<linalg::LinalgOp>(op))
    return mapped(b, source, copy.getDpsInits()[0], copy.getIndexingMapsArray(), element,
                  [](Value x) { return x; });
  Operation *view = b.clone(*op);
  view->setOperand(0, source);
  view->getResult(0).setType(type);
  return view->getResult(0);
}

static bool isContraction(linalg::LinalgOp op) {
  return op.getNumDpsInputs() == 2 && op.getNumReductionLoops() > 0;
}

// Rules compute 16-bit floats in float32. The product of two such numbers is exact in float32, so a
// contraction that widens its operands itself gives the same result.

/// The op that widened `tensor` from 16 bits, with only views after it, or null.
static linalg::GenericOp wideningOf(Value tensor) {
  auto generic = beforeViewsAndPads(tensor).getDefiningOp<linalg::GenericOp>();
  if (!generic || generic.getNumDpsInputs() != 1 || generic.getNumResults() != 1 ||
      !llvm::all_of(generic.getIndexingMapsArray(), std::mem_fn(&AffineMap::isIdentity)))
    return {};
  Value element = generic.getBody()->getArgument(0);
  auto widening = generic.getBody()->back().getOperand(0).getDefiningOp<arith::ExtFOp>();
  return widening && widening.getIn() == element && element.getType().getIntOrFloatBitWidth() == 16
             ? generic
             : nullptr;
}

/// Makes `op` widen one of its inputs itself.
static void widenWithin(linalg::LinalgOp op, unsigned index, linalg::GenericOp widening) {
  ImplicitLocOpBuilder b(op.getLoc(), op);
  op->setOperand(index, viewedFrom(b, widening.getOperand(0), op->getOperand(index)));
  BlockArgument argument = op.getBlock()->getArgument(index);
  b.setInsertionPointToStart(op.getBlock());
  auto wide = arith::ExtFOp::create(b, argument.getType(), argument);
  argument.replaceAllUsesExcept(wide, wide);
  argument.setType(getElementTypeOrSelf(widening.getOperand(0)));
}

/// Whether a CPU has an instruction for the factors. That takes neighbouring pairs along K.
static bool multipliesHalves(linalg::LinalgOp op, ArrayRef<linalg::GenericOp> widenings) {
  auto readsWeight = [&](int64_t index) {
    return isWeight(beforeViews(widenings[index]->getOperand(0)));
  };
  if (!multipliesAsStored(Target::of(op), Element::BF16, Element::BF16) ||
      !getElementTypeOrSelf(widenings[0]->getOperand(0)).isBF16() || readsWeight(0))
    return false;
  AffineMap map = op.getIndexingMapsArray()[0];
  SmallVector<int64_t> extents = op.getStaticLoopRanges();
  auto isK = [&](AffineExpr index) {
    auto loop = dyn_cast<AffineDimExpr>(index);
    return loop && extents[loop.getPosition()] > 1 &&
           linalg::isReductionIterator(op.getIteratorTypesArray()[loop.getPosition()]);
  };
  // An image gets its channels last. A depthwise convolution only gains from reading less.
  if (!map.isProjectedPermutation(/*allowZeroInResults=*/true))
    return readsWeight(1);
  return llvm::any_of(map.getResults(), isK) &&
         (readsWeight(1) || (isK(map.getResults().back()) &&
                             !isCopy(beforeReshapes(op->getOperand(0)).getDefiningOp())));
}

static void narrowContraction(linalg::LinalgOp op) {
  if (!isContraction(op))
    return;
  std::array widenings{wideningOf(op->getOperand(0)), wideningOf(op->getOperand(1))};
  auto narrowType = [](linalg::GenericOp x) { return getElementTypeOrSelf(x.getOperand(0)); };
  if (widenings[0] && widenings[1] && narrowType(widenings[0]) == narrowType(widenings[1]) &&
      (!Target::of(op).isCpu() || multipliesHalves(op, widenings)))
    for (unsigned index : {1, 0})
      widenWithin(op, index, widenings[index]);
}

/// The kernel that computes a tensor can also widen it, and pad it last.
static void widenBeforePadding(linalg::GenericOp op) {
  if (op.getNumResults() != 1 || wideningOf(op.getResult(0)) != op)
    return;
  auto pad = op.getOperand(0).getDefiningOp<tensor::PadOp>();
  if (!isViewOrPad(pad) || isViewOrPad(pad.getSource().getDefiningOp()))
    return;
  ImplicitLocOpBuilder b(op.getLoc(), op);
  Type wide = getElementTypeOrSelf(op.getResult(0));
  Value source = pad.getSource();
  AffineMap same = b.getMultiDimIdentityMap(cast<ShapedType>(source.getType()).getRank());
  Value widened = mapped(b, source, source, {same, same}, wide,
                         [&](Value x) { return arith::ExtFOp::create(b, wide, x); });
  op.getResult(0).replaceAllUsesWith(
      b.createOrFold<tensor::CastOp>(op.getResult(0).getType(), viewedFrom(b, widened, pad)));
}

/// A norm reads its input several times, so no fusion would save the kernel that widens it.
static void narrowReductions(func::FuncOp function) {
  DenseSet<Operation *> reduced;
  function.walk([&](linalg::GenericOp op) {
    if (op.getNumDpsInputs() == 1 && op.getNumReductionLoops() > 0)
      reduced.insert(wideningOf(op.getOperand(0)));
  });
  function.walk([&](linalg::GenericOp op) {
    for (unsigned index : llvm::seq<unsigned>(isView(op) ? 0 : op.getNumDpsInputs()))
      if (auto widening = wideningOf(op.getOperand(index)); widening && reduced.contains(widening))
        widenWithin(op, index, widening);
  });
}

/// Whether a float in the body of an op is an int8.
static bool isByte(Value number) {
  if (auto argument = dyn_cast<BlockArgument>(number)) {
    auto op = dyn_cast<linalg::GenericOp>(argument.getOwner()->getParentOp());
    auto producer =
        op ? beforeViews(op.getOperand(argument.getArgNumber())).getDefiningOp<linalg::GenericOp>()
           : nullptr;
    return isElementwise(producer) && isByte(producer.getBody()->back().getOperand(0));
  }
  auto conversion = number.getDefiningOp<arith::SIToFPOp>();
  return conversion && conversion.getIn().getType().isInteger(8);
}

/// The same, or the difference of two.
static bool isLevel(Value number) {
  auto difference = number.getDefiningOp<arith::SubFOp>();
  return difference ? llvm::all_of(difference->getOperands(), isByte) : isByte(number);
}

/// The same op, which stores int16.
static Value asInt16(ImplicitLocOpBuilder &b, linalg::GenericOp op) {
  b.setInsertionPoint(op);
  Value init = op.getOutputs()[0];
  auto type = cast<RankedTensorType>(init.getType()).clone(b.getI16Type());
  Value empty = b.createOrFold<tensor::CastOp>(
      type, tensor::EmptyOp::create(b, tensor::getMixedSizes(b, b.getLoc(), init), b.getI16Type()));
  auto copy = cast<linalg::GenericOp>(b.clone(*op));
  copy.getOutputsMutable().assign(empty);
  copy.getResult(0).setType(type);
  copy.getBody()->getArguments().back().setType(b.getI16Type());
  OpOperand &stored = copy.getBody()->getTerminator()->getOpOperand(0);
  b.setInsertionPoint(stored.getOwner());
  stored.set(arith::FPToSIOp::create(b, b.getI16Type(), stored.get()));
  return copy.getResult(0);
}

namespace {

struct MultiplyLevels : impl::MultiplyLevelsBase<MultiplyLevels> {
  void runOnOperation() override {
    DenseMap<Operation *, Value> narrowed;
    getOperation().walk([&](linalg::GenericOp op) {
      if (!op->hasAttr(kDequantisesAttribute) || !ScaledProducts::of(*op.getBody()))
        return;
      auto producer = beforeViews(op.getOperand(0)).getDefiningOp<linalg::GenericOp>();
      if (!isElementwise(producer) || !getElementTypeOrSelf(producer.getResult(0)).isF32() ||
          !isLevel(producer.getBody()->back().getOperand(0)))
        return;
      ImplicitLocOpBuilder b(op.getLoc(), op);
      Value &levels = narrowed[producer];
      levels = levels ? levels : asInt16(b, producer);
      b.setInsertionPoint(op);
      op.setOperand(0, viewedFrom(b, levels, op.getOperand(0)));
      BlockArgument argument = op.getBody()->getArgument(0);
      b.setInsertionPointToStart(op.getBody());
      auto conversion = arith::SIToFPOp::create(b, argument.getType(), argument);
      argument.replaceAllUsesExcept(conversion, conversion);
      argument.setType(b.getI16Type());
    });
  }
};

struct NarrowContractions : impl::NarrowContractionsBase<NarrowContractions> {
  void runOnOperation() override {
    getOperation().walk(narrowContraction);
    narrowReductions(getOperation());
    if (Target::of(getOperation()).isCpu())
      getOperation().walk(widenBeforePadding);
  }
};

struct WidenBytes : impl::WidenBytesBase<WidenBytes> {
  template <typename Op>
  static Value converted(ImplicitLocOpBuilder &b, Value tensor, Type element) {
    AffineMap same = b.getMultiDimIdentityMap(cast<ShapedType>(tensor.getType()).getRank());
    return mapped(b, tensor, tensor, {same, same}, element,
                  [&](Value x) { return Op::create(b, element, x); });
  }

  void widen(linalg::LinalgOp op) {
    auto isBytes = [](Value x) {
      return isa<TensorType>(x.getType()) && getElementTypeOrSelf(x).isInteger(8);
    };
    if (!isContraction(op) || !llvm::all_of(op.getDpsInputs(), isBytes) ||
        !sumsByteProducts(*op.getBlock(), /*mayBeUnsigned=*/true))
      return;
    std::array<Operation *, 2> factors = *widenedFactors(*op.getBlock());
    unsigned index = isWeight(beforeViewsAndPads(op->getOperand(0)));
    Value bytes = beforeViewsAndPads(op->getOperand(index));
    Element lhs = elementOf(factors[index], {});
    if (isWeight(bytes) || !factors[index]->getOperand(0).hasOneUse() ||
        multipliesAsStored(Target::of(op), lhs,
                           elementOf(factors[1 - index], beforeViews(op->getOperand(1 - index)))))
      return;
    ImplicitLocOpBuilder b(op.getLoc(), op);
    bool isSigned = lhs != Element::U8;
    Value &wide = widened[{bytes, isSigned}];
    if (!wide) {
      b.setInsertionPointAfterValue(bytes);
      wide = isSigned ? converted<arith::ExtSIOp>(b, bytes, b.getI16Type())
                      : converted<arith::ExtUIOp>(b, bytes, b.getI16Type());
    }
    b.setInsertionPoint(op);
    op->setOperand(index, viewedFrom(b, wide, op->getOperand(index), isSigned));
    BlockArgument argument = op.getBlock()->getArgument(index);
    argument.setType(b.getI16Type());
    b.setInsertionPoint(factors[index]);
    factors[index]->replaceAllUsesWith(arith::ExtSIOp::create(b, b.getI32Type(), argument));
    factors[index]->erase();
  }

  void runOnOperation() override {
    widened.clear();
    getOperation().walk([&](linalg::LinalgOp op) { widen(op); });
    // If the others read the wide tensor too, the kernel that computes it stores nothing else.
    for (auto [key, wide] : widened) {
      Value bytes = key.first;
      for (OpOperand &use : llvm::make_early_inc_range(bytes.getUses())) {
        Operation *user = use.getOwner();
        if (user == wide.getDefiningOp() || widened.contains({bytes, !key.second}) ||
            !isa<linalg::GenericOp>(user) || !bytes.getDefiningOp())
          continue;
        ImplicitLocOpBuilder b(user->getLoc(), user);
        use.set(converted<arith::TruncIOp>(b, wide, b.getI8Type()));
      }
    }
  }

  /// By the bytes, and whether they have a sign.
  llvm::MapVector<std::pair<Value, int>, Value> widened;
};

} // namespace
} // namespace kiln
