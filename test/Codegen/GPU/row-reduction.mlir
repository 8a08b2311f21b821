// RUN: kiln-opt --kiln-attach-target='fields={device = cuda, features = ["shuffle"]}' --kiln-gpu-pipeline %s | FileCheck %s
// RUN: kiln-opt --kiln-attach-target='fields={device = vulkan}' --kiln-gpu-pipeline %s | FileCheck %s --check-prefix=PLAIN

// The threads of a subgroup join their sums by shuffles, and the four subgroups through shared memory.
// CHECK-LABEL: func.func @forward
// CHECK: "flow.dispatch"{{.*}}@row_reduction
// CHECK-NEXT: return
// CHECK: workgroup_size = [128, 1, 1]
// CHECK: %[[PARTS:.*]] = memref.alloc() {{.*}}: memref<4xf32, #gpu.address_space<workgroup>>
// CHECK-COUNT-5: "gpu.shuffle"
// CHECK: memref.store {{.*}}, %[[PARTS]]
// CHECK: "gpu.barrier"
// CHECK-COUNT-4: memref.load %[[PARTS]]
// CHECK: "gpu.barrier"

// Without shuffles, each thread's sum goes through shared memory.
// PLAIN: memref<32xf32, #gpu.address_space<workgroup>>
// PLAIN-NOT: gpu.shuffle
func.func @forward(%x: !torch.vtensor<[8,4096],f32>) -> !torch.vtensor<[8],f32> {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %int1 = torch.constant.int 1
  %dims = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %0 = torch.aten.sum.dim_IntList %x, %dims, %false, %none : !torch.vtensor<[8,4096],f32>, !torch.list<int>, !torch.bool, !torch.none -> !torch.vtensor<[8],f32>
  return %0 : !torch.vtensor<[8],f32>
}
