#include "kiln/Codegen/CPU/Vectors.h"

namespace kiln {

Memory VectorCode::import(const View &view) {
  return {view.buffer.type ? b.memory(view.buffer.value) : Value(), b.import(view.offset),
          b.import(view.strides)};
}

Value VectorCode::splat(TypedAttr element) {
  return arith::ConstantOp::create(
      b, DenseElementsAttr::get(vectorOf(element.getType()), Attribute(element)));
}

Value VectorCode::mask(const Size &count) {
  return vector::CreateMaskOp::create(b, vectorOf(b.getI1Type()), count.materialize(b));
}

Value VectorCode::load(Value memref, const Size &position, const Size &step, Value mask) {
  VectorType type = vectorOf(getElementTypeOrSelf(memref));
  Value index = position.materialize(b);
  if (step.is(0))
    return vector::BroadcastOp::create(b, type, memref::LoadOp::create(b, memref, index));
  if (!mask)
    return vector::LoadOp::create(b, type, memref, index);
  return vector::MaskedLoadOp::create(b, type, memref, index, mask,
                                      arith::ConstantOp::create(b, b.getZeroAttr(type)));
}

Value VectorCode::gather(Value memref, const Size &position, const Size &step, Value mask) {
  if (step.is(0) || step.is(1))
    return load(memref, position, step, mask);
  Values elements;
  for (int64_t lane : llvm::seq(lanes)) {
    Value index = (position + step * lane).materialize(b);
    if (mask)
      index = arith::SelectOp::create(b, vector::ExtractOp::create(b, mask, lane), index,
                                      position.materialize(b));
    elements.push_back(memref::LoadOp::create(b, memref, index));
  }
  return vector::FromElementsOp::create(b, vectorOf(elements[0].getType()), elements);
}

void VectorCode::store(Value vector, Value memref, const Size &position, Value mask) {
  if (mask)
    vector::MaskedStoreOp::create(b, memref, position.materialize(b), mask, vector);
  else
    vector::StoreOp::create(b, vector, memref, position.materialize(b));
}

Value VectorCode::acrossLanes(Value vector, function_ref<Value(Value, Value)> combine) {
  for (int64_t span = lanes / 2; span > 0; span /= 2) {
    auto partners =
        llvm::map_to_vector(llvm::seq(lanes), [&](int64_t lane) { return lane ^ span; });
    vector = combine(vector, vector::ShuffleOp::create(b, vector, vector, partners));
  }
  return vector;
}

Values VectorCode::transposed(Values rows) {
  // Each round swaps the blocks beside the diagonal, in squares of twice their size.
  for (int64_t span = lanes / 2; span > 0; span /= 2)
    for (int64_t row : llvm::seq(lanes))
      if (!(row & span))
        std::tie(rows[row], rows[row + span]) = swapBlocks(rows[row], rows[row + span], span);
  return rows;
}

Value VectorCode::sumsOf(Values rows) {
  for (int64_t span = lanes / 2; span > 0; span /= 2) {
    for (int64_t row : llvm::seq(span)) {
      auto [low, high] = swapBlocks(rows[row], rows[row + span], span);
      rows[row] = arith::AddFOp::create(b, low, high);
    }
  }
  return rows[0];
}

std::pair<Value, Value> VectorCode::swapBlocks(Value upper, Value lower, int64_t span) {
  auto picked = [&](int64_t shift) -> Value {
    auto from = [&](int64_t lane) { return (lane & span ? lane - span + lanes : lane) + shift; };
    return vector::ShuffleOp::create(b, upper, lower, llvm::map_to_vector(llvm::seq(lanes), from));
  };
  Value first = picked(0);
  return {first, picked(span)};
}

Value VectorCode::apply(Value vector, function_ref<Scalar(Scalar)> formula) {
  Region region;
  Block &body = region.emplaceBlock();
  Type element = getElementTypeOrSelf(vector);
  {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToStart(&body);
    linalg::YieldOp::create(b, Value(formula({b, body.addArgument(element, b.getLoc()), element})));
  }
  return evaluate({&body, {}}, vector, {});
}

Value VectorCode::evaluate(const Stage &stage, Value previous, function_ref<Value(int64_t)> read,
                           Value wanted) {
  IRMapping values;
  values.map(stage.body->getArguments().back(), previous);
  for (auto [argument, source] : llvm::zip(stage.body->getArguments(), stage.sources)) {
    if (source == Stage::kUnused)
      continue;
    Value value = source == Stage::kPrevious ? previous : read(source);
    values.map(argument, value);
    if (argument.getType().isInteger(1))
      values.map(argument, arith::TruncIOp::create(b, vectorOf(argument.getType()), value));
  }
  auto vectorFor = [&](Value scalar) {
    TypedAttr constant;
    return matchPattern(scalar, m_Constant(&constant)) ? splat(constant) : values.lookup(scalar);
  };
  for (Operation &op : stage.body->without_terminator()) {
    if (isa<arith::ConstantOp>(op))
      continue;
    Values operands = llvm::map_to_vector(op.getOperands(), vectorFor);
    auto term = isa<arith::AddFOp>(op) && op.getOperand(0) == stage.body->getArguments().back()
                    ? operands[1].getDefiningOp<arith::MulFOp>()
                    : nullptr;
    if (term) {
      values.map(op.getResult(0),
                 vector::FMAOp::create(b, term.getLhs(), term.getRhs(), operands[0]));
      continue;
    }
    Operation *copy = b.cloneWithoutRegions(op);
    copy->setOperands(operands);
    copy->getResult(0).setType(vectorOf(op.getResult(0).getType()));
    values.map(op.getResult(0), copy->getResult(0));
  }
  return vectorFor(wanted ? wanted : stage.body->getTerminator()->getOperand(0));
}

Values VectorCode::repeat(const Size &begin, const Size &end, const Values &carried,
                          function_ref<Values(const Size &, const Values &)> body) {
  if (begin.is(0) && end.is(1))
    return body(begin, carried);
  return scf::ForOp::create(b, begin.materialize(b), end.materialize(b), Size(1).materialize(b),
                            carried,
                            [&](OpBuilder &, Location, Value index, ValueRange values) {
                              scf::YieldOp::create(b, body(Size(b, index), values));
                            })
      .getResults();
}

void VectorCode::repeat(const Size &begin, const Size &end, function_ref<void(const Size &)> body) {
  repeat(begin, end, {}, [&](const Size &index, const Values &) { return body(index), Values(); });
}

Values VectorCode::nested(const Shape &bounds, const Values &carried,
                          function_ref<Values(const Shape &, const Values &)> body,
                          int64_t unrolled, const Shape &outer) {
  if (outer.size() == bounds.size())
    return body(outer, carried);
  auto step = [&](const Size &index, const Values &values) {
    Shape indices = outer;
    indices.push_back(index);
    return nested(bounds, values, body, unrolled, indices);
  };
  Size steps = product(ArrayRef(bounds).drop_front(outer.size()));
  if (!steps.isStatic() || steps.is(0) || steps.staticValue() > unrolled)
    return repeat(0, bounds[outer.size()], carried, step);
  Values values = carried;
  for (int64_t index : llvm::seq(bounds[outer.size()].staticValue()))
    values = step(index, values);
  return values;
}

Value VectorCode::isAtMost(const Size &lhs, const Size &rhs) {
  return b.createOrFold<arith::CmpIOp>(arith::CmpIPredicate::sle, lhs.materialize(b),
                                       rhs.materialize(b));
}

void VectorCode::branch(Value condition, function_ref<void()> ifTrue,
                        function_ref<void()> ifFalse) {
  auto arm = [&](function_ref<void()> emit) {
    return [&, emit](OpBuilder &, Location) {
      emit();
      scf::YieldOp::create(b);
    };
  };
  scf::IfOp::create(b, condition, arm(ifTrue), arm(ifFalse));
}

} // namespace kiln
