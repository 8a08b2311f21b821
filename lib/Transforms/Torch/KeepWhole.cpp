// Marks the ops for which the code generator has kernels of their own.
#include "kiln/Analysis/Views.h"
#include "kiln/Codegen/GPU/AttentionSchedule.h"
#include "kiln/Passes.h"
#include "kiln/Transforms/Torch/Complex.h"

namespace kiln {
#define GEN_PASS_DEF_KEEPWHOLE
#include "kiln/Passes.h.inc"
} // namespace kiln

namespace kiln::decompose {

/// Whether kiln.attention takes these operands. Any other attention is decomposed.
static bool isPlainAttention(Operation *op) {
  bool isFlash = isNamed(op, {"aten._scaled_dot_product_flash_attention_for_cpu"});
  if (!(isFlash || isNamed(op, {"aten.scaled_dot_product_attention"})) ||
      (isFlash && !op->getResult(1).use_empty()) || !resultProblem(op).empty())
    return false;
  SmallVector<ArrayRef<int64_t>> shapes;
  for (Value operand : op->getOperands().take_front(3)) {
    if (!tensorProblem(operand).empty())
      return false;
    auto type = cast<torch::ValueTensorType>(operand.getType());
    ArrayRef<int64_t> shape = shapes.emplace_back(type.getSizes());
    if (!isa<Float32Type, Float16Type, BFloat16Type>(type.getDtype()) || shape.size() != 4 ||
        llvm::is_contained(shape, 0) || shape[1] < 1 || shape[3] < 1 ||
        shape[3] > AttentionOp::kMostFeatures || (shape[0] == 1) != (shapes[0][0] == 1))
      return false;
  }
  Type dtype = cast<torch::ValueTensorType>(op->getOperand(0).getType()).getDtype();
  if (Target target = Target::of(op);
      !target.isCpu() &&
      AttentionSchedule::fitting(target, dtype, shapes[1][3], shapes[2][3]).empty())
    return false;
  Value scale = op->getOperand(6);
  return shapes[1][1] == shapes[2][1] && shapes[0][1] % shapes[1][1] == 0 &&
         torch::constantNumber(op->getOperand(isFlash ? 3 : 4)) == 0.0 &&
         (torch::isNone(scale) || torch::constantNumber(scale));
}

/// Whether a kiln.sort finds these values sooner than a maximum or a whole sort would.
static bool isPartialSort(Operation *op) {
  if (!isNamed(op, {"aten.topk"}) || !Target::of(op).isCpu() || !resultProblem(op).empty() ||
      !tensorProblem(op->getOperand(0)).empty())
    return false;
  ArrayRef<int64_t> shape = cast<torch::ValueTensorType>(op->getOperand(0).getType()).getSizes();
  return !shape.empty() && !llvm::is_contained(shape, 0) &&
         torch::constantInt(op->getOperand(1)) > 1;
}

/// Whether `op` replaces some elements of its first operand, at places that are not a mask's.
static bool isPut(Operation *op) {
  if (!isNamed(op, {"aten.index_put"}))
    return isNamed(op, {"aten.slice_scatter"});
  auto isMask = [](Value index) {
    auto type = dyn_cast<torch::ValueTensorType>(torch::unwrapped(index).getType());
    return type && !(type.getDtype() && type.getDtype().isSignedInteger());
  };
  auto indices = torch::listElements(op->getOperand(1));
  bool accumulates = true;
  return indices && llvm::none_of(*indices, isMask) &&
         ConstantReader(op).read(op->getOperand(3), accumulates).empty() && !accumulates;
}

/// If `op` is a slice of a whole dimension, or a write to one, the operand that it gives.
static Value unchangedBy(Operation *op) {
  bool writes = isNamed(op, {"aten.slice_scatter"});
  if (!writes && !isNamed(op, {"aten.slice.Tensor"}))
    return {};
  auto range = llvm::map_to_vector(op->getOperands().take_back(3), torch::constantInt);
  Value given = op->getOperand(writes);
  return range[0] == 0 && range[1] == std::numeric_limits<int64_t>::max() && range[2] == 1 &&
                 given.getType() == op->getResult(0).getType()
             ? given
             : Value();
}

namespace {

struct KeepWhole : impl::KeepWholeBase<KeepWhole> {
  void markPuts(Value state, OpOperand &returned) {
    SmallVector<Operation *> puts;
    OpOperand *use = &returned;
    while (Operation *op = use->get().getDefiningOp()) {
      if (Value same = unchangedBy(op)) {
        op->getResult(0).replaceAllUsesWith(same);
        continue;
      }
      if (isNamed(op, {"aten.select_scatter", "aten.copy"}) &&
          decomposeOp(op, *decompositions().find(op)).empty()) {
        op->erase();
        continue;
      }
      if (!isPut(op))
        return;
      puts.push_back(op);
      use = &op->getOpOperand(0);
    }
    for (Operation *put : puts)
      if (use->get() == state)
        put->setAttr(kWholeAttribute, UnitAttr::get(&getContext()));
  }

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    function.walk([&](Operation *op) {
      if (isPlainAttention(op) || isPartialSort(op))
        op->setAttr(kWholeAttribute, UnitAttr::get(&getContext()));
    });
    if (!function.getBody().hasOneBlock())
      return;
    Operation *results = function.front().getTerminator();
    for (BlockArgument state : function.getArguments())
      if (auto number = updatingResult(state); number && *number < results->getNumOperands())
        markPuts(state, results->getOpOperand(*number));
  }
};

} // namespace
} // namespace kiln::decompose
