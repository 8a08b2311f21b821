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
  addOperations<AttentionOp, PutOp, GroupOp, YieldOp, RowMajorOp>();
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

LogicalResult PutOp::verify() {
  if (std::cmp_greater(getOrdered(), getValues().getType().getRank()))
    return emitOpError("has more ordered dimensions than its values have");
  return success();
}

} // namespace kiln
