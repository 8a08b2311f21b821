// RUN: %to-linalg %s | FileCheck %s

// CHECK-LABEL: func.func @softmax(
// CHECK: arith.maximumf
// CHECK: math.exp
// CHECK: arith.divf
func.func @softmax(%x: !torch.vtensor<[?,8],f32>) -> !torch.vtensor<[?,8],f32> {
  %int-1 = torch.constant.int -1
  %none = torch.constant.none
  %0 = torch.aten.softmax.int %x, %int-1, %none : !torch.vtensor<[?,8],f32>, !torch.int, !torch.none -> !torch.vtensor<[?,8],f32>
  return %0 : !torch.vtensor<[?,8],f32>
}

// CHECK-LABEL: func.func @layer_norm(
// CHECK: math.sqrt
func.func @layer_norm(%x: !torch.vtensor<[2,8],f32>, %weight: !torch.vtensor<[8],f32>) -> !torch.vtensor<[2,8],f32> {
  %int8 = torch.constant.int 8
  %list_8 = torch.prim.ListConstruct %int8 : (!torch.int) -> !torch.list<int>
  %none = torch.constant.none
  %float0.001 = torch.constant.float 0.001
  %false = torch.constant.bool false
  %0 = torch.aten.layer_norm %x, %list_8, %weight, %none, %float0.001, %false : !torch.vtensor<[2,8],f32>, !torch.list<int>, !torch.vtensor<[8],f32>, !torch.none, !torch.float, !torch.bool -> !torch.vtensor<[2,8],f32>
  return %0 : !torch.vtensor<[2,8],f32>
}

// CHECK-LABEL: func.func @batch_norm(
// CHECK-NOT: "reduction"
// CHECK: return
func.func @batch_norm(%x: !torch.vtensor<[2,3,4],f32>, %mean: !torch.vtensor<[3],f32>, %variance: !torch.vtensor<[3],f32>) -> !torch.vtensor<[2,3,4],f32> {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %float0.1 = torch.constant.float 0.1
  %float0.001 = torch.constant.float 0.001
  %0 = torch.aten.batch_norm %x, %none, %none, %mean, %variance, %false, %float0.1, %float0.001, %false : !torch.vtensor<[2,3,4],f32>, !torch.none, !torch.none, !torch.vtensor<[3],f32>, !torch.vtensor<[3],f32>, !torch.bool, !torch.float, !torch.float, !torch.bool -> !torch.vtensor<[2,3,4],f32>
  return %0 : !torch.vtensor<[2,3,4],f32>
}
