// RUN: kiln-opt %s --kiln-split-complex | FileCheck %s

!z = !torch.vtensor<[3],complex<f32>>
!x = !torch.vtensor<[3],f32>

// A part is read without interleaving it with the other, and ops on real tensors stay.
// CHECK-LABEL: @part
// CHECK: %[[PART:.*]] = torch.aten.neg %arg1
// CHECK-NEXT: torch.aten.relu %[[PART]]
func.func @part(%real: !x, %imag: !x) -> !x {
  %one = torch.constant.int 1
  %z = torch.aten.complex %real, %imag : !x, !x -> !z
  %negated = torch.aten.neg %z : !z -> !z
  %parts = torch.aten.view_as_real %negated : !z -> !torch.vtensor<[3,2],f32>
  %part = torch.aten.select.int %parts, %one, %one : !torch.vtensor<[3,2],f32>, !torch.int, !torch.int -> !x
  %result = torch.aten.relu %part : !x -> !x
  return %result : !x
}

// CHECK-LABEL: @branch
// CHECK-SAME: %arg1: !torch.vtensor<[3,2],f32>) -> !torch.vtensor<[3,2],f32>
// CHECK: torch.prim.If %arg0 -> (!torch.vtensor<[3,2],f32>)
// CHECK-NOT: complex
func.func @branch(%flag: !torch.bool, %z: !z) -> !z {
  %result = torch.prim.If %flag -> (!z) {
    %conjugate = torch.aten._conj %z : !z -> !z
    torch.prim.If.yield %conjugate : !z
  } else {
    torch.prim.If.yield %z : !z
  }
  return %result : !z
}
