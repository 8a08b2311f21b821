// Reads runs along K of one side of a matmul, and makes of them the numbers that are multiplied.
#pragma once

#include "GroupCode.h"

namespace kiln {

class FactorReader {
public:
  FactorReader(const GroupCode &code, const GpuSchedule &s, Side side, int64_t length);

  /// Whether memory holds the factors themselves.
  bool isStoredAsIs() const;
  /// Appends the values as they come from memory, since any work on them would wait for it.
  void fetch(function_ref<Size(int64_t input)> distanceOf, Values &fetched) const;
  /// Takes those values from the front of `fetched`, as scalars, and gives the run's factors.
  Values take(ArrayRef<Value> &fetched) const;

  Value factor;
  int64_t length;
  /// The scales, if any, and then the matrix.
  SmallVector<int64_t> inputs;

private:
  bool holdsNibbles(int64_t input) const { return s.lowestNibble && input == code.group.rhs; }

  const GroupCode &code;
  const GpuSchedule &s;
  const ContractionGroup *prologue;
};

} // namespace kiln
