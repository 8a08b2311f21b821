// The builder of GPU kernels, for CUDA and Vulkan alike.
#pragma once

#include "kiln/Codegen/Common/Dispatch.h"

namespace kiln {

/// The 32-bit words that a thread reads or writes with one instruction.
constexpr int64_t kChunkWords = 4;

bool isMultiple(const Size &size, int64_t number);
/// A thread works on runs: so many steps of one loop that it can read them with one instruction.
/// This is the longest, up to the power of two `most`, that divides the loop.
int64_t runLength(const Size &extent, int64_t most);
/// The longest at whose multiples each row of a view starts.
int64_t alignedLength(const View &view, int64_t most);

using iree::asWords, iree::elementsInWord;
/// Reads a run of i32 as another type of that size.
Values loadWords(iree::KernelBody &b, Value memory, const Size &position, int64_t count, Type type);
/// Element by element, for floats or integers.
Values added(ImplicitLocOpBuilder &b, Values lhs, ValueRange rhs);
/// `sum`, plus the product of each pair.
Value addProducts(ImplicitLocOpBuilder &b, Value sum, ValueRange lhs, ValueRange rhs);

/// What the threads of one workgroup can do together. All of them must reach each call but
/// `shared`.
class Workgroup {
public:
  using Combiner = function_ref<Value(Value, Value)>;

  Workgroup(iree::KernelBody &b, int64_t threads);

  /// The threads that can exchange values by shuffles: a subgroup or a part of one, or just 1.
  static int64_t lanesOf(Target target);

  /// Memory that all its threads see. Those of one kernel must fit the target's limit.
  Value shared(int64_t count, Type element);
  /// Waits for all threads, and for their stores to shared memory.
  void barrier();
  /// For a target with "async_copy": starts to copy a chunk of words to shared memory, or zeros
  /// unless it `exists`. Only some threads need reach this.
  void copyAsync(Value source, const Size &from, Value shared, const Size &to, Value exists);
  /// Ends a group of this thread's copies.
  void commitCopies();
  /// Waits until only the last `pending` groups of this thread are under way.
  void awaitCopies(int64_t pending);
  /// The 32-bit `value` of the thread whose number differs by the bits of `mask`, below `lanes`.
  Value shuffleXor(Value value, int64_t mask);
  /// Joins the `value` of all threads, and gives each the result.
  Value reduce(Value value, Combiner combine);
  /// A loop to `count` in which the threads take turns, so that they read neighbouring memory.
  /// Only some threads may reach its body.
  Values forEach(const Size &count, const Values &carried,
                 function_ref<Values(const Size &, const Values &)> body);

  iree::KernelBody &b;
  const int64_t threads, lanes;
  /// The number of this thread in the workgroup, and that of its set of lanes.
  const Size thread, subgroup;

private:
  int64_t sharedBytes = 0;
};

/// Runs `emit`'s code in a workgroup of `threads` for each of `items`. Its builder's `item` says
/// which.
Values dispatchWorkgroups(const KernelContext &context, StringRef name, const Size &items,
                          int64_t threads, ArrayRef<iree::Buffer> inputs,
                          ArrayRef<iree::Buffer> results, function_ref<void(Workgroup &)> emit);
/// The same with one thread for each item.
Values dispatchThreads(const KernelContext &context, StringRef name, const Size &items,
                       ArrayRef<iree::Buffer> inputs, ArrayRef<iree::Buffer> results,
                       function_ref<void(iree::KernelBody &)> emit);

} // namespace kiln
