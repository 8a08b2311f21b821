// The few IREE ops that tuned code uses. kiln-opt does not link IREE, so they are
// unregistered ops in generic form, in dialects that accept anything.
#pragma once

#include "kiln/Size.h"

namespace kiln::iree {

template <typename Self> struct OpenDialect : Dialect {
  explicit OpenDialect(MLIRContext *context)
      : Dialect(Self::getDialectNamespace(), context, TypeID::get<Self>()) {
    allowUnknownOperations();
    allowUnknownTypes();
  }
};

struct FlowDialect : OpenDialect<FlowDialect> {
  using OpenDialect::OpenDialect;
  static StringRef getDialectNamespace() { return "flow"; }
};

struct StreamDialect : OpenDialect<StreamDialect> {
  using OpenDialect::OpenDialect;
  static StringRef getDialectNamespace() { return "stream"; }
};

struct HalDialect : OpenDialect<HalDialect> {
  using OpenDialect::OpenDialect;
  static StringRef getDialectNamespace() { return "hal"; }
};

/// A call of a kernel. It has no side effects.
bool isDispatch(Operation *op);

/// A tensor with its sizes. A result has no value yet.
struct Buffer {
  Value value;
  RankedTensorType type;
  Shape shape;
};

/// What the body of a kernel sees.
class KernelBody : public ImplicitLocOpBuilder {
public:
  /// A flat memref over the elements of an input tensor, or of the result for null. Bools are i8.
  Value memory(Value tensor);
  /// A size that the host computed.
  Size import(const Size &size);
  Shape import(ArrayRef<Size> sizes);
  /// Which of the kernel's work items this is.
  Size item();

private:
  friend class Kernels;
  KernelBody(Location loc, Block *block, ArrayRef<Buffer> buffers);

  Block *block;
  ArrayRef<Buffer> buffers;
  SmallVector<Value> hostSizes;
};

/// Adds kernels to a module, once for each distinct body.
class Kernels {
public:
  explicit Kernels(ModuleOp module) : module(module) {}

  /// Builds a call that runs `emit`'s code for each of `items`, in parallel.
  Value dispatch(ImplicitLocOpBuilder &b, StringRef name, const Size &items,
                 ArrayRef<Buffer> inputs, const Buffer &result,
                 function_ref<void(KernelBody &)> emit);

private:
  StringAttr add(StringRef name, func::FuncOp body);

  ModuleOp module;
  llvm::StringMap<StringAttr> namesByText;
};

} // namespace kiln::iree
