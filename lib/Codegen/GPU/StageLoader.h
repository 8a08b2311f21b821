// Brings one side's rows of a tile into shared memory, a chunk of 16 bytes at a time.
#pragma once

#include "FactorReader.h"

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
  /// Appends the values as they come from memory.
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
  void fetchChunks(const Size &firstK, Values &fetched) const;
  /// They are words if they fill some. Past the end of K they are zero.
  Values packed(const Size &k, Values values) const;

  const GroupCode &code;
  Workgroup &workgroup;
  iree::KernelBody &b;
  const ContractionGroup &group;
  const GpuSchedule &s;
  /// `length` is that of a run.
  int64_t perWord, kLoop, length;
  FactorReader reader;
  /// A prologue waits for its own loads, so it gains nothing from running a stage ahead.
  bool isComputed;
  /// Those of this thread.
  SmallVector<Chunk> chunks;
};

} // namespace kiln
