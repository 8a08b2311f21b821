#include "kiln/Dialect/Torch/Dtype.h"
#include "kiln/Dialect/Torch/Torch.h"

#include "mlir/Transforms/InliningUtils.h"

#include "kiln/TorchConversionDialect.cpp.inc"
#include "kiln/TorchDialect.cpp.inc"

namespace kiln::torch {
namespace {

struct AlwaysInline : DialectInlinerInterface {
  using DialectInlinerInterface::DialectInlinerInterface;
  bool isLegalToInline(Operation *, Region *, bool, IRMapping &) const final { return true; }
  bool isLegalToInline(Region *, Region *, bool, IRMapping &) const final { return true; }
};

} // namespace

void TorchDialect::initialize() {
  registerTypes();
  addOperations<ConstantIntOp, ConstantFloatOp, ConstantBoolOp, ConstantStrOp, ConstantDeviceOp,
                ConstantNumberOp, ConstantNoneOp, LiteralOp, ListConstructOp, ListUnpackOp,
                TupleConstructOp, OperatorOp, StaticInfoCastOp, DerefineOp, SymbolicIntOp,
                BindSymbolicShapeOp, RuntimeAssertOp, IfOp, YieldOp, LoopOp, LoopConditionOp>();
  registerSchemaOps();
  allowUnknownOperations();
  addInterfaces<AlwaysInline>();
}

void TorchConversionDialect::initialize() {
  addOperations<ToBuiltinTensorOp, FromBuiltinTensorOp, ToI64Op, FromI64Op, ToF64Op, FromF64Op,
                ToI1Op, FromI1Op>();
  addInterfaces<AlwaysInline>();
}

Operation *TorchDialect::materializeConstant(OpBuilder &b, Attribute value, Type type,
                                             Location loc) {
  return TypeSwitch<Type, Operation *>(type)
      .Case([&](IntType) { return ConstantIntOp::create(b, loc, type, cast<IntegerAttr>(value)); })
      .Case(
          [&](FloatType) { return ConstantFloatOp::create(b, loc, type, cast<FloatAttr>(value)); })
      .Case([&](BoolType) { return ConstantBoolOp::create(b, loc, type, cast<BoolAttr>(value)); })
      .Case([&](NumberType) { return ConstantNumberOp::create(b, loc, type, value); })
      .Case([&](NoneType) { return ConstantNoneOp::create(b, loc, type); })
      .Case(
          [&](StringType) { return ConstantStrOp::create(b, loc, type, cast<StringAttr>(value)); })
      .Case([&](DeviceType) {
        return ConstantDeviceOp::create(b, loc, type, cast<StringAttr>(value));
      })
      .Case([&](ValueTensorType) {
        return LiteralOp::create(b, loc, type, cast<ElementsAttr>(value));
      })
      .Default([](Type) { return nullptr; });
}

bool isTorchOp(Operation *op) { return isa_and_nonnull<TorchDialect>(op->getDialect()); }

StringRef operatorName(Operation *op) {
  auto named = dyn_cast<OperatorOp>(op);
  StringRef name = named ? named.getName() : op->getName().getStringRef();
  name.consume_front("torch.");
  return name;
}

Value unwrapped(Value value) {
  while (auto derefine = value.getDefiningOp<DerefineOp>())
    value = derefine.getInput();
  return value;
}

bool isNone(Value value) { return isa<NoneType>(unwrapped(value).getType()); }

std::optional<int64_t> constantInt(Value value) {
  IntegerAttr attr;
  if (!matchPattern(unwrapped(value), m_Constant(&attr)) || isa<BoolAttr>(attr))
    return std::nullopt;
  return attr.getInt();
}

std::optional<bool> constantBool(Value value) {
  auto constant = unwrapped(value).getDefiningOp<ConstantBoolOp>();
  return constant ? std::optional(constant.getValue()) : std::nullopt;
}

std::optional<double> constantNumber(Value value) {
  if (FloatAttr attr; matchPattern(unwrapped(value), m_Constant(&attr)))
    return attr.getValueAsDouble();
  return constantInt(value);
}

std::optional<OperandRange> listElements(Value value) {
  auto list = unwrapped(value).getDefiningOp<ListConstructOp>();
  return list ? std::optional(list.getElements()) : std::nullopt;
}

Type builtinTypeOf(Type type) {
  Builder b(type.getContext());
  return TypeSwitch<Type, Type>(type)
      .Case([&](IntType) { return b.getI64Type(); })
      .Case([&](FloatType) { return b.getF64Type(); })
      .Case([&](BoolType) { return b.getI1Type(); })
      .Case([&](ValueTensorType tensor) -> Type {
        if (!tensor.hasRankAndDtype() || !isSupportedDtype(tensor.getDtype()))
          return {};
        return RankedTensorType::get(tensor.getSizes(), signless(tensor.getDtype()));
      })
      .Default([](Type) { return Type(); });
}

Value castAcrossDialects(OpBuilder &builder, Location loc, Value value, Type type) {
  StringRef name =
      TypeSwitch<Type, StringRef>(type)
          .Case([](ValueTensorType) { return FromBuiltinTensorOp::getOperationName(); })
          .Case([](IntType) { return FromI64Op::getOperationName(); })
          .Case([](FloatType) { return FromF64Op::getOperationName(); })
          .Case([](BoolType) { return FromI1Op::getOperationName(); })
          .Case([](TensorType) { return ToBuiltinTensorOp::getOperationName(); })
          .Case([](Float64Type) { return ToF64Op::getOperationName(); })
          .Default([](Type integer) {
            return isBool(integer) ? ToI1Op::getOperationName() : ToI64Op::getOperationName();
          });
  Operation *previous = value.getDefiningOp();
  if (previous && isa_and_nonnull<TorchConversionDialect>(previous->getDialect()) &&
      previous->getOperand(0).getType() == type)
    return previous->getOperand(0);
  return builder.create(loc, builder.getStringAttr(name), value, type)->getResult(0);
}

} // namespace kiln::torch
