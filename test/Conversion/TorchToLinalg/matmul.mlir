// RUN: %to-linalg %s | FileCheck %s

// CHECK-LABEL: func.func @linear(
// CHECK: linalg.matmul
// CHECK: arith.addf
func.func @linear(%x: !torch.vtensor<[?,3],f32>, %weight: !torch.vtensor<[4,3],f32>, %bias: !torch.vtensor<[4],f32>) -> !torch.vtensor<[?,4],f32> {
  %0 = torch.aten.linear %x, %weight, %bias : !torch.vtensor<[?,3],f32>, !torch.vtensor<[4,3],f32>, !torch.vtensor<[4],f32> -> !torch.vtensor<[?,4],f32>
  return %0 : !torch.vtensor<[?,4],f32>
}

// CHECK-LABEL: func.func @bmm(
// CHECK: linalg.batch_matmul
func.func @bmm(%x: !torch.vtensor<[2,3,4],f32>, %y: !torch.vtensor<[2,4,5],f32>) -> !torch.vtensor<[2,3,5],f32> {
  %0 = torch.aten.bmm %x, %y : !torch.vtensor<[2,3,4],f32>, !torch.vtensor<[2,4,5],f32> -> !torch.vtensor<[2,3,5],f32>
  return %0 : !torch.vtensor<[2,3,5],f32>
}

// CHECK-LABEL: func.func @broadcast_batch(
// CHECK: iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction"]
func.func @broadcast_batch(%x: !torch.vtensor<[2,1,3,4],f32>, %y: !torch.vtensor<[6,4,5],f32>) -> !torch.vtensor<[2,6,3,5],f32> {
  %0 = torch.aten.matmul %x, %y : !torch.vtensor<[2,1,3,4],f32>, !torch.vtensor<[6,4,5],f32> -> !torch.vtensor<[2,6,3,5],f32>
  return %0 : !torch.vtensor<[2,6,3,5],f32>
}

// CHECK-LABEL: func.func @attention(
// CHECK: linalg.batch_matmul
// CHECK: math.exp
// CHECK: linalg.batch_matmul
func.func @attention(%x: !torch.vtensor<[2,5,8],f32>) -> !torch.vtensor<[2,5,8],f32> {
  %none = torch.constant.none
  %float0.0 = torch.constant.float 0.0
  %true = torch.constant.bool true
  %false = torch.constant.bool false
  %0 = torch.aten.scaled_dot_product_attention %x, %x, %x, %none, %float0.0, %true, %none, %false : !torch.vtensor<[2,5,8],f32>, !torch.vtensor<[2,5,8],f32>, !torch.vtensor<[2,5,8],f32>, !torch.none, !torch.float, !torch.bool, !torch.none, !torch.bool -> !torch.vtensor<[2,5,8],f32>
  return %0 : !torch.vtensor<[2,5,8],f32>
}
