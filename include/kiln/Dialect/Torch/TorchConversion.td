// The torch_c dialect: casts between torch types and builtin types.
#ifndef KILN_TORCH_CONVERSION_TD
#define KILN_TORCH_CONVERSION_TD

include "kiln/Dialect/Torch/Torch.td"

def TorchConversion_Dialect : Dialect {
  let name = "torch_c";
  let summary = "Casts at the edges of partly lowered programs";
  let cppNamespace = "::kiln::torch";
  let dependentDialects = ["::kiln::torch::TorchDialect"];
}

class TorchConversion_Cast<string mnemonic, Type from, Type to>
    : Op<TorchConversion_Dialect, mnemonic, [Pure]> {
  let arguments = (ins from:$input);
  let results = (outs to:$result);
  let assemblyFormat = "$input attr-dict";
  let hasFolder = 1;
  let extraClassDefinition = [{
    mlir::OpFoldResult $cppClass::fold(FoldAdaptor) { return foldRoundTrip(*this); }
  }];
}

class TorchConversion_TensorCast<string mnemonic, Type from, Type to>
    : TorchConversion_Cast<mnemonic, from, to> {
  let assemblyFormat = "$input attr-dict `:` qualified(type($input)) `->` qualified(type($result))";
  let hasVerifier = 1;
}

def TorchConversion_ToBuiltinTensorOp
    : TorchConversion_TensorCast<"to_builtin_tensor", Torch_ValueTensor, AnyTensor>;
def TorchConversion_FromBuiltinTensorOp
    : TorchConversion_TensorCast<"from_builtin_tensor", AnyTensor, Torch_ValueTensor>;
def TorchConversion_ToI64Op : TorchConversion_Cast<"to_i64", Torch_Int, I64>;
def TorchConversion_FromI64Op : TorchConversion_Cast<"from_i64", I64, Torch_Int>;
def TorchConversion_ToF64Op : TorchConversion_Cast<"to_f64", Torch_Float, F64>;
def TorchConversion_FromF64Op : TorchConversion_Cast<"from_f64", F64, Torch_Float>;
def TorchConversion_ToI1Op : TorchConversion_Cast<"to_i1", Torch_Bool, I1>;
def TorchConversion_FromI1Op : TorchConversion_Cast<"from_i1", I1, Torch_Bool>;

#endif
