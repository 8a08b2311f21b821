#include "kiln/Passes.h"
#include "kiln/Transforms/Torch/TorchBuilder.h"

namespace kiln {
#define GEN_PASS_DEF_FOLDBATCHNORM
#include "kiln/Passes.h.inc"
} // namespace kiln

namespace kiln::decompose {

static Lowered foldIntoConvolution(Builder &b, Tensor input, std::optional<Tensor> weight,
                                   std::optional<Tensor> bias, Tensor mean, Tensor variance,
                                   Value /*momentum*/, double eps) {
  Operation *conv = Value(input).getDefiningOp();
  if (!conv || torch::operatorName(conv) != "aten.convolution" || !conv->hasOneUse() ||
      torch::constantBool(conv->getOperand(6)) != false)
    return refuse("its input is not a plain convolution of its own");
  // Scaled 16-bit filters would be rounded, which eager does not do.
  Tensor filter;
  std::optional<Tensor> offset;
  OperandReader<Builder> reader(b, conv);
  if (!reader.read(conv->getOperand(1), filter).empty() || filter.rank() == 0 ||
      !reader.read(conv->getOperand(2), offset).empty() ||
      torch::computeDtype(filter.dtype()) != filter.dtype())
    return refuse("the filter cannot be scaled exactly");

  auto [scale, shift] = batchNormAffine(weight, bias, mean, variance, eps);
  SmallVector<Operand> operands(conv->getOperands().begin(), conv->getOperands().end());
  operands[1] = filter * scale.along(0, filter.rank());
  operands[2] = offset ? *offset * scale + shift : shift;
  Tensor folded = b.instead("aten.convolution", operands);
  if (conv->hasAttr(kTf32Attribute))
    Value(folded).getDefiningOp()->setAttr(kTf32Attribute, b.getUnitAttr());
  return folded;
}

namespace {

struct FoldBatchNorm : impl::FoldBatchNormBase<FoldBatchNorm> {
  void runOnOperation() override {
    Decompositions rules;
    rules.add("aten._native_batch_norm_legit_no_training", foldIntoConvolution);
    decomposeAll(getOperation(), rules);
  }
};

} // namespace
} // namespace kiln::decompose
