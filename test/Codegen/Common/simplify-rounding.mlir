// RUN: kiln-opt --kiln-simplify-rounding --canonicalize %s | FileCheck %s

// The ReLU becomes the lower bound, and the even zero point joins the addition that rounds.
// CHECK-LABEL: @quantise
// CHECK-DAG: [[HIGH:%[a-z_0-9]+]] = arith.constant 2.510000e+02
// CHECK-DAG: [[ROUNDER:%[a-z_0-9]+]] = arith.constant 0x4B400004
// CHECK: arith.mulf %arg0
// CHECK: arith.cmpf olt, [[HIGH]],
// CHECK: arith.addf %{{.*}}, [[ROUNDER]]
// CHECK-NEXT: arith.bitcast
// CHECK-NEXT: arith.trunci
func.func @quantise(%x: f32) -> i8 {
  %lowest = arith.constant 0.0 : f32
  %highest = arith.constant 255.0 : f32
  %scale = arith.constant 2.5 : f32
  %zero = arith.constant 4.0 : f32
  %0 = arith.maximumf %x, %lowest : f32
  %1 = arith.mulf %0, %scale : f32
  %2 = math.roundeven %1 : f32
  %3 = arith.addf %2, %zero : f32
  %4 = arith.maximumf %3, %lowest : f32
  %5 = arith.minimumf %4, %highest : f32
  %6 = arith.fptosi %5 : f32 to i32
  %7 = arith.trunci %6 : i32 to i8
  return %7 : i8
}

// CHECK-LABEL: @clamp
// CHECK: arith.cmpf olt, %cst, %arg0
// CHECK-NEXT: arith.select
// CHECK-NEXT: arith.truncf
// CHECK-NEXT: return
func.func @clamp(%x: f32) -> bf16 {
  %six = arith.constant 6.0 : f32
  %0 = arith.truncf %x : f32 to bf16
  %1 = arith.extf %0 : bf16 to f32
  %2 = arith.minimumf %1, %six : f32
  %3 = arith.truncf %2 : f32 to bf16
  return %3 : bf16
}
