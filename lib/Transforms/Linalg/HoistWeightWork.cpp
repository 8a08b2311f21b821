#include "kiln/Analysis/Views.h"
#include "kiln/Passes.h"

namespace kiln {
#define GEN_PASS_DEF_HOISTWEIGHTWORK
#include "kiln/Passes.h.inc"

/// The operands of `op`, and the values that its regions use from outside.
static SetVector<Value> inputsOf(Operation *op) {
  SetVector<Value> inputs(op->operand_begin(), op->operand_end());
  getUsedValuesDefinedAbove(op->getRegions(), inputs);
  return inputs;
}

static int64_t bytesOf(Value value) {
  auto type = dyn_cast<RankedTensorType>(value.getType());
  if (!type || !type.hasStaticShape() || value.getDefiningOp<tensor::EmptyOp>())
    return 0;
  return type.getNumElements() * llvm::divideCeilSigned(type.getElementTypeBitWidth(), 8);
}

/// What a conversion has made for TOSA or StableHLO alone, and @prepare's CPU could not run.
static bool awaitsTranslation(Operation *op) {
  StringRef dialect = op->getName().getDialectNamespace();
  return dialect == "tosa" ||
         ((dialect == "kiln" || isa<tensor::InsertSliceOp>(op)) && !Target::isAttached(op));
}

namespace {

class Hoister {
public:
  Hoister(func::FuncOp forward, func::FuncOp prepare, bool keepViews, bool keepHalves)
      : forward(forward), prepare(prepare), keepViews(keepViews), keepHalves(keepHalves) {}

  void run() {
    Block &body = forward.front();
    for (Operation &op : body) {
      if (canRunAhead(&op))
        known.insert(&op);
      else
        llvm::for_each(inputsOf(&op), [&](Value input) { requireAtRunTime(input); });
    }
    copyIntoPrepare();
    Builder b(forward);
    auto mark = b.getDictionaryAttr({{kWeightAttribute, b.getStringAttr("prepared")}});
    for (Value value : hoisted) {
      (void)forward.insertArgument(forward.getNumArguments(), value.getType(), mark,
                                   value.getLoc());
      value.replaceAllUsesWith(forward.getArguments().back());
    }
    for (Operation &op : llvm::make_early_inc_range(llvm::reverse(body)))
      if (known.contains(&op) && op.use_empty())
        op.erase();
    dropUnusedResults();
  }

private:
  bool isKnown(Value value) { return isWeight(value) || known.contains(value.getDefiningOp()); }

  /// The bits of an element, if `value` is of a kind that is stored no wider than it is.
  std::optional<unsigned> narrowBits(Value value) const {
    if (bytesOf(value) == 0)
      return std::nullopt;
    auto type = cast<RankedTensorType>(value.getType());
    bool isHalfMatrix = isa<FloatType>(type.getElementType()) &&
                        type.getElementTypeBitWidth() == 16 &&
                        llvm::count_if(type.getShape(), [](int64_t size) { return size > 1; }) > 1;
    if (type.getElementType().isInteger(8) || (keepHalves && isHalfMatrix))
      return type.getElementTypeBitWidth();
    return std::nullopt;
  }

  /// Notes whether storing the result of `op` would take more than its narrow sources do.
  void noteExpansion(Operation *op) {
    auto formula = dyn_cast<linalg::LinalgOp>(op);
    if (op->getNumResults() != 1 || bytesOf(op->getResult(0)) == 0 || iree::isDispatch(op))
      return;
    auto type = cast<RankedTensorType>(op->getResult(0).getType());
    for (Value input : inputsOf(op)) {
      auto earlier = expanded.find(input);
      std::optional<unsigned> bits =
          earlier != expanded.end() ? earlier->second : narrowBits(input);
      if (!bits)
        continue;
      // A sum over the weights is small, or is the correction for a zero point.
      if (formula && formula.getNumReductionLoops() > 0 &&
          (type.getElementType().isInteger() ||
           type.getNumElements() < cast<ShapedType>(input.getType()).getNumElements()))
        continue;
      // Two formulas on the same bytes, as for their two nibbles, would double them.
      if (formula && !isCopy(op) && getElementTypeOrSelf(input).isInteger(8) &&
          !llvm::all_equal(input.getUsers()))
        bits = 0;
      if (type.getElementTypeBitWidth() > *bits) {
        unsigned &fewest = expanded.try_emplace(op->getResult(0), *bits).first->second;
        fewest = std::min(fewest, *bits);
      }
    }
  }

  bool canRunAhead(Operation *op) {
    SetVector<Value> inputs = inputsOf(op);
    bool runsOnHost = iree::isDispatch(op) && Target::of(op).isCpu();
    if (!(runsOnHost || isMemoryEffectFree(op)) || awaitsTranslation(op) ||
        op->hasTrait<OpTrait::IsTerminator>() ||
        !llvm::all_of(inputs, [&](Value input) { return isKnown(input); }))
      return false;
    noteExpansion(op);
    // Small tables such as masks may be stored; otherwise memory must not grow by much.
    int64_t budget = 4 << 20;
    for (Value input : inputs)
      budget += 2 * bytesOf(input);
    return llvm::all_of(op->getResults(), [&](Value result) {
      auto type = dyn_cast<RankedTensorType>(result.getType());
      return !type || (type.hasStaticShape() && (bytesOf(result) <= budget || isFree(op)));
    });
  }

  /// Whether doing `op` at each call costs nothing, because its users absorb it.
  bool isFree(Operation *op) {
    if (op->getNumResults() == 1 && expanded.contains(op->getResult(0)))
      return true;
    if (isa<arith::ConstantOp, tensor::EmptyOp, linalg::FillOp>(op) || isReshape(op) ||
        llvm::all_of(op->getResults(), [](Value x) { return bytesOf(x) == 0; }))
      return true;
    if (isCopy(op))
      return keepViews || bytesOf(op->getResult(0)) > bytesOf(op->getOperand(0));
    return keepViews && isa<tensor::ExtractSliceOp>(op);
  }

  void requireAtRunTime(Value value) {
    Operation *producer = value.getDefiningOp();
    if (!known.contains(producer) || !visited.insert(value).second)
      return;
    if (isFree(producer))
      llvm::for_each(inputsOf(producer), [&](Value input) { requireAtRunTime(input); });
    else
      hoisted.push_back(value);
  }

  void copyIntoPrepare() {
    DenseSet<Value> needed(hoisted.begin(), hoisted.end());
    SmallVector<Operation *> slice;
    for (Operation &op : llvm::reverse(forward.front())) {
      if (llvm::any_of(op.getResults(), [&](Value result) { return needed.contains(result); })) {
        slice.push_back(&op);
        needed.insert_range(inputsOf(&op));
      }
    }
    Operation *results = prepare.front().getTerminator();
    SmallVector<Value> available(prepare.getArguments());
    llvm::append_range(available, results->getOperands());
    IRMapping values;
    values.map(forward.getArguments(), available);
    OpBuilder b(results);
    for (Operation *op : llvm::reverse(slice))
      b.clone(*op, values);
    for (Value value : hoisted)
      results->insertOperands(results->getNumOperands(), values.lookup(value));
  }

  void dropUnusedResults() {
    Operation *results = prepare.front().getTerminator();
    unsigned first = prepare.getNumArguments();
    BitVector unusedResults(results->getNumOperands()), unusedArguments(forward.getNumArguments());
    for (unsigned index : llvm::seq(results->getNumOperands()))
      unusedResults[index] = unusedArguments[first + index] =
          forward.getArgument(first + index).use_empty();
    results->eraseOperands(unusedResults);
    (void)forward.eraseArguments(unusedArguments);
    prepare.setType(FunctionType::get(prepare.getContext(), prepare.getArgumentTypes(),
                                      results->getOperandTypes()));
  }

  func::FuncOp forward, prepare;
  bool keepViews, keepHalves;
  /// What may serve work ahead of time, but is never stored; with the bits of its narrow source.
  DenseMap<Value, unsigned> expanded;
  DenseSet<Operation *> known;
  DenseSet<Value> visited;
  SmallVector<Value> hoisted;
};

struct HoistWeightWork : impl::HoistWeightWorkBase<HoistWeightWork> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    auto forward = module.lookupSymbol<func::FuncOp>("forward");
    auto prepare = module.lookupSymbol<func::FuncOp>("prepare");
    if (!forward || !forward.getBody().hasOneBlock() ||
        (prepare &&
         (!prepare.getBody().hasOneBlock() ||
          prepare.getNumArguments() + prepare.getNumResults() != forward.getNumArguments()))) {
      module.emitError(
          "expected a @forward of one block, and no @prepare but one that this pass made");
      return signalPassFailure();
    }
    if (!prepare) {
      OpBuilder b(forward);
      prepare = func::FuncOp::create(b, forward.getLoc(), "prepare",
                                     b.getFunctionType(forward.getArgumentTypes(), {}));
      prepare->setAttr(kPrepareAttribute, b.getUnitAttr());
      b.setInsertionPointToEnd(prepare.addEntryBlock());
      func::ReturnOp::create(b, forward.getLoc());
    }

    Hoister(forward, prepare, keepViews, keepHalves).run();
    if (prepare.getNumResults() == 0)
      prepare.erase();
  }
};

} // namespace
} // namespace kiln
