#include "kiln/Conversion/WholeTensors/Translator.h"
#include "kiln/Conversion/Driver.h"

namespace kiln::whole {

void prepareOps(func::FuncOp function, bool keepsChecks) {
  IRRewriter rewriter(function.getContext());
  function.walk([&](Operation *op) {
    rewriter.setInsertionPoint(op);
    if (isa<linalg::MatmulOp, linalg::BatchMatmulOp>(op))
      (void)linalg::generalizeNamedOp(rewriter, cast<linalg::LinalgOp>(op));
    else if (isa<cf::AssertOp>(op) && !keepsChecks)
      op->erase();
  });
  eraseDeadOps(function);
}

void Translator::bind(Value original, Value translated) {
  bool isTensor = isa<TensorType>(original.getType());
  Shape shape = isTensor ? shapeOf(*this, original) : Shape();
  for (auto [size, known] : llvm::zip(shape, cast<ShapedType>(translated.getType()).getShape()))
    if (ShapedType::isStatic(known))
      size = known;
  arrays[original] = wrap(translated, shape);
}

Shape Translator::sizesOf(ArrayRef<OpFoldResult> mixed) {
  return llvm::map_to_vector<4>(mixed, [&](OpFoldResult size) {
    return isa<Value>(size) ? Size(*this, cast<Value>(size)) : Size(*getConstantIntValue(size));
  });
}

Array Translator::constantOf(Attribute value, Type type) {
  Type storage = storageOf(type);
  if (!isa<ElementsAttr>(value)) {
    Type element = type.isIndex() ? getI64Type() : type;
    value = DenseElementsAttr::get(
        RankedTensorType::get({}, element),
        type.isIndex() ? getI64IntegerAttr(cast<IntegerAttr>(value).getInt()) : value);
  }
  auto elements = cast<ElementsAttr>(value);
  if (elements.getElementType() == storage)
    return constant(elements);
  if (DenseElementsAttr dense = torch::denseValues(elements))
    elements = dense;
  if (auto integers = dyn_cast<DenseIntElementsAttr>(elements))
    return constant(
        integers.mapValues(storage, [](const APInt &number) { return number.truncSSat(32); }));
  if (auto floats = dyn_cast<DenseFPElementsAttr>(elements))
    return constant(floats.mapValues(storage, [](const APFloat &number) {
      return APFloat(static_cast<float>(number.convertToDouble())).bitcastToAPInt();
    }));
  refuse("a 64-bit constant whose data is missing cannot be narrowed");
  return constant(elements);
}

// Numbers are translated when something uses them as data; sizes mostly never are.
Array Translator::arrayOf(Value value) {
  if (auto known = arrays.find(value); known != arrays.end())
    return known->second;
  Operation *op = value.getDefiningOp();
  if (Attribute constant; matchPattern(value, m_Constant(&constant)))
    return constantOf(constant, value.getType());
  Array array;
  if (!op) {
    refuse(title + " has no number arguments; pass a tensor");
    array = splat(getZeroAttr(storageOf(value.getType())), 0);
  } else if (auto dim = dyn_cast<tensor::DimOp>(op)) {
    array = sizeOf(dim);
  } else if (auto read = dyn_cast<tensor::ExtractOp>(op)) {
    array = reshape(arrayOf(read.getTensor()), {});
  } else if (isa<tensor::EmptyOp, linalg::FillOp>(op)) {
    Shape shape = views.shape(value);
    Array element = isa<linalg::FillOp>(op) ? arrayOf(op->getOperand(0))
                                            : splat(getZeroAttr(storageOf(value.getType())), 0);
    return broadcast(element.moved({}, std::ssize(shape)), shape);
  } else if (op->hasTrait<OpTrait::Elementwise>()) {
    array = scalarOp(op, [&](Value operand) { return arrayOf(operand); });
  } else {
    refuseOp(op);
    array = splat(getZeroAttr(storageOf(value.getType())), 0);
  }
  return arrays[value] = array;
}

Array Translator::tensorOp(Operation *op) {
  // An op without operands is refused below.
  Array source =
      op->getNumOperands() > 0 ? arrayOf(op->getOperand(0)) : splat(getI32IntegerAttr(0), 0);
  return TypeSwitch<Operation *, Array>(op)
      .Case([&](linalg::TransposeOp transpose) {
        return source.permuted(transpose.getPermutation());
      })
      .Case<tensor::ExpandShapeOp, tensor::CollapseShapeOp>(
          [&](Operation *) { return reshape(source, views.shape(op->getResult(0))); })
      .Case([&](tensor::CastOp cast) {
        for (auto [size, declared] : llvm::zip(source.shape, cast.getType().getShape()))
          if (ShapedType::isStatic(declared))
            size = declared;
        return source;
      })
      .Case([&](tensor::ExtractSliceOp part) {
        return stridedSlice(source, sizesOf(part.getMixedOffsets()), sizesOf(part.getMixedSizes()),
                            sizesOf(part.getMixedStrides()));
      })
      .Case([&](tensor::PadOp padding) {
        return pad(source, sizesOf(padding.getMixedLowPad()), sizesOf(padding.getMixedHighPad()),
                   arrayOf(padding.getConstantPaddingValue()));
      })
      .Case([&](tensor::ConcatOp joined) {
        return concat(
            llvm::map_to_vector<4>(joined.getInputs(), [&](Value input) { return arrayOf(input); }),
            static_cast<int64_t>(joined.getDim()));
      })
      .Default([&](Operation *) { return otherOp(op); });
}

void Translator::translate(Operation *op) {
  bool isDeferred = isa<tensor::EmptyOp, linalg::FillOp>(op) ||
                    op->hasTrait<OpTrait::ConstantLike>() ||
                    llvm::none_of(op->getResultTypes(), llvm::IsaPred<TensorType>);
  setLoc(op->getLoc());
  Array array;
  if (isa<scf::IfOp, scf::WhileOp>(op))
    controlFlow(op);
  else if (auto assertion = dyn_cast<cf::AssertOp>(op))
    check(assertion);
  else if (auto generic = dyn_cast<linalg::GenericOp>(op))
    array = formula(generic);
  else if (!isDeferred)
    array = tensorOp(op);
  if (array.value)
    arrays[op->getResult(0)] = array;
  if (!refusal.empty() && !refused)
    refused = op;
}

} // namespace kiln::whole
