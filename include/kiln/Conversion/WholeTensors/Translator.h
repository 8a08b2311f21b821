// Translates the linalg and tensor ops that rules build into a dialect without loops: TOSA or
// StableHLO. A scalar in a formula becomes an array with one dimension for each loop. Reshapes and
// transposes are only noted, and built when an op needs them.
#pragma once

#include "kiln/Analysis/Views.h"
#include "kiln/Support/Rules.h"

namespace kiln::whole {

/// A tensor of `shape`. `value` holds its elements with the dimensions in `order`.
struct Array {
  Value value;
  /// The shape that `value` has: any with the right number of elements.
  Shape held;
  Shape shape;
  Ints order;

  Type element() const { return getElementTypeOrSelf(value); }
  int64_t rank() const { return std::ssize(shape); }
  /// Dimension i becomes `targets[i]` of `rank` dimensions, and the others have size 1.
  /// A dimension of size 1 may have the target -1, and is then dropped.
  Array moved(ArrayRef<int64_t> targets, int64_t rank) const;
  Array permuted(ArrayRef<int64_t> dims) const {
    return moved(invertPermutationVector(dims), rank());
  }
};

Ints naturalOrder(int64_t rank);
Shape inOrder(const Shape &shape, ArrayRef<int64_t> order);
/// The dimensions of `order` that have more than one element.
Ints significant(const Shape &shape, ArrayRef<int64_t> order);
bool areSame(const Shape &lhs, const Shape &rhs);

/// Makes named matmuls formulas, and erases what is not needed: the checks too, unless they are
/// kept.
void prepareOps(func::FuncOp function, bool keepsChecks);

class Translator : public ImplicitLocOpBuilder {
public:
  /// `title` is the dialect's name in messages.
  Translator(MLIRContext *context, StringRef title, int64_t highestRank)
      : ImplicitLocOpBuilder(UnknownLoc::get(context), context), views(*this), title(title),
        highestRank(highestRank) {}
  virtual ~Translator() = default;

  /// Builds the replacement of `op` at the insertion point.
  void translate(Operation *op);
  /// What a tensor or a number has become.
  Array arrayOf(Value value);
  /// The same in its natural order.
  Value result(Value original) { return natural(arrayOf(original)); }
  void bind(Value original, Value translated);

  /// Records the first reason why the current op cannot be translated. Building goes on, to no
  /// effect.
  void refuse(const Twine &reason);
  void refuseOp(Operation *op) {
    refuse(title + " has nothing for " + op->getName().getStringRef());
  }
  std::string refusal;
  /// The op that `refusal` is about.
  Operation *refused = nullptr;

  static Array wrap(Value value, const Shape &shape) {
    return {value, shape, shape, naturalOrder(std::ssize(shape))};
  }
  /// The value whose dimension i is dimension `order[i]` of `x`.
  Value stored(const Array &x, ArrayRef<int64_t> order);
  Value natural(const Array &x) { return stored(x, naturalOrder(x.rank())); }
  /// `name` is like "add". The result has `shape`, stored in `order`.
  Array op(StringRef name, Type element, const Shape &shape, ArrayRef<int64_t> order,
           ValueRange operands, ArrayRef<NamedAttribute> attributes = {});
  Array splat(TypedAttr element, int64_t rank);
  Array like(const Array &x, double number);
  /// The size as an index, with `rank` dimensions of size 1.
  Array size(const Size &size, int64_t rank);
  Array reshape(const Array &x, const Shape &shape);
  /// Merges each group of dimensions into one.
  Array grouped(const Array &x, ArrayRef<Ints> groups);
  /// The reverse, for a result whose dimensions `groups` are stored one after another.
  static Array ungrouped(const Array &x, ArrayRef<Ints> groups, const Shape &sizes);
  /// The shape of an elementwise op's result, and the order in which it is stored.
  static std::pair<Shape, Ints> layoutOf(ArrayRef<Array> operands);
  /// The shape of a concatenation, and its pieces in the order of the first.
  std::pair<Shape, SmallVector<Value>> joined(ArrayRef<Array> pieces, int64_t dim);

  // What each dialect spells in its own way.

  /// The type in which it holds values of a builtin type.
  virtual Type storageOf(Type type) = 0;
  virtual Array constant(ElementsAttr elements) = 0;
  /// 0, 1, ..., as indices.
  virtual Array iota(const Size &size) = 0;
  virtual Array added(const Array &x, const Array &y) = 0;
  virtual Array multiplied(const Array &x, const Array &y) = 0;
  /// An arith or math op, given how to get its operands.
  virtual Array scalarOp(Operation *op, function_ref<Array(Value)> operand) = 0;
  virtual Array broadcast(const Array &x, const Shape &shape) = 0;
  virtual Array stridedSlice(Array x, const Shape &offsets, const Shape &shape,
                             const Shape &steps) = 0;
  virtual Array pad(const Array &x, const Shape &before, const Shape &after,
                    const Array &element) = 0;
  virtual Array concat(ArrayRef<Array> pieces, int64_t dim) = 0;

  Views views;

protected:
  virtual Value reshaped(Value value, const Shape &shape) = 0;
  virtual NamedAttribute permutation(ArrayRef<int64_t> dims) = 0;
  virtual Array sizeOf(tensor::DimOp dim) = 0;
  virtual Array formula(linalg::GenericOp generic) = 0;
  /// Any op on tensors that `tensorOp` does not know, such as one of the dialect itself.
  virtual Array otherOp(Operation *op) = 0;
  virtual void controlFlow(Operation *op) = 0;
  virtual void check(cf::AssertOp original) = 0;

  Shape sizesOf(ArrayRef<OpFoldResult> mixed);
  DenseMap<Value, Array> arrays;

private:
  Array tensorOp(Operation *op);
  Array constantOf(Attribute value, Type type);
  Value reshapedFrom(Value value, const Shape &from, const Shape &to) {
    return areSame(from, to) ? value : reshaped(value, to);
  }

  StringRef title;
  int64_t highestRank;
};

} // namespace kiln::whole
