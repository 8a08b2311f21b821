// Builds TOSA ops.
#pragma once

#include "kiln/Conversion/WholeTensors/Translator.h"

namespace kiln::to_tosa {

using whole::Array, whole::naturalOrder, whole::inOrder, whole::significant, whole::areSame;

/// At level 8k.
constexpr int64_t kHighestRank = 6;

class Emitter : public whole::Translator {
public:
  explicit Emitter(MLIRContext *context) : Translator(context, "TOSA", kHighestRank) {}

  Array constant(ElementsAttr elements) override;
  Array iota(const Size &size) override;

  /// An elementwise op, whose operands have one rank and broadcast. `element` defaults to the last
  /// operand's.
  Array map(StringRef name, ArrayRef<Array> operands, Type element = {},
            ArrayRef<NamedAttribute> attributes = {});
  Array added(const Array &x, const Array &y) override { return map("add", {x, y}); }
  Array multiplied(const Array &x, const Array &y) override { return map("mul", {x, y}); }
  /// By way of other types where TOSA has no direct cast. Floats round to the nearest integer.
  Array convert(const Array &x, Type element);

  Array broadcast(const Array &x, const Shape &shape) override;
  Array slice(const Array &x, const Shape &offsets, const Shape &shape);
  Array stridedSlice(Array x, const Shape &offsets, const Shape &shape,
                     const Shape &steps) override;
  Array pad(const Array &x, const Shape &before, const Shape &after, const Array &element) override;
  Array concat(ArrayRef<Array> pieces, int64_t dim) override;
  /// Keeps `dim`, with size 1.
  Array reduce(StringRef name, const Array &x, int64_t dim);

  /// A !tosa.shape.
  Value shapeValue(ArrayRef<Size> sizes);

private:
  Value reshaped(Value value, const Shape &shape) override;
  NamedAttribute permutation(ArrayRef<int64_t> dims) override;
  Array sizeOf(tensor::DimOp dim) override;
  Value sizeValue(Value size);
  Value shapeOp(StringRef name, int64_t rank, ValueRange operands,
                ArrayRef<NamedAttribute> attributes = {});
};

} // namespace kiln::to_tosa
