// RUN: %to-linalg %s | FileCheck %s

// CHECK-LABEL: func.func @plain(
// CHECK: tensor.pad {{.*}} low[0, 0, 1, 1] high[0, 0, 1, 1]
// CHECK: linalg.conv_2d_nchw_fchw {{.*}}strides = dense<2>
func.func @plain(%x: !torch.vtensor<[?,4,8,8],f32>, %filter: !torch.vtensor<[6,4,3,3],f32>) -> !torch.vtensor<[?,6,4,4],f32> {
  %none = torch.constant.none
  %int2 = torch.constant.int 2
  %list_2_2 = torch.prim.ListConstruct %int2, %int2 : (!torch.int, !torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %list_1_1 = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %false = torch.constant.bool false
  %int0 = torch.constant.int 0
  %list_0_0 = torch.prim.ListConstruct %int0, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %0 = torch.aten.convolution %x, %filter, %none, %list_2_2, %list_1_1, %list_1_1, %false, %list_0_0, %int1 : !torch.vtensor<[?,4,8,8],f32>, !torch.vtensor<[6,4,3,3],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int -> !torch.vtensor<[?,6,4,4],f32>
  return %0 : !torch.vtensor<[?,6,4,4],f32>
}

// CHECK-LABEL: func.func @grouped(
// CHECK: tensor.expand_shape {{.*}} output_shape [1, 2, 2, 8]
// CHECK: linalg.generic
func.func @grouped(%x: !torch.vtensor<[1,4,8],f32>, %filter: !torch.vtensor<[6,2,3],f32>) -> !torch.vtensor<[1,6,4],f32> {
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %list_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %list_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %int2 = torch.constant.int 2
  %list_2 = torch.prim.ListConstruct %int2 : (!torch.int) -> !torch.list<int>
  %0 = torch.aten.conv1d %x, %filter, %none, %list_1, %list_0, %list_2, %int2 : !torch.vtensor<[1,4,8],f32>, !torch.vtensor<[6,2,3],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.int -> !torch.vtensor<[1,6,4],f32>
  return %0 : !torch.vtensor<[1,6,4],f32>
}

// CHECK-LABEL: func.func @transposed(
// CHECK: linalg.conv_1d_ncw_fcw {{.*}} : tensor<1x4x13xf32>, tensor<6x4x3xf32>
func.func @transposed(%x: !torch.vtensor<[1,4,5],f32>, %filter: !torch.vtensor<[4,6,3],f32>) -> !torch.vtensor<[1,6,11],f32> {
  %none = torch.constant.none
  %int2 = torch.constant.int 2
  %list_2 = torch.prim.ListConstruct %int2 : (!torch.int) -> !torch.list<int>
  %int0 = torch.constant.int 0
  %list_0 = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %list_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %true = torch.constant.bool true
  %0 = torch.aten.convolution %x, %filter, %none, %list_2, %list_0, %list_1, %true, %list_0, %int1 : !torch.vtensor<[1,4,5],f32>, !torch.vtensor<[4,6,3],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int -> !torch.vtensor<[1,6,11],f32>
  return %0 : !torch.vtensor<[1,6,11],f32>
}

// CHECK-LABEL: func.func @max_pool(
// CHECK: arith.constant 0xFF800000
// CHECK: arith.maximumf
func.func @max_pool(%x: !torch.vtensor<[1,2,5,5],f32>) -> !torch.vtensor<[1,2,3,3],f32> {
  %int2 = torch.constant.int 2
  %list_2_2 = torch.prim.ListConstruct %int2, %int2 : (!torch.int, !torch.int) -> !torch.list<int>
  %list_ = torch.prim.ListConstruct  : () -> !torch.list<int>
  %int0 = torch.constant.int 0
  %list_0_0 = torch.prim.ListConstruct %int0, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %int1 = torch.constant.int 1
  %list_1_1 = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %true = torch.constant.bool true
  %0 = torch.aten.max_pool2d %x, %list_2_2, %list_, %list_0_0, %list_1_1, %true : !torch.vtensor<[1,2,5,5],f32>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool -> !torch.vtensor<[1,2,3,3],f32>
  return %0 : !torch.vtensor<[1,2,3,3],f32>
}

// CHECK-LABEL: func.func @average_pool(
// CHECK: arith.addf
// CHECK: arith.divf
func.func @average_pool(%x: !torch.vtensor<[1,2,4,4],f32>) -> !torch.vtensor<[1,2,2,2],f32> {
  %int2 = torch.constant.int 2
  %list_2_2 = torch.prim.ListConstruct %int2, %int2 : (!torch.int, !torch.int) -> !torch.list<int>
  %list_ = torch.prim.ListConstruct  : () -> !torch.list<int>
  %int0 = torch.constant.int 0
  %list_0_0 = torch.prim.ListConstruct %int0, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
  %false = torch.constant.bool false
  %true = torch.constant.bool true
  %none = torch.constant.none
  %0 = torch.aten.avg_pool2d %x, %list_2_2, %list_, %list_0_0, %false, %true, %none : !torch.vtensor<[1,2,4,4],f32>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.bool, !torch.none -> !torch.vtensor<[1,2,2,2],f32>
  return %0 : !torch.vtensor<[1,2,2,2],f32>
}
