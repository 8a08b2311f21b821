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
  auto [b, views, kernels] = context;
  iree::Buffer result = newBuffer(views, pad);
  View source = views.of(pad.getSource());
  Shape shape = views.shape(pad.getSource()), before = sizesOf(views, pad.getMixedLowPad());
  auto emit = [&](iree::KernelBody &body) {
    Shape at = body.unflatten(body.item(), body.import(result.shape));
    Value isInside = arith::ConstantIntOp::create(body, 1, 1);
    for (auto [index, first, size] : llvm::zip(at, body.import(before), body.import(shape))) {
      index = index - first;
      Value fits = arith::CmpIOp::create(body, arith::CmpIPredicate::ult, index.materialize(body),
                                         size.materialize(body));
      isInside = arith::AndIOp::create(body, isInside, fits);
    }
    auto finish = [&](Value value) {
      body.store(value, body.memory({}), body.item());
      scf::YieldOp::create(body);
    };
    scf::IfOp::create(
        body, isInside, [&](OpBuilder &, Location) { finish(readView(body, source, at)); },
        [&](OpBuilder &, Location) { finish(body.importNumber(element)); });
  };
  return kernels.dispatch(b, "pad", product(result.shape), source.buffer, result, emit);
}

/// Gives the tensors of bools the type in which the kernels store them.
static void widenBools(func::FuncOp function) {
  Builder types(function);
  auto widen = [&](Value value) {
    auto type = dyn_cast<RankedTensorType>(value.getType());
    if (type && type.getElementType().isInteger(1))
      value.setType(type.clone(types.getI32Type()));
  };
  function.walk([&](Block *block) { llvm::for_each(block->getArguments(), widen); });
  function.walk([&](Operation *op) {
    llvm::for_each(op->getResults(), widen);
    DenseIntElementsAttr bits;
    if (matchPattern(op, m_Constant(&bits)) && bits.getElementType().isInteger(1))
      op->setAttr("value", bits.mapValues(types.getI32Type(),
                                          [](const APInt &bit) { return bit.zext(32); }));
    if (auto read = dyn_cast<tensor::ExtractOp>(op); read && read.getType().isInteger(1)) {
      ImplicitLocOpBuilder b(op->getLoc(), op->getNextNode());
      read.getResult().setType(types.getI32Type());
      auto bit = arith::TruncIOp::create(b, types.getI1Type(), read);
      read.getResult().replaceAllUsesExcept(bit, bit);
    }
  });
  function.setType(types.getFunctionType(function.front().getArgumentTypes(),
                                         function.front().getTerminator()->getOperandTypes()));
}

/// Mesa 22 gets the order of a constant and a widened int32 wrong. GPUs compare in halves anyway.
static void compareInHalves(arith::CmpIOp op) {
  using enum arith::CmpIPredicate;
  arith::CmpIPredicate order = op.getPredicate();
  if (!op.getLhs().getType().isInteger(64) || order == eq || order == ne)
    return;
  ImplicitLocOpBuilder b(op.getLoc(), op);
  auto compare = [&](arith::CmpIPredicate predicate, int64_t shift) -> Value {
    Value lhs = halfOf(b, op.getLhs(), shift);
    return arith::CmpIOp::create(b, predicate, lhs, halfOf(b, op.getRhs(), shift));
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
        .Case([&](linalg::FillOp op) {
          // IREE would let all ops that start from a kernel without inputs update the same memory.
          bool startsSum = llvm::any_of(op->getUsers(), llvm::IsaPred<linalg::LinalgOp>);
          return startsSum ? Value() : emitThreads(context, op);
        })
        .Case([&](linalg::LinalgOp op) {
          return op->hasAttr(kTensorCoresAttribute) ? Value() : emitThreads(context, op);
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
    iree::Kernels kernels(getOperation(), isVulkan ? iree::Device::Vulkan : iree::Device::Cuda,
                          wideBools ? 32 : 8);
    ImplicitLocOpBuilder b(forward.getLoc(), &getContext());
    Views views(b);
    rewrite({b, views, kernels}, forward.front());
    if (wideBools)
      widenBools(forward);
    for (Operation &op : getOperation())
      if (isVulkan && !isa<func::FuncOp>(op))
        op.walk(compareInHalves);
  }
};

} // namespace
} // namespace kiln
