// RUN: kiln-opt --convert-torch-to-linalg %s | FileCheck %s

// The conversion alone keeps the signature, and casts at the edges.
// CHECK-LABEL: func.func @casts(%arg0: !torch.vtensor<[2],ui8>)
// CHECK-DAG: arith.constant dense<[1, -56]> : tensor<2xi8>
// CHECK-DAG: torch_c.to_builtin_tensor %arg0 : !torch.vtensor<[2],ui8> -> tensor<2xi8>
// CHECK: arith.maxui
// CHECK: torch_c.from_builtin_tensor
func.func @casts(%x: !torch.vtensor<[2],ui8>) -> !torch.vtensor<[2],ui8> {
  %literal = torch.vtensor.literal(dense<[1, 200]> : tensor<2xui8>) : !torch.vtensor<[2],ui8>
  %0 = torch.aten.maximum %x, %literal : !torch.vtensor<[2],ui8>, !torch.vtensor<[2],ui8> -> !torch.vtensor<[2],ui8>
  return %0 : !torch.vtensor<[2],ui8>
}
