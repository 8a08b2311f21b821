// RUN: %to-linalg %s | FileCheck %s

// CHECK-LABEL: func.func @view_regroups_only_what_it_must(
// CHECK: tensor.collapse_shape {{.*}} {{\[\[}}0, 1], [2]]
// CHECK: tensor.expand_shape {{.*}} output_shape [6, 2, 4]
func.func @view_regroups_only_what_it_must(%x: !torch.vtensor<[2,3,8],f32>) -> !torch.vtensor<[6,2,4],f32> {
  %int6 = torch.constant.int 6
  %int2 = torch.constant.int 2
  %int-1 = torch.constant.int -1
  %list_6_2_-1 = torch.prim.ListConstruct %int6, %int2, %int-1 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %0 = torch.aten.view %x, %list_6_2_-1 : !torch.vtensor<[2,3,8],f32>, !torch.list<int> -> !torch.vtensor<[6,2,4],f32>
  return %0 : !torch.vtensor<[6,2,4],f32>
}

// CHECK-LABEL: func.func @dynamic_view_needs_no_check(
// CHECK-NOT: cf.assert {{.*}} differ
// CHECK: tensor.expand_shape {{.*}} {{\[\[}}0], [1, 2]]
func.func @dynamic_view_needs_no_check(%x: !torch.vtensor<[?,12],f32>) -> !torch.vtensor<[?,3,4],f32> {
  %int-1 = torch.constant.int -1
  %int3 = torch.constant.int 3
  %int4 = torch.constant.int 4
  %list_-1_3_4 = torch.prim.ListConstruct %int-1, %int3, %int4 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %0 = torch.aten.view %x, %list_-1_3_4 : !torch.vtensor<[?,12],f32>, !torch.list<int> -> !torch.vtensor<[?,3,4],f32>
  return %0 : !torch.vtensor<[?,3,4],f32>
}

// CHECK-LABEL: func.func @permute_and_slice(
// CHECK: linalg.transpose {{.*}} permutation = [1, 0]
// CHECK: tensor.extract_slice {{.*}}[1, 0] [2, 4] [2, 1]
func.func @permute_and_slice(%x: !torch.vtensor<[4,6],f32>) -> !torch.vtensor<[2,4],f32> {
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int-1 = torch.constant.int -1
  %int2 = torch.constant.int 2
  %0 = torch.aten.t %x : !torch.vtensor<[4,6],f32> -> !torch.vtensor<[6,4],f32>
  %1 = torch.aten.slice.Tensor %0, %int0, %int1, %int-1, %int2 : !torch.vtensor<[6,4],f32>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[2,4],f32>
  return %1 : !torch.vtensor<[2,4],f32>
}

// CHECK-LABEL: func.func @cat_and_pad(
// CHECK: tensor.concat dim(0)
// CHECK: tensor.pad {{.*}} low[1] high[2]
func.func @cat_and_pad(%x: !torch.vtensor<[2],f32>, %y: !torch.vtensor<[3],f32>) -> !torch.vtensor<[8],f32> {
  %list_x_y = torch.prim.ListConstruct %x, %y : (!torch.vtensor<[2],f32>, !torch.vtensor<[3],f32>) -> !torch.list<vtensor>
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %list_1_2 = torch.prim.ListConstruct %int1, %int2 : (!torch.int, !torch.int) -> !torch.list<int>
  %float0.5 = torch.constant.float 0.5
  %0 = torch.aten.cat %list_x_y, %int0 : !torch.list<vtensor>, !torch.int -> !torch.vtensor<[5],f32>
  %1 = torch.aten.constant_pad_nd %0, %list_1_2, %float0.5 : !torch.vtensor<[5],f32>, !torch.list<int>, !torch.float -> !torch.vtensor<[8],f32>
  return %1 : !torch.vtensor<[8],f32>
}

// CHECK-LABEL: func.func @arange(
// CHECK: tensor.empty(%{{.*}}) : tensor<?xi64>
// CHECK: linalg.index 0
func.func @arange(%n: !torch.int) -> !torch.vtensor<[?],si64> {
  %none = torch.constant.none
  %0 = torch.aten.arange %n, %none, %none, %none, %none : !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !torch.vtensor<[?],si64>
  return %0 : !torch.vtensor<[?],si64>
}
