// RUN: kiln-opt --kiln-attach-target='fields={device = cuda, features = ["shuffle"], multiprocessors = 100}' --kiln-plan-fusion %s | FileCheck %s

#lhs = affine_map<(m, n, k) -> (m, k)>
#rhs = affine_map<(m, n, k) -> (n, k)>
#sums = affine_map<(m, n, k) -> (m, n)>
#all = affine_map<(m, n) -> (m, n)>
#rows = affine_map<(m, n) -> (m)>

// K is split, so the reduction adds up the parts. The product has a later reader, and is stored too.
// CHECK-LABEL: func.func @split
// CHECK: kiln.group prologue -> tensor<8x64xf32>, tensor<8xf32>
// CHECK-NEXT: kiln.group contraction
// CHECK: kiln.group row_reduction
func.func @split(%x: tensor<8x32768xf32>, %w: tensor<64x32768xf32>) -> (tensor<8xf32>, tensor<8x64xf32>) {
  %zero = arith.constant 0.0 : f32
  %matrix = tensor.empty() : tensor<8x64xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%matrix : tensor<8x64xf32>) -> tensor<8x64xf32>
  %vector = tensor.empty() : tensor<8xf32>
  %start = linalg.fill ins(%zero : f32) outs(%vector : tensor<8xf32>) -> tensor<8xf32>
  %0 = linalg.generic {indexing_maps = [#lhs, #rhs, #sums], iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%x, %w : tensor<8x32768xf32>, tensor<64x32768xf32>) outs(%zeros : tensor<8x64xf32>) {
  ^bb0(%a: f32, %b: f32, %sum: f32):
    %product = arith.mulf %a, %b : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> tensor<8x64xf32>
  %1 = linalg.generic {indexing_maps = [#all, #rows], iterator_types = ["parallel", "reduction"]}
      ins(%0 : tensor<8x64xf32>) outs(%start : tensor<8xf32>) {
  ^bb0(%a: f32, %sum: f32):
    %next = arith.addf %sum, %a : f32
    linalg.yield %next : f32
  } -> tensor<8xf32>
  return %1, %0 : tensor<8xf32>, tensor<8x64xf32>
}

// One kernel already gives the whole product.
// CHECK-LABEL: func.func @whole
// CHECK-NOT: prologue
// CHECK: kiln.group contraction
// CHECK: kiln.group row_reduction
func.func @whole(%x: tensor<8x32xf32>, %w: tensor<64x32xf32>) -> tensor<8xf32> {
  %zero = arith.constant 0.0 : f32
  %matrix = tensor.empty() : tensor<8x64xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%matrix : tensor<8x64xf32>) -> tensor<8x64xf32>
  %vector = tensor.empty() : tensor<8xf32>
  %start = linalg.fill ins(%zero : f32) outs(%vector : tensor<8xf32>) -> tensor<8xf32>
  %0 = linalg.generic {indexing_maps = [#lhs, #rhs, #sums], iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%x, %w : tensor<8x32xf32>, tensor<64x32xf32>) outs(%zeros : tensor<8x64xf32>) {
  ^bb0(%a: f32, %b: f32, %sum: f32):
    %product = arith.mulf %a, %b : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> tensor<8x64xf32>
  %1 = linalg.generic {indexing_maps = [#all, #rows], iterator_types = ["parallel", "reduction"]}
      ins(%0 : tensor<8x64xf32>) outs(%start : tensor<8xf32>) {
  ^bb0(%a: f32, %sum: f32):
    %next = arith.addf %sum, %a : f32
    linalg.yield %next : f32
  } -> tensor<8xf32>
  return %1 : tensor<8xf32>
}
