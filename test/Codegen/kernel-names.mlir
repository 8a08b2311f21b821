// RUN: kiln-opt --kiln-attach-target='fields={device = cpu}' --kiln-emit-ungrouped %s | FileCheck %s

// Other kernels may have been erased, so counting those that remain gives no free number.
// CHECK: "flow.dispatch"{{.*}}@map_3::@map_3
func.func private @map_2()

func.func @forward(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = linalg.negf ins(%x : tensor<4xf32>) outs(%x : tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}
