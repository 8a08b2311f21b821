#include "Translator.h"
#include "kiln/Conversion/Driver.h"
#include "kiln/Passes.h"

namespace kiln {
#define GEN_PASS_DEF_TRANSLATETOSTABLEHLO
#include "kiln/Passes.h.inc"
} // namespace kiln

namespace kiln::to_stablehlo {

/// MLIR takes no unregistered op for dead, and none of the old control flow that holds one.
static void eraseUnused(func::FuncOp function) {
  for (bool changed = true; std::exchange(changed, false);) {
    function.walk<WalkOrder::PostOrder, ReverseIterator>([&](Operation *op) {
      bool isOurs = op->getName().getDialectNamespace() == kDialect && op->getNumResults() > 0;
      if (op->use_empty() &&
          (isOurs || isa<scf::IfOp, scf::WhileOp, cf::AssertOp>(op) || isOpTriviallyDead(op))) {
        op->erase();
        changed = true;
      }
    });
  }
}

static bool isExpressible(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return (tensor ? tensor.getElementType() : type).isIntOrIndexOrFloat();
}

static void enter(Translator &b, func::FuncOp function, BlockArgument argument) {
  auto type = dyn_cast<RankedTensorType>(argument.getType());
  if (!type)
    return;
  // Only our own kernels read these, and StableHLO's serialiser cannot write them all.
  for (StringRef mark : {kNibblesAttribute, kSevenBitsAttribute})
    function.removeArgAttr(argument.getArgNumber(), mark);
  Value signless = argument;
  if (function.removeArgAttr(argument.getArgNumber(), kUnsignedAttribute) &&
      type.getElementType().isInteger()) {
    // The old ops go on reading a tensor without a sign.
    Operation *cast = iree::createOp(b, "stablehlo.bitcast_convert", argument, type);
    argument.replaceAllUsesExcept(signless = cast->getResult(0), cast);
    argument.setType(type.clone(b.getIntegerType(type.getElementTypeBitWidth(), false)));
  }
  b.bind(signless, signless);
}

static void leave(Translator &b, func::FuncOp function, Operation *results) {
  for (OpOperand &operand : results->getOpOperands()) {
    Array array = b.arrayOf(operand.get());
    if (function.removeResultAttr(operand.getOperandNumber(), b.getStringAttr(kUnsignedAttribute)))
      array = b.withSign(array, /*isSigned=*/false);
    operand.set(b.natural(array));
  }
  if (b.status.value) {
    results->insertOperands(results->getNumOperands(), b.natural(b.status));
    function->setAttr("kiln.checks", b.getStrArrayAttr(b.messages));
  }
  function.setType(
      b.getFunctionType(function.front().getArgumentTypes(), results->getOperandTypes()));
}

namespace {

struct TranslateToStablehlo : impl::TranslateToStablehloBase<TranslateToStablehlo> {
  using Base::Base;

  void refuse(Location loc, const Twine &reason) {
    emitRefusal(loc) << reason;
    signalPassFailure();
  }

  bool checkTypes(func::FuncOp function) {
    auto check = [&](Value value) {
      if (isExpressible(value.getType()))
        return true;
      refuse(value.getLoc(), llvm::formatv("StableHLO has no type like {0}", value.getType()));
      return false;
    };
    auto visit = [&](Operation *op) {
      return WalkResult(success(llvm::all_of(op->getResults(), check)));
    };
    return llvm::all_of(function.getArguments(), check) && !function.walk(visit).wasInterrupted();
  }

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (function.isExternal() || function->hasAttr(kPrepareAttribute))
      return;
    if (!function.getBody().hasOneBlock())
      return refuse(function.getLoc(), "StableHLO has no branches between blocks");
    whole::prepareOps(function, checkValues);
    if (!checkTypes(function))
      return;
    legalizeScalars(function);

    SmallVector<Operation *> ops(llvm::make_pointer_range(function.front()));
    Translator b(function);
    b.setInsertionPointToStart(&function.front());
    for (BlockArgument argument : function.getArguments())
      enter(b, function, argument);
    if (checkValues)
      b.status = b.splat(b.getI32IntegerAttr(0), 0);
    for (Operation *op : ops) {
      b.setInsertionPoint(op);
      if (isa<func::ReturnOp>(op))
        leave(b, function, op);
      else
        b.translate(op);
      if (!b.refusal.empty())
        return refuse((b.refused ? b.refused : op)->getLoc(), b.refusal);
    }
    eraseUnused(function);
    function.walk([&](Operation *op) {
      if (op->getName().getDialectNamespace() != kDialect && !isa<func::FuncOp, func::ReturnOp>(op))
        refuse(op->getLoc(), "StableHLO has nothing for " + op->getName().getStringRef());
    });
  }
};

} // namespace
} // namespace kiln::to_stablehlo
