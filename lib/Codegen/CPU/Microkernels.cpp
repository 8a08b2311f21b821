#include "kiln/Codegen/CPU/Microkernels.h"

namespace kiln {

// clang-format off
/// From the most preferred.
constexpr Microkernel kMicrokernels[] = {
  // name       storage         instruction  mr  nr
  {"i8_tile",   Element::I8,    &kByteTile,  12, 8},
  {"i8",        Element::I8,    &kByteDot,   12, 8},
  {"u8_i8",     Element::I8,    &kMixedDot,  12, 8},
  {"u8_i7",     Element::I8,    &kSmallDot,  12, 8},
  {"i16_i4",    Element::I4,    &kPairDot,   12, 8},
  {"i16_i8",    Element::I8,    &kPairDot,   12, 8},
  {"i16",       Element::I16,   &kPairDot,   12, 8},
  {"bf16",      Element::BF16,  &kHalfDot,   12, 8},
  {"f32_i4",    Element::I4,    &kFma,       12, 8},
  {"f32_i8",    Element::I8,    &kFma,       12, 8},
  {"f32_f16",   Element::F16,   &kFma,       12, 8},
  {"f32_bf16",  Element::BF16,  &kFma,       12, 8},
  {"f32",       Element::F32,   &kFma,       12, 8},
  {"generic",   Element::Other, nullptr,     12, 8},
};
// clang-format on

Element elementOf(Operation *widening, Value tensor) {
  Type type = widening->getOperand(0).getType();
  if (isa<arith::ExtUIOp>(widening))
    return type.isInteger(8) ? Element::U8 : Element::Other;
  if (type.isInteger(8))
    return tensor && hasSevenBits(tensor) ? Element::I7 : Element::I8;
  return type.isInteger(16) ? Element::I16 : type.isBF16() ? Element::BF16 : Element::Other;
}

static bool takesAsStored(const Instruction &instruction, Element lhs, Element rhs) {
  auto holds = [](Element operand, Element given) {
    return given == operand || (given == Element::I7 && operand == Element::I8);
  };
  return holds(instruction.lhs, lhs) && holds(instruction.rhs, rhs);
}

bool multipliesAsStored(Target target, Element lhs, Element rhs) {
  return llvm::any_of(kMicrokernels, [&](const Microkernel &kernel) {
    return kernel.instruction && kernel.instruction->runsOn(target, target.lanes()) &&
           takesAsStored(*kernel.instruction, lhs, rhs);
  });
}

/// Whether the instruction computes the group's reduction. Notes which factors have no sign.
static bool multiplies(const Instruction &instruction, const ContractionGroup &group,
                       Packing &packing) {
  if (&instruction == &kFma)
    return group.weight != nullptr;
  if (group.products)
    return &instruction == &kPairDot &&
           group.iterations(group.reductionLoops).staticValue() <= kDeepestByteSum;
  auto factors = widenedFactors(*group.reduction->body);
  if (!factors || packing.kernel->storage == Element::I4)
    return false;
  Element lhs = elementOf((*factors)[group.lhs()], {});
  Element rhs = elementOf((*factors)[*group.rhs], group.inputs[*group.rhs].buffer.value);
  std::tie(packing.isLhsSigned, packing.isSigned) =
      std::pair(lhs != Element::U8, rhs != Element::U8);
  if (&instruction != &kPairDot)
    return takesAsStored(instruction, lhs, rhs);
  return group.initial.getType().isInteger(32) && lhs != Element::Other && rhs != Element::Other;
}

/// How `kernel` would pack the group's RHS, or nothing if it cannot compute the group.
static std::optional<Packing> packingFor(const Microkernel &kernel, const ContractionGroup &group,
                                         Target target) {
  constexpr int64_t kNibblesPerWord = 8;
  const Instruction *instruction = kernel.instruction;
  if (!group.rhs)
    return instruction ? std::nullopt : std::optional(Packing{&kernel, {}});
  const View &lhs = group.inputs[group.lhs()], &rhs = group.inputs[*group.rhs];
  Builder b(group.initial.getContext());
  Type dequantised = group.products ? Type(b.getI16Type()) : b.getF32Type();
  Packing packing{&kernel, group.isDequantised ? dequantised : rhs.buffer.type.getElementType()};
  if (!instruction)
    return packing;

  bool holdsLhs =
      !lhs.buffer.type || lhs.buffer.type.getElementTypeBitWidth() <=
                              typeOf(instruction->lhs, b.getContext()).getIntOrFloatBitWidth();
  bool isNibbles = kernel.storage == Element::I4;
  std::optional<int64_t> lowest =
      isNibbles && packing.type.isInteger(8) ? lowestNibble(rhs.buffer.value) : std::nullopt;
  const Size &columns = group.extents[group.vectorLoop];
  bool fillsLanes = !columns.isStatic() || columns.staticValue() >= target.lanes();
  if (!instruction->runsOn(target, fillsLanes ? target.lanes() : 0) ||
      !multiplies(*instruction, group, packing) || !holdsLhs ||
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
    if (!packing)
      packing = packingFor(kernel, group, target);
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
