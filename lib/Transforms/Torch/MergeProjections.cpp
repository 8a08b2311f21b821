// A small matmul leaves most of a GPU idle, so three take hardly less time than one as wide as all.
// Their results become slices, which later kernels read by strides.
#include "kiln/Analysis/Views.h"
#include "kiln/Passes.h"
#include "kiln/Transforms/Torch/TorchBuilder.h"

namespace kiln {
#define GEN_PASS_DEF_MERGEPROJECTIONS
#include "kiln/Passes.h.inc"
} // namespace kiln

namespace kiln::decompose {
namespace {

/// An aten.mm or aten.addmm with the weights of a linear layer.
struct Projection {
  static std::optional<Projection> of(Operation *op) {
    bool hasBias = isNamed(op, {"aten.addmm"});
    if (!(hasBias || isNamed(op, {"aten.mm"})) || !resultProblem(op).empty())
      return std::nullopt;
    Operation *transpose = op->getOperand(hasBias + 1).getDefiningOp();
    if (!isNamed(transpose, {"aten.t"}))
      return std::nullopt;
    Projection found{op, op->getOperand(hasBias), transpose->getOperand(0),
                     hasBias ? op->getOperand(0) : Value()};
    auto isOne = [](Value factor) { return torch::constantNumber(factor) == 1.0; };
    // An elementwise op after it would lose its place in the matmul's kernel.
    auto isReshape = [](Operation *user) {
      return isNamed(user, {"aten.view", "aten._unsafe_view"});
    };
    bool fits =
        isStaticWeight(found.weight, 2) && llvm::all_of(op->getUsers(), isReshape) &&
        (!hasBias || (isStaticWeight(found.bias, 1) && sizesOf(found.bias)[0] == found.width() &&
                      llvm::all_of(op->getOperands().take_back(2), isOne)));
    return fits ? std::optional(found) : std::nullopt;
  }

  static ArrayRef<int64_t> sizesOf(Value tensor) {
    return cast<torch::ValueTensorType>(tensor.getType()).getSizes();
  }
  static bool isStaticWeight(Value value, size_t rank) {
    return isWeight(value) && tensorProblem(value).empty() && sizesOf(value).size() == rank &&
           llvm::all_of(sizesOf(value), [](int64_t size) { return size > 0; });
  }
  int64_t width() const { return sizesOf(weight)[0]; }

  Operation *op;
  Value input, weight, bias;
};

struct MergeProjections : impl::MergeProjectionsBase<MergeProjections> {
  void merge(ArrayRef<Projection> parts) {
    Builder b(&getContext());
    b.startReplacing(parts[0].op);
    auto joined = [&](Value Projection::*field) {
      auto tensors =
          llvm::map_to_vector(parts, [&](const Projection &x) { return Tensor(b, x.*field); });
      return b.concatenate(tensors, 0);
    };
    Tensor first(b, parts[0].op->getResult(0)), weights = joined(&Projection::weight);
    Ints shape{first.shape()[0], weights.shape()[0]};
    Tensor all =
        parts[0].bias
            ? b.tensor("aten.addmm", shape, first.dtype(),
                       {joined(&Projection::bias), parts[0].input, weights.transpose(0, 1), 1, 1})
            : b.tensor("aten.mm", shape, first.dtype(), {parts[0].input, weights.transpose(0, 1)});
    if (parts[0].op->hasAttr(kTf32Attribute))
      Value(all).getDefiningOp()->setAttr(kTf32Attribute, b.getUnitAttr());
    for (int64_t start = 0; const Projection &part : parts) {
      part.op->getResult(0).replaceAllUsesWith(all.slice(1, b.value(start), b.value(part.width())));
      start += part.width();
    }
    for (const Projection &part : parts)
      part.op->erase();
  }

  void runOnOperation() override {
    getOperation().walk([&](Block *block) {
      llvm::MapVector<std::pair<Value, int>, SmallVector<Projection>> byInput;
      for (Operation &op : *block)
        if (std::optional<Projection> found = Projection::of(&op))
          byInput[{found->input, found->bias != nullptr}].push_back(*found);
      for (auto &[input, parts] : byInput)
        if (parts.size() >= 3)
          merge(parts);
    });
  }
};

} // namespace
} // namespace kiln::decompose
