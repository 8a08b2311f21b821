#include "kiln/Support/Math.h"

#include <cmath>

namespace kiln {

using std::numbers::ln2, std::numbers::pi;

Scalar polynomial(Scalar x, int count, function_ref<double(int)> coefficient) {
  Scalar sum = x.like(coefficient(count - 1));
  for (int power = count - 2; power >= 0; --power)
    sum = sum * x + coefficient(power);
  return sum;
}

Scalar fusedPolynomial(Scalar x, ArrayRef<double> coefficients) {
  Scalar sum = x.like(coefficients.back());
  for (double coefficient : llvm::reverse(coefficients.drop_back()))
    sum = sum.apply<math::FmaOp>(x, x.like(coefficient));
  return sum;
}

// It is exp(rest) * 2 ** n.
Scalar float32Exp(ImplicitLocOpBuilder &b, Scalar x) {
  // A minimax fit, good to 4e-9 while |rest| is at most log(2) / 2.
  constexpr std::array kSeries{1.0,          1.0,           0.499999934,  0.166665205,
                               0.0416683899, 0.00836873581, 0.00138145599};
  // The first part of log(2), times any n, is exact.
  constexpr double kHigh = 0x1.62e4p-1, kLow = std::numbers::ln2 - kHigh;
  // At the lower end n is -254, which makes both factors 0. So a masked score does not underflow,
  // which is slow on some CPUs.
  x = (x < -176).select(x.like(-176), x);
  x = (x > 89).select(x.like(89), x);
  Scalar n = (x * std::numbers::log2e).apply<math::RoundEvenOp>();
  Scalar rest = n.apply<math::FmaOp>(x.like(-kLow), n.apply<math::FmaOp>(x.like(-kHigh), x));
  // The low bits of this are the sum of the two factors' biased exponents.
  Scalar both = (n + (0x1p23 + 254)).bitcast(b.getIntegerType(32, false));
  Scalar half = both.apply<arith::ShRUIOp>(both.like(1));
  auto factor = [&](Scalar bits) {
    return bits.apply<arith::ShLIOp>(bits.like(23)).bitcast(x.dtype());
  };
  return fusedPolynomial(rest, kSeries) * factor(half) * factor(both - half);
}

Scalar roundToBFloat16(ImplicitLocOpBuilder &b, Scalar x, bool checksNaN) {
  Scalar bits = x.bitcast(b.getIntegerType(32, false));
  auto upperHalf = [](Scalar word) { return word.apply<arith::ShRUIOp>(word.like(16)); };
  Scalar rounded = upperHalf(bits + 0x7fff + (upperHalf(bits) & bits.like(1)));
  return (checksNaN ? x.isNaN().select(bits.like(0x7fc0), rounded) : rounded)
      .to(b.getIntegerType(16, false))
      .bitcast(b.getBF16Type());
}

Scalar widenBFloat16(ImplicitLocOpBuilder &b, Scalar x) {
  Scalar bits = x.bitcast(b.getIntegerType(16, false)).to(b.getIntegerType(32, false));
  return bits.apply<arith::ShLIOp>(bits.like(16)).bitcast(b.getF32Type());
}

/// A minimax fit of erf(x) / x in x², good to 4e-7 in float32.
Scalar float32Erf(Scalar x) {
  constexpr std::array kAbove{1.12837911,    0.190407708,    0.0527488925,
                              0.00376567175, 0.000284884212, 2.05008087e-06};
  constexpr std::array kBelow{1.0,          0.502077162,   0.114109628,
                              0.0149693256, 0.00116254936, 3.80917263e-05};
  Scalar size = magnitude(x), square = x * x;
  Scalar result = size * fusedPolynomial(square, kAbove) / fusedPolynomial(square, kBelow);
  return withSignOf(((size > 3.92) | (result > 1)).select(x.like(1), result), x);
}

Scalar logarithm(Scalar x, double base) {
  Scalar result = x.apply<math::LogOp>() * (1 / std::log(base)),
         whole = (result + 0.5).apply<math::FloorOp>();
  return (magnitude(result - whole) < magnitude(whole) * (x.dtype().isF64() ? 0x1p-51 : 0x1p-22))
      .select(whole, result);
}

Scalar magnitude(Scalar x) { return x.apply<math::AbsFOp>(); }
Scalar withSignOf(Scalar value, Scalar sign) { return value.apply<math::CopySignOp>(sign); }

static Scalar isNegative(Scalar x) { return withSignOf(x.like(1), x) < 0; }
static Scalar exp(Scalar x) { return x.apply<math::ExpOp>(); }
static Scalar log(Scalar x) { return x.apply<math::LogOp>(); }
static Scalar sqrt(Scalar x) { return x.apply<math::SqrtOp>(); }

Scalar signedPower(Scalar base, Scalar exponent, Scalar ofMagnitude) {
  auto isWhole = [](Scalar x) { return equal(x.apply<math::FloorOp>(), x); };
  Scalar isOdd = isWhole(exponent) & ~isWhole(exponent * 0.5);
  Scalar result = equal(magnitude(base), 1).select(base.like(1), ofMagnitude);
  result = isOdd.select(withSignOf(result, base), result);
  result = ((base < 0) & (base > -kInfinity) & ~isWhole(exponent)).select(base.like(kNaN), result);
  return equal(exponent, 0).select(base.like(1), result);
}

static Scalar log1p(Scalar x) {
  // Near 0 it is 2 * atanh(s). Correcting for the rounding of 1 + x would be shorter, but GPU
  // drivers simplify such a correction away.
  Scalar s = x / (x + 2), series = polynomial(s * s, x.dtype().isF64() ? 13 : 6,
                                              [](int n) { return 2.0 / (2 * n + 3); });
  return (magnitude(x) < 0.4).select(x * (s * s * series / (x + 2) - s + 1), log(x + 1));
}

static Scalar expm1(Scalar x) {
  Scalar series =
      x * polynomial(x, x.dtype().isF64() ? 15 : 8, [](int n) { return 1 / std::tgamma(n + 2); });
  return (magnitude(x) < 0.5).select(series, exp(x) - 1);
}

/// exp(|x|) / 2, which is finite for a little longer than exp(|x|).
static Scalar halfExp(Scalar x) {
  Scalar root = exp(magnitude(x) * 0.5);
  return root * 0.5 * root;
}

static Scalar sinh(Scalar x) {
  Scalar t = expm1(magnitude(x));
  return withSignOf((magnitude(x) < 20).select((t + t / (t + 1)) * 0.5, halfExp(x)), x);
}

static Scalar cosh(Scalar x) {
  Scalar half = halfExp(x);
  return half + 0.25 / half;
}

static Scalar tanh(Scalar x) {
  Scalar t = expm1(min(magnitude(x), x.like(20)) * 2);
  return withSignOf(t / (t + 2), x);
}

/// Beyond this, x * x + 1 rounds to x * x.
constexpr double kLarge = 0x1p28;

static Scalar asinh(Scalar x) {
  Scalar a = magnitude(x), moderate = log1p(a + a * (a / (sqrt(a * a + 1) + 1)));
  return withSignOf((a > kLarge).select(log(a) + ln2, moderate), x);
}

static Scalar acosh(Scalar x) {
  Scalar t = x - 1, moderate = log1p(t + sqrt(t * (t + 2)));
  return (x < 1).select(x.like(kNaN), (x > kLarge).select(log(x) + ln2, moderate));
}

static Scalar atanh(Scalar x) {
  Scalar a = magnitude(x);
  return withSignOf(log1p(a * 2 / (-a + 1)) * 0.5, x);
}

static Scalar atan2(Scalar y, Scalar x) {
  Scalar height = magnitude(y), width = magnitude(x);
  Scalar slope = equal(height, width)
                     .select((height > 0).to(x.dtype()), min(height, width) / max(height, width));
  // Halving the angle twice makes the Taylor series short, but would round a subnormal one.
  Scalar part = slope;
  for (int halving = 0; halving < 2; ++halving)
    part = part / (sqrt(part * part + 1) + 1);
  Scalar angle = part * 4 * polynomial(part * part, x.dtype().isF64() ? 12 : 6, [](int n) {
                   return (n % 2 ? -1.0 : 1.0) / (2 * n + 1);
                 });
  angle = (slope < 0x1p-100).select(slope, angle);
  angle = (height > width).select(-angle + pi / 2, angle);
  return withSignOf(isNegative(x).select(-angle + pi, angle), y);
}

static Scalar complement(Scalar x) { return sqrt((-x + 1) * (x + 1)); }

Scalar deriveMath(Operation *op, Scalar x, Scalar y) {
  return TypeSwitch<Operation *, Scalar>(op)
      .Case([&](math::Log1pOp) { return log1p(x); })
      .Case([&](math::ExpM1Op) { return expm1(x); })
      .Case([&](math::SinhOp) { return sinh(x); })
      .Case([&](math::CoshOp) { return cosh(x); })
      .Case([&](math::TanhOp) { return tanh(x); })
      .Case([&](math::AsinhOp) { return asinh(x); })
      .Case([&](math::AcoshOp) { return acosh(x); })
      .Case([&](math::AtanhOp) { return atanh(x); })
      .Case([&](math::Atan2Op) { return atan2(x, y); })
      .Case([&](math::AtanOp) { return atan2(x, x.like(1)); })
      .Case([&](math::AsinOp) { return atan2(x, complement(x)); })
      .Case([&](math::AcosOp) { return atan2(complement(x), x); })
      .Case([&](math::TanOp) { return x.apply<math::SinOp>() / x.apply<math::CosOp>(); })
      .Default([](Operation *) { return Scalar(); });
}

} // namespace kiln
