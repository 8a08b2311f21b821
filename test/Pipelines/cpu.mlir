// RUN: kiln-opt --split-input-file --kiln-cpu-pipeline %s | FileCheck %s
// RUN: kiln-opt --split-input-file --kiln-attach-target='fields={device = cpu, vector_bits = 512, vector_registers = 32}' --kiln-cpu-pipeline %s | FileCheck %s --check-prefix=WIDE

!image = !torch.vtensor<[1,32,6,6],f32>
!filter = !torch.vtensor<[32,32,3,3],f32>

// The filters are packed ahead of time. The activation runs in the convolution's
// kernel, which writes inside the next padding, and the layout changes only once, for the result.
// CHECK-LABEL: func.func @prepare
// CHECK: "flow.dispatch"{{.*}}@pack
// CHECK-LABEL: func.func @forward
// CHECK-NOT: linalg
// CHECK: "flow.dispatch"{{.*}}@contract_1x36x32x288{{.*}} -> tensor<1x8x8x32xf32>
// CHECK-NOT: linalg
// CHECK: "flow.dispatch"{{.*}}@border{{.*}} -> tensor<1x8x8x32xf32>
// CHECK-NOT: linalg
// CHECK: "flow.dispatch"{{.*}}@contract_1x36x32x288
// CHECK: "flow.dispatch"{{.*}}@transpose{{.*}} -> tensor<1x32x6x6xf32>
// CHECK: vector.fma {{.*}} : vector<8xf32>
// WIDE: vector.fma {{.*}} : vector<16xf32>
func.func @forward(%x: !image, %filter: !filter {kiln.weight = "filter"}) -> !image {
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %ones = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %0 = torch.aten.conv2d %x, %filter, %none, %ones, %ones, %ones, %int1 : !image, !filter, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.int -> !image
  %1 = torch.aten.relu %0 : !image -> !image
  %2 = torch.aten.conv2d %1, %filter, %none, %ones, %ones, %ones, %int1 : !image, !filter, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.int -> !image
  return %2 : !image
}

// -----

// Packing needs no dynamic size, so it also runs ahead for a dynamic batch.
// CHECK-LABEL: func.func @prepare
// CHECK: "flow.dispatch"{{.*}}@pack
// CHECK-LABEL: func.func @forward
// CHECK-NOT: @pack
// CHECK: return
func.func @forward(%x: !torch.vtensor<[?,64],f32>, %w: !torch.vtensor<[64,64],f32> {kiln.weight = "w"}) -> !torch.vtensor<[?,64],f32> {
  %0 = torch.aten.mm %x, %w : !torch.vtensor<[?,64],f32>, !torch.vtensor<[64,64],f32> -> !torch.vtensor<[?,64],f32>
  return %0 : !torch.vtensor<[?,64],f32>
}

// -----

// Softmax is one kernel.
// CHECK-LABEL: func.func @forward
// CHECK: "flow.dispatch"{{.*}}@row_reduction
// CHECK-NOT: "flow.dispatch"
// CHECK: return
func.func @forward(%x: !torch.vtensor<[?,50],f32>) -> !torch.vtensor<[?,50],f32> {
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %0 = torch.aten.softmax.int %x, %int1, %none : !torch.vtensor<[?,50],f32>, !torch.int, !torch.none -> !torch.vtensor<[?,50],f32>
  return %0 : !torch.vtensor<[?,50],f32>
}

// -----

!image = !torch.vtensor<[1,32,24,24],f32>
!filter = !torch.vtensor<[32,32,3,3],f32>

// The padding stores the channels last, so each convolution takes 36 products for 16 outputs.
// CHECK-LABEL: func.func @prepare
// CHECK: "flow.dispatch"{{.*}}@winograd_filter
// CHECK-LABEL: func.func @forward
// CHECK: "flow.dispatch"{{.*}}@pad
// CHECK: "flow.dispatch"{{.*}}@winograd_36x36x32x32
// CHECK: "flow.dispatch"{{.*}}@border
// CHECK: "flow.dispatch"{{.*}}@winograd_36x36x32x32
func.func @forward(%x: !image, %filter: !filter {kiln.weight = "filter"}) -> !image {
  %none = torch.constant.none
  %int1 = torch.constant.int 1
  %ones = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %0 = torch.aten.conv2d %x, %filter, %none, %ones, %ones, %ones, %int1 : !image, !filter, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.int -> !image
  %1 = torch.aten.conv2d %0, %filter, %none, %ones, %ones, %ones, %int1 : !image, !filter, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.int -> !image
  return %1 : !image
}
