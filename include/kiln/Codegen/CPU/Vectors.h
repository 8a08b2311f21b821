// Code on vectors, inside a CPU kernel.
#pragma once

#include "kiln/Codegen/Common/Dispatch.h"
#include "kiln/Codegen/Fusion/Contraction.h"
#include "kiln/Support/Scalar.h"

namespace kiln {

/// A view inside a kernel.
struct Memory {
  Value memref;
  Size offset;
  Shape strides;
};

class VectorCode {
public:
  VectorCode(iree::KernelBody &b, int64_t lanes) : b(b), lanes(lanes) {}

  Memory import(const View &view);
  VectorType vectorOf(Type element) const { return VectorType::get(lanes, element); }
  Value splat(TypedAttr element);
  /// Selects the first `count` lanes.
  Value mask(const Size &count);
  /// `step` is 1, or 0 for one element in all lanes. A null mask selects all.
  Value load(Value memref, const Size &position, const Size &step = 1, Value mask = {});
  /// The same for any step.
  Value gather(Value memref, const Size &position, const Size &step, Value mask = {});
  void store(Value vector, Value memref, const Size &position, Value mask = {});
  /// Joins all lanes, whose number is a power of two. The result is in each.
  Value acrossLanes(Value vector, function_ref<Value(Value, Value)> combine);
  /// Exchanges the odd runs of `span` lanes in `upper` with the even ones in `lower`.
  std::pair<Value, Value> swapBlocks(Value upper, Value lower, int64_t span);
  /// These two take as many vectors as there are lanes. Lane i of `sumsOf` is the sum of `rows[i]`.
  Values transposed(Values rows);
  Value sumsOf(Values rows);

  /// Runs a formula for one float on each lane.
  Value apply(Value vector, function_ref<Scalar(Scalar)> formula);
  /// Runs the stage's body on vectors. `previous` is also the accumulator of a reduction.
  /// It gives the body's result, or its value `wanted`.
  Value evaluate(const Stage &stage, Value previous, function_ref<Value(int64_t)> read,
                 Value wanted = {});

  Values repeat(const Size &begin, const Size &end, const Values &carried,
                function_ref<Values(const Size &, const Values &)> body);
  void repeat(const Size &begin, const Size &end, function_ref<void(const Size &)> body);
  /// Runs loops inside one another. The body receives their indices. The innermost loops are
  /// unrolled as far as they have `unrolled` steps at most.
  Values nested(const Shape &bounds, const Values &carried,
                function_ref<Values(const Shape &, const Values &)> body, int64_t unrolled = 1,
                const Shape &outer = {});
  Value isAtMost(const Size &lhs, const Size &rhs);
  void branch(Value condition, function_ref<void()> ifTrue, function_ref<void()> ifFalse);

  iree::KernelBody &b;
  const int64_t lanes;
};

} // namespace kiln
