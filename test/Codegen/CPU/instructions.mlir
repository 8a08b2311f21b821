// RUN: kiln-opt --kiln-attach-target='fields={device = cpu, features = ["aarch64", "asimddp"], vector_bits = 128}' --kiln-select-instructions %s | FileCheck %s --check-prefix=ARM
// RUN: kiln-opt --kiln-select-instructions %s | FileCheck %s --check-prefix=ANY
// RUN: sed 's/dot "i8"/dot "u8_i8"/' %s | not kiln-opt --kiln-select-instructions 2>&1 | FileCheck %s --check-prefix=BAD

// ARM: "llvm.call_intrinsic"(%arg0, %arg1, %arg2) {intrin = "llvm.aarch64.neon.sdot", kiln.feature = "asimddp"
// ANY: arith.muli {{.*}} : vector<16xi32>
// ANY: vector.shuffle {{.*}} [3, 7, 11, 15]
// BAD: is no instruction of any CPU
func.func @step(%sums: vector<4xi32>, %lhs: vector<16xi8>, %rhs: vector<16xi8>) -> vector<4xi32> {
  %0 = kiln.dot "i8" %sums, %lhs, %rhs : vector<4xi32>, vector<16xi8>, vector<16xi8>
  return %0 : vector<4xi32>
}
