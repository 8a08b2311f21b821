// All that a pass may know of the device. targets.py fills it in.

def Kiln_Device : I32EnumAttr<"Device", "the kind of device", [
    I32EnumAttrCase<"Cpu", 0, "cpu">,
    I32EnumAttrCase<"Cuda", 1, "cuda">,
    I32EnumAttrCase<"Vulkan", 2, "vulkan">]> {
  let cppNamespace = "::kiln";
}

class Kiln_Count<string default> : DefaultValuedParameter<"int64_t", default>;

def Kiln_Target : AttrDef<Kiln_Dialect, "Target"> {
  let mnemonic = "target";
  let cppClassName = "Target";
  let parameters = (ins
    EnumParameter<Kiln_Device>:$device,
    // A CPU's architecture and instruction sets, by Linux's names. A GPU's dtypes, "shuffle", "fma", "async_copy",
    // "float_atomics", and its kind of tensor cores: "mma_sync", "cooperative_matrix" of 16 by 16, or "cooperative_matrix8".
    // For cooperative matrices of int8, "cooperative_bytes8", 16 or 32, which is their K.
    OptionalParameter<"mlir::ArrayAttr">:$features,
    // Of one kernel.
    Kiln_Count<"16">:$max_buffers,

    // For a CPU. The caches are those of one core.
    Kiln_Count<"256">:$vector_bits,
    Kiln_Count<"16">:$vector_registers,
    Kiln_Count<"32768">:$l1_bytes,
    Kiln_Count<"524288">:$l2_bytes,
    Kiln_Count<"1">:$threads,

    // For a GPU. The limits are at first the least that Vulkan allows.
    Kiln_Count<"32">:$subgroup_size,
    Kiln_Count<"16384">:$shared_memory_bytes,
    Kiln_Count<"128">:$max_workgroup_threads,
    Kiln_Count<"65535">:$max_workgroups,
    Kiln_Count<"16">:$multiprocessors,
    // For tuning and tests: the only row of the table of tiles to use, from 1, and the parts of K.
    Kiln_Count<"0">:$forced_tile,
    Kiln_Count<"0">:$forced_parts
  );
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    /// The module's attribute that holds it.
    static constexpr llvm::StringLiteral kAttribute = "kiln.target";
    /// That of the outermost module around `op`, or else a CPU with the default of each field.
    static Target of(mlir::Operation *op);
    /// Whether the code is for a device. Otherwise it must stay portable.
    static bool isAttached(mlir::Operation *op);
    static bool isForCpu(mlir::Operation *op) { return isAttached(op) && of(op).isCpu(); }

    bool has(const llvm::Twine &feature) const;
    bool isCpu() const { return getDevice() == Device::Cpu; }
    bool isVulkan() const { return getDevice() == Device::Vulkan; }
    /// x86's instructions for bytes take the activations unsigned, and the weights signed.
    bool prefersUnsignedBytes() const { return isCpu() && has("avx2"); }
    /// The floats in a vector register.
    int64_t lanes() const { return getVectorBits() / 32; }
    /// The tensors that one kernel can read and write. One buffer is kept for a table of sizes.
    size_t maxTensors() const { return getMaxBuffers() - 1; }
  }];
}
