// Elementary functions written out as arithmetic, for targets whose own are
// missing or inexact. They keep IEEE's results for zeros, infinities and NaN.
#pragma once

#include "kiln/Support/Scalar.h"

namespace kiln {

/// A math op of float32 or float64 in terms of exp, log, sqrt, sin and cos.
/// The result is absent for the ops that have no such form.
Scalar deriveMath(Operation *op, Scalar x, Scalar y);

/// Those base functions, and a few that need more than them, in terms of float64 arithmetic.
Scalar float64Math(Operation *op, Scalar x, Scalar y);

/// The polynomial with `count` coefficients, from the constant one.
Scalar polynomial(Scalar x, int count, function_ref<double(int)> coefficient);
/// The same with fused multiply-adds.
Scalar fusedPolynomial(Scalar x, ArrayRef<double> coefficients);
/// Unlike IREE's, it gives subnormal results.
Scalar float32Exp(ImplicitLocOpBuilder &b, Scalar x);
Scalar float32Erf(Scalar x);
/// A logarithm that is whole where `x` is a power of `base`.
Scalar logarithm(Scalar x, double base);
/// These two work by bit operations.
/// Without the check, a NaN must have no bits in its lower half.
Scalar roundToBFloat16(ImplicitLocOpBuilder &b, Scalar x, bool checksNaN = true);
Scalar widenBFloat16(ImplicitLocOpBuilder &b, Scalar x);
Scalar magnitude(Scalar x);
Scalar withSignOf(Scalar value, Scalar sign);
/// `base ** exponent`, given `|base| ** exponent`.
Scalar signedPower(Scalar base, Scalar exponent, Scalar ofMagnitude);

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

} // namespace kiln
