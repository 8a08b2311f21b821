#include "kiln/Passes.h"

namespace kiln {
namespace {

#define GEN_PASS_REGISTRATION
#include "kiln/Passes.h.inc"

struct TorchBackendOptions : PassPipelineOptions<TorchBackendOptions> {
  Option<bool> decompose{*this, "decompose-complex-ops",
                         llvm::cl::desc("Decompose to the core ops"), llvm::cl::init(true)};
  ListOption<std::string> legalOps{*this, "backend-legal-ops",
                                   llvm::cl::desc("Ops to keep, like aten.linear")};
};

struct CpuOptions : PassPipelineOptions<CpuOptions> {
  Option<unsigned> vectorBits{*this, "vector-bits", llvm::cl::init(256)};
  Option<unsigned> vectorRegisters{*this, "vector-registers", llvm::cl::init(16)};
  Option<unsigned> threads{*this, "threads", llvm::cl::init(1)};
};

} // namespace

static void addCleanup(OpPassManager &pm) {
  pm.addNestedPass<func::FuncOp>(createCanonicalizerPass());
  pm.addNestedPass<func::FuncOp>(createCSEPass());
}

static void buildTorchBackendPipeline(OpPassManager &pm, const TorchBackendOptions &options) {
  addCleanup(pm);
  if (!options.decompose)
    return;
  pm.addNestedPass<func::FuncOp>(createDecomposeComplexOps({llvm::to_vector(options.legalOps)}));
  addCleanup(pm);
}

static void buildLinalgPipeline(OpPassManager &pm) {
  addCleanup(pm);
  pm.addNestedPass<func::FuncOp>(createConvertTorchToLinalg());
  pm.addPass(createFuncBackendTypeConversion());
  pm.addNestedPass<func::FuncOp>(createFinalizingBackendTypeConversion());
  addCleanup(pm);
}

static void buildCpuPipeline(OpPassManager &pm, const CpuOptions &options) {
  addCleanup(pm);
  pm.addNestedPass<func::FuncOp>(createFoldBatchNorm());
  buildLinalgPipeline(pm);
  // Hoisting comes before fusion, which would mix work on weights into the kernels,
  // and again at the end, for the packing that the kernels need.
  pm.addPass(createHoistWeightWork({.keepViews = true}));
  pm.addNestedPass<func::FuncOp>(createFuseElementwise());
  pm.addNestedPass<func::FuncOp>(createExpandMath());
  addCleanup(pm);
  pm.addPass(
      createGenerateCpuKernels({options.vectorBits, options.vectorRegisters, options.threads}));
  addCleanup(pm);
  pm.addPass(createHoistWeightWork());
  addCleanup(pm);
  pm.addPass(createRuntimeInterface());
}

void registerPipelines() {
  registerKilnPasses();
  for (const char *name :
       {"torchdynamo-export-to-torch-backend-pipeline", "torch-function-to-torch-backend-pipeline"})
    PassPipelineRegistration<TorchBackendOptions>(
        name, "Simplify imported torch ops to the core ops", buildTorchBackendPipeline);
  PassPipelineRegistration<>("torch-backend-to-linalg-on-tensors-backend-pipeline",
                             "Lower the torch dialect to linalg on tensors", buildLinalgPipeline);
  PassPipelineRegistration<CpuOptions>("kiln-cpu-pipeline",
                                       "Lower the torch dialect to IREE's input, tuned for a CPU",
                                       buildCpuPipeline);
}

} // namespace kiln
