// IREE's own code generator fails on many valid ops for a GPU, so it gets only the matmuls that
// suit tensor cores.
#include "kiln/Passes.h"
#include "kiln/Tuning/ScalarKernels.h"

namespace kiln {
#define GEN_PASS_DEF_GENERATEGPUKERNELS
#include "kiln/Passes.h.inc"

/// Copies `source` into the elements of `target` from `offsets` on. An empty `steps` means 1.
static Value emitInsert(const KernelContext &context, Value source, const iree::Buffer &target,
                        const Shape &offsets, const Shape &steps = {}) {
  auto [b, views, kernels] = context;
  View from = views.of(source);
  Shape shape = views.shape(source), strides = contiguousStrides(target.shape);
  Size first = positionOf(0, strides, offsets);
  for (auto [stride, step] : llvm::zip(strides, steps))
    stride = stride * step;
  Value result =
      kernels.dispatch(b, "copy", product(shape), from.buffer, target, [&](iree::KernelBody &body) {
        Shape at = body.unflatten(body.item(), body.import(shape));
        body.store(readView(body, from, at), body.memory({}),
                   positionOf(body.import(first), body.import(strides), at));
      });
  views.noteShape(result, target.shape);
  return result;
}

static iree::Buffer newBuffer(Views &views, Value like) {
  return {{}, cast<RankedTensorType>(like.getType()), views.shape(like)};
}

static Value emitConcat(const KernelContext &context, tensor::ConcatOp concat) {
  iree::Buffer result = newBuffer(context.views, concat);
  Shape offsets(concat.getRank(), 0);
  for (Value input : concat.getInputs()) {
    result.value = emitInsert(context, input, result, offsets);
    Size &offset = offsets[concat.getDim()];
    offset = offset + context.views.shape(input)[concat.getDim()];
  }
  return result.value;
}

static Shape sizesOf(Views &views, ArrayRef<OpFoldResult> mixed) {
  return llvm::map_to_vector<4>(mixed, [&](OpFoldResult size) { return views.size(size); });
}

static Value emitPad(const KernelContext &context, tensor::PadOp pad) {
  Value element = pad.getConstantPaddingValue();
  if (!element || (pad.getRegion().isAncestor(element.getParentRegion()) &&
                   !matchPattern(element, m_Constant())))
    return {};
  iree::Buffer result = newBuffer(context.views, pad);
  result.value = context.kernels.dispatch(
      context.b, "fill", product(result.shape), {}, result, [&](iree::KernelBody &body) {
        body.store(body.importNumber(element), body.memory({}), body.item());
      });
  return emitInsert(context, pad.getSource(), result, sizesOf(context.views, pad.getMixedLowPad()));
}

/// A matmul of 16-bit floats whose sizes are multiples of a tensor core's tile.
static bool suitsTensorCores(linalg::LinalgOp op, ArrayRef<std::string> elements) {
  if (!linalg::isaContractionOpInterface(op) || op.hasDynamicShape() ||
      !llvm::is_contained(elements,
                          llvm::formatv("{0}", getElementTypeOrSelf(op->getOperand(0))).str()))
    return false;
  linalg::ContractionDimensions dims = *linalg::inferContractionDims(op);
  SmallVector<int64_t> extents = op.getStaticLoopRanges();
  return llvm::all_of(std::array{dims.m, dims.n, dims.k}, [&](ArrayRef<unsigned> loops) {
    return !loops.empty() && extents[loops.back()] % 16 == 0;
  });
}

/// Mesa 22 gets the order of a constant and a widened int32 wrong. GPUs compare in halves anyway.
static void compareInHalves(arith::CmpIOp op) {
  using enum arith::CmpIPredicate;
  arith::CmpIPredicate order = op.getPredicate();
  if (!op.getLhs().getType().isInteger(64) || order == eq || order == ne)
    return;
  ImplicitLocOpBuilder b(op.getLoc(), op);
  auto compare = [&](arith::CmpIPredicate predicate, int64_t shift) -> Value {
    auto half = [&](Value whole) {
      Value bits = arith::ShRUIOp::create(b, whole, arith::ConstantIntOp::create(b, shift, 64));
      return arith::TruncIOp::create(b, b.getI32Type(), bits);
    };
    Value lhs = half(op.getLhs());
    return arith::CmpIOp::create(b, predicate, lhs, half(op.getRhs()));
  };
  auto unsignedOrder = order == slt   ? ult
                       : order == sle ? ule
                       : order == sgt ? ugt
                       : order == sge ? uge
                                      : order;
  Value isTied = compare(eq, 32), low = compare(unsignedOrder, 0);
  op.replaceAllUsesWith(arith::SelectOp::create(b, isTied, low, compare(order, 32)).getResult());
  op.erase();
}

namespace {

struct GenerateGpuKernels : impl::GenerateGpuKernelsBase<GenerateGpuKernels> {
  using Base::Base;

  Value kernelsFor(const KernelContext &context, Operation *op) {
    Views &views = context.views;
    return TypeSwitch<Operation *, Value>(op)
        .Case([&](linalg::LinalgOp op) {
          return suitsTensorCores(op, tensorCores) ? Value() : emitThreads(context, op);
        })
        .Case([&](scf::ForOp op) { return emitUpdateLoop(context, op); })
        .Case([&](tensor::ConcatOp op) { return emitConcat(context, op); })
        .Case([&](tensor::PadOp op) { return emitPad(context, op); })
        .Case([&](tensor::ExtractSliceOp op) {
          return emitInsert(context, op, newBuffer(views, op), {});
        })
        .Case([&](tensor::InsertSliceOp op) {
          return op.getSourceType().getRank() != op.getType().getRank()
                     ? Value()
                     : emitInsert(context, op.getSource(), emitCopy(context, op.getDest()),
                                  sizesOf(views, op.getMixedOffsets()),
                                  sizesOf(views, op.getMixedStrides()));
        })
        .Default(Value());
  }

  /// From the last op, so that views which all their users read through are dead when reached.
  void rewrite(const KernelContext &context, Block &block) {
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(llvm::reverse(block)))) {
      if (isOpTriviallyDead(op)) {
        op->erase();
        continue;
      }
      context.b.setLoc(op->getLoc());
      context.b.setInsertionPoint(op);
      if (Value replacement = kernelsFor(context, op)) {
        op->getResult(0).replaceAllUsesWith(replacement);
        op->erase();
      } else if (isa<scf::SCFDialect>(op->getDialect())) {
        for (Region &region : op->getRegions())
          for (Block &nested : region)
            rewrite(context, nested);
      }
    }
  }

  void runOnOperation() override {
    // @prepare runs on the host.
    auto forward = getOperation().lookupSymbol<func::FuncOp>("forward");
    if (!forward || !forward.getBody().hasOneBlock()) {
      getOperation().emitError("expected a function @forward of one block");
      return signalPassFailure();
    }
    iree::Kernels kernels(getOperation(), isVulkan ? iree::Device::Vulkan : iree::Device::Cuda);
    ImplicitLocOpBuilder b(forward.getLoc(), &getContext());
    Views views(b);
    rewrite({b, views, kernels}, forward.front());
    for (Operation &op : getOperation())
      if (isVulkan && !isa<func::FuncOp>(op))
        op.walk(compareInHalves);
  }
};

} // namespace
} // namespace kiln
