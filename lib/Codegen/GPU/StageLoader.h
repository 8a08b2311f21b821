// Brings one side's rows of a tile into shared memory, a chunk of 16 bytes at a time.
#pragma once

#include "GroupCode.h"

namespace kiln {

/// Chunks that lie in global memory just as the microkernel takes them are copied asynchronously,
/// if the target can. Others go through registers: one call fetches them, and a later one stores
/// them. A stage starts at step `firstK`, and at the word `stage` of shared memory.
class StageLoader {
public:
  /// `at` has the batch, and `first` is the tile's first row or column.
  StageLoader(const GroupCode &code, const GpuSchedule &s, Workgroup &workgroup, Side side,
              const Shape &at, const Size &first);

  bool copiesAsync() const;
  void copy(const Size &firstK, const Size &endK, Value shared, const Size &stage) const;
  /// Appends the values as they come from memory, since any work on them would wait for it.
  void fetch(const Size &firstK, Values &fetched) const;
  /// Takes those values from the front of `fetched`, as scalars.
  void store(const Size &firstK, ArrayRef<Value> &fetched, Value shared, const Size &stage) const;

private:
  struct Chunk {
    /// Within a stage.
    Size k, position;
    /// Of its row in each input.
    DenseMap<int64_t, Size> distances;
  };

  bool isBetterAlongK(const Loops &rowLoops) const;
  /// Of the run at step `k`, or of the last one if that is past the end.
  Size distance(const Chunk &chunk, int64_t input, const Size &k) const;
  bool holdsNibbles(int64_t input) const { return s.lowestNibble && input == group.rhs; }
  /// Takes a run of each input from the front of `fetched`.
  Values takeRuns(ArrayRef<Value> &fetched) const;
  /// They are words if they fill some. Past the end of K they are zero.
  Values factorsOf(const Size &k, ArrayRef<Value> runs) const;

  const GroupCode &code;
  Workgroup &workgroup;
  iree::KernelBody &b;
  const ContractionGroup &group;
  const GpuSchedule &s;
  Value factor;
  /// `length` is that of a run.
  int64_t perWord, kLoop, length;
  /// The scales, if any, and then the matrix.
  SmallVector<int64_t> inputs;
  /// Those of this thread.
  SmallVector<Chunk> chunks;
};

} // namespace kiln
