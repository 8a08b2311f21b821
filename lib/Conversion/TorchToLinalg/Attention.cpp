// Attention that stays whole, as a kiln.attention.
#include "kiln/Conversion/TorchToLinalg/Builder.h"
#include "kiln/Dialect/Kiln/Kiln.h"
#include "kiln/Support/Math.h"

#include <cmath>

namespace kiln::to_linalg {

/// With no more keys than this, skipping some saves less than finding them costs.
constexpr int64_t kFewKeys = 128;

/// The mask as the numbers that are added to the scores, with four dimensions.
static Tensor additiveMask(Builder &b, const Tensor &mask) {
  Type wide = b.getF32Type();
  auto formula = [&](const Indices &at) {
    return mask[at].select(b.constant(0, wide), b.constant(-kInfinity, wide));
  };
  // A GPU widens 16 bits as it reads them.
  bool isReadAsIs =
      (mask.dtype().isF16() || mask.dtype().isBF16()) && !Target::of(b.replaced()).isCpu();
  Tensor numbers = torch::isBool(mask.dtype()) ? b.generate(mask.shape(), wide, formula)
                   : isReadAsIs                ? mask
                                               : b.convert(mask, wide);
  return b.reshape(numbers, Indices(4 - mask.rank(), 1) + mask.shape());
}

/// For each row of the mask, the first key that can have any weight, and the one after the last.
static SmallVector<Value> visibleKeys(Builder &b, const Tensor &mask, bool isCausal) {
  Indices rows = mask.shape().slice(0, 3);
  Type index = b.getIntegerType(32, /*isSigned=*/true);
  Tensor peak = b.reduce(b.fill(rows, b.constant(-kInfinity, mask.dtype())), {mask.size(3)},
                         [&](const Indices &at, const Indices &key, Scalar most) {
                           return max(most, mask[at + key]);
                         });
  auto bound = [&](bool isEnd) -> Value {
    Scalar none = b.scalar(isEnd ? 0 : mask.size(3)).to(index);
    auto step = [&](const Indices &at, const Indices &key, Scalar found) {
      Scalar added = mask[at + key], isHidden = equal(added, -kInfinity);
      // Models also hide a key with the lowest float, which does so only if the query sees a higher
      // one. Under is_causal, it may not see the peak.
      if (!isCausal)
        isHidden = isHidden | (added < peak[at] - 0x1p127);
      Scalar own = isHidden.select(none, b.scalar(key[0] + isEnd).to(index));
      return isEnd ? max(found, own) : min(found, own);
    };
    return b.reduce(b.fill(rows, none), {mask.size(3)}, step);
  };
  return {bound(false), bound(true)};
}

static Lowered wholeAttention(Builder &b, Tensor query, Tensor key, Tensor value,
                              std::optional<Tensor> mask, double, bool isCausal,
                              std::optional<double> scale) {
  Indices scores = query.shape().with(3, key.size(2));
  if (!b.requireEqual(query.size(0), key.size(0)) || !b.requireEqual(key.size(0), value.size(0)) ||
      !b.requireEqual(query.size(3), key.size(3)) || !b.requireEqual(key.size(2), value.size(2)))
    return refuse("shapes {0}, {1} and {2} do not fit together", describe(query.shape()),
                  describe(key.shape()), describe(value.shape()));
  Tensor added;
  SmallVector<Value> bounds;
  if (mask) {
    auto both = b.broadcastShapes(scores, mask->shape());
    if (!both || failed(verifyCompatibleShape(staticShape(*both), staticShape(scores))))
      return refuse("the mask does not broadcast to {0}", describe(scores));
    added = additiveMask(b, *mask);
    if (!added.size(3).isStatic() || added.size(3).staticValue() > kFewKeys)
      bounds = visibleKeys(b, b.widen(added), isCausal);
  }
  bool isHeadsFirst = b.isReshapedNext();
  Ints order = isHeadsFirst ? Ints{0, 1, 2, 3} : Ints{0, 2, 1, 3};
  Indices shape =
      Shape(applyPermutation(ArrayRef<Size>(query.shape().with(3, value.size(3))), order));
  if (Target::of(b.replaced()).isCpu())
    query = b.widen(query);
  Value init = b.empty(shape, query.dtype());
  double factor = scale.value_or(1 / std::sqrt(static_cast<double>(key.size(3).staticValue())));
  Value result = AttentionOp::create(b, init.getType(), query, key, value, added, bounds, init,
                                     APFloat(static_cast<float>(factor)), isCausal, isHeadsFirst);
  return b.transpose(b.convert(b.wrap(result, query.dtype(), shape), b.resultDtype()), order);
}

static Lowered wholeFlashAttention(Builder &b, Tensor query, Tensor key, Tensor value,
                                   double dropout, bool isCausal, std::optional<Tensor> mask,
                                   std::optional<double> scale) {
  return wholeAttention(b, query, key, value, mask, dropout, isCausal, scale);
}

void addWholeAttentionRules(LinalgRules &rules) {
  rules.add("aten.scaled_dot_product_attention", wholeAttention);
  rules.add("aten._scaled_dot_product_flash_attention_for_cpu", wholeFlashAttention);
}

} // namespace kiln::to_linalg
