#include "kiln/Analysis/Ops.h"

namespace kiln {

bool isElementwise(linalg::GenericOp op) {
  return op && op.getNumResults() == 1 && op.getNumReductionLoops() == 0 &&
         op.getIndexingMapsArray().back().isPermutation() &&
         !op.payloadUsesValueFromOperand(op.getDpsInitOperand(0));
}

static bool isStorable(Type element) {
  return element.isF32() || element.isF16() || element.isBF16() ||
         (isa<IntegerType>(element) && !element.isInteger(1));
}

bool isVectorizable(linalg::GenericOp op) {
  if (op.getNumResults() != 1 || !isStorable(getElementTypeOrSelf(op.getResult(0))))
    return false;
  auto isAvailable = [&](Value operand) {
    Type type = operand.getType();
    return (isStorable(type) || type.isInteger(1)) &&
           (operand.getParentBlock() == op.getBody() || matchPattern(operand, m_Constant()));
  };
  return llvm::all_of(op.getInputs().getTypes(), llvm::IsaPred<RankedTensorType>) &&
         llvm::all_of(*op.getBody(), [&](Operation &inner) {
           return (inner.hasTrait<OpTrait::Vectorizable>() || isa<linalg::YieldOp>(inner)) &&
                  llvm::all_of(inner.getOperands(), isAvailable);
         });
}

bool isCopy(Operation *op) {
  auto copy = dyn_cast_if_present<linalg::LinalgOp>(op);
  return copy && copy.getNumDpsInputs() == 1 && copy.getNumDpsInits() == 1 &&
         isa<RankedTensorType>(op->getOperand(0).getType()) && copy.getNumReductionLoops() == 0 &&
         copy.getIndexingMapsArray().back().isPermutation() &&
         copy.getBlock()->getTerminator()->getOperand(0) == copy.getBlock()->getArgument(0);
}

bool isReshape(Operation *op) {
  return isa_and_nonnull<tensor::CastOp, tensor::ExpandShapeOp, tensor::CollapseShapeOp>(op);
}

bool isView(Operation *op) {
  return isCopy(op) || isReshape(op) || isa_and_nonnull<tensor::ExtractSliceOp>(op);
}

bool isBorder(tensor::PadOp op) {
  Value element = op.getConstantPaddingValue();
  auto isGrowth = [](int64_t amount) { return amount >= 0; };
  return element && matchPattern(element, m_Constant()) &&
         llvm::all_of(op.getStaticLow(), isGrowth) && llvm::all_of(op.getStaticHigh(), isGrowth);
}

Value beforeReshapes(Value tensor) {
  Operation *op = tensor.getDefiningOp();
  return isReshape(op) ? beforeReshapes(op->getOperand(0)) : tensor;
}

Value beforeViews(Value tensor) {
  Operation *op = tensor.getDefiningOp();
  return isView(op) ? beforeViews(op->getOperand(0)) : tensor;
}

SetVector<Operation *> readersOf(Value value) {
  SetVector<Operation *> readers;
  for (OpOperand &use : value.getUses()) {
    Operation *user = use.getOwner(), *outer = value.getParentBlock()->findAncestorOpInBlock(*user);
    if (user == outer && use.getOperandNumber() == 0 && isView(user))
      readers.insert_range(readersOf(user->getResult(0)));
    else
      readers.insert(outer ? outer : user);
  }
  return readers;
}

Value copyBody(OpBuilder &b, linalg::GenericOp op, ValueRange arguments) {
  IRMapping values;
  values.map(op.getBody()->getArguments(), arguments);
  for (Operation &inner : op.getBody()->without_terminator())
    b.clone(inner, values);
  return values.lookupOrDefault(op.getBody()->getTerminator()->getOperand(0));
}

TypedAttr constantStart(linalg::GenericOp op) {
  TypedAttr start;
  auto fill = op.getOutputs()[0].getDefiningOp<linalg::FillOp>();
  return fill && matchPattern(fill.value(), m_Constant(&start)) ? start : nullptr;
}

Operation *combinerOf(Block &body) {
  Value total = body.getArguments().back();
  Operation *last = body.getTerminator()->getOperand(0).getDefiningOp();
  return total.hasOneUse() && *total.user_begin() == last && last->hasOneUse() ? last : nullptr;
}

std::optional<std::array<Operation *, 2>> widenedFactors(Block &body) {
  Operation *sum = body.getNumArguments() == 3 ? combinerOf(body) : nullptr;
  Operation *term = isa_and_nonnull<arith::AddIOp, arith::AddFOp>(sum)
                        ? sum->getOperand(1).getDefiningOp()
                        : nullptr;
  if (!isa_and_nonnull<arith::MulIOp, arith::MulFOp>(term))
    return std::nullopt;
  std::array<Operation *, 2> factors{};
  for (unsigned index : {0, 1}) {
    factors[index] = term->getOperand(index).getDefiningOp();
    if (!isa_and_nonnull<arith::ExtSIOp, arith::ExtUIOp, arith::ExtFOp>(factors[index]) ||
        factors[index]->getOperand(0) != body.getArgument(index))
      return std::nullopt;
  }
  return factors;
}

bool sumsByteProducts(Block &body, bool mayBeUnsigned) {
  auto factors = widenedFactors(body);
  return factors && body.getArgument(2).getType().isInteger(32) &&
         (mayBeUnsigned || llvm::all_of(*factors, llvm::IsaPred<arith::ExtSIOp>)) &&
         (body.getArgument(0).getType().isInteger(8) || body.getArgument(1).getType().isInteger(8));
}

/// The argument of which `value` is the only use, if that is an integer of `bits` made a float.
static std::optional<int64_t> convertedArgument(Value value, unsigned bits) {
  auto conversion = value.getDefiningOp<arith::SIToFPOp>();
  auto argument = conversion ? dyn_cast<BlockArgument>(conversion.getIn()) : nullptr;
  if (!argument || !argument.getType().isInteger(bits) || !argument.hasOneUse() ||
      !value.hasOneUse())
    return std::nullopt;
  return argument.getArgNumber();
}

std::optional<ScaledProducts> ScaledProducts::of(Block &body) {
  auto sum = dyn_cast_if_present<arith::AddFOp>(combinerOf(body));
  auto term = sum ? sum.getRhs().getDefiningOp<arith::MulFOp>() : nullptr;
  auto weight = term ? term.getRhs().getDefiningOp<arith::MulFOp>() : nullptr;
  if (!weight || !weight.getType().isF32() ||
      (term.getLhs() != body.getArgument(0) && convertedArgument(term.getLhs(), 16) != 0))
    return std::nullopt;
  auto shifted = weight.getLhs().getDefiningOp<arith::SubFOp>();
  ScaledProducts found{weight.getRhs(),
                       shifted ? convertedArgument(shifted.getRhs(), 8) : std::nullopt};
  bool isLevel = convertedArgument(shifted ? shifted.getLhs() : weight.getLhs(), 8) == 1;
  return isLevel && weight.getLhs().hasOneUse() && (!shifted || found.zero) ? std::optional(found)
                                                                            : std::nullopt;
}

} // namespace kiln
