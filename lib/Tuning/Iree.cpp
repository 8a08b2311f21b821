#include "kiln/Tuning/Iree.h"

namespace kiln::iree {

static Operation *createOp(ImplicitLocOpBuilder &b, StringRef name, ValueRange operands = {},
                           TypeRange results = {}, ArrayRef<NamedAttribute> attributes = {},
                           bool hasBody = false) {
  OperationState state(b.getLoc(), name, operands, results, attributes);
  if (hasBody)
    state.addRegion()->emplaceBlock();
  return b.OpBuilder::create(state);
}

bool isDispatch(Operation *op) { return op->getName().getStringRef() == "flow.dispatch"; }

KernelBody::KernelBody(Location loc, Block *block, ArrayRef<Buffer> buffers)
    : ImplicitLocOpBuilder(loc, block, block->end()), block(block), buffers(buffers) {
  for (size_t i = 0; i < buffers.size(); ++i)
    block->addArgument(OpaqueType::get(getStringAttr("stream"), "binding"), loc);
}

// The arguments are the inputs, the host's sizes, and the result.
Size KernelBody::import(const Size &size) {
  if (size.isStatic())
    return size;
  size_t index = llvm::find(hostSizes, size.dynamicValue()) - hostSizes.begin();
  size_t position = buffers.size() - 1 + index;
  if (index == hostSizes.size()) {
    hostSizes.push_back(size.dynamicValue());
    block->insertArgument(position, getIndexType(), getLoc());
  }
  return {*this, block->getArgument(position)};
}

Shape KernelBody::import(ArrayRef<Size> sizes) {
  return llvm::map_to_vector<4>(sizes, [&](const Size &size) { return import(size); });
}

Value KernelBody::memory(Value tensor) {
  const Buffer *buffer =
      llvm::find_if(buffers, [&](const Buffer &known) { return known.value == tensor; });
  Size count = product(import(buffer->shape));
  Type element = buffer->type.getElementType();
  // IREE packs several buffers into one, and then adds their offsets.
  auto type = MemRefType::get(count.staticValue(), element.isInteger(1) ? getI8Type() : element,
                              StridedLayoutAttr::get(context, ShapedType::kDynamic, 1));
  SmallVector<Value> operands{tensor ? block->getArgument(buffer - buffers.begin())
                                     : block->getArguments().back(),
                              Size(0).materialize(*this)};
  if (!count.isStatic())
    operands.push_back(count.dynamicValue());
  return createOp(*this, "stream.binding.subspan", operands, type)->getResult(0);
}

Size KernelBody::item() {
  NamedAttribute axis("dimension", getIndexAttr(0));
  return {*this,
          createOp(*this, "stream.dispatch.workgroup.id", {}, getIndexType(), axis)->getResult(0)};
}

StringAttr Kernels::add(StringRef name, func::FuncOp body) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  body->print(stream, OpPrintingFlags().printGenericOpForm());
  StringAttr &symbol = namesByText[text];
  if (symbol) {
    body.erase();
    return symbol;
  }

  auto b = ImplicitLocOpBuilder::atBlockEnd(body.getLoc(), module.getBody());
  symbol = b.getStringAttr(name + "_" + Twine(namesByText.size() - 1));
  body.setName(symbol);
  Operation *executable =
      createOp(b, "stream.executable", {}, {},
               {{"sym_name", symbol}, {"sym_visibility", b.getStringAttr("private")}}, true);
  b.setInsertionPointToEnd(&executable->getRegion(0).front());
  Operation *entry =
      createOp(b, "stream.executable.export", {}, {},
               {{"sym_name", symbol}, {"function_ref", FlatSymbolRefAttr::get(symbol)}}, true);
  ModuleOp::create(b).push_back(body);
  createOp(b, "stream.executable.end");

  Block &grid = entry->getRegion(0).front();
  b.setInsertionPointToEnd(&grid);
  Value one = Size(1).materialize(b);
  createOp(b, "stream.return", {grid.addArgument(b.getIndexType(), b.getLoc()), one, one});
  return symbol;
}

static SmallVector<Value> dynamicSizes(ImplicitLocOpBuilder &b, ArrayRef<Buffer> buffers) {
  SmallVector<Value> values;
  for (const Buffer &buffer : buffers)
    for (auto [declared, size] : llvm::zip(buffer.type.getShape(), buffer.shape))
      if (ShapedType::isDynamic(declared))
        values.push_back(size.materialize(b));
  return values;
}

Value Kernels::dispatch(ImplicitLocOpBuilder &b, StringRef name, const Size &items,
                        ArrayRef<Buffer> inputs, const Buffer &result,
                        function_ref<void(KernelBody &)> emit) {
  SmallVector<Buffer> buffers;
  SmallVector<Value> arguments;
  for (const Buffer &input : inputs) {
    if (!llvm::is_contained(arguments, input.value)) {
      arguments.push_back(input.value);
      buffers.push_back(input);
    }
  }
  SmallVector<Value> inputSizes = dynamicSizes(b, buffers), resultSizes = dynamicSizes(b, result);
  buffers.push_back(result);

  auto function = func::FuncOp::create(b.getLoc(), "kernel", b.getFunctionType({}, {}));
  KernelBody body(b.getLoc(), function.addEntryBlock(), buffers);
  emit(body);
  func::ReturnOp::create(body);
  function.setType(b.getFunctionType(body.block->getArgumentTypes(), {}));
  llvm::append_range(arguments, body.hostSizes);
  StringAttr symbol = add(name, function);

  SmallVector<Value> operands{items.materialize(b)};
  SmallVector<int32_t> segments{1};
  for (const auto &segment : {arguments, inputSizes, resultSizes}) {
    llvm::append_range(operands, segment);
    segments.push_back(static_cast<int32_t>(segment.size()));
  }
  Attribute entry = SymbolRefAttr::get(symbol, FlatSymbolRefAttr::get(symbol));
  return createOp(b, "flow.dispatch", operands, result.type,
                  {{"entry_points", b.getArrayAttr(entry)},
                   {"operandSegmentSizes", b.getDenseI32ArrayAttr(segments)},
                   {"tied_operands", b.getIndexArrayAttr({-1})}})
      ->getResult(0);
}

} // namespace kiln::iree
