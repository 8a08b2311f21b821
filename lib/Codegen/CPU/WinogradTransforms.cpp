#include "WinogradTransforms.h"
#include "kiln/Support/Scalar.h"

namespace kiln {

/// The coefficients of the product of x - root, from the constant one.
static SmallVector<double> polynomialWith(ArrayRef<double> roots, size_t length) {
  SmallVector<double> coefficients(length, 0);
  coefficients[0] = 1;
  for (double root : roots)
    for (size_t power : llvm::reverse(llvm::seq(length)))
      coefficients[power] = (power ? coefficients[power - 1] : 0) - root * coefficients[power];
  return coefficients;
}

/// `total` may be null. For integers, `weight` is whole.
static Value addMultiple(ImplicitLocOpBuilder &b, Value total, Value x, double weight) {
  Type type = x.getType(), element = getElementTypeOrSelf(type);
  TypedAttr number = element.isInteger() ? TypedAttr(b.getIntegerAttr(element, std::lround(weight)))
                                         : b.getFloatAttr(element, weight);
  if (auto vector = dyn_cast<VectorType>(type))
    number = DenseElementsAttr::get(vector, Attribute(number));
  Value factor = arith::ConstantOp::create(b, number);
  if (total && isa<VectorType>(type) && !element.isInteger())
    return vector::FMAOp::create(b, x, factor, total);
  Scalar term = Scalar(b, x, element) * Scalar(b, factor, element);
  return total ? Scalar(b, total, element) + term : term;
}

Values transformed(ImplicitLocOpBuilder &b, const Matrix &matrix, Values grid) {
  size_t length = matrix[0].size();
  for (size_t lines : {length, matrix.size()}) {
    Values next;
    for (const auto &weights : matrix) {
      for (size_t line : llvm::seq(lines)) {
        Value total;
        for (auto [weight, x] : llvm::zip(weights, ArrayRef(grid).slice(line * length, length)))
          total = weight == 0 ? total : addMultiple(b, total, x, weight);
        next.push_back(total);
      }
    }
    grid = next;
  }
  return grid;
}

WinogradTransforms::WinogradTransforms(int64_t side, double factor)
    : output(side, SmallVector<double>(side + 2, 0)) {
  // These lose less precision than 1 and 2.
  SmallVector<double> points{0, 1, -1};
  if (side == 4)
    points = {0, 0.625, -0.625, 1.5, -1.5};
  for (auto [index, point] : llvm::enumerate(points)) {
    SmallVector<double> others = points;
    others.erase(others.begin() + index);
    input.push_back(polynomialWith(others, side + 2));
    double scale = factor;
    for (double other : others)
      scale /= point - other;
    filter.push_back({scale, scale * point, scale * point * point});
    for (double power = 1; auto &row : output)
      row[index] = std::exchange(power, power * point);
  }
  input.push_back(polynomialWith(points, side + 2));
  filter.push_back({0, 0, factor});
  output.back().back() = 1;
}

} // namespace kiln
