#include "kiln/Dialect/Kiln/Kiln.h"

#include "kiln/KilnDialect.cpp.inc"
#include "kiln/KilnEnums.cpp.inc"

#define GET_ATTRDEF_CLASSES
#include "kiln/KilnAttributes.cpp.inc"

#define GET_OP_CLASSES
#include "kiln/KilnOps.cpp.inc"

namespace kiln {

void KilnDialect::initialize() {
  addAttributes<Target>();
  addOperations<AttentionOp, DotOp, RecurrenceOp, SortOp, ScanOp, PutOp, GroupOp, YieldOp,
                RowMajorOp>();
}

void YieldOp::build(OpBuilder &, OperationState &) {}

LogicalResult GroupOp::verifyRegions() {
  if (getNumResults() == 0 || getYielded().getTypes() != getResultTypes())
    return emitOpError("must yield its results, at least one");
  return success();
}

LogicalResult AttentionOp::verify() {
  auto size = [](Value tensor, int64_t dim) {
    return cast<ShapedType>(tensor.getType()).getDimSize(dim);
  };
  for (int64_t features : {size(getQuery(), 3), size(getValue(), 3)})
    if (features < 1 || features > kMostFeatures)
      return emitOpError("needs a static number of features, at most ") << kMostFeatures;
  if (size(getKey(), 1) < 1 || size(getQuery(), 1) < 1 ||
      size(getQuery(), 1) % size(getKey(), 1) != 0)
    return emitOpError("needs static numbers of heads, of which the keys' divides the queries'");
  if (!getBounds().empty() && getBounds().size() != 2)
    return emitOpError("takes two bounds or none");
  return success();
}

LogicalResult RecurrenceOp::verifyRegions() {
  if (!getWeight().getType().hasStaticShape() || units() < 1 || units() > kMostUnits)
    return emitOpError("needs a static number of units, at most ") << kMostUnits;
  int64_t directions = getWeight().getType().getDimSize(0), width = gates() * units();
  auto fits = [](Value tensor, ArrayRef<int64_t> last) {
    return cast<ShapedType>(tensor.getType()).getShape().take_back(last.size()) == last;
  };
  if (directions < 1 || directions > 2 || gates() < 1 || gates() > 4 || states() < 1 ||
      states() > 2 || !fits(getWeight(), {width, units()}) ||
      !fits(getInputs(), {directions, width}) || !fits(getBias(), {directions, width}) ||
      !fits(getInit(), {directions, units()}) || !fits(getInitial(), units()) ||
      getInitial().getType().getDimSize(1) != directions)
    return emitOpError("has operands whose directions, gates and units do not fit together");
  if (getBody()->getNumArguments() != 2 * gates() + states() ||
      getBody()->getTerminator()->getNumOperands() != states())
    return emitOpError("needs a cell that takes the gates and the states, and yields the states");
  return success();
}

LogicalResult PutOp::verify() {
  if (std::cmp_greater(getOrdered(), getValues().getType().getRank()))
    return emitOpError("has more ordered dimensions than its values have");
  return success();
}

} // namespace kiln
