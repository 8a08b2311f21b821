// RUN: kiln-opt --split-input-file --verify-diagnostics --kiln-emit-groups %s

func.func @other_type(%x: tensor<4xf32>) -> tensor<5xf32> {
  // expected-error @below {{must yield its results}}
  %0 = kiln.group elementwise -> tensor<5xf32> {
    kiln.yield %x : tensor<4xf32>
  }
  return %0 : tensor<5xf32>
}

// -----

func.func @other_kind(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{does not hold what this target's kernel for its kind computes}}
  %0 = kiln.group attention -> tensor<4xf32> {
    kiln.yield %x : tensor<4xf32>
  }
  return %0 : tensor<4xf32>
}

// -----

func.func @gates(%x: tensor<5x1x1x8xf32>, %w: tensor<1x4x4xf32>, %b: tensor<1x4xf32>, %y: tensor<5x1x1x4xf32>, %h: tensor<1x1x1x4xf32>) {
  // expected-error @below {{directions, gates and units do not fit together}}
  %0:2 = kiln.recurrence %x, %w, %b into %y, %h {
  ^bb0(%input: f32, %hidden: f32, %state: f32):
    kiln.yield %input : f32
  } : (tensor<5x1x1x8xf32>, tensor<1x4x4xf32>, tensor<1x4xf32>, tensor<5x1x1x4xf32>, tensor<1x1x1x4xf32>) -> (tensor<5x1x1x4xf32>, tensor<1x1x1x4xf32>)
  return
}
