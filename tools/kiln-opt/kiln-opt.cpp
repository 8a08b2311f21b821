#include "kiln/Passes.h"

#include "mlir/Dialect/Func/Extensions/InlinerExtension.h"
#include "mlir/Dialect/Tensor/IR/TensorInferTypeOpInterfaceImpl.h"
#include "mlir/Dialect/Tosa/IR/TosaOps.h"
#include "mlir/Dialect/Tosa/Transforms/Passes.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"

using namespace mlir;

int main(int argc, char **argv) {
  DialectRegistry registry;
  registry
      .insert<affine::AffineDialect, arith::ArithDialect, cf::ControlFlowDialect, func::FuncDialect,
              linalg::LinalgDialect, math::MathDialect, memref::MemRefDialect, scf::SCFDialect,
              tensor::TensorDialect, tosa::TosaDialect, vector::VectorDialect,
              kiln::torch::TorchDialect, kiln::torch::TorchConversionDialect,
              kiln::iree::CodegenDialect, kiln::iree::FlowDialect, kiln::iree::GpuDialect,
              kiln::iree::HalDialect, kiln::iree::StreamDialect, kiln::iree::UtilDialect>();
  func::registerInlinerExtension(registry);
  tensor::registerInferTypeOpInterfaceExternalModels(registry);

  registerCanonicalizerPass();
  registerCSEPass();
  registerInlinerPass();
  registerStripDebugInfoPass();
  registerSymbolDCEPass();
  registerSymbolPrivatizePass();
  tosa::registerTosaAttachTarget();
  tosa::registerTosaValidation();
  kiln::registerPipelines();

  llvm::cl::opt<bool> listOperators("list-operators",
                                    llvm::cl::desc("Print the operators that lower to linalg"));
  auto [input, output] =
      registerAndParseCLIOptions(argc, argv, "torch-kiln's optimizer\n", registry);
  if (listOperators) {
    llvm::outs() << llvm::join(kiln::operatorsLoweredToLinalg(), "\n") << "\n";
    return 0;
  }
  return asMainReturnCode(MlirOptMain(argc, argv, input, output, registry));
}
