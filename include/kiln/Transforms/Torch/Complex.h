// Complex tensors as pairs of real ones.
#pragma once

#include "kiln/Transforms/Torch/TorchBuilder.h"

namespace kiln::decompose {

/// Each complex result becomes this op, and its users read the two operands.
constexpr StringLiteral kComplexPair = "aten.complex";
/// The importer writes a Python complex number as this op.
constexpr StringLiteral kComplexNumber = "aten.Complex.float_float";

struct Complex {
  Tensor real, imag;

  Complex map(function_ref<Tensor(Tensor)> each) const { return {each(real), each(imag)}; }
  /// `product` multiplies two real tensors.
  Complex times(const Complex &other, function_ref<Tensor(Tensor, Tensor)> product) const;
  Complex operator*(const Complex &other) const;
  /// Converted to the result dtype of the op being replaced, which may be real.
  Tensor paired() const;
};

/// Whether `type` is a tensor of known rank, with a complex dtype of PyTorch.
bool isComplex(Type type);
/// Whether an operand or a result is.
bool touchesComplex(Operation *op);

const Decompositions &complexDecompositions();
/// As decomposeOp, for an op that touches complex tensors.
std::string decomposeComplex(Operation *op);
void addFourierDecompositions(Decompositions &rules);

/// The ops that take a complex tensor as its two real parts, as capture writes them.
void addPartsDecompositions(Decompositions &rules);
/// The first `kept` frequencies along `dim`, divided by the length's square root `norm` times.
/// The imaginary part is left out if the op has a result for it that nothing uses.
Lowered fourierOfParts(Builder &b, Tensor real, std::optional<Tensor> imag, Dim dim, int64_t sign,
                       int64_t norm, int64_t kept);

/// Makes the complex tensors that enter or leave a public function, a branch or a loop real, with a
/// last size of 2.
void interleaveComplexAtBoundaries(func::FuncOp function);

} // namespace kiln::decompose
