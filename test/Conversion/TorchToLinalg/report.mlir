// RUN: %to-linalg --verify-diagnostics %s -o /dev/null

// Each refused op is reported. Their constants, lists and users are not.
func.func @no_bystanders(%x: !torch.vtensor<[?],f32>) -> !torch.vtensor<[?],f32> {
  %int2 = torch.constant.int 2
  %int0 = torch.constant.int 0
  // expected-error @below {{cannot lower aten.split.Tensor}}
  %pieces = torch.aten.split.Tensor %x, %int2, %int0 : !torch.vtensor<[?],f32>, !torch.int, !torch.int -> !torch.list<vtensor>
  %piece = torch.prim.ListUnpack %pieces : !torch.list<vtensor> -> !torch.vtensor<[?],f32>
  // expected-error @below {{cannot lower mine.op(vtensor<[?],f32>) -> (vtensor<[?],f32>)}}
  %custom = torch.operator "torch.mine.op"(%piece) : (!torch.vtensor<[?],f32>) -> !torch.vtensor<[?],f32>
  %result = torch.aten.relu %custom : !torch.vtensor<[?],f32> -> !torch.vtensor<[?],f32>
  return %result : !torch.vtensor<[?],f32>
}

// -----

func.func @wrong_result_types(%x: !torch.vtensor<[2,3],f32>) -> (!torch.vtensor<[4],f32>, !torch.vtensor<[4],f32>) {
  // expected-error @below {{it gives tensor<2x3xf32>, not the declared tensor<4xf32>}}
  %0 = torch.aten.relu %x : !torch.vtensor<[2,3],f32> -> !torch.vtensor<[4],f32>
  // expected-error @below {{it gives !torch.vtensor<[3,2],f32>, not the declared}}
  %1 = torch.aten.t %x : !torch.vtensor<[2,3],f32> -> !torch.vtensor<[4],f32>
  return %0, %1 : !torch.vtensor<[4],f32>, !torch.vtensor<[4],f32>
}

// -----

func.func @later_result(%x: !torch.vtensor<[1,1,2,2],f32>) -> !torch.vtensor<[1,1,2],f32> {
  %none = torch.constant.none
  %zero = torch.constant.float 0.0
  %false = torch.constant.bool false
  // expected-error @below {{only its first result can be computed}}
  %0:2 = torch.aten._scaled_dot_product_flash_attention_for_cpu %x, %x, %x, %zero, %false, %none, %none : !torch.vtensor<[1,1,2,2],f32>, !torch.vtensor<[1,1,2,2],f32>, !torch.vtensor<[1,1,2,2],f32>, !torch.float, !torch.bool, !torch.none, !torch.none -> !torch.vtensor<[1,1,2,2],f32>, !torch.vtensor<[1,1,2],f32>
  return %0#1 : !torch.vtensor<[1,1,2],f32>
}

// -----

func.func @sparse_literal() -> !torch.vtensor<[2],f32> {
  // expected-error @below {{only dense and dense_resource values are supported}}
  %0 = torch.vtensor.literal(sparse<[[0]], [1.0]> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  return %0 : !torch.vtensor<[2],f32>
}

// -----

func.func @carries_text(%flag: !torch.bool, %text: !torch.str) -> !torch.str {
  // expected-error @below {{it can carry only tensors and numbers}}
  %0 = torch.prim.If %flag -> (!torch.str) {
    torch.prim.If.yield %text : !torch.str
  } else {
    torch.prim.If.yield %text : !torch.str
  }
  return %0 : !torch.str
}

// -----

// expected-error @below {{cannot lower the signature of @takes_a_list}}
func.func @takes_a_list(%list: !torch.list<int>) {
  return
}

// -----

// The verifier catches what a rule's own checks miss.
func.func @too_many_elements(%x: !torch.vtensor<[?,2],f32>) -> !torch.vtensor<[],f32> {
  %sizes = torch.prim.ListConstruct : () -> !torch.list<int>
  // expected-error @below {{its operands do not fit together}}
  %0 = torch.aten.view %x, %sizes : !torch.vtensor<[?,2],f32>, !torch.list<int> -> !torch.vtensor<[],f32>
  return %0 : !torch.vtensor<[],f32>
}

// -----

func.func @no_scale(%x: !torch.vtensor<[2],si32>) -> !torch.vtensor<[2],f32> {
  %none = torch.constant.none
  // expected-error @below {{'scale' must be a !torch.vtensor}}
  %0 = torch.kiln.dequantize %x, %none : !torch.vtensor<[2],si32>, !torch.none -> !torch.vtensor<[2],f32>
  return %0 : !torch.vtensor<[2],f32>
}

// -----

// expected-error @below {{cannot lower a value of a torch type in a signature, a branch}}
func.func @branches(%x: !torch.vtensor<[2],f32>, %y: !torch.vtensor<[2],f32>, %is_x: i1) -> !torch.vtensor<[2],f32> {
  cf.cond_br %is_x, ^end(%x : !torch.vtensor<[2],f32>), ^other
^other:
  cf.assert %is_x, "kept"
  cf.br ^end(%y : !torch.vtensor<[2],f32>)
^end(%chosen: !torch.vtensor<[2],f32>):
  return %chosen : !torch.vtensor<[2],f32>
}
