// RUN: kiln-opt --split-input-file --verify-diagnostics --torch-backend-to-stablehlo-backend-pipeline %s | FileCheck %s

// The transpose becomes part of the product.
// CHECK-LABEL: @linear
// CHECK-NEXT: "stablehlo.dot_general"(%arg0, %arg1)
// CHECK-SAME: lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [1]
// CHECK-NEXT: return
func.func @linear(%x: !torch.vtensor<[?,8],f32>, %w: !torch.vtensor<[4,8],f32>) -> !torch.vtensor<[?,4],f32> {
  %none = torch.constant.none
  %0 = torch.aten.linear %x, %w, %none : !torch.vtensor<[?,8],f32>, !torch.vtensor<[4,8],f32>, !torch.none -> !torch.vtensor<[?,4],f32>
  return %0 : !torch.vtensor<[?,4],f32>
}

// -----

// CHECK-LABEL: @flip(%arg0: tensor<2x3xui8>) -> tensor<2x3xui8>
// CHECK-NOT: gather
// CHECK: "stablehlo.reverse"({{.*}}) {dimensions = array<i64: 1>}
func.func @flip(%x: !torch.vtensor<[2,3],ui8>) -> !torch.vtensor<[2,3],ui8> {
  %one = torch.constant.int 1
  %dims = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %0 = torch.aten.flip %x, %dims : !torch.vtensor<[2,3],ui8>, !torch.list<int> -> !torch.vtensor<[2,3],ui8>
  return %0 : !torch.vtensor<[2,3],ui8>
}

// -----

func.func @number(%x: f32) -> f32 {
  // expected-error @+1 {{StableHLO has no number arguments}}
  return %x : f32
}
