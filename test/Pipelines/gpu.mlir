// RUN: kiln-opt --split-input-file --kiln-attach-target='fields={device = cuda, features = ["float16", "mma_sync", "async_copy"], max_workgroup_threads = 256}' --kiln-gpu-pipeline %s | FileCheck %s

// A long sum down the columns is shared between threads, and a second kernel joins their parts.
// CHECK-LABEL: func.func @forward
// CHECK: "flow.dispatch"{{.*}}@reduce{{.*}} -> tensor<8x128xf32>
// CHECK-NEXT: "flow.dispatch"{{.*}}@reduce{{.*}} -> tensor<8xf32>
// CHECK-NOT: linalg
// CHECK: "gpu.thread_id"
func.func @forward(%x: !torch.vtensor<[4096,8],f32>) -> !torch.vtensor<[8],f32> {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %int0 = torch.constant.int 0
  %dims = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %0 = torch.aten.sum.dim_IntList %x, %dims, %false, %none : !torch.vtensor<[4096,8],f32>, !torch.list<int>, !torch.bool, !torch.none -> !torch.vtensor<[8],f32>
  return %0 : !torch.vtensor<[8],f32>
}

// -----

// A half-precision matmul is one kernel. Its weight is stored along K ahead of time.
// CHECK-LABEL: func.func @prepare
// CHECK-SAME: -> tensor<70x64xf16>
// CHECK-LABEL: func.func @forward
// CHECK: "flow.dispatch"{{.*}}@matmul_mma_f16_{{.*}} -> tensor<33x70xf16>
// CHECK-NEXT: return
// Each stage is waited for and shared before it is read, and the sums wait for the last reader.
// CHECK: scf.for
// CHECK: "nvvm.cp.async.wait.group"
// CHECK-NEXT: "gpu.barrier"
// CHECK: "nvgpu.device_async_copy"
// CHECK: "nvvm.cp.async.commit.group"
// CHECK: "nvgpu.ldmatrix"
// CHECK: "nvgpu.mma.sync"
// CHECK: scf.yield
// CHECK: "nvvm.cp.async.wait.group"() {n = 0 : i32}
// CHECK-NEXT: "gpu.barrier"
// CHECK: vector.store
// CHECK: "gpu.barrier"
func.func @forward(%x: !torch.vtensor<[33,64],f16>, %w: !torch.vtensor<[64,70],f16> {kiln.weight = "w"}) -> !torch.vtensor<[33,70],f16> {
  %0 = torch.aten.mm %x, %w : !torch.vtensor<[33,64],f16>, !torch.vtensor<[64,70],f16> -> !torch.vtensor<[33,70],f16>
  return %0 : !torch.vtensor<[33,70],f16>
}
