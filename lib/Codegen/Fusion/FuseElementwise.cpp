#include "FuseIntoScatters.h"
#include "kiln/Passes.h"

namespace kiln {
#define GEN_PASS_DEF_FUSEELEMENTWISE
#include "kiln/Passes.h.inc"

/// The producer's result stands in the count for the consumer's.
static bool fitsOneKernel(Operation *producer, Operation *consumer) {
  SetVector<Value> used;
  for (Operation *op : {producer, consumer}) {
    used.insert_range(op->getOperands().drop_back());
    getUsedValuesDefinedAbove(op->getRegions(), used);
  }
  return llvm::count_if(used, [](Value value) { return isa<TensorType>(value.getType()); }) <=
         static_cast<int64_t>(Target::of(consumer).maxTensors());
}

/// Marks the copies that repeatForEachReader has made.
constexpr StringLiteral kRepeated = "kiln.repeated";

/// Whether it reads each element of its inputs once, unlike a contraction.
static bool readsAlike(linalg::GenericOp op) {
  auto maps = op.getIndexingMapsArray();
  return llvm::all_of(ArrayRef(maps).drop_back(), [&](AffineMap map) {
    return llvm::all_of(llvm::enumerate(op.getStaticLoopRanges()), [&](auto loop) {
      return map.isProjectedPermutation(/*allowZeroInResults=*/true) &&
             (loop.value() == 1 || map.isFunctionOfDim(loop.index()));
    });
  });
}

/// One operation on a tensor and a statistic of its channels, such as batch norm's distance from
/// the mean, is quicker to repeat than to store. Along rows, a row reduction takes all its readers.
/// Returns whether `op` is one.
static bool repeatForEachReader(linalg::GenericOp op) {
  if (!isElementwise(op) || op.getNumDpsInputs() != 2 || op->hasOneUse() ||
      !llvm::hasNItems(*op.getBody(), 2) ||
      !isa<arith::SubFOp, arith::AddFOp, arith::MulFOp>(op.getBody()->front()))
    return false;
  auto isFormula = [&](Operation *user) {
    auto reader = dyn_cast<linalg::GenericOp>(user);
    return reader && !isCopy(reader) && (isElementwise(reader) || readsAlike(reader));
  };
  auto maps = op.getIndexingMapsArray();
  SmallVector<int64_t> extents = op.getStaticLoopRanges();
  bool spansRows = llvm::any_of(llvm::seq<int64_t>(std::ssize(extents) - 1), [&](int64_t loop) {
    return extents[loop] != 1 && !maps[1].isFunctionOfDim(loop);
  });
  auto reduces = [](Operation *user) {
    return cast<linalg::GenericOp>(user).getNumReductionLoops() > 0;
  };
  bool isPerChannel = spansRows && maps[1].isFunctionOfDim(1) &&
                      op.getShape(op.getDpsInputOperand(0)) == op.getShape(op.getDpsInitOperand(0));
  if (!isPerChannel || !llvm::all_of(op->getUsers(), isFormula) ||
      llvm::none_of(op->getUsers(), reduces))
    return false;
  OpBuilder b(op);
  for (Operation *user : SetVector<Operation *>(llvm::from_range, op->getUsers())) {
    Operation *copy = b.clone(*op);
    copy->setAttr(kRepeated, b.getUnitAttr());
    user->replaceUsesOfWith(op.getResult(0), copy->getResult(0));
  }
  return true;
}

/// Fuses only where no element is computed twice. Kernels read through copies by themselves.
static bool isWorthFusing(OpOperand *operand) {
  auto consumer = cast<linalg::GenericOp>(operand->getOwner());
  Operation *producer = operand->get().getDefiningOp();
  if (!producer || !llvm::all_equal(producer->getUsers()) || !isa<linalg::LinalgOp>(producer) ||
      !fitsOneKernel(producer, consumer))
    return false;
  // Contractions and windows keep the plain form that their kernels match.
  if (consumer.getNumReductionLoops() > 0 &&
      ((consumer.getNumDpsInputs() > 1 &&
        !(producer->hasAttr(kRepeated) && readsAlike(consumer))) ||
       isCopy(producer) || !consumer.getMatchingIndexingMap(operand).isPermutation()))
    return false;
  if (isCopy(producer))
    return !isCopy(consumer) || producer->hasOneUse();
  AffineMap map = consumer.getMatchingIndexingMap(operand);
  return producer->hasOneUse() &&
         llvm::all_of(llvm::enumerate(consumer.getStaticLoopRanges()), [&](auto loop) {
           return loop.value() == 1 || map.isFunctionOfDim(loop.index());
         });
}

/// A part of a concatenation: a slice, and perhaps an elementwise op on that alone.
static std::pair<tensor::ExtractSliceOp, linalg::GenericOp> partOf(Value tensor) {
  auto op = tensor.getDefiningOp<linalg::GenericOp>();
  auto isInOrder = [](AffineMap map) { return map.isMinorIdentityWithBroadcasting(); };
  if (!isElementwise(op) || op.getNumDpsInputs() != 1 || op.hasIndexSemantics() ||
      !llvm::all_of(op.getIndexingMapsArray(), isInOrder) ||
      op.getOperand(0).getType() != tensor.getType())
    op = nullptr;
  return {(op ? op.getInputs()[0] : tensor).getDefiningOp<tensor::ExtractSliceOp>(), op};
}

/// A concatenation of two parts of one tensor, as in a rotary embedding, becomes a formula. That
/// then fuses with the elementwise op that reads it.
static void rewriteAsFormula(tensor::ConcatOp concat) {
  auto parts = llvm::map_to_vector(concat.getInputs(), partOf);
  if (parts.size() != 2 || !parts[0].first || !parts[1].first ||
      parts[0].first.getSource() != parts[1].first.getSource() || !concat->hasOneUse() ||
      !isElementwise(dyn_cast<linalg::GenericOp>(*concat->user_begin())) ||
      isCopy(*concat->user_begin()))
    return;
  ImplicitLocOpBuilder b(concat.getLoc(), concat);
  Views views(b);
  Size split = views.shape(concat.getInputs()[0])[concat.getDim()];
  Value empty = tensor::EmptyOp::create(b, mixedSizes(b, views.shape(concat)),
                                        concat.getType().getElementType());
  auto formula = [&](OpBuilder &, Location, ValueRange) {
    SmallVector<Value> at;
    for (int64_t loop : llvm::seq(concat.getRank()))
      at.push_back(linalg::IndexOp::create(b, loop));
    Value &along = at[concat.getDim()];
    auto read = [&](size_t number) {
      return [&, number](OpBuilder &, Location) {
        auto [slice, op] = parts[number];
        along = number ? (Size(b, along) - split).materialize(b) : along;
        Value element = tensor::ExtractOp::create(b, slice, at);
        scf::YieldOp::create(b, op ? copyBody(b, op, element) : element);
      };
    };
    Value isFirst =
        arith::CmpIOp::create(b, arith::CmpIPredicate::slt, along, split.materialize(b));
    linalg::YieldOp::create(b, scf::IfOp::create(b, isFirst, read(0), read(1)).getResults());
  };
  SmallVector<utils::IteratorType> kinds(concat.getRank(), utils::IteratorType::parallel);
  auto op = linalg::GenericOp::create(b, empty.getType(), ValueRange(), empty,
                                      b.getMultiDimIdentityMap(concat.getRank()), kinds, formula);
  concat.replaceAllUsesWith(b.createOrFold<tensor::CastOp>(concat.getType(), op.getResult(0)));
  concat.erase();
}

namespace {

struct FuseElementwise : impl::FuseElementwiseBase<FuseElementwise> {
  void runOnOperation() override {
    IRRewriter rewriter(&getContext());
    getOperation().walk([&](linalg::LinalgOp op) {
      rewriter.setInsertionPoint(op);
      if (!isa<linalg::FillOp, linalg::GenericOp>(op))
        (void)linalg::generalizeNamedOp(rewriter, op);
    });
    getOperation().walk(rewriteAsFormula);
    RewritePatternSet patterns(&getContext());
    linalg::populateElementwiseOpsFusionPatterns(patterns, isWorthFusing);
    FrozenRewritePatternSet fusions(std::move(patterns));
    (void)applyPatternsGreedily(getOperation(), fusions);
    bool hasRepeated = false;
    getOperation().walk([&](linalg::GenericOp op) { hasRepeated |= repeatForEachReader(op); });
    if (hasRepeated)
      (void)applyPatternsGreedily(getOperation(), fusions);
    if (Target::of(getOperation()).isCpu())
      fuseIntoScatters(getOperation());
  }
};

} // namespace
} // namespace kiln
