// Builds torch ops and works out their types, for decompositions.
#pragma once

#include "kiln/Support/Rules.h"

#include <variant>

namespace kiln::decompose {

class Builder;
class Tensor;
struct Complex;

constexpr auto none = std::nullopt;

/// A torch value, or a C++ value that becomes a constant.
struct Operand {
  Operand(Value value) : given(value) {}
  Operand(const Tensor &tensor);
  Operand(int value) : given(int64_t{value}) {}
  Operand(int64_t value) : given(value) {}
  Operand(Dim dim) : given(dim.index) {}
  Operand(double value) : given(value) {}
  Operand(bool value) : given(value) {}
  Operand(const Ints &values) : given(values) {}
  Operand(std::nullopt_t) {}

  std::variant<std::monostate, Value, int64_t, double, bool, Ints> given;
};

/// Sizes as !torch.int values, which are constants where they are static.
using Sizes = SmallVector<Value>;

class Tensor {
public:
  Tensor() = default;
  Tensor(Builder &builder, Value value) : b(&builder), value(value) {}
  operator Value() const { return value; }

  torch::ValueTensorType type() const { return cast<torch::ValueTensorType>(value.getType()); }
  ArrayRef<int64_t> shape() const { return type().getSizes(); }
  int64_t rank() const { return std::ssize(shape()); }
  Type dtype() const { return type().getDtype(); }
  /// `dim` may be negative.
  Value size(int64_t dim) const;
  Sizes sizes() const;
  Builder &builder() const { return *b; }

  Tensor to(Type dtype) const;
  /// This tensor in the dtype that PyTorch computes with.
  Tensor widened() const { return to(torch::computeDtype(dtype())); }
  Tensor view(const Sizes &sizes) const;
  Tensor flattened() const;
  Tensor unsqueeze(int64_t dim) const;
  Tensor squeeze(ArrayRef<int64_t> dims) const;
  Tensor expand(const Sizes &sizes) const;
  Tensor transpose(int64_t first, int64_t second) const;
  Tensor slice(int64_t dim, Value start, Value length) const;
  /// Crops or zero-pads the last dimensions to `sizes`, after dropping `skipped` from their starts.
  Tensor fitted(ArrayRef<Value> sizes, ArrayRef<int64_t> skipped = {}) const;
  Tensor indexSelect(int64_t dim, Tensor index) const;
  /// A vector, viewed so that it broadcasts along `dim` of a tensor of `rank`.
  Tensor along(int64_t dim, int64_t rank) const;

  /// Reductions keep the reduced dimensions, with size 1.
  Tensor sum(const Ints &dims) const;
  Tensor mean(const Ints &dims) const;
  Tensor amax(const Ints &dims) const;
  Tensor amin(const Ints &dims) const;
  /// The number of elements that a reduction over `dims` combines.
  Value count(const Ints &dims) const;

  /// An elementwise op that keeps the type, such as "aten.exp".
  Tensor map(StringRef name) const;
  /// `relation` is "eq", "le" and so on.
  Tensor compare(StringRef relation, const Operand &other) const;
  Tensor operator+(const Operand &other) const;
  Tensor operator-(const Operand &other) const;
  Tensor operator*(const Operand &other) const;
  Tensor operator/(const Operand &other) const;
  Tensor operator|(const Operand &other) const;

private:
  Tensor binary(StringRef name, const Operand &other, Type dtype, bool takesAlpha = false) const;
  Builder *b = nullptr;
  Value value;
};

/// For an operand whose schema allows anything.
struct TensorOrNumber : Value {};

class Builder : public RuleBuilder {
public:
  using RuleBuilder::RuleBuilder;
  std::string read(Value value, Tensor &out);
  std::string read(Value value, TensorOrNumber &out);
  /// From a tensor or a number, in the dtype that computes the result if that is complex.
  std::string read(Value value, Complex &out);

  Value value(const Operand &operand);
  Value list(ValueRange elements, Type elementType);
  Value sizeList(const Sizes &sizes);
  Value tensorList(ValueRange tensors);
  /// `name` is like "aten.mul.int".
  Value integer(StringRef name, const Operand &lhs, const Operand &rhs);
  Value product(ArrayRef<Value> sizes);
  Value call(StringRef name, Type result, ArrayRef<Operand> operands);
  Tensor tensor(StringRef name, ArrayRef<int64_t> shape, Type dtype, ArrayRef<Operand> operands);
  /// An op with the result type of the op being replaced.
  Tensor instead(StringRef name, ArrayRef<Operand> operands);

  /// Checks that a bool, or all of a tensor of bools, is true when the program runs.
  void require(Value condition, StringRef message);

  Tensor full(const Sizes &sizes, const Operand &fill, Type dtype);
  Tensor arange(Value end);
  /// `otherwise`, with `chosen` in the places where the condition holds.
  Tensor where(Tensor condition, const Operand &chosen, Tensor otherwise);
  Tensor matmul(Tensor lhs, Tensor rhs);
  Tensor concatenate(ArrayRef<Tensor> parts, int64_t dim);
};

using Decompositions = Rules<Builder>;
void addViewDecompositions(Decompositions &rules);
void addCreationDecompositions(Decompositions &rules);
void addReductionDecompositions(Decompositions &rules);
void addIndexingDecompositions(Decompositions &rules);
void addLayerDecompositions(Decompositions &rules);
void addNormalizationDecompositions(Decompositions &rules);
void addGradientDecompositions(Decompositions &rules);
const Decompositions &decompositions();

/// Replaces the uses of `op` with simpler ops, which it inserts before `op`.
/// Returns the reason if the decomposition does not apply.
std::string decomposeOp(Operation *op, const Decompositions::Rule &rule);
/// Replaces each torch op within `root` that `applies` accepts and a rule of `rules` can decompose.
void decomposeAll(Operation *root, const Decompositions &rules,
                  function_ref<bool(Operation *)> applies = nullptr);

/// False for a null op.
bool isNamed(Operation *op, std::initializer_list<StringRef> names);

/// y = x * scale + shift is an inference batch norm. Both are vectors.
struct ChannelAffine {
  Tensor scale, shift;
};
ChannelAffine batchNormAffine(std::optional<Tensor> weight, std::optional<Tensor> bias, Tensor mean,
                              Tensor variance, double eps);

/// With `zeroMaskedRows`, a row of nothing but -inf gives zeros instead of NaN.
Tensor softmax(Tensor input, const Ints &dims, bool zeroMaskedRows);

} // namespace kiln::decompose
