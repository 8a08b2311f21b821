// torch.prim.If and torch.prim.Loop. Their bodies are lowered before they are.
#include "kiln/Conversion/Driver.h"
#include "kiln/Conversion/TorchToLinalg/Builder.h"

namespace kiln::to_linalg {

static SmallVector<Type> builtinTypes(TypeRange types) {
  return llvm::map_to_vector(types, torch::builtinTypeOf);
}

static Value builtinValue(Builder &b, Value value) {
  if (Scalar scalar; !isa<torch::ValueTensorType>(value.getType()) && b.read(value, scalar).empty())
    return scalar;
  return torch::castAcrossDialects(b, b.getLoc(), value, torch::builtinTypeOf(value.getType()));
}

static SmallVector<Value> builtinValues(Builder &b, ValueRange values) {
  return llvm::map_to_vector(values, [&](Value value) { return builtinValue(b, value); });
}

/// Moves `from` to the end of `into`, and returns what its terminator passed on.
static SmallVector<Value> moveBody(Builder &b, Block &from, Block &into, ValueRange arguments) {
  b.setInsertionPointToEnd(&into);
  for (auto [old, fresh] : llvm::zip(from.getArguments(), arguments))
    old.replaceAllUsesWith(torch::castAcrossDialects(b, b.getLoc(), fresh, old.getType()));
  into.getOperations().splice(into.end(), from.getOperations(), from.begin(),
                              std::prev(from.end()));
  return builtinValues(b, from.getTerminator()->getOperands());
}

static Lowered replaceWith(ValueRange values) {
  Lowered lowered;
  lowered.values = values;
  return lowered;
}

static Lowered branch(Builder &b, Operation *op) {
  auto result = scf::IfOp::create(b, builtinTypes(op->getResultTypes()),
                                  builtinValue(b, op->getOperand(0)), /*addThenBlock=*/true,
                                  /*addElseBlock=*/true);
  for (auto [from, into] : llvm::zip(op->getRegions(), result->getRegions()))
    scf::YieldOp::create(b, moveBody(b, from.front(), into.front(), {}));
  // Sizes on which both branches agree stay static.
  for (auto [value, first, second] :
       llvm::zip(result.getResults(), result.thenYield()->getOpOperands(),
                 result.elseYield()->getOpOperands())) {
    if (mostStatic(first.get()).getType() != mostStatic(second.get()).getType())
      continue;
    first.set(mostStatic(first.get()));
    second.set(mostStatic(second.get()));
    value.setType(first.get().getType());
  }
  return replaceWith(result.getResults());
}

// The scf.while carries the iteration, the loop's own values, and the condition. That comes last
// because it is not passed on to the body, and IREE pairs the two regions' arguments by position.
// It is an i64 like the rest, because IREE's VM mixes up the registers of a branch that passes
// numbers of both 32 and 64 bits.
static Lowered loop(Builder &b, Operation *op) {
  auto moveConditionLast = [&](SmallVector<Value> values) {
    values[0] = arith::ExtUIOp::create(b, b.getI64Type(), values[0]);
    std::rotate(values.begin(), values.begin() + 1, values.end());
    return values;
  };
  Value limit = builtinValue(b, op->getOperand(0));
  SmallVector<Value> state = moveConditionLast(builtinValues(b, op->getOperands().drop_front()));
  state.insert(state.begin(), b.scalar(0));
  TypeRange types = ValueRange(state).getTypes();
  SmallVector<Location> locations(state.size(), b.getLoc());
  auto result = scf::WhileOp::create(b, types, state);

  Block *test = b.createBlock(&result.getBefore(), {}, types, locations);
  Value hasRoom = arith::CmpIOp::create(b, arith::CmpIPredicate::slt, test->getArgument(0), limit);
  Value goesOn =
      arith::CmpIOp::create(b, arith::CmpIPredicate::ne, test->getArguments().back(), b.scalar(0));
  scf::ConditionOp::create(b, arith::AndIOp::create(b, hasRoom, goesOn), test->getArguments());

  Block *body = b.createBlock(&result.getAfter(), {}, types, locations);
  ValueRange arguments = body->getArguments().drop_back();
  SmallVector<Value> next =
      moveConditionLast(moveBody(b, op->getRegion(0).front(), *body, arguments));
  next.insert(next.begin(), arith::AddIOp::create(b, arguments[0], b.scalar(1)));
  scf::YieldOp::create(b, next);
  return replaceWith(result.getResults().drop_front().drop_back());
}

template <Lowered (*rule)(Builder &, Operation *)>
static Lowered carryingBuiltinTypes(Builder &b, Operation *op) {
  if (llvm::is_contained(builtinTypes(op->getResultTypes()), Type()))
    return refuse("it can carry only tensors and numbers");
  return rule(b, op);
}

void addControlFlowRules(LinalgRules &rules) {
  rules.addRaw("prim.If", carryingBuiltinTypes<branch>);
  rules.addRaw("prim.Loop", carryingBuiltinTypes<loop>);
}

} // namespace kiln::to_linalg
