#include "kiln/Dialect/Torch/SchemaOp.h"

namespace kiln::torch {

// Sorted by name.
static constexpr Schema kSchemas[] = {
#include "Schemas.inc"
};

const Schema *Schema::lookup(StringRef operatorName) {
  const Schema *found =
      llvm::partition_point(kSchemas, [&](const Schema &row) { return row.name < operatorName; });
  return found != std::end(kSchemas) && found->name == operatorName ? found : nullptr;
}

static SmallVector<StringRef, 12> fields(StringRef list) {
  SmallVector<StringRef, 12> result;
  list.split(result, ", ", /*MaxSplit=*/-1, /*KeepEmpty=*/false);
  return result;
}

StringRef Schema::parameterName(unsigned index) const {
  return fields(parameters)[index].split(' ').second;
}

static bool accepts(StringRef kind, Type type) {
  if (kind.consume_back("?")) {
    auto optional = dyn_cast<OptionalType>(type);
    return isa<NoneType>(type) || accepts(kind, optional ? optional.getElement() : type);
  }
  if (kind.consume_back("[]")) {
    auto list = dyn_cast<ListType>(type);
    return list && accepts(kind, list.getElement());
  }
  return StringSwitch<bool>(kind)
      .Case("Tensor", isa<ValueTensorType, MutableTensorType>(type))
      .Case("Scalar", isa<IntType, FloatType, BoolType, NumberType, UnionType>(type))
      .Case("int", isa<IntType>(type))
      .Case("float", isa<FloatType, IntType>(type))
      .Case("bool", isa<BoolType>(type))
      .Case("str", isa<StringType>(type))
      .Default(true);
}

LogicalResult Schema::verify(Operation *op) const {
  auto expected = fields(parameters), results = fields(returns);
  if (expected.size() != op->getNumOperands())
    return op->emitOpError() << "takes " << expected.size() << " operands (" << parameters
                             << "), but has " << op->getNumOperands();
  for (auto [parameter, type] : llvm::zip(expected, op->getOperandTypes()))
    if (!accepts(parameter.split(' ').first, type))
      return op->emitOpError() << "operand '" << parameter << "' cannot be " << type;
  if (results.size() != op->getNumResults())
    return op->emitOpError() << "has " << op->getNumResults() << " results, but returns ("
                             << returns << ")";
  // Backward ops return None for the gradients that nobody asked for.
  for (auto [kind, type] : llvm::zip(results, op->getResultTypes()))
    if (!accepts(kind, type) && !(results.size() > 1 && isa<NoneType>(type)))
      return op->emitOpError() << "returns " << kind << ", not " << type;
  return success();
}

void Schema::addEffects(SmallVectorImpl<MemoryEffects::EffectInstance> &effects) const {
  // Two random draws must not merge, and an op without results is there for its effect.
  StringRef op = name;
  if (!*returns || op.contains("rand") || op.contains("dropout") ||
      StringRef(parameters).contains(" generator"))
    effects.emplace_back(MemoryEffects::Write::get());
}

LogicalResult SchemaOp::verify() { return Schema::lookup(operatorName(*this))->verify(*this); }

void SchemaOp::getEffects(SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  Schema::lookup(operatorName(*this))->addEffects(effects);
  if (llvm::any_of(getOperandTypes(), llvm::IsaPred<MutableTensorType>))
    effects.emplace_back(MemoryEffects::Read::get());
}

// torch.aten.foo %a, %b : typeA, typeB -> resultA, resultB
ParseResult SchemaOp::parse(OpAsmParser &parser, OperationState &state) {
  SMLoc loc = parser.getCurrentLocation();
  SmallVector<OpAsmParser::UnresolvedOperand> operands;
  SmallVector<Type> types;
  if (parser.parseOperandList(operands) || parser.parseOptionalAttrDict(state.attributes))
    return failure();
  if (operands.empty())
    return parser.parseOptionalColonTypeList(state.types);
  if (parser.parseColonTypeList(types) ||
      parser.resolveOperands(operands, types, loc, state.operands))
    return failure();
  return parser.parseOptionalArrow() ? success() : parser.parseTypeList(state.types);
}

static void printOperandsAndTypes(Operation *op, OpAsmPrinter &printer) {
  bool hasOperands = op->getNumOperands() > 0;
  if (hasOperands)
    printer << " " << op->getOperands();
  printer.printOptionalAttrDict(op->getAttrs());
  if (hasOperands)
    printer << " : " << op->getOperandTypes();
  if (op->getNumResults() > 0)
    printer << (hasOperands ? " -> " : " : ") << op->getResultTypes();
}

void SchemaOp::print(OpAsmPrinter &printer) { printOperandsAndTypes(*this, printer); }

// Ops missing from the table, in-place ones for instance, share the syntax.
std::optional<Dialect::ParseOpHook> TorchDialect::getParseOperationHook(StringRef) const {
  return ParseOpHook(SchemaOp::parse);
}

llvm::unique_function<void(Operation *, OpAsmPrinter &)>
TorchDialect::getOperationPrinter(Operation *op) const {
  if (op->getNumRegions() > 0)
    return nullptr;
  return printOperandsAndTypes;
}

namespace {

/// Registers SchemaOp's hooks under one operator's name.
struct NamedModel : RegisteredOperationName::Model<SchemaOp> {
  NamedModel(Dialect *dialect, const Schema &schema) : Model(dialect) {
    name = StringAttr::get(dialect->getContext(), Twine("torch.") + schema.name);
    typeID = TypeID::getFromOpaquePointer(&schema);
  }
};

} // namespace

void TorchDialect::registerSchemaOps() {
  for (const Schema &schema : kSchemas)
    RegisteredOperationName::insert(std::make_unique<NamedModel>(this, schema), {});
}

} // namespace kiln::torch
