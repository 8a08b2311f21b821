// RUN: kiln-opt --split-input-file --verify-diagnostics %s -o /dev/null

func.func @f(%x: !torch.vtensor<[2],f32>, %n: !torch.int, %flag: !torch.bool) {
  // expected-error @below {{takes 1 operands (Tensor self), but has 2}}
  %0 = torch.aten.relu %x, %x : !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32> -> !torch.vtensor<[2],f32>
  return
}

// -----

func.func @f(%x: !torch.vtensor<[2],f32>, %n: !torch.int, %flag: !torch.bool) {
  // expected-error @below {{operand 'Tensor self' cannot be '!torch.int'}}
  %0 = torch.aten.relu %n : !torch.int -> !torch.vtensor<[2],f32>
  return
}

// -----

func.func @f(%x: !torch.vtensor<[2],f32>, %n: !torch.int, %flag: !torch.bool) {
  // expected-error @below {{returns Tensor, not '!torch.int'}}
  %0 = torch.operator "torch.aten.relu"(%x) : (!torch.vtensor<[2],f32>) -> !torch.int
  return
}

// -----

func.func @f(%x: !torch.vtensor<[2],f32>, %n: !torch.int, %flag: !torch.bool) {
  // expected-error @below {{has 0 results, but returns (Tensor)}}
  torch.aten.relu %x : !torch.vtensor<[2],f32>
  return
}

// -----

func.func @f(%x: !torch.vtensor<[2],f32>, %n: !torch.int, %flag: !torch.bool) {
  // expected-error @below {{cannot put '!torch.int' into}}
  %0 = torch.prim.ListConstruct %n : (!torch.int) -> !torch.list<vtensor>
  return
}

// -----

func.func @f(%x: !torch.vtensor<[2],f32>, %n: !torch.int, %flag: !torch.bool) {
  // expected-error @below {{has mismatched types}}
  %0 = torch.vtensor.literal(dense<1.0> : tensor<3xf32>) : !torch.vtensor<[2],f32>
  return
}

// -----

func.func @f(%x: !torch.vtensor<[2],f32>, %n: !torch.int, %flag: !torch.bool) {
  // expected-error @below {{has mismatched types}}
  %0 = torch_c.to_builtin_tensor %x : !torch.vtensor<[2],f32> -> tensor<2xf16>
  return
}

// -----

func.func @f(%x: !torch.vtensor<[2],f32>, %n: !torch.int, %flag: !torch.bool) {
  // expected-error @below {{cannot turn}}
  %0 = torch.tensor_static_info_cast %x : !torch.vtensor<[2],f32> to !torch.vtensor<[3],f32>
  return
}

// -----

func.func @f(%x: !torch.vtensor<[2],f32>, %n: !torch.int, %flag: !torch.bool) {
  // expected-error @below {{has min_val above max_val}}
  %0 = torch.symbolic_int "s" {min_val = 2, max_val = 1} : !torch.int
  return
}

// -----

func.func @f(%x: !torch.vtensor<[2],f32>, %n: !torch.int, %flag: !torch.bool) {
  // expected-error @below {{needs one expression for each dimension}}
  torch.bind_symbolic_shape %x, [%n], affine_map<()[s0] -> (s0, 2)> : !torch.vtensor<[2],f32>
  return
}

// -----

func.func @f(%x: !torch.vtensor<[2],f32>, %n: !torch.int, %flag: !torch.bool) {
  // expected-error @below {{needs both branches to yield its result types}}
  %0 = torch.prim.If %flag -> (!torch.int) {
    torch.prim.If.yield %n : !torch.int
  } else {
    torch.prim.If.yield
  }
  return
}

// -----

func.func @f(%x: !torch.vtensor<[2],f32>, %n: !torch.int, %flag: !torch.bool) {
  // expected-error @below {{needs its carried values to keep their types}}
  %0 = torch.prim.Loop %n, %flag, init(%n) {
  ^bb0(%i: !torch.int, %value: !torch.int):
    torch.prim.Loop.condition %flag, iter()
  } : (!torch.int, !torch.bool, !torch.int) -> !torch.int
  return
}

// -----

// expected-error @below {{a size cannot be negative}}
func.func private @f(!torch.vtensor<[-1],f32>)

// -----

// expected-error @below {{is not a dtype}}
func.func private @f(!torch.vtensor<[1],i64>)

// -----

// expected-error @below {{unknown torch type 'matrix'}}
func.func private @f(!torch.matrix)

// -----

// expected-error @below {{expected one element type}}
func.func private @f(!torch.list<int, int>)
