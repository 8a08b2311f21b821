// RUN: kiln-opt --split-input-file --kiln-update-in-place %s | FileCheck %s

// The update waits for the other reader, starts from the argument, and keeps it if a check failed.
// CHECK-LABEL: func.func @last
// CHECK: math.exp
// CHECK: %[[STATUS:.*]] = "util.optimization_barrier"
// CHECK: ins(%arg0, %[[STATUS]] : {{.*}}) outs(%arg0
// CHECK: %[[NEW:.*]] = arith.negf %out
// CHECK: arith.select %{{.*}}, %[[NEW]], %out
#same = affine_map<(i) -> (i)>
func.func @last(%state: tensor<8xf32> {kiln.updated_by = 1}) -> (tensor<8xf32>, tensor<8xf32>) {
  %empty = tensor.empty() : tensor<8xf32>
  %new = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]} ins(%state : tensor<8xf32>) outs(%empty : tensor<8xf32>) {
  ^bb0(%in: f32, %out: f32):
    %0 = arith.negf %in : f32
    linalg.yield %0 : f32
  } -> tensor<8xf32>
  %other = math.exp %state : tensor<8xf32>
  return %other, %new : tensor<8xf32>, tensor<8xf32>
}

// -----

// CHECK-LABEL: func.func @needed_early
// CHECK-NOT: util.optimization_barrier
// CHECK: outs(%0
#same = affine_map<(i) -> (i)>
func.func @needed_early(%state: tensor<8xf32> {kiln.updated_by = 1}) -> (tensor<8xf32>, tensor<8xf32>) {
  %empty = tensor.empty() : tensor<8xf32>
  %new = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]} ins(%state : tensor<8xf32>) outs(%empty : tensor<8xf32>) {
  ^bb0(%in: f32, %out: f32):
    %0 = arith.negf %in : f32
    linalg.yield %0 : f32
  } -> tensor<8xf32>
  %other = math.exp %new : tensor<8xf32>
  return %other, %new : tensor<8xf32>, tensor<8xf32>
}

// -----

// A put cannot wait for the status, so the elements that it overwrites are saved and put back.
// CHECK-LABEL: func.func @put
// CHECK: %[[OLD:.*]] = linalg.generic
// CHECK: tensor.extract %arg0
// CHECK: %[[NEW:.*]] = kiln.put %arg0, %arg1 at %arg2 {in_place
// CHECK: %[[STATUS:.*]] = "util.optimization_barrier"
// CHECK: kiln.put %[[NEW]], %[[OLD]] at %arg2 if %[[STATUS]] {in_place
func.func @put(%state: tensor<8xf32> {kiln.updated_by = 0}, %values: tensor<2xf32>, %at: tensor<2xi64>) -> tensor<8xf32> {
  %new = kiln.put %state, %values at %at {ordered = 1} : (tensor<8xf32>, tensor<2xf32>, tensor<2xi64>) -> tensor<8xf32>
  return %new : tensor<8xf32>
}

// -----

// CHECK-LABEL: func.func @unrestored
// CHECK-NEXT: kiln.put %arg0, %arg1 at %arg2 {in_place
// CHECK-NEXT: return
func.func @unrestored(%state: tensor<8xf32> {kiln.updated_by = 0, kiln.unrestored}, %values: tensor<2xf32>, %at: tensor<2xi64>) -> tensor<8xf32> {
  %new = kiln.put %state, %values at %at {ordered = 1} : (tensor<8xf32>, tensor<2xf32>, tensor<2xi64>) -> tensor<8xf32>
  return %new : tensor<8xf32>
}

// -----

// CHECK-LABEL: func.func @old_value_returned
// CHECK-NOT: in_place
func.func @old_value_returned(%state: tensor<8xf32> {kiln.updated_by = 0}, %values: tensor<2xf32>, %at: tensor<2xi64>) -> (tensor<8xf32>, tensor<8xf32>) {
  %new = kiln.put %state, %values at %at {ordered = 1} : (tensor<8xf32>, tensor<2xf32>, tensor<2xi64>) -> tensor<8xf32>
  return %new, %state : tensor<8xf32>, tensor<8xf32>
}
