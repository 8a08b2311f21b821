// The code of rows: one pass along a row for each reduction, and one for the result.
#pragma once

#include "Vectors.h"
#include "kiln/Tuning/OpenKernels.h"

namespace kiln {

/// The memory that the rows read, but for `except`.
SmallVector<iree::Buffer> buffersOf(const Rows &rows, Value except = {});
Size operationsOf(const Rows &rows);

class RowCode : VectorCode {
public:
  /// If `overwritten` is given, `output` holds the elements of that tensor at the start.
  RowCode(iree::KernelBody &b, const Rows &rows, const CpuTarget &target, Memory output,
          Value overwritten = {});

  void run(const Span &span);

private:
  /// A vector of columns, and the steps that have been computed for it.
  struct Place {
    Size column;
    Value mask;
    DenseMap<int64_t, Value> computed = DenseMap<int64_t, Value>();
  };

  void runGroup(const Span &group);
  void enterRow(const Size &row, const Size &slot);
  Place tail() { return {columns / lanes * lanes, mask(columns % lanes)}; }
  Value compute(const Rows::Step &step, Value total, Place &place);
  Value valueOf(int64_t index, Place &place);
  Value reduce(const Rows::Step &step);

  const Rows &rows;
  Memory output;
  Value overwritten;
  Size columns, rowStart;
  SmallVector<Memory, 0> inputs;
  /// For each step so far that has one value for a row: the values of a group of rows, and that of
  /// the current one.
  Values kept, narrow;
  int64_t costly;
  /// Whether an earlier pass has stored the costly step, and whether any has.
  bool isKept = false, wasKept = false;
};

} // namespace kiln
