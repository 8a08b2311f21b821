// What the translation of whole tensors does for StableHLO in particular.
#pragma once

#include "kiln/Conversion/Stablehlo.h"
#include "kiln/Conversion/WholeTensors/Translator.h"

namespace kiln::to_stablehlo {

using whole::Array, whole::naturalOrder, whole::inOrder, whole::significant;

/// Marks the arguments and results of a function that are unsigned, which builtin types do not say.
constexpr StringLiteral kUnsignedAttribute = "kiln.unsigned";

/// "[0, 2]"
std::string listed(ArrayRef<int64_t> numbers);
/// Otherwise some devices multiply float32 with fewer bits.
NamedAttribute fullPrecision(Builder &b);
/// Fills an empty region that works on tensors of rank 0. `body` builds its result from its
/// arguments.
void addScalarRegion(ImplicitLocOpBuilder &b, Region &region, TypeRange elements,
                     function_ref<Value(ValueRange)> body);
/// Rewrites the math ops that StableHLO lacks in terms of those that it has.
void legalizeScalars(func::FuncOp function);

class Translator : public whole::Translator {
public:
  explicit Translator(func::FuncOp function)
      : whole::Translator(function.getContext(), "StableHLO", kHighestRank),
        entry(&function.front()) {}

  Type storageOf(Type type) override;
  Array constant(ElementsAttr elements) override;
  Array iota(const Size &size) override;
  Array added(const Array &x, const Array &y) override { return map("add", {x, y}); }
  Array multiplied(const Array &x, const Array &y) override { return map("multiply", {x, y}); }
  Array scalarOp(Operation *op, function_ref<Array(Value)> operand) override;
  Array broadcast(const Array &x, const Shape &shape) override;
  Array stridedSlice(Array x, const Shape &offsets, const Shape &shape,
                     const Shape &steps) override;
  Array pad(const Array &x, const Shape &before, const Shape &after,
            const Array &element) override {
    return spread(x, before, after, Shape(x.rank(), 0), element);
  }
  Array concat(ArrayRef<Array> pieces, int64_t dim) override;

  /// An elementwise op, whose operands have one rank and broadcast. `element` defaults to the last
  /// operand's.
  Array map(StringRef name, ArrayRef<Array> operands, Type element = {},
            ArrayRef<NamedAttribute> attributes = {});
  /// `direction` is like "LT".
  Array compare(StringRef direction, const Array &x, const Array &y);
  /// The same bits, as an unsigned integer or a signless one.
  Array withSign(const Array &x, bool isSigned);

  /// With checks, an int32 with the number of the first one that has failed, from 1.
  Array status;
  SmallVector<StringRef> messages;

private:
  class Formula;
  Value reshaped(Value value, const Shape &shape) override;
  NamedAttribute permutation(ArrayRef<int64_t> dims) override;
  Array sizeOf(tensor::DimOp dim) override;
  Array formula(linalg::GenericOp generic) override;
  Array otherOp(Operation *op) override;
  void controlFlow(Operation *op) override;
  void check(cf::AssertOp original) override;

  /// The sizes as a vector, for the ops that take dynamic ones.
  Value sizesValue(ArrayRef<Size> sizes);
  /// `x` with `shape`, stored in `order`.
  Value expanded(const Array &x, const Shape &shape, ArrayRef<int64_t> order);
  /// Pads, with `gaps` elements between neighbours too.
  Array spread(const Array &x, const Shape &before, const Shape &after, const Shape &gaps,
               const Array &element);
  /// Two factors as they were before they were widened, if from one type.
  static void narrow(Array &x, Array &y);
  /// An op like stablehlo.reduce, whose region joins two elements.
  Array combining(StringRef name, const Array &terms, const Shape &shape, const Array &start,
                  ArrayRef<NamedAttribute> attributes,
                  function_ref<Array(const Array &, const Array &)> combine);
  Array inserted(tensor::InsertSliceOp op);
  Array sorted(SortOp op);
  Array scanned(ScanOp op);

  Block *entry;
  /// Whether it is building the region of a reduction, which XLA must recognise.
  bool isCombining = false;
  DenseMap<Attribute, Array> constants;
};

} // namespace kiln::to_stablehlo
