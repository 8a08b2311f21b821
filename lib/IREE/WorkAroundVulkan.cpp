// What the kernels and their callers must avoid for IREE's Vulkan code and the drivers.
#include "kiln/Codegen/Common/ScalarKernels.h"
#include "kiln/Passes.h"
#include "kiln/Support/Scalar.h"

namespace kiln {
#define GEN_PASS_DEF_WORKAROUNDVULKAN
#include "kiln/Passes.h.inc"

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

/// Mesa 22 takes x * 0 and 0 / x for 0, whatever x is. With both signs flipped it computes them.
static void avoidPositiveZero(Operation *op) {
  auto isZero = [](Value value) { return matchPattern(value, m_PosZeroFloat()); };
  if (!isa<arith::MulFOp, arith::DivFOp>(op) || llvm::none_of(op->getOperands(), isZero))
    return;
  ImplicitLocOpBuilder b(op->getLoc(), op);
  for (OpOperand &operand : op->getOpOperands())
    operand.set(b.createOrFold<arith::NegFOp>(operand.get()));
}

/// A driver multiplies by a reciprocal, which is inexact, and is flushed to zero for a huge
/// divisor.
static void divideExactly(arith::DivFOp op, bool hasFma) {
  if (!op.getType().isF32())
    return;
  ImplicitLocOpBuilder b(op.getLoc(), op);
  Scalar x(b, op.getLhs(), op.getType()), y(b, op.getRhs(), op.getType());
  Scalar scale = (y.apply<math::AbsFOp>() > 0x1p126).select(y.like(0.25), y.like(1));
  x = x * scale;
  y = y * scale;
  Scalar quotient = x / y;
  if (hasFma) {
    Value rest = math::FmaOp::create(b, -quotient, y, x);
    Scalar better(b, math::FmaOp::create(b, rest, y.like(1) / y, quotient), op.getType());
    Scalar size = better.apply<math::AbsFOp>();
    quotient = ((size > 0) & (size < INFINITY)).select(better, quotient);
  }
  op.replaceAllUsesWith(Value(quotient));
  op.erase();
}

/// NVIDIA's driver drops a rounding to float16 if the value is widened again. So the float32 is
/// rounded first, unless it is only stored.
static void roundBeforeNarrowing(arith::TruncFOp op) {
  if (!op.getType().isF16() || !op.getIn().getType().isF32() ||
      llvm::all_of(op->getUsers(), llvm::IsaPred<memref::StoreOp, vector::FromElementsOp>))
    return;
  ImplicitLocOpBuilder b(op.getLoc(), op);
  Type word = b.getIntegerType(32, false);
  Scalar x(b, op.getIn(), b.getF32Type()), size = x.apply<math::AbsFOp>();
  // The last bit of this sum is that of a float16, whether normal or subnormal.
  Scalar power = (size.bitcast(word) & size.bitcast(word).like(0x7f800000)).bitcast(x.dtype());
  Scalar large = (power < 0x1p-14).select(x.like(0.5), power * 0x1p13);
  Scalar rounded =
      (size > std::nextafter(65520.F, 0.F)).select(x.like(INFINITY), (size + large) - large);
  op.getInMutable().set(math::CopySignOp::create(b, rounded, x));
}

namespace {

struct WorkAroundVulkan : impl::WorkAroundVulkanBase<WorkAroundVulkan> {
  void runOnOperation() override {
    Target target = Target::of(getOperation());
    if (!target.isVulkan())
      return;
    auto forward = getOperation().lookupSymbol<func::FuncOp>("forward");
    if (iree::widensBools(target) && forward && forward.getBody().hasOneBlock())
      widenBools(forward);
    for (Operation &op : getOperation()) {
      if (!isa<func::FuncOp>(op)) {
        op.walk(compareInHalves);
        op.walk([&](arith::DivFOp division) { divideExactly(division, target.has("fma")); });
        op.walk(roundBeforeNarrowing);
        op.walk(avoidPositiveZero);
      }
    }
  }
};

} // namespace
} // namespace kiln
