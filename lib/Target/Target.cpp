#include "kiln/Passes.h"

#include "mlir/AsmParser/AsmParser.h"

namespace kiln {
#define GEN_PASS_DEF_ATTACHTARGET
#include "kiln/Passes.h.inc"

static Target attachedAround(Operation *op) {
  while (op->getParentOp())
    op = op->getParentOp();
  return op->getAttrOfType<Target>(Target::kAttribute);
}

bool Target::isAttached(Operation *op) { return attachedAround(op) != nullptr; }

Target Target::of(Operation *op) {
  if (Target attached = attachedAround(op))
    return attached;
  return cast<Target>(parseAttribute("#kiln.target<device = cpu>", op->getContext()));
}

bool Target::has(const Twine &feature) const {
  return getFeatures() && llvm::is_contained(getFeatures(), StringAttr::get(getContext(), feature));
}

LogicalResult Target::verify(function_ref<InFlightDiagnostic()> emitError, Device, ArrayAttr,
                             int64_t buffers, int64_t vectorBits, int64_t registers, int64_t l1,
                             int64_t l2, int64_t threads, int64_t subgroup, int64_t sharedBytes,
                             int64_t workgroupThreads, int64_t workgroups, int64_t multiprocessors,
                             int64_t tile, int64_t parts) {
  for (auto [name, value, least] : {std::tuple("max_buffers", buffers, 8),
                                    {"vector_bits", vectorBits, 32},
                                    {"vector_registers", registers, 4},
                                    {"l1_bytes", l1, 1024},
                                    {"l2_bytes", l2, 1024},
                                    {"threads", threads, 1},
                                    {"subgroup_size", subgroup, 1},
                                    {"shared_memory_bytes", sharedBytes, 4096},
                                    {"max_workgroup_threads", workgroupThreads, 64},
                                    {"max_workgroups", workgroups, 1},
                                    {"multiprocessors", multiprocessors, 1},
                                    {"forced_tile", tile, 0},
                                    {"forced_parts", parts, 0}})
    if (value < least || value > INT32_MAX)
      return emitError() << name << " must be from " << least << " to " << INT32_MAX;
  if (vectorBits > 4096 || !llvm::isPowerOf2_64(subgroup))
    return emitError() << "vector_bits must be at most 4096, and subgroup_size a power of two";
  return success();
}

namespace {

struct AttachTarget : impl::AttachTargetBase<AttachTarget> {
  using Base::Base;

  void runOnOperation() override {
    Attribute target = parseAttribute("#kiln.target<" + fields + ">", &getContext());
    if (!target)
      return signalPassFailure();
    getOperation()->setAttr(Target::kAttribute, target);
  }
};

} // namespace
} // namespace kiln
