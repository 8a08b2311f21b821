// The text is torch-mlir's: each tool reads what the other prints, in both forms.
// RUN: kiln-opt %s | FileCheck %s
// RUN: kiln-opt %s | torch-mlir-opt | kiln-opt | FileCheck %s
// RUN: kiln-opt %s --mlir-print-op-generic | torch-mlir-opt --mlir-print-op-generic | kiln-opt | FileCheck %s

// CHECK: @types(!torch.vtensor<[?,3],si64>, !torch.vtensor<*,f32>, !torch.vtensor<[],unk>, !torch.vtensor, !torch.tensor<[2],i1>, !torch.tuple<int, optional<list<vtensor<[2],complex<f32>>>>>, !torch.Device)
func.func private @types(!torch.vtensor<[?,3],si64>, !torch.vtensor<*,f32>, !torch.vtensor<[],unk>, !torch.vtensor, !torch.tensor<[2],i1>, !torch.tuple<int, optional<list<vtensor<[2],complex<f32>>>>>, !torch.Device)

// CHECK-LABEL: @ops
func.func @ops(%x: !torch.vtensor<[?],f32>, %mutable: !torch.tensor<[2],f32>) {
  // CHECK: %int-3 = torch.constant.int -3
  %int = torch.constant.int -3
  // CHECK: torch.constant.float 0x7FF0000000000000
  %float = torch.constant.float 0x7FF0000000000000
  // CHECK: %true = torch.constant.bool true
  %true = torch.constant.bool true
  // CHECK: torch.constant.str "a\22b"
  %str = torch.constant.str "a\"b"
  // CHECK: %cpu = torch.constant.device "cpu"
  %device = torch.constant.device "cpu"
  // CHECK: torch.vtensor.literal(dense<[1, 2]> : tensor<2xsi64>) : !torch.vtensor<[2],si64>
  %literal = torch.vtensor.literal(dense<[1, 2]> : tensor<2xsi64>) : !torch.vtensor<[2],si64>
  // CHECK: torch.prim.ListConstruct %int-3 : (!torch.int) -> !torch.list<int>
  %list = torch.prim.ListConstruct %int : (!torch.int) -> !torch.list<int>
  // CHECK: %[[SIZE:.*]] = torch.symbolic_int "s0" {min_val = 1, max_val = 8} : !torch.int
  %size = torch.symbolic_int "s0" {min_val = 1, max_val = 8} : !torch.int
  // CHECK: torch.bind_symbolic_shape %arg0, [%[[SIZE]]], affine_map<()[s0] -> (s0 * 2)> : !torch.vtensor<[?],f32>
  torch.bind_symbolic_shape %x, [%size], affine_map<()[s0] -> (s0 * 2)> : !torch.vtensor<[?],f32>
  // CHECK: torch.aten.max.dim %arg0, %int-3, %true : {{.*}} -> !torch.vtensor<[1],f32>, !torch.vtensor<[1],si64>
  %max:2 = torch.aten.max.dim %x, %int, %true : !torch.vtensor<[?],f32>, !torch.int, !torch.bool -> !torch.vtensor<[1],f32>, !torch.vtensor<[1],si64>
  // CHECK: torch.aten.relu_ %arg1 : !torch.tensor<[2],f32> -> !torch.tensor<[2],f32>
  %in_place = torch.aten.relu_ %mutable : !torch.tensor<[2],f32> -> !torch.tensor<[2],f32>
  // CHECK: torch.operator "torch.mine.op"(%arg0) : (!torch.vtensor<[?],f32>) -> !torch.int
  %custom = torch.operator "torch.mine.op"(%x) : (!torch.vtensor<[?],f32>) -> !torch.int
  // CHECK: torch_c.to_builtin_tensor %arg0 : !torch.vtensor<[?],f32> -> tensor<?xf32>
  %builtin = torch_c.to_builtin_tensor %x : !torch.vtensor<[?],f32> -> tensor<?xf32>
  // CHECK: torch_c.to_i64 %int-3
  %i64 = torch_c.to_i64 %int
  // CHECK: torch.runtime.assert %true, "message"
  torch.runtime.assert %true, "message"
  // CHECK: torch.prim.Loop %int-3, %true, init(%arg0) {
  %loop = torch.prim.Loop %int, %true, init(%x) {
  ^bb0(%i: !torch.int, %value: !torch.vtensor<[?],f32>):
    // CHECK: torch.prim.If %true -> (!torch.int) {
    %if = torch.prim.If %true -> (!torch.int) {
      torch.prim.If.yield %i : !torch.int
    } else {
      torch.prim.If.yield %int : !torch.int
    }
    torch.prim.Loop.condition %true, iter(%value : !torch.vtensor<[?],f32>)
  } : (!torch.int, !torch.bool, !torch.vtensor<[?],f32>) -> !torch.vtensor<[?],f32>
  return
}
