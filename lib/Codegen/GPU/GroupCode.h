// What every GPU kernel of a contraction group does: reading its inputs, and its epilogue.
#pragma once

#include "kiln/Codegen/Fusion/Prologue.h"
#include "kiln/Codegen/GPU/Schedule.h"

namespace kiln {

/// The elements of the padding around the group's result. Corners count once for each dimension.
Size borderCount(const ContractionGroup &group);

/// A position `at` has one index for each loop of the group.
class GroupCode {
public:
  GroupCode(iree::KernelBody &b, const ContractionGroup &group) : b(b), group(group) {}

  Shape origin() const { return Shape(group.extents.size(), 0); }
  Shape moved(const Shape &at, const Loops &loops, const Size &flat) const {
    return group.moved(b, at, loops, flat);
  }
  /// How far `at` lies from the start of an input.
  Size distance(int64_t input, const Shape &at) const;
  /// A run along `loop`, from `distance` on, as one vector or as scalars.
  Values fetch(int64_t input, const Size &distance, int64_t loop, int64_t length) const;
  /// A run along the vector loop, as scalars.
  Values read(int64_t input, const Shape &at, int64_t length) const;
  /// Computes a value of a stage's body. `element` gives one of an input, and `carried` is the
  /// value of the stage before, or a reduction's total.
  Value evaluate(const Stage &stage, Value wanted, function_ref<Value(int64_t input)> element,
                 Value carried = {}) const;
  /// The stage's results for a run along the vector loop.
  Values evaluateRun(const Stage &stage, const Shape &at, Values carried) const;
  /// A run of totals, which this thread reduces by itself.
  Values totals(const Shape &at, int64_t length) const;
  /// The run of the result at `position`, for a group without a border.
  Values compute(const Size &position, int64_t length) const;
  /// Takes a run of totals through the epilogue, and stores it.
  void finish(const Shape &at, Values totals) const;
  /// Does nothing for an `index` from borderCount on.
  void storeBorder(Size index) const;

  iree::KernelBody &b;
  const ContractionGroup &group;
};

/// With a workgroup for each tile and each part of K. The result has the sums of the parts, one
/// after the other.
Value emitGpuTiles(const KernelContext &context, const ContractionGroup &group,
                   const GpuSchedule &schedule);
Value emitMatrixVector(const KernelContext &context, const ContractionGroup &group,
                       const GpuSchedule &schedule);
/// `adding` adds up the parts of the producer's K. Gives the producer's result first, if it is
/// stored.
Values emitRowsOfParts(const KernelContext &context, const PrologueGroup &group,
                       const ContractionGroup &adding);

} // namespace kiln
