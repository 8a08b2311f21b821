#include "kiln/Passes.h"
#include "kiln/Tuning/OpenKernels.h"

namespace kiln {
#define GEN_PASS_DEF_GENERATECPUKERNELS
#include "kiln/Passes.h.inc"

// Padding, concatenation and scalar formulas keep the order in which kernels stored their
// inputs, so that a convolutional network stays channels-last throughout.

static Value storedValue(Value tensor) { return tensor.getDefiningOp()->getOperand(0); }

static Value padAsStored(ImplicitLocOpBuilder &b, Views &views, tensor::PadOp pad) {
  auto order = views.storedOrder(pad.getSource());
  Value element = pad.getConstantPaddingValue();
  if (!order || !element || pad.getRegion().isAncestor(element.getParentRegion()))
    return {};
  Type type = pad.getType().clone(applyPermutation(pad.getType().getShape(), *order));
  return views.reordered(tensor::PadOp::create(b, type, storedValue(pad.getSource()),
                                               applyPermutation(pad.getMixedLowPad(), *order),
                                               applyPermutation(pad.getMixedHighPad(), *order),
                                               element),
                         *order);
}

static Value concatAsStored(ImplicitLocOpBuilder &b, Views &views, tensor::ConcatOp concat) {
  auto orders = llvm::map_to_vector(concat.getInputs(),
                                    [&](Value input) { return views.storedOrder(input); });
  if (!orders.front() || !llvm::all_equal(orders))
    return {};
  const SmallVector<int64_t> &order = *orders.front();
  Type type = concat.getType().clone(applyPermutation(concat.getType().getShape(), order));
  return views.reordered(
      tensor::ConcatOp::create(b, type, invertPermutationVector(order)[concat.getDim()],
                               llvm::map_to_vector(concat.getInputs(), storedValue)),
      order);
}

static Value mapAsStored(ImplicitLocOpBuilder &b, Views &views, linalg::GenericOp op) {
  SmallVector<AffineMap> maps = op.getIndexingMapsArray();
  if (op.getNumResults() != 1 || !maps.back().isIdentity() || isCopy(op) ||
      op.payloadUsesValueFromOperand(op.getDpsInitOperand(0)) ||
      llvm::any_of(op->getUsers(), llvm::IsaPred<func::ReturnOp>))
    return {};
  SmallVector<Value> alike;
  for (OpOperand *input : op.getDpsInputOperands())
    if (op.getMatchingIndexingMap(input).isIdentity())
      alike.push_back(input->get());
  for (auto read : op.getBody()->getOps<tensor::ExtractOp>())
    alike.push_back(read.getTensor());
  for (Value input : alike) {
    auto order = views.storedOrder(input);
    if (!order || order->size() != op.getNumLoops())
      continue;
    b.setInsertionPoint(op);
    auto type = cast<RankedTensorType>(op.getResult(0).getType());
    Shape sizes = views.shape(op.getResult(0));
    SmallVector<Value> dynamicSizes;
    for (int64_t dim : *order)
      if (type.isDynamicDim(dim))
        dynamicSizes.push_back(sizes[dim].materialize(b));
    type = type.clone(applyPermutation(type.getShape(), *order));
    Value empty = tensor::EmptyOp::create(b, type, dynamicSizes);
    auto stored = cast<linalg::GenericOp>(b.clone(*op));
    maps.back() = AffineMap::getPermutationMap(*order, op.getContext());
    stored.setIndexingMapsAttr(b.getAffineMapArrayAttr(maps));
    stored.getOutputsMutable().assign(empty);
    stored.getResult(0).setType(type);
    return views.reordered(stored.getResult(0), *order);
  }
  return {};
}

namespace {

struct GenerateCpuKernels : impl::GenerateCpuKernelsBase<GenerateCpuKernels> {
  using Base::Base;

  void rewrite(func::FuncOp function, iree::Kernels &kernels, const CpuTarget &target) {
    SmallVector<Operation *> ops;
    function.walk([&](Operation *op) {
      if (isa<linalg::GenericOp, tensor::PadOp, tensor::ConcatOp>(op))
        ops.push_back(op);
    });

    ImplicitLocOpBuilder b(function.getLoc(), &getContext());
    Views views(b);
    // Replaced ops stay until the end, since views and nests refer to their values.
    Places available;
    for (auto [place, op] : llvm::enumerate(ops))
      available[op] = place;
    KernelContext context{b, views, kernels};
    OpenKernels open;
    for (Operation *op : ops) {
      if (!available.erase(op))
        continue;
      b.setLoc(op->getLoc());
      b.setInsertionPoint(op);
      Value replaced = op->getResult(0), replacement;
      if (auto pad = dyn_cast<tensor::PadOp>(op)) {
        replacement = padAsStored(b, views, pad);
      } else if (auto concat = dyn_cast<tensor::ConcatOp>(op)) {
        replacement = concatAsStored(b, views, concat);
      } else if (auto nest = matchNest(b, views, cast<linalg::GenericOp>(op), target)) {
        for (const Stage &stage : nest->epilogue)
          available.erase(stage.body->getParentOp());
        replaced = nest->result;
        available.erase(replaced.getDefiningOp());
        replacement = emitNest(context, *nest, target, open);
      } else if (auto rows = matchRows(context, cast<linalg::GenericOp>(op), available)) {
        for (const Rows::Step &step : rows->steps)
          available.erase(step.result.getDefiningOp());
        replaced = rows->steps.back().result;
        replacement = emitRows(context, *rows, target, open);
      } else {
        replacement = mapAsStored(b, views, cast<linalg::GenericOp>(op));
      }
      if (replacement)
        replaced.replaceAllUsesWith(replacement);
    }
    iree::eraseDeadOps(function);
  }

  void runOnOperation() override {
    if (vectorBits < 32 || vectorRegisters < 4 || threads < 1) {
      getOperation().emitError(
          "a target needs vectors of 32 bits, 4 registers and 1 thread at least");
      return signalPassFailure();
    }
    iree::Kernels kernels(getOperation(), iree::Device::Cpu);
    kernels.threads = threads;
    for (auto function : llvm::to_vector(getOperation().getOps<func::FuncOp>())) {
      if (failed(requireTensors(function)))
        return signalPassFailure();
      rewrite(function, kernels, {vectorBits / 32, vectorRegisters, threads});
    }
  }
};

} // namespace
} // namespace kiln
