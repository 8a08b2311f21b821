#include "FlashAttention.h"
#include "kiln/Codegen/Common/Emitters.h"
#include "kiln/Codegen/Common/ScalarKernels.h"
#include "kiln/Support/Math.h"

namespace kiln {

Value FlashCode::read(const View &view, const Row &row, int64_t vector, int64_t features) {
  Memory memory = import(view);
  Size start = positionOf(memory.offset, memory.strides, {row.batch, row.head, row.position});
  int64_t left = features - vector * lanes;
  Value stored =
      load(memory.memref, start + vector * lanes, 1, left < lanes ? mask(left) : Value());
  if (getElementTypeOrSelf(stored).isF32())
    return stored;
  return apply(stored, [&](Scalar x) {
    return x.dtype().isBF16() ? widenBFloat16(b, x) : x.to(b.getF32Type());
  });
}

Value FlashCode::readMask(const Row &query, const Size &key, const Size &count) {
  if (!a.mask)
    return number(0);
  Memory memory = import(*a.mask);
  Shape at{query.batch, query.head, query.position, key};
  return load(memory.memref, positionOf(memory.offset, memory.strides, at), memory.strides[3],
              mask(count));
}

void FlashCode::writeResult(Value value, const Row &query, int64_t vector) {
  Shape at{query.batch, query.position, query.head, vector * lanes};
  if (a.isHeadsFirst)
    std::swap(at[1], at[2]);
  int64_t left = a.width - vector * lanes;
  store(value, b.result(0), positionOf(0, contiguousStrides(b.import(a.result.shape)), at),
        left < lanes ? mask(left) : Value());
}

Span FlashCode::visibleKeys(const Size &count, function_ref<Row(const Size &)> query) {
  Size keys = b.import(a.keys);
  auto widen = [&](const Size &number, const Values &span) {
    Row row = query(number);
    auto bound = [&](size_t which, const Size &otherwise) -> Size {
      if (a.bounds.empty())
        return otherwise;
      Value found = readView(b, a.bounds[which], {row.batch, row.head, row.position});
      return {b, arith::IndexCastOp::create(b, b.getIndexType(), found)};
    };
    Size first = bound(0, 0), end = bound(1, keys);
    if (a.isCausal)
      end = min(end, row.position + 1);
    return Values{min({b, span[0]}, first).materialize(b), max({b, span[1]}, end).materialize(b)};
  };
  if (a.bounds.empty() && !a.isCausal)
    return {0, keys};
  Values span = repeat(0, count, {keys.materialize(b), Size(0).materialize(b)}, widen);
  return {{b, span[0]}, {b, span[1]}};
}

void FlashCode::eachBlock(const Span &keys, function_ref<void(const Size &, const Size &)> body) {
  repeat(0, ceilDiv(max(keys.end - keys.first, 0), kKeysPerBlock), [&](const Size &block) {
    Size first = keys.first + block * kKeysPerBlock;
    body(first, max(min(keys.end - first, kKeysPerBlock), 0));
  });
}

Value FlashCode::higher(Value peak, Value score) {
  Value isHigher = arith::CmpFOp::create(b, arith::CmpFPredicate::OGT, score, peak);
  return arith::SelectOp::create(b, isHigher, score, peak);
}

Value FlashCode::weightOf(Value score, Value peak) {
  return apply(arith::SubFOp::create(b, score, peak), [&](Scalar x) { return float32Exp(b, x); });
}

Value FlashCode::divisorFor(Value total) {
  return apply(total, [](Scalar x) { return equal(x, 0).select(x.like(1), x); });
}

Values emitOnCpu(const KernelContext &context, AttentionOp op) {
  FlashAttention a(context, op);
  bool areFew = a.queries.isStatic() && a.queries.staticValue() <= context.target().lanes() / 2;
  return {areFew ? emitFewQueries(context, a) : emitManyQueries(context, a)};
}

} // namespace kiln
