// RUN: kiln-opt %s --canonicalize | FileCheck %s

// CHECK-LABEL: func.func @sizes(
// CHECK: %[[RESULT:.*]] = torch.constant.int -4
// CHECK: return %[[RESULT]]
func.func @sizes(%x: !torch.vtensor<[?,7],f32>) -> !torch.int {
  %int-1 = torch.constant.int -1
  %int2 = torch.constant.int 2
  %int7 = torch.constant.int 7
  %0 = torch.aten.size.int %x, %int-1 : !torch.vtensor<[?,7],f32>, !torch.int -> !torch.int
  %1 = torch.aten.floordiv.int %0, %int2 : !torch.int, !torch.int -> !torch.int
  %2 = torch.aten.sub.int %1, %int7 : !torch.int, !torch.int -> !torch.int
  return %2 : !torch.int
}

// CHECK-LABEL: func.func @overflow_does_not_fold(
// CHECK: torch.aten.mul.int
func.func @overflow_does_not_fold() -> !torch.int {
  %int4611686018427387904 = torch.constant.int 4611686018427387904
  %int2 = torch.constant.int 2
  %0 = torch.aten.mul.int %int4611686018427387904, %int2 : !torch.int, !torch.int -> !torch.int
  return %0 : !torch.int
}

// CHECK-LABEL: func.func @identities(
// CHECK: return %arg0
func.func @identities(%x: !torch.vtensor<[2,3],f32>) -> !torch.vtensor<[2,3],f32> {
  %none = torch.constant.none
  %int2 = torch.constant.int 2
  %int-1 = torch.constant.int -1
  %list_2_-1 = torch.prim.ListConstruct %int2, %int-1 : (!torch.int, !torch.int) -> !torch.list<int>
  %0 = torch.aten.clone %x, %none : !torch.vtensor<[2,3],f32>, !torch.none -> !torch.vtensor<[2,3],f32>
  %1 = torch.aten.view %0, %list_2_-1 : !torch.vtensor<[2,3],f32>, !torch.list<int> -> !torch.vtensor<[2,3],f32>
  return %1 : !torch.vtensor<[2,3],f32>
}

// CHECK-LABEL: func.func @dynamic_view_stays(
// CHECK: torch.aten.view
func.func @dynamic_view_stays(%x: !torch.vtensor<[?,?],f32>, %n: !torch.int) -> !torch.vtensor<[?,?],f32> {
  %int-1 = torch.constant.int -1
  %list_n_-1 = torch.prim.ListConstruct %n, %int-1 : (!torch.int, !torch.int) -> !torch.list<int>
  %0 = torch.aten.view %x, %list_n_-1 : !torch.vtensor<[?,?],f32>, !torch.list<int> -> !torch.vtensor<[?,?],f32>
  return %0 : !torch.vtensor<[?,?],f32>
}

// CHECK-LABEL: func.func @lists(
// CHECK: return %arg0
func.func @lists(%n: !torch.int) -> !torch.int {
  %int3 = torch.constant.int 3
  %list_3_n = torch.prim.ListConstruct %int3, %n : (!torch.int, !torch.int) -> !torch.list<int>
  %int-1 = torch.constant.int -1
  %0 = torch.aten.__getitem__.t %list_3_n, %int-1 : !torch.list<int>, !torch.int -> !torch.int
  return %0 : !torch.int
}
