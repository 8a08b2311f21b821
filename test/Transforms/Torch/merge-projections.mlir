// RUN: kiln-opt %s --torch-merge-projections --canonicalize | FileCheck %s

!x = !torch.vtensor<[?,4],f32>
!w = !torch.vtensor<[4,4],f32>
!view = !torch.vtensor<[?],f32>

// CHECK-LABEL: func.func @merges(
// CHECK: torch.aten.cat {{.*}} -> !torch.vtensor<[12,4],f32>
// CHECK: %[[ALL:.*]] = torch.aten.mm %arg0, {{.*}} -> !torch.vtensor<[?,12],f32>
// CHECK-COUNT-3: torch.aten.slice.Tensor %[[ALL]]
// CHECK-NOT: torch.aten.mm
func.func @merges(%x: !x, %q: !w {kiln.weight = "q"}, %k: !w {kiln.weight = "k"}, %v: !w {kiln.weight = "v"}, %flat: !torch.list<int>) -> (!view, !view, !view) {
  %qt = torch.aten.t %q : !w -> !w
  %0 = torch.aten.mm %x, %qt : !x, !w -> !x
  %1 = torch.aten.view %0, %flat : !x, !torch.list<int> -> !view
  %kt = torch.aten.t %k : !w -> !w
  %2 = torch.aten.mm %x, %kt : !x, !w -> !x
  %3 = torch.aten.view %2, %flat : !x, !torch.list<int> -> !view
  %vt = torch.aten.t %v : !w -> !w
  %4 = torch.aten.mm %x, %vt : !x, !w -> !x
  %5 = torch.aten.view %4, %flat : !x, !torch.list<int> -> !view
  return %1, %3, %5 : !view, !view, !view
}

// A matrix that is no weight would be copied at each call.
// CHECK-LABEL: func.func @not_all_weights(
// CHECK-NOT: torch.aten.cat
// CHECK-COUNT-3: torch.aten.mm
func.func @not_all_weights(%x: !x, %q: !w {kiln.weight = "q"}, %k: !w {kiln.weight = "k"}, %v: !w, %flat: !torch.list<int>) -> (!view, !view, !view) {
  %qt = torch.aten.t %q : !w -> !w
  %0 = torch.aten.mm %x, %qt : !x, !w -> !x
  %1 = torch.aten.view %0, %flat : !x, !torch.list<int> -> !view
  %kt = torch.aten.t %k : !w -> !w
  %2 = torch.aten.mm %x, %kt : !x, !w -> !x
  %3 = torch.aten.view %2, %flat : !x, !torch.list<int> -> !view
  %vt = torch.aten.t %v : !w -> !w
  %4 = torch.aten.mm %x, %vt : !x, !w -> !x
  %5 = torch.aten.view %4, %flat : !x, !torch.list<int> -> !view
  return %1, %3, %5 : !view, !view, !view
}
