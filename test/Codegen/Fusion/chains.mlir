// RUN: kiln-opt --split-input-file --torch-backend-to-linalg-on-tensors-backend-pipeline --kiln-fuse-elementwise --cse --kiln-plan-fusion %s | FileCheck %s

!heads = !torch.vtensor<[4,64,64],f32>

// CHECK-LABEL: func.func @attention
// CHECK: kiln.group attention
// CHECK-NEXT: kiln.group contraction
// CHECK: kiln.group row_reduction
// CHECK: kiln.group contraction
func.func @attention(%q: !heads, %k: !heads, %v: !heads) -> !heads {
  %none = torch.constant.none
  %int2 = torch.constant.int 2
  %0 = torch.aten.bmm %q, %k : !heads, !heads -> !heads
  %1 = torch.aten.softmax.int %0, %int2, %none : !heads, !torch.int, !torch.none -> !heads
  %2 = torch.aten.bmm %1, %v : !heads, !heads -> !heads
  return %2 : !heads
}

// CHECK-LABEL: func.func @returned_probabilities
// CHECK-NOT: kiln.group attention
func.func @returned_probabilities(%q: !heads, %k: !heads, %v: !heads) -> (!heads, !heads) {
  %none = torch.constant.none
  %int2 = torch.constant.int 2
  %0 = torch.aten.bmm %q, %k : !heads, !heads -> !heads
  %1 = torch.aten.softmax.int %0, %int2, %none : !heads, !torch.int, !torch.none -> !heads
  %2 = torch.aten.bmm %1, %v : !heads, !heads -> !heads
  return %1, %2 : !heads, !heads
}

// A block of queries needs all rows of the RHS.
// CHECK-LABEL: func.func @probabilities_on_both_sides
// CHECK-NOT: kiln.group attention
// CHECK: return
func.func @probabilities_on_both_sides(%q: !heads, %k: !heads) -> !heads {
  %none = torch.constant.none
  %int2 = torch.constant.int 2
  %0 = torch.aten.bmm %q, %k : !heads, !heads -> !heads
  %1 = torch.aten.softmax.int %0, %int2, %none : !heads, !torch.int, !torch.none -> !heads
  %2 = torch.aten.bmm %1, %1 : !heads, !heads -> !heads
  return %2 : !heads
}

// -----

!narrow = !torch.vtensor<[1,8,56,56],f32>
!wide = !torch.vtensor<[1,48,56,56],f32>
!widening = !torch.vtensor<[48,8,1,1],f32>
!depthwise = !torch.vtensor<[48,1,3,3],f32>
!ints = !torch.list<int>

// CHECK-LABEL: func.func @depthwise
// CHECK: kiln.group depth_first -> tensor<1x1x56x56x48xf32>
// CHECK-NEXT: kiln.group contraction -> tensor<1x58x58x48xf32>
// CHECK: kiln.group contraction -> tensor<1x1x56x56x48xf32>
func.func @depthwise(%x: !narrow, %w: !widening {kiln.weight = "w"}, %d: !depthwise {kiln.weight = "d"}) -> !wide {
  %none = torch.constant.none
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int48 = torch.constant.int 48
  %zeros = torch.prim.ListConstruct %int0 : (!torch.int) -> !ints
  %ones = torch.prim.ListConstruct %int1 : (!torch.int) -> !ints
  %0 = torch.aten.conv2d %x, %w, %none, %ones, %zeros, %ones, %int1 : !narrow, !widening, !torch.none, !ints, !ints, !ints, !torch.int -> !wide
  %1 = torch.aten.conv2d %0, %d, %none, %ones, %ones, %ones, %int48 : !wide, !depthwise, !torch.none, !ints, !ints, !ints, !torch.int -> !wide
  return %1 : !wide
}

// The epilogue would read the wide tensor from memory.
// CHECK-LABEL: func.func @residual
// CHECK-NOT: kiln.group depth_first
// CHECK: return
func.func @residual(%x: !narrow, %w: !widening {kiln.weight = "w"}, %d: !torch.vtensor<[48,1,1,1],f32> {kiln.weight = "d"}) -> !wide {
  %none = torch.constant.none
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int48 = torch.constant.int 48
  %zeros = torch.prim.ListConstruct %int0 : (!torch.int) -> !ints
  %ones = torch.prim.ListConstruct %int1 : (!torch.int) -> !ints
  %0 = torch.aten.conv2d %x, %w, %none, %ones, %zeros, %ones, %int1 : !narrow, !widening, !torch.none, !ints, !ints, !ints, !torch.int -> !wide
  %1 = torch.aten.conv2d %0, %d, %none, %ones, %zeros, %ones, %int48 : !wide, !torch.vtensor<[48,1,1,1],f32>, !torch.none, !ints, !ints, !ints, !torch.int -> !wide
  %2 = torch.aten.div.Tensor %1, %0 : !wide, !wide -> !wide
  return %2 : !wide
}

// -----

// Two matmuls of the same row share a kernel.
// CHECK-LABEL: func.func @projections
// CHECK: kiln.group projections
// CHECK-COUNT-2: kiln.group contraction
func.func @projections(%x: tensor<1x16xf32>, %w: tensor<16x32xf32> {kiln.weight = "w"}, %u: tensor<16x32xf32> {kiln.weight = "u"}) -> (tensor<1x32xf32>, tensor<1x32xf32>) {
  %start = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<1x32xf32>
  %zeros = linalg.fill ins(%start : f32) outs(%empty : tensor<1x32xf32>) -> tensor<1x32xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<1x16xf32>, tensor<16x32xf32>) outs(%zeros : tensor<1x32xf32>) -> tensor<1x32xf32>
  %1 = linalg.matmul ins(%x, %u : tensor<1x16xf32>, tensor<16x32xf32>) outs(%zeros : tensor<1x32xf32>) -> tensor<1x32xf32>
  return %0, %1 : tensor<1x32xf32>, tensor<1x32xf32>
}

// -----

// With many rows, each has work enough for its own.
// CHECK-LABEL: func.func @many_rows
// CHECK-NOT: kiln.group projections
func.func @many_rows(%x: tensor<5x16xf32>, %w: tensor<16x32xf32> {kiln.weight = "w"}, %u: tensor<16x32xf32> {kiln.weight = "u"}) -> (tensor<5x32xf32>, tensor<5x32xf32>) {
  %start = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<5x32xf32>
  %zeros = linalg.fill ins(%start : f32) outs(%empty : tensor<5x32xf32>) -> tensor<5x32xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<5x16xf32>, tensor<16x32xf32>) outs(%zeros : tensor<5x32xf32>) -> tensor<5x32xf32>
  %1 = linalg.matmul ins(%x, %u : tensor<5x16xf32>, tensor<16x32xf32>) outs(%zeros : tensor<5x32xf32>) -> tensor<5x32xf32>
  return %0, %1 : tensor<5x32xf32>, tensor<5x32xf32>
}
