// The torch dialect: its types, and the ops that no PyTorch schema describes.
// The ops that have a schema are in SchemaOp.h.
#ifndef KILN_TORCH_TD
#define KILN_TORCH_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Torch_Dialect : Dialect {
  let name = "torch";
  let summary = "PyTorch programs, in torch-mlir's text format";
  let cppNamespace = "::kiln::torch";
  let hasConstantMaterializer = 1;
  let useDefaultTypePrinterParser = 0;
  let extraClassDeclaration = [{
    mlir::Type parseType(mlir::DialectAsmParser &parser) const override;
    void printType(mlir::Type type, mlir::DialectAsmPrinter &printer) const override;
    std::optional<ParseOpHook> getParseOperationHook(llvm::StringRef name) const override;
    llvm::unique_function<void(mlir::Operation *, mlir::OpAsmPrinter &)>
    getOperationPrinter(mlir::Operation *op) const override;
    void registerTypes();
    void registerSchemaOps();
  }];
}

class Torch_Type<string name, string keyword> : TypeDef<Torch_Dialect, name> {
  let mnemonic = keyword;
  let summary = "!torch." # keyword;
}

def Torch_Int : Torch_Type<"Int", "int">;
def Torch_Float : Torch_Type<"Float", "float">;
def Torch_Bool : Torch_Type<"Bool", "bool">;
def Torch_Number : Torch_Type<"Number", "number">;
def Torch_String : Torch_Type<"String", "str">;
def Torch_None : Torch_Type<"None", "none">;
def Torch_Device : Torch_Type<"Device", "Device">;
def Torch_Generator : Torch_Type<"Generator", "Generator">;
def Torch_Any : Torch_Type<"Any", "any">;
def Torch_QInt8 : Torch_Type<"QInt8", "qint8">;
def Torch_QUInt8 : Torch_Type<"QUInt8", "quint8">;
def Torch_QInt32 : Torch_Type<"QInt32", "qint32">;

class Torch_TensorType<string name, string keyword> : Torch_Type<name, keyword> {
  // An unranked tensor has no sizes, and an unknown dtype is null.
  let parameters = (ins "bool":$ranked, ArrayRefParameter<"int64_t">:$sizes, "mlir::Type":$dtype);
  let hasCustomAssemblyFormat = 1;
}

def Torch_ValueTensor : Torch_TensorType<"ValueTensor", "vtensor"> {
  let builders = [
    TypeBuilderWithInferredContext<(ins "llvm::ArrayRef<int64_t>":$sizes, "mlir::Type":$dtype), [{
      return $_get(dtype.getContext(), true, sizes, dtype);
    }]>
  ];
  let extraClassDeclaration = [{
    bool hasRankAndDtype() const { return getRanked() && getDtype(); }
  }];
}
def Torch_MutableTensor : Torch_TensorType<"MutableTensor", "tensor">;

class Torch_ContainerType<string name, string keyword, dag elements> : Torch_Type<name, keyword> {
  let parameters = elements;
  let hasCustomAssemblyFormat = 1;
}

def Torch_List : Torch_ContainerType<"List", "list", (ins "mlir::Type":$element)>;
def Torch_Optional : Torch_ContainerType<"Optional", "optional", (ins "mlir::Type":$element)>;
def Torch_Tuple
    : Torch_ContainerType<"Tuple", "tuple", (ins ArrayRefParameter<"mlir::Type">:$elements)>;
def Torch_Union
    : Torch_ContainerType<"Union", "union", (ins ArrayRefParameter<"mlir::Type">:$elements)>;

class Torch_Op<string mnemonic, list<Trait> traits = []> : Op<Torch_Dialect, mnemonic, traits>;

class Torch_ConstantOp<string kind, Type type>
    : Torch_Op<"constant." # kind, [ConstantLike, Pure,
        DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmResultNames"]>]> {
  let results = (outs type:$result);
  let hasFolder = 1;
}

def Torch_ConstantIntOp : Torch_ConstantOp<"int", Torch_Int> {
  let arguments = (ins I64Attr:$value);
  let assemblyFormat = "$value attr-dict";
}
def Torch_ConstantFloatOp : Torch_ConstantOp<"float", Torch_Float> {
  let arguments = (ins F64Attr:$value);
  let assemblyFormat = "$value attr-dict";
}
def Torch_ConstantBoolOp : Torch_ConstantOp<"bool", Torch_Bool> {
  let arguments = (ins BoolAttr:$value);
  let assemblyFormat = "$value attr-dict";
}
def Torch_ConstantStrOp : Torch_ConstantOp<"str", Torch_String> {
  let arguments = (ins StrAttr:$value);
  let assemblyFormat = "$value attr-dict";
}
def Torch_ConstantDeviceOp : Torch_ConstantOp<"device", Torch_Device> {
  let arguments = (ins StrAttr:$value);
  let assemblyFormat = "$value attr-dict";
}
def Torch_ConstantNumberOp : Torch_ConstantOp<"number", Torch_Number> {
  let arguments = (ins AnyAttrOf<[F64Attr, I64Attr]>:$value);
}
def Torch_ConstantNoneOp : Torch_ConstantOp<"none", Torch_None> {
  let assemblyFormat = "attr-dict";
}

def Torch_LiteralOp : Torch_Op<"vtensor.literal", [ConstantLike, Pure]> {
  let arguments = (ins ElementsAttr:$value);
  let results = (outs Torch_ValueTensor:$result);
  let assemblyFormat = "`(` $value `)` attr-dict `:` qualified(type($result))";
  let hasFolder = 1;
  let hasVerifier = 1;
}

def Torch_ListConstructOp : Torch_Op<"prim.ListConstruct", [Pure]> {
  let arguments = (ins Variadic<AnyType>:$elements);
  let results = (outs Torch_List:$result);
  let assemblyFormat = "$elements attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

def Torch_ListUnpackOp : Torch_Op<"prim.ListUnpack", [Pure]> {
  let arguments = (ins Torch_List:$list);
  let results = (outs Variadic<AnyType>:$elements);
  let assemblyFormat = "$list attr-dict `:` qualified(type($list)) `->` type($elements)";
  let hasFolder = 1;
}

def Torch_TupleConstructOp : Torch_Op<"prim.TupleConstruct", [Pure]> {
  let arguments = (ins Variadic<AnyType>:$elements);
  let results = (outs Torch_Tuple:$result);
  let assemblyFormat = "$elements attr-dict `:` type($elements) `->` qualified(type($result))";
}

def Torch_OperatorOp
    : Torch_Op<"operator", [DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let summary = "Any PyTorch operator, by name";
  let arguments = (ins StrAttr:$name, Variadic<AnyType>:$inputs);
  let results = (outs Variadic<AnyType>:$outputs);
  let assemblyFormat = "$name `(` $inputs `)` attr-dict `:` functional-type($inputs, $outputs)";
  let hasVerifier = 1;
}

def Torch_StaticInfoCastOp : Torch_Op<"tensor_static_info_cast", [Pure]> {
  let summary = "Adds or drops static knowledge of a tensor's sizes and dtype";
  let arguments = (ins Torch_ValueTensor:$input);
  let results = (outs Torch_ValueTensor:$result);
  let assemblyFormat = "$input attr-dict `:` qualified(type($input)) `to` qualified(type($result))";
  let hasFolder = 1;
  let hasVerifier = 1;
}

def Torch_DerefineOp : Torch_Op<"derefine", [Pure]> {
  let summary = "Gives a value a wider type, such as an optional";
  let arguments = (ins AnyType:$input);
  let results = (outs AnyType:$result);
  let assemblyFormat = "$input attr-dict `:` type($input) `to` type($result)";
}

def Torch_SymbolicIntOp : Torch_Op<"symbolic_int", [Pure]> {
  let arguments = (ins StrAttr:$symbol_name, I64Attr:$min_val, I64Attr:$max_val);
  let results = (outs Torch_Int:$result);
  let assemblyFormat = [{
    $symbol_name ` ` `{` `min_val` `=` $min_val `,` `max_val` `=` $max_val `}` attr-dict
    `:` qualified(type($result))
  }];
  let hasVerifier = 1;
}

def Torch_BindSymbolicShapeOp : Torch_Op<"bind_symbolic_shape"> {
  let arguments = (ins Torch_ValueTensor:$tensor, Variadic<Torch_Int>:$symbols,
                       AffineMapAttr:$shape_expressions);
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
}

def Torch_RuntimeAssertOp : Torch_Op<"runtime.assert"> {
  let arguments = (ins Torch_Bool:$condition, StrAttr:$message);
  let assemblyFormat = "$condition `,` $message attr-dict";
}

def Torch_IfOp : Torch_Op<"prim.If", [RecursiveMemoryEffects, NoRegionArguments]> {
  let arguments = (ins Torch_Bool:$condition);
  let results = (outs Variadic<AnyType>:$outputs);
  let regions = (region SizedRegion<1>:$thenRegion, SizedRegion<1>:$elseRegion);
  let assemblyFormat = [{
    $condition `->` ` ` `(` type($outputs) `)` $thenRegion `else` $elseRegion attr-dict
  }];
  let hasCanonicalizeMethod = 1;
  let hasRegionVerifier = 1;
}

def Torch_YieldOp : Torch_Op<"prim.If.yield", [Pure, Terminator, HasParent<"IfOp">]> {
  let arguments = (ins Variadic<AnyType>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}

def Torch_LoopOp : Torch_Op<"prim.Loop", [RecursiveMemoryEffects]> {
  let summary = "Runs its body while the condition holds, at most maxTripCount times";
  let description = "The body receives the iteration number, then the carried values.";
  let arguments = (ins Torch_Int:$maxTripCount, Torch_Bool:$condition, Variadic<AnyType>:$inits);
  let results = (outs Variadic<AnyType>:$outputs);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = [{
    $maxTripCount `,` $condition `,` `init` `(` $inits `)` $body attr-dict
    `:` functional-type(operands, results)
  }];
  let hasRegionVerifier = 1;
}

def Torch_LoopConditionOp
    : Torch_Op<"prim.Loop.condition", [Pure, Terminator, HasParent<"LoopOp">]> {
  let arguments = (ins Torch_Bool:$condition, Variadic<AnyType>:$values);
  let assemblyFormat = "$condition `,` `iter` `(` ($values^ `:` type($values))? `)` attr-dict";
}

#endif
