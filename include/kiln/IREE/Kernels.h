// Builds kernels as IREE's executables, and the dispatches that call them.
#pragma once

#include "kiln/IREE/Iree.h"

namespace kiln::iree {

/// What the body of a kernel sees.
class KernelBody : public ImplicitLocOpBuilder {
public:
  /// A flat memref over the elements of an input tensor, or of the first result for null or for
  /// the tensor that it overwrites.
  Value memory(Value tensor);
  Value result(size_t number);
  /// The same input as i32, for copies that do not look at its elements.
  Value words(Value tensor);
  /// Memory that belongs to the thread.
  Value scratch(int64_t count, Type element);
  /// Bools are widened and narrowed on the way.
  Value load(Value memory, const Size &position, Type element);
  void store(Value element, Value memory, const Size &position);
  /// The same for `count` elements in a row, a power of two that divides `position`. Each 16 bytes
  /// take one instruction, but for Vulkan's shared memory. `loadRun` may give vectors.
  SmallVector<Value> loadRun(Value memory, const Size &position, int64_t count, Type element);
  void storeRun(ValueRange elements, Value memory, const Size &position);
  /// A number that the host computed.
  Value importNumber(Value number);
  Size import(const Size &size);
  Shape import(ArrayRef<Size> sizes);
  /// Divides `flat` by `extent`, and returns the remainder. Neither is negative.
  Size peel(Size &flat, const Size &extent);
  /// The index along each of `extents` in iteration `flat` of them all.
  Shape unflatten(Size flat, ArrayRef<Size> extents);
  /// Builds a loop, and goes on inside it.
  scf::ForOp enterLoop(const Size &first, const Size &end, const Size &step = 1);
  Value isBelow(const Size &lhs, const Size &rhs);
  /// Builds a branch, and goes on where `lhs` is below `rhs`.
  scf::IfOp enterIfBelow(const Size &lhs, const Size &rhs);
  /// On CUDA: a thread may take as many registers as leave room for so many on a multiprocessor.
  void expectWorkgroups(int32_t count);
  /// Builds ops that come before all of the kernel's loops.
  ImplicitLocOpBuilder atStart() { return {getLoc(), start}; }

  const Target target;
  /// Which workgroup this is, or which work item once a dispatch has dealt those out.
  Size item;

private:
  friend class Kernels;
  KernelBody(Location loc, Block *block, ArrayRef<Buffer> buffers, size_t inputs, Target target);
  Type stored(Type element);
  Value memoryOf(size_t buffer);
  /// The same binding, with wider elements of so many bits.
  Value reinterpreted(Value memory, Type element, int64_t bits);
  Value subspan(Value binding, const Size &count, Type element);
  /// Replaces the arguments for the host's numbers with one for a table of them.
  void readNumbersFromTable();

  Block *block;
  /// The inputs, and then the results.
  ArrayRef<Buffer> buffers;
  size_t inputs;
  /// The tensor that the first result overwrites, if any.
  Value updated;
  SmallVector<Value> hostNumbers, memories;
  IRMapping imported;
  Operation *start;
};

/// A CPU's workgroups have one thread.
struct Grid {
  Size workgroups;
  int64_t threads = 1;
};

/// Adds kernels to a module, once for each distinct body.
class Kernels {
public:
  explicit Kernels(ModuleOp module);

  /// Builds a call that runs `emit`'s code in each thread of the grid. Only a lone result may be
  /// updated in place.
  SmallVector<Value> dispatch(ImplicitLocOpBuilder &b, StringRef name, const Grid &grid,
                              ArrayRef<Buffer> inputs, ArrayRef<Buffer> results,
                              function_ref<void(KernelBody &)> emit);

  const Target target;

private:
  StringAttr add(StringRef name, func::FuncOp body);
  /// A tensor with the bits of each number in an i64, for a kernel that has too many to be passed.
  Value tableOf(ImplicitLocOpBuilder &b, ArrayRef<Value> numbers);

  ModuleOp module;
  /// Above the numbers that earlier passes gave their kernels.
  size_t nextNumber;
  llvm::StringMap<StringAttr> namesByText;
};

/// With each vector taken apart.
SmallVector<Value> scalarsOf(ImplicitLocOpBuilder &b, ValueRange values);

SmallVector<Value> bitcast(ImplicitLocOpBuilder &b, ValueRange scalars, Type type);
inline int64_t elementsInWord(Type element) { return 32 / element.getIntOrFloatBitWidth(); }
/// The bits of the elements, which fill whole words, as i32.
SmallVector<Value> asWords(ImplicitLocOpBuilder &b, ValueRange elements);

inline int64_t bytesOfElement(RankedTensorType type) {
  Type element = type.getElementType();
  return element.isIntOrFloat() ? (element.getIntOrFloatBitWidth() + 7) / 8 : 8;
}

/// Whether kernels store bools as i32, for a device without bytes.
inline bool widensBools(Target target) { return target.isVulkan() && !target.has("int8"); }

} // namespace kiln::iree
