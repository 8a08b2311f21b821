// The instructions with which CPUs add products to a vector of sums.
#pragma once

#include "kiln/Dialect/Kiln/Kiln.h"

namespace kiln {

/// I7 is an int8 within -64 to 64.
enum class Element : uint8_t { Other, F32, F16, BF16, I4, I7, I8, U8, I16, I32 };
Type typeOf(Element element, MLIRContext *context);
/// A vector that has that type already stays as it is.
Value widenedIntegers(ImplicitLocOpBuilder &b, Value vector, Type element, bool isSigned);

struct Instruction {
  StringLiteral name;
  Element lhs, rhs, sum;
  /// The products that it adds to each sum, from consecutive steps of K.
  int64_t kr;
  /// With 1, the operands have `kr` elements for each sum. With 2, each has two runs of `kr`, and
  /// the sums are their 2 x 2 matrix.
  int64_t rows = 1;
  /// Whether plain vector ops are quick too, so that any CPU may use it on vectors of any length.
  bool isPortable = false;

  bool runsOn(Target target, int64_t lanes) const;
  Value emit(ImplicitLocOpBuilder &b, Target target, Value sums, Value left, Value right) const;
};

// clang-format off
//                                      name       lhs            rhs            sum           kr rows
inline constexpr Instruction kFma      {"fma",     Element::F32,  Element::F32,  Element::F32, 1, 1, true};
inline constexpr Instruction kHalfDot  {"bf16",    Element::BF16, Element::BF16, Element::F32, 2};
inline constexpr Instruction kPairDot  {"i16",     Element::I16,  Element::I16,  Element::I32, 2, 1, true};
inline constexpr Instruction kMixedDot {"u8_i8",   Element::U8,   Element::I8,   Element::I32, 4};
inline constexpr Instruction kSmallDot {"u8_i7",   Element::U8,   Element::I7,   Element::I32, 4};
inline constexpr Instruction kByteDot  {"i8",      Element::I8,   Element::I8,   Element::I32, 4};
inline constexpr Instruction kByteTile {"i8_tile", Element::I8,   Element::I8,   Element::I32, 8, 2};
// clang-format on

} // namespace kiln
