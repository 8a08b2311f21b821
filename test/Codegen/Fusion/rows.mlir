// RUN: kiln-opt --torch-backend-to-linalg-on-tensors-backend-pipeline --kiln-fuse-elementwise --cse --kiln-plan-fusion %s | FileCheck %s --check-prefixes=CHECK,CPU
// RUN: kiln-opt --kiln-attach-target='fields={device = cuda}' --torch-backend-to-linalg-on-tensors-backend-pipeline --kiln-fuse-elementwise --cse --kiln-plan-fusion %s | FileCheck %s --check-prefixes=CHECK,GPU

!rows = !torch.vtensor<[64,64],f32>
!column = !torch.vtensor<[64,1],f32>

// CHECK-LABEL: func.func @softmax
// CHECK: %[[GROUP:.*]] = kiln.group row_reduction -> tensor<64x64xf32> {
// CHECK: arith.maximumf
// CHECK: math.exp
// CHECK: arith.addf
// CHECK: kiln.yield
// CHECK-NEXT: }
// CHECK-NEXT: return %[[GROUP]]
func.func @softmax(%x: !rows) -> !rows {
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %0 = torch.aten.softmax.int %x, %int1, %none : !rows, !torch.int, !torch.none -> !rows
  return %0 : !rows
}

// CHECK-LABEL: func.func @several_results
// CHECK: kiln.group row_reduction -> tensor<64xf32>, tensor<64x64xf32> {
// CHECK: arith.divf
// CHECK: kiln.yield
func.func @several_results(%x: !rows) -> (!column, !rows) {
  %true = torch.constant.bool true
  %int1 = torch.constant.int 1
  %dims = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %0 = torch.aten.amax %x, %dims, %true : !rows, !torch.list<int>, !torch.bool -> !column
  %1 = torch.aten.div.Tensor %x, %0 : !rows, !column -> !rows
  return %0, %1 : !column, !rows
}

// Each row would need the results of all the others.
// CHECK-LABEL: func.func @read_across
// CHECK: kiln.group row_reduction -> tensor<64xf32> {
// CHECK-NOT: arith.divf
// CHECK: kiln.yield
// CHECK: arith.divf
func.func @read_across(%x: !rows) -> !rows {
  %false = torch.constant.bool false
  %int1 = torch.constant.int 1
  %dims = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %0 = torch.aten.amax %x, %dims, %false : !rows, !torch.list<int>, !torch.bool -> !torch.vtensor<[64],f32>
  %1 = torch.aten.div.Tensor %x, %0 : !rows, !torch.vtensor<[64],f32> -> !rows
  return %1 : !rows
}

// CHECK-LABEL: func.func @short_rows
// CHECK-NOT: kiln.group
func.func @short_rows(%x: !torch.vtensor<[64,4],f32>) -> !torch.vtensor<[64,4],f32> {
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %0 = torch.aten.softmax.int %x, %int1, %none : !torch.vtensor<[64,4],f32>, !torch.int, !torch.none -> !torch.vtensor<[64,4],f32>
  return %0 : !torch.vtensor<[64,4],f32>
}

// It sums along the rows of both inputs, but is no row reduction.
// CHECK-LABEL: func.func @matmul
// CHECK: kiln.group contraction
func.func @matmul(%x: !rows, %w: !rows) -> !rows {
  %none = torch.constant.none
  %0 = torch.aten.linear %x, %w, %none : !rows, !rows, !torch.none -> !rows
  return %0 : !rows
}
