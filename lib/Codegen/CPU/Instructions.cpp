// Each instruction as LLVM's intrinsic for a CPU, and as plain vector ops for any other.
#include "kiln/Codegen/CPU/Instructions.h"
#include "kiln/IREE/Iree.h"
#include "kiln/Passes.h"

namespace kiln {
#define GEN_PASS_DEF_SELECTINSTRUCTIONS
#include "kiln/Passes.h.inc"

namespace {
struct Intrinsic {
  const Instruction *instruction;
  /// The number of sums, and what the target must have.
  int64_t lanes;
  StringLiteral feature, name;
};
} // namespace

// clang-format off
constexpr Intrinsic kIntrinsics[] = {
  {&kHalfDot,  16, "avx512_bf16", "llvm.x86.avx512bf16.dpbf16ps.512"},
  {&kHalfDot,   4, "bf16",        "llvm.aarch64.neon.bfdot"},
  {&kPairDot,  16, "avx512_vnni", "llvm.x86.avx512.vpdpwssd.512"},
  {&kPairDot,   8, "avx_vnni",    "llvm.x86.avx512.vpdpwssd.256"},
  {&kMixedDot, 16, "avx512_vnni", "llvm.x86.avx512.vpdpbusd.512"},
  {&kMixedDot,  8, "avx_vnni",    "llvm.x86.avx512.vpdpbusd.256"},
  {&kSmallDot, 16, "avx512bw",    "llvm.x86.avx512.pmaddubs.w.512"},
  {&kSmallDot,  8, "avx2",        "llvm.x86.avx2.pmadd.ub.sw"},
  {&kByteDot,   4, "asimddp",     "llvm.aarch64.neon.sdot"},
  {&kByteTile,  4, "i8mm",        "llvm.aarch64.neon.smmla"},
};
// clang-format on

Type typeOf(Element element, MLIRContext *context) {
  Builder b(context);
  // In the order of the enum.
  std::array<Type, 10> types{b.getNoneType(),     b.getF32Type(), b.getF16Type(), b.getBF16Type(),
                             b.getIntegerType(4), b.getI8Type(),  b.getI8Type(),  b.getI8Type(),
                             b.getI16Type(),      b.getI32Type()};
  return types[llvm::to_underlying(element)];
}

static const Intrinsic *intrinsicFor(const Instruction &instruction, Target target, int64_t lanes) {
  const Intrinsic *found = llvm::find_if(kIntrinsics, [&](const Intrinsic &x) {
    return x.instruction == &instruction && x.lanes == lanes && target.has(x.feature);
  });
  return found == std::end(kIntrinsics) ? nullptr : found;
}

static int64_t lanesOf(Value vector) { return cast<VectorType>(vector.getType()).getNumElements(); }

Value widenedIntegers(ImplicitLocOpBuilder &b, Value vector, Type element, bool isSigned) {
  Type type = cast<VectorType>(vector.getType()).clone(element);
  return type == vector.getType() ? vector
         : isSigned               ? Value(arith::ExtSIOp::create(b, type, vector))
                                  : arith::ExtUIOp::create(b, type, vector);
}

static Value picked(ImplicitLocOpBuilder &b, Value vector, int64_t count,
                    function_ref<int64_t(int64_t)> place) {
  return vector::ShuffleOp::create(b, vector, vector, llvm::map_to_vector(llvm::seq(count), place));
}

/// For pairs of int16, this is the form that LLVM makes one instruction of, such as x86's pmaddwd.
static Value emulated(ImplicitLocOpBuilder &b, const Instruction &instruction, Value sums,
                      Value lhs, Value rhs) {
  int64_t lanes = lanesOf(sums), kr = instruction.kr;
  if (kr == 1)
    return vector::FMAOp::create(b, lhs, rhs, sums);
  if (instruction.rows == 2) {
    lhs = picked(b, lhs, lanes * kr, [&](int64_t i) { return i / kr / 2 * kr + i % kr; });
    rhs = picked(b, rhs, lanes * kr, [&](int64_t i) { return i % (2 * kr); });
  }
  Type element = getElementTypeOrSelf(sums);
  auto wide = VectorType::get(lanes * kr, element);
  auto widened = [&](Value x, Element kind) -> Value {
    return element.isF32() ? Value(arith::ExtFOp::create(b, wide, x))
                           : widenedIntegers(b, x, element, kind != Element::U8);
  };
  auto add = [&](Value x, Value y) -> Value {
    return element.isF32() ? Value(arith::AddFOp::create(b, x, y)) : arith::AddIOp::create(b, x, y);
  };
  lhs = widened(lhs, instruction.lhs);
  rhs = widened(rhs, instruction.rhs);
  Value total, products = element.isF32() ? Value(arith::MulFOp::create(b, lhs, rhs))
                                          : arith::MulIOp::create(b, lhs, rhs);
  for (int64_t step : llvm::seq(kr)) {
    Value terms = picked(b, products, lanes, [&](int64_t lane) { return lane * kr + step; });
    total = total ? add(total, terms) : terms;
  }
  return add(sums, total);
}

/// The mark tells which of the target's features the code needs.
static Value called(ImplicitLocOpBuilder &b, const Intrinsic &intrinsic, ValueRange operands,
                    Type result) {
  auto segments = b.getDenseI32ArrayAttr({static_cast<int32_t>(operands.size()), 0});
  return iree::createOp(b, "llvm.call_intrinsic", operands, result,
                        {{"intrin", b.getStringAttr(intrinsic.name)},
                         {"op_bundle_sizes", b.getDenseI32ArrayAttr({})},
                         {"operandSegmentSizes", segments},
                         {"kiln.feature", b.getStringAttr(intrinsic.feature)}})
      ->getResult(0);
}

static Value selected(ImplicitLocOpBuilder &b, const Intrinsic &intrinsic, DotOp op) {
  if (intrinsic.instruction != &kSmallDot)
    return called(b, intrinsic, op.getOperands(), op.getType());
  // It adds only pairs of products, in int16.
  auto pairs = VectorType::get(2 * intrinsic.lanes, b.getI16Type());
  Value halves = called(b, intrinsic, {op.getLhs(), op.getRhs()}, pairs);
  return emulated(b, kPairDot, op.getSums(), halves,
                  createScalarOrSplatConstant(b, b.getLoc(), pairs, 1));
}

bool Instruction::runsOn(Target target, int64_t lanes) const {
  return isPortable || intrinsicFor(*this, target, lanes);
}

Value Instruction::emit(ImplicitLocOpBuilder &b, Target target, Value sums, Value left,
                        Value right) const {
  return intrinsicFor(*this, target, lanesOf(sums))
             ? Value(DotOp::create(b, name, sums, left, right))
             : emulated(b, *this, sums, left, right);
}

static bool isWellFormed(DotOp op, const Intrinsic &intrinsic) {
  const Instruction &instruction = *intrinsic.instruction;
  auto vectorOf = [&](int64_t count, Element element) {
    return VectorType::get(count, typeOf(element, op.getContext()));
  };
  int64_t count = intrinsic.lanes * instruction.kr / instruction.rows;
  return op.getInstruction() == instruction.name &&
         op.getType() == vectorOf(intrinsic.lanes, instruction.sum) &&
         op.getLhs().getType() == vectorOf(count, instruction.lhs) &&
         op.getRhs().getType() == vectorOf(count, instruction.rhs);
}

namespace {

/// It runs last, since @prepare's kernels are made for the target, but run on this machine.
struct SelectInstructions : impl::SelectInstructionsBase<SelectInstructions> {
  void runOnOperation() override {
    Target target = Target::of(getOperation());
    getOperation().walk([&](DotOp op) {
      const Intrinsic *any =
          llvm::find_if(kIntrinsics, [&](const Intrinsic &x) { return isWellFormed(op, x); });
      if (any == std::end(kIntrinsics)) {
        op.emitOpError("is no instruction of any CPU");
        return signalPassFailure();
      }
      ImplicitLocOpBuilder b(op.getLoc(), op);
      const Intrinsic *own = intrinsicFor(*any->instruction, target, any->lanes);
      op.replaceAllUsesWith(
          own ? selected(b, *own, op)
              : emulated(b, *any->instruction, op.getSums(), op.getLhs(), op.getRhs()));
      op.erase();
    });
  }
};

} // namespace
} // namespace kiln
