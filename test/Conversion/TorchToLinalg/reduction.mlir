// RUN: %to-linalg %s | FileCheck %s

// CHECK-LABEL: func.func @half_sums_in_float32(
// CHECK: iterator_types = ["parallel", "reduction"]
// CHECK: arith.addf {{.*}} : f32
func.func @half_sums_in_float32(%x: !torch.vtensor<[4,8],f16>) -> !torch.vtensor<[4],f16> {
  %int1 = torch.constant.int 1
  %list_1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %false = torch.constant.bool false
  %none = torch.constant.none
  %0 = torch.aten.sum.dim_IntList %x, %list_1, %false, %none : !torch.vtensor<[4,8],f16>, !torch.list<int>, !torch.bool, !torch.none -> !torch.vtensor<[4],f16>
  return %0 : !torch.vtensor<[4],f16>
}

// CHECK-LABEL: func.func @long_sums_go_by_blocks(
// CHECK: tensor.expand_shape {{.*}} output_shape [64, 1024]
func.func @long_sums_go_by_blocks(%x: !torch.vtensor<[65536],f32>) -> !torch.vtensor<[],f32> {
  %none = torch.constant.none
  %0 = torch.aten.sum %x, %none : !torch.vtensor<[65536],f32>, !torch.none -> !torch.vtensor<[],f32>
  return %0 : !torch.vtensor<[],f32>
}

// CHECK-LABEL: func.func @argmax(
// CHECK: arith.maximumf
// CHECK: arith.minsi
func.func @argmax(%x: !torch.vtensor<[4,8],f32>) -> !torch.vtensor<[4],si64> {
  %int1 = torch.constant.int 1
  %false = torch.constant.bool false
  %0 = torch.aten.argmax %x, %int1, %false : !torch.vtensor<[4,8],f32>, !torch.int, !torch.bool -> !torch.vtensor<[4],si64>
  return %0 : !torch.vtensor<[4],si64>
}

// CHECK-LABEL: func.func @dynamic_cumsum(
// CHECK: scf.for
// CHECK: arith.shli
func.func @dynamic_cumsum(%x: !torch.vtensor<[?],f32>) -> !torch.vtensor<[?],f32> {
  %int0 = torch.constant.int 0
  %none = torch.constant.none
  %0 = torch.aten.cumsum %x, %int0, %none : !torch.vtensor<[?],f32>, !torch.int, !torch.none -> !torch.vtensor<[?],f32>
  return %0 : !torch.vtensor<[?],f32>
}
