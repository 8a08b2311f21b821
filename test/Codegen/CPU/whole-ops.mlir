// RUN: kiln-opt --kiln-emit-groups %s | FileCheck %s

// Each direction is a work item.
// CHECK-LABEL: func.func @recurrence
// CHECK: "flow.dispatch"{{.*}}@pack
// CHECK: "flow.dispatch"(%c2{{.*}}@recurrence_Dx1x2x4
func.func @recurrence(%x: tensor<?x1x2x4xf32>, %w: tensor<2x4x4xf32> {kiln.weight = "w"}, %b: tensor<2x4xf32>, %h: tensor<1x2x1x4xf32>) -> tensor<?x1x2x4xf32> {
  %0:2 = kiln.recurrence %x, %w, %b into %x, %h {
  ^bb0(%input: f32, %hidden: f32, %state: f32):
    %next = arith.addf %input, %hidden : f32
    kiln.yield %next : f32
  } : (tensor<?x1x2x4xf32>, tensor<2x4x4xf32>, tensor<2x4xf32>, tensor<?x1x2x4xf32>, tensor<1x2x1x4xf32>) -> (tensor<?x1x2x4xf32>, tensor<1x2x1x4xf32>)
  return %0#0 : tensor<?x1x2x4xf32>
}

// Only a radix sort needs spare memory.
// CHECK-LABEL: func.func @sorts
// CHECK: "flow.dispatch"{{.*}}@sort{{.*}} -> tensor<3x5xi64>
// CHECK: "flow.dispatch"{{.*}}@sort{{.*}} -> (tensor<3x99xi64>, tensor<3x2x99xi32>)
func.func @sorts(%keys: tensor<3x99xi32>, %few: tensor<3x5xi64>, %all: tensor<3x99xi64>) -> (tensor<3x5xi64>, tensor<3x99xi64>) {
  %0 = kiln.sort %keys into %few : (tensor<3x99xi32>, tensor<3x5xi64>) -> tensor<3x5xi64>
  %1 = kiln.sort %keys into %all : (tensor<3x99xi32>, tensor<3x99xi64>) -> tensor<3x99xi64>
  return %0, %1 : tensor<3x5xi64>, tensor<3x99xi64>
}

// CHECK-LABEL: func.func @scan
// CHECK: "flow.dispatch"{{.*}}@scan
// CHECK: arith.mulf {{.*}} : f64
func.func @scan(%x: tensor<2x9x1xf32>) -> tensor<2x9x1xf32> {
  %0 = kiln.scan %x into %x {multiplies} : (tensor<2x9x1xf32>, tensor<2x9x1xf32>) -> tensor<2x9x1xf32>
  return %0 : tensor<2x9x1xf32>
}
