// RUN: %to-linalg %s | FileCheck %s

!t = !torch.vtensor<[?],f32>

// CHECK-LABEL: func.func @branch(%arg0: i1, %arg1: tensor<?xf32>)
// CHECK: scf.if %arg0
// CHECK: arith.negf
// CHECK: } else {
func.func @branch(%flag: !torch.bool, %x: !t) -> !t {
  %0 = torch.prim.If %flag -> (!t) {
    %1 = torch.aten.neg %x : !t -> !t
    torch.prim.If.yield %1 : !t
  } else {
    torch.prim.If.yield %x : !t
  }
  return %0 : !t
}

// CHECK-LABEL: func.func @loop(%arg0: i64, %arg1: tensor<?xf32>)
// CHECK: scf.while
// CHECK: arith.cmpi slt, %{{.*}}, %arg0
// CHECK: call @branch
func.func @loop(%count: !torch.int, %x: !t) -> !t {
  %true = torch.constant.bool true
  %0 = torch.prim.Loop %count, %true, init(%x) {
  ^bb0(%iteration: !torch.int, %value: !t):
    %1 = func.call @branch(%true, %value) : (!torch.bool, !t) -> !t
    torch.prim.Loop.condition %true, iter(%1 : !t)
  } : (!torch.int, !torch.bool, !t) -> !t
  return %0 : !t
}
