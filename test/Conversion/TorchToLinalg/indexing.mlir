// RUN: %to-linalg %s | FileCheck %s

// CHECK-LABEL: func.func @gather(
// CHECK: cf.assert {{.*}} "index out of range"
// CHECK: arith.minsi
// CHECK: arith.maxsi
// CHECK: tensor.extract {{.*}} : tensor<1x4x3xf32>
func.func @gather(%x: !torch.vtensor<[1,4,3],f32>, %index: !torch.vtensor<[1,4,2],si64>) -> !torch.vtensor<[1,4,2],f32> {
  %int-1 = torch.constant.int -1
  %false = torch.constant.bool false
  %0 = torch.aten.gather %x, %int-1, %index, %false : !torch.vtensor<[1,4,3],f32>, !torch.int, !torch.vtensor<[1,4,2],si64>, !torch.bool -> !torch.vtensor<[1,4,2],f32>
  return %0 : !torch.vtensor<[1,4,2],f32>
}

// CHECK-LABEL: func.func @gather_dynamic(
// CHECK: cf.assert {{.*}} "gather's index is larger than its input"
// CHECK: tensor.extract {{.*}} : tensor<?x?xf32>
func.func @gather_dynamic(%x: !torch.vtensor<[?,?],f32>, %index: !torch.vtensor<[?,?],si64>) -> !torch.vtensor<[?,?],f32> {
  %int1 = torch.constant.int 1
  %false = torch.constant.bool false
  %0 = torch.aten.gather %x, %int1, %index, %false : !torch.vtensor<[?,?],f32>, !torch.int, !torch.vtensor<[?,?],si64>, !torch.bool -> !torch.vtensor<[?,?],f32>
  return %0 : !torch.vtensor<[?,?],f32>
}

// CHECK-LABEL: func.func @static_unit_index_broadcasts(
// CHECK: outs({{.*}} : tensor<12x8x8xf32>)
func.func @static_unit_index_broadcasts(%x: !torch.vtensor<[12,8,32],f32>, %index: !torch.vtensor<[1,8,8],si64>) -> !torch.vtensor<[12,8,8],f32> {
  %int-1 = torch.constant.int -1
  %false = torch.constant.bool false
  %0 = torch.aten.gather %x, %int-1, %index, %false : !torch.vtensor<[12,8,32],f32>, !torch.int, !torch.vtensor<[1,8,8],si64>, !torch.bool -> !torch.vtensor<[12,8,8],f32>
  return %0 : !torch.vtensor<[12,8,8],f32>
}

// CHECK-LABEL: func.func @embedding(
// CHECK: tensor.extract {{.*}} : tensor<9x4xf32>
func.func @embedding(%table: !torch.vtensor<[9,4],f32>, %ids: !torch.vtensor<[?],si32>) -> !torch.vtensor<[?,4],f32> {
  %int-1 = torch.constant.int -1
  %false = torch.constant.bool false
  %0 = torch.aten.embedding %table, %ids, %int-1, %false, %false : !torch.vtensor<[9,4],f32>, !torch.vtensor<[?],si32>, !torch.int, !torch.bool, !torch.bool -> !torch.vtensor<[?,4],f32>
  return %0 : !torch.vtensor<[?,4],f32>
}

// CHECK-LABEL: func.func @negative_indices_wrap(
// CHECK: cf.assert
// CHECK: arith.addi {{.*}}, %c7_i64
// CHECK: tensor.extract
func.func @negative_indices_wrap(%x: !torch.vtensor<[5,7],f32>, %index: !torch.vtensor<[3],si64>) -> !torch.vtensor<[5,3],f32> {
  %none = torch.constant.none
  %list_none_index_opt = torch.prim.ListConstruct %none, %index : (!torch.none, !torch.vtensor<[3],si64>) -> !torch.list<optional<vtensor>>
  %0 = torch.aten.index.Tensor %x, %list_none_index_opt : !torch.vtensor<[5,7],f32>, !torch.list<optional<vtensor>> -> !torch.vtensor<[5,3],f32>
  return %0 : !torch.vtensor<[5,3],f32>
}
