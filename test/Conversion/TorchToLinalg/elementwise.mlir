// RUN: %to-linalg %s | FileCheck %s

// CHECK-LABEL: func.func @promote_and_broadcast(
// CHECK: linalg.generic
// CHECK: arith.uitofp
// CHECK: arith.mulf {{.*}} : f32
// CHECK: arith.truncf
func.func @promote_and_broadcast(%x: !torch.vtensor<[2,1],ui8>, %y: !torch.vtensor<[3],f16>) -> !torch.vtensor<[2,3],f16> {
  %0 = torch.aten.mul.Tensor %x, %y : !torch.vtensor<[2,1],ui8>, !torch.vtensor<[3],f16> -> !torch.vtensor<[2,3],f16>
  return %0 : !torch.vtensor<[2,3],f16>
}

// CHECK-LABEL: func.func @dynamic_sizes_must_agree(
// CHECK: cf.assert {{.*}} "sizes that must be equal differ"
// CHECK: arith.addf
func.func @dynamic_sizes_must_agree(%x: !torch.vtensor<[?],f32>, %y: !torch.vtensor<[?],f32>) -> !torch.vtensor<[?],f32> {
  %int1 = torch.constant.int 1
  %0 = torch.aten.add.Tensor %x, %y, %int1 : !torch.vtensor<[?],f32>, !torch.vtensor<[?],f32>, !torch.int -> !torch.vtensor<[?],f32>
  return %0 : !torch.vtensor<[?],f32>
}

// CHECK-LABEL: func.func @unsigned_comparison(
// CHECK: arith.cmpi ult
func.func @unsigned_comparison(%x: !torch.vtensor<[4],ui8>, %y: !torch.vtensor<[4],ui8>) -> !torch.vtensor<[4],i1> {
  %0 = torch.aten.lt.Tensor %x, %y : !torch.vtensor<[4],ui8>, !torch.vtensor<[4],ui8> -> !torch.vtensor<[4],i1>
  return %0 : !torch.vtensor<[4],i1>
}

// CHECK-LABEL: func.func @integer_division_is_checked(
// CHECK: cf.assert {{.*}} "integer division by zero"
// CHECK: arith.divsi
func.func @integer_division_is_checked(%x: !torch.vtensor<[4],si32>, %y: !torch.vtensor<[4],si32>) -> !torch.vtensor<[4],si32> {
  %str_floor = torch.constant.str "floor"
  %0 = torch.aten.div.Tensor_mode %x, %y, %str_floor : !torch.vtensor<[4],si32>, !torch.vtensor<[4],si32>, !torch.str -> !torch.vtensor<[4],si32>
  return %0 : !torch.vtensor<[4],si32>
}

// CHECK-LABEL: func.func @numbers(
// CHECK: tensor.dim
// CHECK: arith.muli
func.func @numbers(%x: !torch.vtensor<[?],f32>, %n: !torch.int) -> !torch.int {
  %int0 = torch.constant.int 0
  %0 = torch.aten.size.int %x, %int0 : !torch.vtensor<[?],f32>, !torch.int -> !torch.int
  %1 = torch.aten.mul.int %0, %n : !torch.int, !torch.int -> !torch.int
  return %1 : !torch.int
}
