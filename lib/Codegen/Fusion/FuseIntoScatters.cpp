// Lets a scatter compute its updates, such as rows that it gathers, where it needs them.
#include "FuseIntoScatters.h"

namespace kiln {

/// The same element in the source of `reshape`, if that only adds or drops dimensions of size 1.
static std::optional<SmallVector<Value>> throughReshape(ImplicitLocOpBuilder &b, Operation *reshape,
                                                        ValueRange indices) {
  auto shapeOf = [](Value x) { return cast<ShapedType>(x.getType()).getShape(); };
  auto longOnes = [&](Value x) {
    return llvm::filter_to_vector(shapeOf(x), [](int64_t size) { return size != 1; });
  };
  // With two unknown sizes, the elements might be divided among them in another way.
  SmallVector<int64_t> sizes = longOnes(reshape->getResult(0));
  if (sizes != longOnes(reshape->getOperand(0)) || llvm::count_if(sizes, ShapedType::isDynamic) > 1)
    return std::nullopt;
  SmallVector<Value> kept, all;
  for (auto [size, index] : llvm::zip(shapeOf(reshape->getResult(0)), indices))
    if (size != 1)
      kept.push_back(index);
  for (const Value *next = kept.begin(); int64_t size : shapeOf(reshape->getOperand(0)))
    all.push_back(size == 1 ? Size(0).materialize(b) : *next++);
  return all;
}

/// Replaces `read` with the code for that one element, and so on for what that code reads in step.
static void computeInPlace(tensor::ExtractOp read, int64_t &spareTensors) {
  ImplicitLocOpBuilder b(read.getLoc(), read);
  Operation *producer = read.getTensor().getDefiningOp();
  if (!producer || !producer->hasOneUse())
    return;
  if (isReshape(producer)) {
    if (auto indices = throughReshape(b, producer, read.getIndices())) {
      indices->insert(indices->begin(), producer->getOperand(0));
      read->setOperands(*indices);
      producer->erase();
      computeInPlace(read, spareTensors);
    }
    return;
  }
  auto op = dyn_cast<linalg::GenericOp>(producer);
  auto isPlain = [](AffineMap map) {
    return map.isProjectedPermutation(/*allowZeroInResults=*/true);
  };
  if (!isElementwise(op) || !op.getIndexingMapsArray().back().isIdentity() ||
      !llvm::all_of(op.getIndexingMapsArray(), isPlain) ||
      !llvm::all_of(op.getInputs().getTypes(), llvm::IsaPred<RankedTensorType>) ||
      llvm::any_of(*op.getBody(), [](Operation &inner) { return inner.getNumRegions() > 0; }))
    return;
  spareTensors -=
      op.getNumDpsInputs() + llvm::count_if(*op.getBody(), llvm::IsaPred<tensor::ExtractOp>);
  if (spareTensors < 0)
    return;

  IRMapping values;
  SmallVector<tensor::ExtractOp> inStep;
  for (OpOperand *input : op.getDpsInputOperands()) {
    AffineMap map = op.getMatchingIndexingMap(input);
    auto indices = llvm::map_to_vector(map.getResults(), [&](AffineExpr index) -> Value {
      auto loop = dyn_cast<AffineDimExpr>(index);
      return loop ? read.getIndices()[loop.getPosition()] : Size(0).materialize(b);
    });
    auto element = tensor::ExtractOp::create(b, input->get(), indices);
    values.map(op.getMatchingBlockArgument(input), element);
    if (map.isPermutation())
      inStep.push_back(element);
  }
  for (Operation &inner : op.getBody()->without_terminator()) {
    if (auto index = dyn_cast<linalg::IndexOp>(inner))
      values.map(index, read.getIndices()[index.getDim()]);
    else
      b.clone(inner, values);
  }
  read.replaceAllUsesWith(values.lookupOrDefault(op.getBody()->getTerminator()->getOperand(0)));
  read.erase();
  op.erase();
  for (tensor::ExtractOp element : inStep)
    computeInPlace(element, spareTensors);
}

void fuseIntoScatters(func::FuncOp function) {
  SmallVector<tensor::ExtractOp> updates;
  function.walk([&](tensor::InsertOp write) {
    // There, the target may be overwritten while the updates still read it.
    if (write->getParentOfType<scf::WhileOp>())
      return;
    SmallVector<Value> steps;
    for (auto loop = dyn_cast<scf::ForOp>(write->getParentOp()); loop;
         loop = llvm::hasNItems(*loop->getBlock(), 2) ? dyn_cast<scf::ForOp>(loop->getParentOp())
                                                      : nullptr)
      steps.push_back(loop.getInductionVar());
    for (auto read : write->getBlock()->getOps<tensor::ExtractOp>())
      if (!steps.empty() && llvm::all_of(steps, [&](Value step) {
            return llvm::is_contained(read.getIndices(), step);
          }))
        updates.push_back(read);
  });
  for (tensor::ExtractOp read : updates) {
    int64_t spareTensors = static_cast<int64_t>(Target::of(function).maxTensors()) / 4;
    computeInPlace(read, spareTensors);
  }
}

} // namespace kiln
