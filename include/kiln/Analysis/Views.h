// Sees through reshapes, slices, transposes and broadcasts to the tensor that holds the data.
#pragma once

#include "kiln/Analysis/Ops.h"
#include "kiln/IREE/Iree.h"

namespace kiln {

/// Marks the function arguments whose values are fixed at compile time.
constexpr StringLiteral kWeightAttribute = "kiln.weight";
/// Marks a weight of bytes that hold 16 values at most, with the lowest of them: -8 or 0.
constexpr StringLiteral kNibblesAttribute = "kiln.nibbles";
/// Marks a weight of int8 within -64 to 64. Two of its products with bytes still fit an int16.
constexpr StringLiteral kSevenBitsAttribute = "kiln.seven_bits";
/// Marks a contraction whose inputs after the first are weights, which it dequantises into one
/// operand.
constexpr StringLiteral kDequantisesAttribute = "kiln.dequantises";
/// Marks the function that computes weights at compile time.
constexpr StringLiteral kPrepareAttribute = "kiln.prepare";
/// Marks a function argument that may be overwritten, with the number of its new value's result.
constexpr StringLiteral kUpdatedAttribute = "kiln.updated_by";
/// Marks such an argument if the parts that the function overwrites hold nothing that is needed.
constexpr StringLiteral kUnrestoredAttribute = "kiln.unrestored";
/// Marks the op that stands for the status word, until the checks have been gathered into one.
constexpr StringLiteral kStatusAttribute = "kiln.status";
/// Marks the transpose that gives a tensor, stored in another order, its order in the program.
constexpr StringLiteral kLayoutAttribute = "kiln.layout";
bool isWeight(Value value);
std::optional<int64_t> lowestNibble(Value weight);
bool hasSevenBits(Value weight);
std::optional<unsigned> updatingResult(Value value);
bool isUnrestored(Value state);

/// The tensor<i32> that `check` requires to be zero, or null.
Value checkedFlag(cf::AssertOp check);

/// Makes lookups in the table `weight` read the result of `copy`, which holds its element `at` at
/// `place(at)`. Tied embeddings are then stored once.
void lookUpInCopy(Value weight, Operation *copy,
                  function_ref<Shape(ImplicitLocOpBuilder &, const Shape &at)> place);

/// The element at index i is buffer[offset + sum of i[d] * strides[d]].
struct View {
  iree::Buffer buffer;
  Size offset;
  Shape strides;
  /// Whether a kernel wrote the buffer in another order than the program's.
  bool isReordered = false;
};

/// Whether stepping by `outer` is the same as `extent` steps by `inner`.
bool continues(const Size &outer, const Size &inner, const Size &extent);
inline bool areEqual(const Size &lhs, const Size &rhs) { return continues(lhs, 1, rhs); }
Shape contiguousStrides(ArrayRef<Size> shape);
Size positionOf(const Size &offset, ArrayRef<Size> strides, ArrayRef<Size> indices);

/// Numbers of loops, from the outermost.
using Loops = SmallVector<int64_t>;
/// Joins each of `loops` to the next where all `strides` run on from one into the other, and gives
/// the outer one an extent of 1. `pinned` loops keep their own index. Returns the loops that
/// remain.
Loops joinLoops(Shape &extents, ArrayRef<int64_t> loops, ArrayRef<const Shape *> strides,
                ArrayRef<int64_t> pinned = {});

class Views {
public:
  explicit Views(ImplicitLocOpBuilder &builder) : b(builder) {}

  /// In terms of the function's arguments where possible, so that equal sizes look equal.
  Shape shape(Value tensor);
  Size size(OpFoldResult mixed);
  Shape sizes(ArrayRef<OpFoldResult> mixed);
  /// Nothing if a loop indexes no operand by itself.
  std::optional<Shape> loopExtents(linalg::LinalgOp op);
  iree::Buffer buffer(Value tensor);
  View of(Value tensor);
  /// The view with one stride for each loop of `map`, or nothing if `map` is not linear.
  std::optional<View> through(Value tensor, AffineMap map);

  void noteShape(Value tensor, Shape sizes) { noted[tensor] = std::move(sizes); }

private:
  Size size(Value tensor, int64_t dim);
  std::optional<View> ofProducer(Operation *op);

  ImplicitLocOpBuilder &b;
  DenseMap<Value, Shape> noted;
};

/// Reports a linalg op that works on buffers, for which no kernel is generated.
LogicalResult requireTensors(func::FuncOp function);

} // namespace kiln
