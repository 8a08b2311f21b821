// RUN: kiln-opt --split-input-file --kiln-cpu-pipeline %s | FileCheck %s
// RUN: kiln-opt --split-input-file --kiln-cpu-pipeline='vector-bits=512 vector-registers=32' %s | FileCheck %s --check-prefix=WIDE

!image = !torch.vtensor<[1,32,6,6],f32>
!filter = !torch.vtensor<[32,32,3,3],f32>

// The filters are packed ahead of time. The activation runs in the convolution's
// kernel, and the layout changes only once, for the result.
// CHECK-LABEL: func.func @prepare
// CHECK: "flow.dispatch"{{.*}}@pack
// CHECK-LABEL: func.func @forward
// CHECK-NOT: linalg
// CHECK: "flow.dispatch"{{.*}}@contract_1x36x32x288{{.*}} -> tensor<1x6x6x32xf32>
// CHECK-NOT: linalg
// CHECK: tensor.pad {{.*}} low[0, 1, 1, 0]
// CHECK-NOT: linalg
// CHECK: "flow.dispatch"{{.*}}@contract_1x36x32x288
// CHECK: linalg.transpose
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

// The index check becomes the status word, and the unused argument goes.
// CHECK-LABEL: func.func @forward
// CHECK-SAME: (%arg0: tensor<4xf32>, %arg1: tensor<2xi64>, %arg2: !hal.buffer {iree.abi.output = 0 : index}, %arg3: !hal.buffer {iree.abi.output = 1 : index}) -> (tensor<2xf32>, tensor<i32>)
// CHECK-SAME: \22checks\22:[\22index out of range\22],{{.*}}\22inputs\22:[0,2]
// CHECK-NOT: cf.assert
func.func @forward(%x: !torch.vtensor<[4],f32>, %unused: !torch.vtensor<[4],f32>, %index: !torch.vtensor<[2],si64>) -> !torch.vtensor<[2],f32> {
  %int0 = torch.constant.int 0
  %0 = torch.aten.index_select %x, %int0, %index : !torch.vtensor<[4],f32>, !torch.int, !torch.vtensor<[2],si64> -> !torch.vtensor<[2],f32>
  return %0 : !torch.vtensor<[2],f32>
}
