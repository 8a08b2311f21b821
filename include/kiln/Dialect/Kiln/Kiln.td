// The kiln dialect: the decisions of the code generator, as IR that can be printed and tested.
#ifndef KILN_DIALECT_TD
#define KILN_DIALECT_TD

include "mlir/IR/EnumAttr.td"
include "mlir/Interfaces/DestinationStyleOpInterface.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Kiln_Dialect : Dialect {
  let name = "kiln";
  let summary = "The target description, the fusion plan, and ops that stay whole until their kernel";
  let cppNamespace = "::kiln";
  let useDefaultAttributePrinterParser = 1;
}

include "kiln/Target/Target.td"

def Kiln_GroupKind : I32EnumAttr<"GroupKind", "the rule that formed a group", [
    I32EnumAttrCase<"Contraction", 0, "contraction">,
    I32EnumAttrCase<"Pooling", 1, "pooling">,
    I32EnumAttrCase<"Elementwise", 2, "elementwise">,
    I32EnumAttrCase<"RowReduction", 3, "row_reduction">,
    I32EnumAttrCase<"Attention", 4, "attention">,
    I32EnumAttrCase<"DepthFirst", 5, "depth_first">,
    I32EnumAttrCase<"Projections", 6, "projections">,
    I32EnumAttrCase<"Prologue", 7, "prologue">]> {
  let cppNamespace = "::kiln";
}

def Kiln_GroupOp
    : Op<Kiln_Dialect, "group", [RecursiveMemoryEffects, NoRegionArguments,
                                 SingleBlockImplicitTerminator<"YieldOp">]> {
  let summary = "Ops that one kernel computes. Only the values that it yields reach memory";
  let arguments = (ins Kiln_GroupKind:$kind);
  let results = (outs Variadic<AnyRankedTensor>:$results);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$kind `->` type($results) $region attr-dict";
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    mlir::OperandRange getYielded() { return getBody()->getTerminator()->getOperands(); }
  }];
}

def Kiln_YieldOp : Op<Kiln_Dialect, "yield",
    [Pure, Terminator, ParentOneOf<["GroupOp", "RecurrenceOp"]>]> {
  let arguments = (ins Variadic<AnyType>:$values);
  let builders = [OpBuilder<(ins), [{}]>];
  let assemblyFormat = "$values attr-dict `:` type($values)";
}

def Kiln_RowMajorOp : Op<Kiln_Dialect, "row_major", [Pure, SameOperandsAndResultType]> {
  let summary = "The same tensor, whole in memory and in row-major order, whatever computes it";
  let arguments = (ins AnyRankedTensor:$source);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = "$source attr-dict `:` type($source)";
}

def Kiln_AttentionOp : Op<Kiln_Dialect, "attention",
    [Pure, AttrSizedOperandSegments, DestinationStyleOpInterface]> {
  let summary = "softmax(scale * query @ key.T + mask) @ value, with zeros where all keys are masked";
  let description = [{
    The operands are [batch, head, position, feature], and so is the result with `heads_first`.
    Otherwise it is [batch, query, head, feature], which most models transpose it to.
    Neighbouring query heads may share a head of keys and values. The mask broadcasts to
    [batch, head, query, key]. `bounds` are two tensors of its first three sizes: the first key that it
    leaves visible, and the one after the last. `init` only gives the result's sizes.
    The query and the result are float32 on a CPU, and have the type of the keys on a GPU.
  }];
  let arguments = (ins 4DTensorOf<[F32, F16, BF16]>:$query, 4DTensorOf<[F32, F16, BF16]>:$key,
                       4DTensorOf<[F32, F16, BF16]>:$value,
                       Optional<4DTensorOf<[F32, F16, BF16]>>:$mask,
                       Variadic<3DTensorOf<[I32]>>:$bounds, 4DTensorOf<[F32, F16, BF16]>:$init,
                       F32Attr:$scale, UnitAttr:$causal, UnitAttr:$heads_first);
  let results = (outs 4DTensorOf<[F32, F16, BF16]>:$result);
  let assemblyFormat = [{
    $query `,` $key `,` $value (`mask` $mask^)? (`bounds` `(` $bounds^ `)`)? `into` $init attr-dict `:`
    functional-type(operands, results)
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// The most features of a head, so that a block of them fits a thread's scratch memory.
    static constexpr int64_t kMostFeatures = 512;
    mlir::MutableOperandRange getDpsInitsMutable() { return getInitMutable(); }
  }];
}

def Kiln_RecurrenceOp : Op<Kiln_Dialect, "recurrence",
    [Pure, DestinationStyleOpInterface, SingleBlock, AllTypesMatch<["init", "outputs"]>,
     AllTypesMatch<["initial", "last"]>]> {
  let summary = "The steps of a recurrent layer, in one direction or in both";
  let description = [{
    `inputs` are [step, batch, direction, gate * unit], with their weights applied. The `weight` of the
    hidden state is [direction, gate * unit, unit], and its `bias` [direction, gate * unit].
    `initial` and `last` are [state, direction, batch, unit], where the first state is the hidden one.
    `outputs` are that of each step: [step, batch, direction, unit]. The second direction runs backwards.
    The cell takes one unit's gates of the input, those of the hidden state, and its states. It yields
    the next states. `init` only gives the sizes of the outputs.
    With `lengths`, a sequence skips the steps from its length on: its states stay, and its outputs are 0.
  }];
  let arguments = (ins 4DTensorOf<[F32]>:$inputs, 3DTensorOf<[F32]>:$weight, 2DTensorOf<[F32]>:$bias,
                       4DTensorOf<[F32]>:$init, 4DTensorOf<[F32]>:$initial,
                       Optional<1DTensorOf<[I64]>>:$lengths);
  let results = (outs 4DTensorOf<[F32]>:$outputs, 4DTensorOf<[F32]>:$last);
  let regions = (region SizedRegion<1>:$cell);
  let assemblyFormat = [{
    $inputs `,` $weight `,` $bias `into` $init `,` $initial (`lengths` $lengths^)? $cell attr-dict `:`
    functional-type(operands, results)
  }];
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    /// So that the gates of one sequence fit a thread's scratch memory.
    static constexpr int64_t kMostUnits = 8192;
    int64_t units() { return getWeight().getType().getDimSize(2); }
    int64_t gates() { return getWeight().getType().getDimSize(1) / units(); }
    int64_t states() { return getInitial().getType().getDimSize(0); }
    mlir::MutableOperandRange getDpsInitsMutable() { return {*this, 3, 2}; }
  }];
}

def Kiln_SortOp : Op<Kiln_Dialect, "sort",
    [Pure, DestinationStyleOpInterface, AllTypesMatch<["init", "result"]>]> {
  let summary = "The places of the least keys of each row, from the least. Equal keys keep their order";
  let description = [{ Keys have no sign. `init` only gives the result's sizes, and so how many are wanted. }];
  let arguments = (ins 2DTensorOf<[I32, I64]>:$keys, 2DTensorOf<[I64]>:$init);
  let results = (outs 2DTensorOf<[I64]>:$result);
  let assemblyFormat = "$keys `into` $init attr-dict `:` functional-type(operands, results)";
  let extraClassDeclaration = [{
    mlir::MutableOperandRange getDpsInitsMutable() { return getInitMutable(); }
  }];
}

def Kiln_ScanOp : Op<Kiln_Dialect, "scan",
    [Pure, DestinationStyleOpInterface, AllTypesMatch<["init", "result"]>,
     AllElementTypesMatch<["input", "result"]>]> {
  let summary = "The running sums, or products, along the middle dimension";
  let arguments = (ins 3DTensorOf<[F32, F64, I8, I16, I32, I64]>:$input, 3DTensorOf<[AnyType]>:$init,
                       UnitAttr:$multiplies);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = "$input `into` $init attr-dict `:` functional-type(operands, results)";
  let extraClassDeclaration = [{
    mlir::MutableOperandRange getDpsInitsMutable() { return getInitMutable(); }
  }];
}

def Kiln_PutOp : Op<Kiln_Dialect, "put",
    [Pure, DestinationStyleOpInterface, AllTypesMatch<["target", "result"]>,
     AllElementTypesMatch<["target", "values"]>, AllRanksMatch<["values", "positions"]>]> {
  let summary = "The target, with each of the values at its position among the target's elements";
  let description = [{
    Positions can repeat only along the first `ordered` dimensions, and then the last value stays.
    With a `condition`, nothing is written if that is 0. With `in_place`, the target is overwritten.
  }];
  let arguments = (ins AnyRankedTensor:$target, AnyRankedTensor:$values, RankedTensorOf<[I64]>:$positions,
                       Optional<0DTensorOf<[I32]>>:$condition, I64Attr:$ordered, UnitAttr:$in_place);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = [{
    $target `,` $values `at` $positions (`if` $condition^)? attr-dict `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    mlir::MutableOperandRange getDpsInitsMutable() { return getTargetMutable(); }
  }];
}

def Kiln_DotOp : Op<Kiln_Dialect, "dot", [Pure, AllTypesMatch<["sums", "result"]>]> {
  let summary = "One step of a CPU's microkernel: the named instruction adds products to the sums";
  let arguments = (ins StrAttr:$instruction, FixedVectorOfRank<[1]>:$sums, FixedVectorOfRank<[1]>:$lhs,
                       FixedVectorOfRank<[1]>:$rhs);
  let results = (outs FixedVectorOfRank<[1]>:$result);
  let assemblyFormat = "$instruction $sums `,` $lhs `,` $rhs attr-dict `:` type($sums) `,` type($lhs) `,` type($rhs)";
}

#endif
