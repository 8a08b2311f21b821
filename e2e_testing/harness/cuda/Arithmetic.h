// What the PTX manual says of the instructions that compute one value. Approximate ones are exact
// here.
#pragma once

#include "Program.h"

#include <array>
#include <bit>
#include <cfenv>
#include <cmath>
#include <functional>

namespace ptx {

using Wide = __int128;
using Sources = std::array<Bits, 4>;
using Formula = std::function<Bits(const Sources &)>;

inline Wide integerOf(Bits bits, Type type) {
  Bits high = bits << (64 - type.width);
  return type.kind == Type::Signed ? Wide{static_cast<int64_t>(high) >> (64 - type.width)}
                                   : Wide{high >> (64 - type.width)};
}

inline double floatOf(Bits bits, Type type) {
  if (type.width == 64)
    return std::bit_cast<double>(bits);
  if (type.kind == Type::Float && type.width == 16)
    return std::bit_cast<_Float16>(static_cast<uint16_t>(bits));
  return std::bit_cast<float>(static_cast<uint32_t>(bits << (32 - type.width)));
}

template <typename Number> Bits bitsOf(Number number, Type type) {
  if (type.width == 64)
    return std::bit_cast<Bits>(static_cast<double>(number));
  if (type.kind == Type::Float && type.width == 16)
    return std::bit_cast<uint16_t>(static_cast<_Float16>(number));
  Bits bits = std::bit_cast<uint32_t>(static_cast<float>(number));
  if (type.width == 32)
    return bits;
  return std::isnan(number) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline bool isFloat(Type type) { return type.kind >= Type::Float; }

inline Formula onIntegers(const Instruction &op) {
  using Function = Wide (*)(Wide, Wide, Wide, int width);
#define ON_INTEGERS(result) +[](Wide a, Wide b, Wide c, int width) -> Wide { return result; }
  static const std::map<std::string, Function> table{
      {"add", ON_INTEGERS(a + b)},
      {"sub", ON_INTEGERS(a - b)},
      {"mul", ON_INTEGERS(a * b)},
      {"mul.hi", ON_INTEGERS(a * b >> width)},
      {"mad", ON_INTEGERS(a * b + c)},
      {"div", ON_INTEGERS(b ? a / b : -1)},
      {"rem", ON_INTEGERS(b ? a % b : -1)},
      {"neg", ON_INTEGERS(-a)},
      {"abs", ON_INTEGERS(a < 0 ? -a : a)},
      {"min", ON_INTEGERS(std::min(a, b))},
      {"max", ON_INTEGERS(std::max(a, b))},
      {"and", ON_INTEGERS(a & b)},
      {"or", ON_INTEGERS(a | b)},
      {"xor", ON_INTEGERS(a ^ b)},
      {"not", ON_INTEGERS(~a)},
      {"shl", ON_INTEGERS(a << std::min<uint32_t>(b, width))},
      {"shr", ON_INTEGERS(a >> std::min<uint32_t>(b, width))},
      {"bfe", ON_INTEGERS(integerOf(a >> b, {a < 0 ? Type::Signed : Type::Unsigned, int(c)}))},
      {"clz", ON_INTEGERS(std::countl_zero(Bits(a)) - 64 + width)},
      {"popc", ON_INTEGERS(std::popcount(Bits(a)))},
  };
#undef ON_INTEGERS
  auto found = table.find(op.name + (op.has("hi") ? ".hi" : ""));
  if (found == table.end() || op.has("cc") || op.has("sat") ||
      (op.name == "bfe" && op.types[0].kind == Type::Signed))
    return {};
  Type type = op.types[0], third{type.kind, type.width << op.has("wide")};
  return [=, function = found->second](const Sources &x) {
    return function(integerOf(x[0], type), integerOf(x[1], type), integerOf(x[2], third),
                    type.width);
  };
}

inline Formula onFloats(const Instruction &op) {
  using Function = double (*)(double, double, double);
#define ON_FLOATS(result) +[](double a, double b, double c) -> double { return result; }
  static const std::map<std::string, Function> table{
      {"add", ON_FLOATS(a + b)},
      {"sub", ON_FLOATS(a - b)},
      {"mul", ON_FLOATS(a * b)},
      {"div", ON_FLOATS(a / b)},
      {"fma", ON_FLOATS(std::fma(a, b, c))},
      {"neg", ON_FLOATS(-a)},
      {"abs", ON_FLOATS(std::fabs(a))},
      {"copysign", ON_FLOATS(std::copysign(b, a))},
      {"rcp", ON_FLOATS(1 / a)},
      {"sqrt", ON_FLOATS(std::sqrt(a))},
      {"rsqrt", ON_FLOATS(1 / std::sqrt(a))},
      {"ex2", ON_FLOATS(std::exp2(a))},
      {"lg2", ON_FLOATS(std::log2(a))},
      {"min", ON_FLOATS(a == b && std::signbit(b) ? b
                        : a == b                  ? a
                                                  : std::fmin(a, b))},
      {"max", ON_FLOATS(a == b && std::signbit(a) ? b
                        : a == b                  ? a
                                                  : std::fmax(a, b))},
  };
#undef ON_FLOATS
  if (!table.contains(op.name) || op.has("sat"))
    return {};
  return [type = op.types[0], function = table.at(op.name), keepsNan = op.has("NaN")](Sources x) {
    Bits result = 0;
    for (int at = 0; at < type.count * type.width; at += type.width) {
      auto read = [&](int source) { return floatOf(x[source] >> at, type); };
      bool isNan = keepsNan && std::isunordered(read(0), read(1));
      result |= bitsOf(isNan ? NAN : function(read(0), read(1), read(2)), type) << at;
    }
    return result;
  };
}

inline Formula conversion(const Instruction &op) {
  Type to = op.types[0], from = op.types[1];
  double (*round)(double) = op.has("rzi")   ? +[](double x) { return std::trunc(x); }
                            : op.has("rmi") ? +[](double x) { return std::floor(x); }
                            : op.has("rpi") ? +[](double x) { return std::ceil(x); }
                            : op.has("rni") ? +[](double x) { return std::nearbyint(x); }
                                            : +[](double x) { return x; };
  return [=, saturates = op.has("sat")](const Sources &x) -> Bits {
    if (to.count == 2)
      return bitsOf(floatOf(x[0], from), to) << 16 | bitsOf(floatOf(x[1], from), to);
    if (!isFloat(from))
      return isFloat(to) ? bitsOf(static_cast<long double>(integerOf(x[0], from)), to)
                         : integerOf(integerOf(x[0], from), to);
    double number = round(floatOf(x[0], from));
    if (isFloat(to))
      return bitsOf(saturates ? std::fmin(std::fmax(number, 0), 1) : number, to);
    if (std::isnan(number))
      return from.width == 64 || to.width == 64 ? Bits{1} << (to.width - 1) : 0;
    Wide end = Wide{1} << (to.width - (to.kind == Type::Signed));
    return std::clamp<Wide>(static_cast<Wide>(std::clamp(number, -1e20, 1e20)),
                            to.kind == Type::Signed ? -end : 0, end - 1);
  };
}

inline Formula comparison(const Instruction &op) {
  // Whether each holds if the first is less, equal or greater, and if either is NaN.
  static const std::map<std::string, int> orders{
      {"lt", 1},  {"eq", 2},  {"le", 3},   {"gt", 4},   {"ne", 5},   {"ge", 6},   {"num", 7},
      {"nan", 8}, {"ltu", 9}, {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14}};
  int holds = orders.at(op.modifiers[0]);
  // By the comparison's result and the third operand.
  int joined = op.has("and") ? 0b1000 : op.has("or") ? 0b1110 : op.has("xor") ? 0b0110 : 0b1100;
  return [=, type = op.types[0]](const Sources &x) -> Bits {
    auto order = isFloat(type) ? floatOf(x[0], type) <=> floatOf(x[1], type)
                               : integerOf(x[0], type) <=> integerOf(x[1], type);
    int outcome = order < 0 ? 0 : order == 0 ? 1 : order > 0 ? 2 : 3;
    return joined >> (2 * (holds >> outcome & 1) + (x[2] & 1)) & 1;
  };
}

inline Bits permuteBytes(const Sources &x) {
  Bits bytes = x[1] << 32 | static_cast<uint32_t>(x[0]), result = 0;
  for (int at = 0; at < 4; ++at) {
    Bits choice = x[2] >> (4 * at), byte = bytes >> (8 * (choice & 7)) & 255;
    result |= (choice & 8 ? (byte >> 7) * 255 : byte) << (8 * at);
  }
  return result;
}

/// Empty for any other kind of instruction.
inline Formula formulaOf(const Instruction &op) {
  if (op.types.empty())
    return {};
  if (op.name == "cvta" || op.has("param"))
    return [type = op.types[0]](const Sources &x) -> Bits { return integerOf(x[0], type); };
  if (op.name == "cvt" && op.has("tf32") && op.has("rna"))
    return [](const Sources &x) -> Bits {
      return std::isnan(floatOf(x[0], {Type::Float, 32})) ? 0x7fffe000
                                                          : (x[0] + 0x1000) & 0xffffe000;
    };
  if (op.name == "selp")
    return [](const Sources &x) { return x[2] & 1 ? x[0] : x[1]; };
  if (op.name == "prmt" && op.modifiers.empty())
    return permuteBytes;
  Formula formula = op.name == "setp"      ? comparison(op)
                    : op.name == "cvt"     ? conversion(op)
                    : isFloat(op.types[0]) ? onFloats(op)
                                           : onIntegers(op);
  int mode = op.has("rz")   ? FE_TOWARDZERO
             : op.has("rm") ? FE_DOWNWARD
             : op.has("rp") ? FE_UPWARD
                            : FE_TONEAREST;
  if (!formula || mode == FE_TONEAREST)
    return formula;
  return [=](const Sources &x) {
    std::fesetround(mode);
    Bits result = formula(x);
    std::fesetround(FE_TONEAREST);
    return result;
  };
}

} // namespace ptx
