// The few IREE ops that generated code uses. kiln-opt does not link IREE, so they are
// unregistered ops in generic form, in dialects that accept anything.
#pragma once

#include "kiln/Dialect/Kiln/Kiln.h"
#include "kiln/Support/Size.h"

namespace kiln::iree {

template <const StringLiteral &prefix> struct OpenDialect : Dialect {
  explicit OpenDialect(MLIRContext *context, TypeID id = TypeID::get<OpenDialect>())
      : Dialect(prefix, context, id) {
    allowUnknownOperations();
    allowUnknownTypes();
  }
  static StringRef getDialectNamespace() { return prefix; }
  Attribute parseAttribute(DialectAsmParser &parser, Type type) const override {
    return OpaqueAttr::get(StringAttr::get(getContext(), prefix), parser.getFullSymbolSpec(),
                           type ? type : NoneType::get(getContext()));
  }
};

inline constexpr StringLiteral kCodegen = "iree_codegen", kFlow = "flow", kGpu = "gpu",
                               kHal = "hal", kLlvm = "llvm", kNvgpu = "nvgpu", kNvvm = "nvvm",
                               kStream = "stream", kUtil = "util";
using FlowDialect = OpenDialect<kFlow>;

using HalDialect = OpenDialect<kHal>;
using LlvmDialect = OpenDialect<kLlvm>;
using NvgpuDialect = OpenDialect<kNvgpu>;
using NvvmDialect = OpenDialect<kNvvm>;
using StreamDialect = OpenDialect<kStream>;
using UtilDialect = OpenDialect<kUtil>;

/// A memref's memory space cannot be an opaque attribute, so such a dialect has one real one.
template <const StringLiteral &prefix, const StringLiteral &text>
struct MemoryDialect : OpenDialect<prefix> {
  struct Space : Attribute::AttrBase<Space, Attribute, AttributeStorage> {
    using Attribute::AttrBase<Space, Attribute, AttributeStorage>::AttrBase;
    static constexpr StringLiteral name = text;
  };

  explicit MemoryDialect(MLIRContext *context)
      : OpenDialect<prefix>(context, TypeID::get<MemoryDialect>()) {
    this->template addAttributes<Space>();
  }
  Attribute parseAttribute(DialectAsmParser &parser, Type type) const override {
    return parser.getFullSymbolSpec() == text ? Space::get(this->getContext())
                                              : OpenDialect<prefix>::parseAttribute(parser, type);
  }
  void printAttribute(Attribute, DialectAsmPrinter &printer) const override { printer << text; }
};

inline constexpr StringLiteral kWorkerMemory = "workgroup_local",
                               kSharedMemory = "address_space<workgroup>";
using CodegenDialect = MemoryDialect<kCodegen, kWorkerMemory>;
using GpuDialect = MemoryDialect<kGpu, kSharedMemory>;

/// The attribute #dialect.text.
Attribute opaque(Builder &b, StringRef dialect, const Twine &text, Type type = {});
Operation *createOp(ImplicitLocOpBuilder &b, StringRef name, ValueRange operands = {},
                    TypeRange results = {}, ArrayRef<NamedAttribute> attributes = {},
                    bool hasBody = false);

/// A global with the most bytes that the device can bind, and the function that the runtime calls
/// to set it.
inline constexpr StringLiteral kBufferLimit = "buffer_limit", kSetBufferLimit = "set_buffer_limit";

/// Declares a global that IREE fills from the parameter `name` when it loads the module, and reads
/// it at the builder's position.
Value readParameter(ImplicitLocOpBuilder &b, StringRef name, RankedTensorType type);

/// The elements of a vector from `start` on, as a tensor of `type`. IREE copies nothing for it.
Value partOf(ImplicitLocOpBuilder &b, Value vector, int64_t start, RankedTensorType type);

/// A call of a kernel. It has no side effects.
bool isDispatch(Operation *op);
/// The operand that a dispatch of ours works on in place, or null.
OpOperand *updatedOperand(Operation *op);
Value updatedTensor(Operation *op);
/// The tensor that a series of such dispatches started from. Without any, it is `tensor`.
Value beforeUpdates(Value tensor);
/// The same value, which IREE cannot see through.
Value barrier(ImplicitLocOpBuilder &b, Value value);
/// Lets kernels overwrite an argument. IREE would copy it if others read it first.
void takeOver(ImplicitLocOpBuilder &b, BlockArgument argument);
/// Unlike MLIR's passes, this knows that of dispatches.
void eraseDeadOps(Operation *root);

/// A tensor with its sizes. A result has no value, or the one that the kernel updates.
struct Buffer {
  Value value;
  RankedTensorType type;
  Shape shape;
};

} // namespace kiln::iree
