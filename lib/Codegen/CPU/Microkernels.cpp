#include "kiln/Codegen/CPU/Microkernels.h"

namespace kiln {

static Value emitFma(ImplicitLocOpBuilder &b, Value sums, Value lhs, Value rhs) {
  return vector::FMAOp::create(b, lhs, rhs, sums);
}

/// In the form that LLVM makes one instruction of, such as x86's pmaddwd.
static Value emitPairDot(ImplicitLocOpBuilder &b, Value sums, Value lhs, Value rhs) {
  int64_t lanes = cast<VectorType>(sums.getType()).getNumElements();
  auto wide = VectorType::get(2 * lanes, b.getI32Type());
  lhs = arith::ExtSIOp::create(b, wide, lhs);
  Value products = arith::MulIOp::create(b, lhs, arith::ExtSIOp::create(b, wide, rhs));
  auto everyOther = [&](int64_t first) -> Value {
    auto places = llvm::map_to_vector(llvm::seq(lanes), [&](int64_t i) { return 2 * i + first; });
    return vector::ShuffleOp::create(b, products, products, places);
  };
  Value even = everyOther(0), odd = everyOther(1);
  return arith::AddIOp::create(b, sums, arith::AddIOp::create(b, even, odd));
}

// clang-format off
//                             lhs           rhs           sum           kr lanes
constexpr Instruction kFma    {Element::F32, Element::F32, Element::F32, 1, 0, emitFma};
constexpr Instruction kPairDot{Element::I16, Element::I16, Element::I32, 2, 0, emitPairDot};

/// From the most preferred.
constexpr Microkernel kMicrokernels[] = {
  // name       feature  storage         instruction  mr  nr
  {"i16_i4",    "",      Element::I4,    &kPairDot,   12, 8},
  {"i16_i8",    "",      Element::I8,    &kPairDot,   12, 8},
  {"i16",       "",      Element::I16,   &kPairDot,   12, 8},
  {"f32_i4",    "",      Element::I4,    &kFma,       12, 8},
  {"f32_i8",    "",      Element::I8,    &kFma,       12, 8},
  {"f32_f16",   "",      Element::F16,   &kFma,       12, 8},
  {"f32_bf16",  "",      Element::BF16,  &kFma,       12, 8},
  {"f32",       "",      Element::F32,   &kFma,       12, 8},
  {"generic",   "",      Element::Other, nullptr,     12, 8},
};
// clang-format on

Type typeOf(Element element, MLIRContext *context) {
  Builder b(context);
  // In the order of the enum.
  std::array<Type, 8> types{b.getNoneType(),     b.getF32Type(), b.getF16Type(), b.getBF16Type(),
                            b.getIntegerType(4), b.getI8Type(),  b.getI16Type(), b.getI32Type()};
  return types[llvm::to_underlying(element)];
}

static bool runsOn(const Microkernel &kernel, Target target) {
  int64_t lanes = kernel.instruction ? kernel.instruction->lanes : 0;
  return (kernel.feature.empty() || target.has(kernel.feature)) &&
         (lanes == 0 || lanes == target.lanes());
}

bool multipliesBytesAsInt16(Target target) {
  const Microkernel *first = llvm::find_if(kMicrokernels, [&](const Microkernel &kernel) {
    return runsOn(kernel, target) && kernel.instruction && kernel.instruction->sum == Element::I32;
  });
  return first->instruction->lhs == Element::I16;
}

/// How `kernel` would pack the group's RHS, or nothing if it cannot compute the group.
static std::optional<Packing> packingFor(const Microkernel &kernel, const ContractionGroup &group) {
  constexpr int64_t kNibblesPerWord = 8;
  // So many products of two differences of bytes still fit an int32.
  constexpr int64_t kDeepestLevelSum = 1 << 15;
  const Instruction *instruction = kernel.instruction;
  if (!group.rhs)
    return instruction ? std::nullopt : std::optional(Packing{&kernel, {}});
  const View &lhs = group.inputs[group.lhs()], &rhs = group.inputs[*group.rhs];
  Builder b(group.initial.getContext());
  Type dequantised = group.products ? Type(b.getI16Type()) : b.getF32Type();
  Packing packing{&kernel, group.isDequantised ? dequantised : rhs.buffer.type.getElementType()};
  if (!instruction)
    return packing;

  bool sumsLevels = group.products && instruction->lhs == Element::I16 &&
                    group.iterations(group.reductionLoops).staticValue() <= kDeepestLevelSum;
  bool multiplies = instruction->sum == Element::F32
                        ? group.weight != nullptr
                        : sumsLevels || (sumsByteProducts(*group.reduction->body) &&
                                         kernel.storage != Element::I4);
  bool holdsLhs =
      !lhs.buffer.type || lhs.buffer.type.getElementTypeBitWidth() <=
                              typeOf(instruction->lhs, b.getContext()).getIntOrFloatBitWidth();
  bool isNibbles = kernel.storage == Element::I4;
  std::optional<int64_t> lowest =
      isNibbles && packing.type.isInteger(8) ? lowestNibble(rhs.buffer.value) : std::nullopt;
  const Size &columns = group.extents[group.vectorLoop];
  bool fillsLanes = !columns.isStatic() || columns.staticValue() >= instruction->lanes;
  if (!multiplies || !holdsLhs || !fillsLanes ||
      (isNibbles ? !lowest : packing.type != typeOf(kernel.storage, b.getContext())))
    return std::nullopt;
  packing.steps = isNibbles ? kNibblesPerWord : instruction->kr;
  if (packing.steps == 1)
    return packing;

  if (group.reductionLoops.empty() || rhs.strides[group.vectorLoop].is(0))
    return std::nullopt;
  int64_t last = group.reductionLoops.back(), k = group.extents[last].staticValue();
  auto isSameInWord = [&](int64_t scale) { return group.inputs[scale].strides[last].is(0); };
  bool loadsWordOfLhs = lhs.strides[last].is(1) && lhs.strides[group.vectorLoop].is(0);
  if (k < packing.steps || !llvm::all_of(group.scales, isSameInWord) ||
      (instruction->kr > 1 && !loadsWordOfLhs) ||
      ((isNibbles || group.products) && k % packing.steps != 0))
    return std::nullopt;
  packing.overlap = (packing.steps - k % packing.steps) % packing.steps;
  if (isNibbles)
    std::tie(packing.type, packing.isSigned) = std::pair(b.getI32Type(), *lowest < 0);
  return packing;
}

Packing chooseMicrokernel(ContractionGroup &group, Target target) {
  std::optional<Packing> packing;
  for (const Microkernel &kernel : kMicrokernels)
    if (!packing && runsOn(kernel, target))
      packing = packingFor(kernel, group);
  if (packing->steps == 1)
    return *packing;
  int64_t last = group.reductionLoops.back();
  packing->loop = std::ssize(group.extents);
  group.extents[last] = ceilDiv(group.extents[last], packing->steps);
  group.extents.push_back(packing->steps);
  for (View &view : group.inputs) {
    view.strides.push_back(view.strides[last]);
    view.strides[last] = view.strides[last] * packing->steps;
  }
  return *packing;
}

} // namespace kiln
