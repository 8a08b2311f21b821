#include "kiln/IREE/Kernels.h"

namespace kiln::iree {

Kernels::Kernels(ModuleOp module) : target(Target::of(module)), module(module) {
  nextNumber = module.getBody()->getOperations().size();
  for (Operation &op : module) {
    auto name = op.getAttrOfType<StringAttr>(SymbolTable::getSymbolAttrName());
    if (uint32_t number = 0; name && !name.getValue().rsplit('_').second.getAsInteger(10, number))
      nextNumber = std::max(nextNumber, size_t{number} + 1);
  }
}

KernelBody::KernelBody(Location loc, Block *block, ArrayRef<Buffer> buffers, size_t inputs,
                       Target target)
    : ImplicitLocOpBuilder(loc, block, block->end()), target(target), block(block),
      buffers(buffers), inputs(inputs), memories(buffers.size()) {
  for (size_t i = 0; i < buffers.size(); ++i)
    block->addArgument(OpaqueType::get(getStringAttr("stream"), "binding"), loc);
  start = createOp(*this, "stream.dispatch.workgroup.id", {}, getIndexType(),
                   {{"dimension", getIndexAttr(0)}});
  item = {*this, start->getResult(0)};
}

// The arguments are the inputs, the host's numbers, and the results.
Value KernelBody::importNumber(Value number) {
  if (imported.contains(number))
    return imported.lookup(number);
  // A kernel has room for few arguments, so it repeats the host's arithmetic on sizes.
  Operation *op = number.getDefiningOp();
  bool isOnSizes = op && llvm::all_of(op->getOperandTypes(), llvm::IsaPred<IndexType>);
  if (isOnSizes && isa<arith::ArithDialect>(op->getDialect())) {
    for (Value operand : op->getOperands())
      importNumber(operand);
    OpBuilder(start).clone(*op, imported);
  } else {
    imported.map(number,
                 block->insertArgument(inputs + hostNumbers.size(), number.getType(), getLoc()));
    hostNumbers.push_back(number);
  }
  return imported.lookup(number);
}

Size KernelBody::import(const Size &size) {
  return size.isStatic() ? size : Size(*this, importNumber(size.dynamicValue()));
}

Shape KernelBody::import(ArrayRef<Size> sizes) {
  return llvm::map_to_vector<4>(sizes, [&](const Size &size) { return import(size); });
}

static MemRefType flatType(int64_t length, Type element, Target target) {
  // IREE packs several buffers into one, but SPIR-V has no memrefs with offsets.
  MemRefLayoutAttrInterface layout;
  if (!target.isVulkan())
    layout = StridedLayoutAttr::get(element.getContext(), ShapedType::kDynamic, 1);
  return MemRefType::get(length, element, layout);
}

Type KernelBody::stored(Type element) {
  return element.isInteger(1) ? getIntegerType(widensBools(target) ? 32 : 8) : element;
}

Value KernelBody::memory(Value tensor) {
  const Buffer *found = llvm::find_if(buffers, [&](const Buffer &x) { return x.value == tensor; });
  return found == buffers.end() && tensor == updated ? result(0)
                                                     : memoryOf(found - buffers.begin());
}

Value KernelBody::result(size_t number) { return memoryOf(inputs + number); }

Value KernelBody::words(Value tensor) { return reinterpreted(memory(tensor), getI32Type(), 32); }

Value KernelBody::reinterpreted(Value memory, Type element, int64_t bits) {
  Operation *elements = memory.getDefiningOp();
  auto type = cast<MemRefType>(memory.getType());
  InsertionGuard guard(*this);
  setInsertionPoint(start);
  Size count =
      type.hasStaticShape() ? Size(type.getDimSize(0)) : Size(*this, elements->getOperand(2));
  return subspan(elements->getOperand(0), count / (bits / type.getElementTypeBitWidth()), element);
}

Value KernelBody::subspan(Value binding, const Size &count, Type element) {
  // A size can fold to a negative number, behind a check that always fails.
  int64_t length = count.staticValue() < 0 ? ShapedType::kDynamic : count.staticValue();
  SmallVector<Value> operands{binding, Size(0).materialize(*this)};
  if (ShapedType::isDynamic(length))
    operands.push_back(count.materialize(*this));
  return createOp(*this, "stream.binding.subspan", operands, flatType(length, element, target))
      ->getResult(0);
}

Value KernelBody::memoryOf(size_t buffer) {
  if (memories[buffer])
    return memories[buffer];
  InsertionGuard guard(*this);
  setInsertionPoint(start);
  Size count = product(import(buffers[buffer].shape));
  Value binding = block->getArgument(buffer + (buffer < inputs ? 0 : hostNumbers.size()));
  return memories[buffer] = subspan(binding, count, stored(buffers[buffer].type.getElementType()));
}

Value KernelBody::scratch(int64_t count, Type element) {
  // A worker's stack is small.
  constexpr int64_t kMostOnStack = 1 << 11;
  ImplicitLocOpBuilder first = atStart();
  auto type = MemRefType::get(count, stored(element));
  IntegerAttr alignment = target.isCpu() ? getI64IntegerAttr(64) : nullptr;
  if (!target.isCpu() || count <= kMostOnStack)
    return memref::AllocaOp::create(first, type, alignment);
  MemRefType local = MemRefType::Builder(type).setMemorySpace(CodegenDialect::Space::get(context));
  return memref::MemorySpaceCastOp::create(first, type,
                                           memref::AllocOp::create(first, local, alignment));
}

void KernelBody::expectWorkgroups(int32_t count) {
  if (target.getDevice() == Device::Cuda)
    block->getParentOp()->setAttr("nvvm.minctasm", getI32IntegerAttr(count));
}

scf::ForOp KernelBody::enterLoop(const Size &first, const Size &end, const Size &step) {
  auto loop = scf::ForOp::create(*this, first.materialize(*this), end.materialize(*this),
                                 step.materialize(*this));
  setInsertionPointToStart(loop.getBody());
  return loop;
}

Value KernelBody::isBelow(const Size &lhs, const Size &rhs) {
  return createOrFold<arith::CmpIOp>(arith::CmpIPredicate::slt, lhs.materialize(*this),
                                     rhs.materialize(*this));
}

scf::IfOp KernelBody::enterIfBelow(const Size &lhs, const Size &rhs) {
  auto branch = scf::IfOp::create(*this, isBelow(lhs, rhs), /*withElseRegion=*/true);
  setInsertionPointToStart(branch.thenBlock());
  return branch;
}

Value KernelBody::load(Value memory, const Size &position, Type element) {
  Value stored = memref::LoadOp::create(*this, memory, position.materialize(*this));
  return element.isInteger(1) ? arith::TruncIOp::create(*this, element, stored) : stored;
}

void KernelBody::store(Value element, Value memory, const Size &position) {
  if (element.getType().isInteger(1))
    element = arith::ExtUIOp::create(*this, stored(element.getType()), element);
  memref::StoreOp::create(*this, element, memory, position.materialize(*this));
}

/// Null if the elements go one by one. SPIR-V cannot read an array of scalars as vectors.
static VectorType vectorFor(Target target, int64_t count, Type element) {
  return target.isVulkan() || count == 1 || element.isInteger(1) ? nullptr
                                                                 : VectorType::get(count, element);
}

static llvm::Align alignmentOf(VectorType type) {
  return llvm::Align(
      std::min<int64_t>(type.getNumElements() * type.getElementTypeBitWidth() / 8, 16));
}

SmallVector<Value> bitcast(ImplicitLocOpBuilder &b, ValueRange scalars, Type type) {
  return llvm::map_to_vector(
      scalars, [&](Value scalar) { return b.createOrFold<arith::BitcastOp>(type, scalar); });
}

/// A scalar or a short vector for each word.
static SmallVector<Value> fromWords(ImplicitLocOpBuilder &b, ValueRange words, Type element) {
  // IREE has no vectors of bfloat16 for SPIR-V.
  if (element.isBF16())
    return bitcast(b, scalarsOf(b, fromWords(b, words, b.getI16Type())), element);
  if (elementsInWord(element) == 1)
    return bitcast(b, words, element);
  return llvm::map_to_vector(words, [&](Value word) -> Value {
    Value one = vector::FromElementsOp::create(b, VectorType::get(1, word.getType()), word);
    return vector::BitCastOp::create(b, VectorType::get(elementsInWord(element), element), one);
  });
}

/// But it can bind a buffer once more, as vectors of words. Null if the run fills none.
static VectorType wordsFor(Target target, Value memory, int64_t count, Type element) {
  int64_t bits = element.getIntOrFloatBitWidth(), words = std::min<int64_t>(count * bits / 32, 4);
  bool isBound = memory.getDefiningOp()->getName().getStringRef() == "stream.binding.subspan";
  return target.isVulkan() && isBound && bits >= 8 && bits <= 32 && words > 1
             ? VectorType::get(words, IntegerType::get(element.getContext(), 32))
             : nullptr;
}

SmallVector<Value> KernelBody::loadRun(Value memory, const Size &position, int64_t count,
                                       Type element) {
  if (VectorType type = vectorFor(target, count, element))
    return {vector::LoadOp::create(*this, type, memory, position.materialize(*this),
                                   /*nontemporal=*/false, alignmentOf(type))};
  if (VectorType type = wordsFor(target, memory, count, element)) {
    int64_t bits = 32 * type.getNumElements(), each = bits / element.getIntOrFloatBitWidth();
    Value vectors = reinterpreted(memory, type, bits);
    Size first = position;
    peel(first, each);
    SmallVector<Value> loaded;
    for (int64_t at : llvm::seq(count / each))
      loaded.push_back(memref::LoadOp::create(*this, vectors, (first + at).materialize(*this)));
    return fromWords(*this, scalarsOf(*this, loaded), element);
  }
  return llvm::map_to_vector(llvm::seq(count),
                             [&](int64_t at) { return load(memory, position + at, element); });
}

SmallVector<Value> scalarsOf(ImplicitLocOpBuilder &b, ValueRange values) {
  SmallVector<Value> scalars;
  for (Value value : values) {
    auto type = dyn_cast<VectorType>(value.getType());
    for (int64_t at : llvm::seq(type ? type.getNumElements() : 1))
      scalars.push_back(type ? vector::ExtractOp::create(b, value, at) : value);
  }
  return scalars;
}

SmallVector<Value> asWords(ImplicitLocOpBuilder &b, ValueRange elements) {
  SmallVector<Value> words;
  for (int64_t count = elementsInWord(elements[0].getType()); !elements.empty();
       elements = elements.drop_front(count)) {
    if (count == 1) {
      words.push_back(b.createOrFold<arith::BitcastOp>(b.getI32Type(), elements[0]));
      continue;
    }
    Value parts = vector::FromElementsOp::create(b, VectorType::get(count, elements[0].getType()),
                                                 elements.take_front(count));
    Value word = vector::BitCastOp::create(b, VectorType::get(1, b.getI32Type()), parts);
    words.push_back(vector::ExtractOp::create(b, word, 0));
  }
  return words;
}

void KernelBody::storeRun(ValueRange elements, Value memory, const Size &position) {
  if (VectorType type = vectorFor(target, std::ssize(elements), elements[0].getType())) {
    vector::StoreOp::create(*this, vector::FromElementsOp::create(*this, type, elements), memory,
                            position.materialize(*this), /*nontemporal=*/false, alignmentOf(type));
    return;
  }
  Type element = elements[0].getType();
  if (VectorType type = wordsFor(target, memory, std::ssize(elements), element)) {
    int64_t bits = 32 * type.getNumElements();
    Value vectors = reinterpreted(memory, type, bits);
    Size at = position;
    peel(at, bits / element.getIntOrFloatBitWidth());
    SmallVector<Value> words = asWords(
        *this, element.isBF16() ? ValueRange(bitcast(*this, elements, getI16Type())) : elements);
    for (ArrayRef rest = words; !rest.empty(); rest = rest.drop_front(type.getNumElements())) {
      Value vector =
          vector::FromElementsOp::create(*this, type, rest.take_front(type.getNumElements()));
      memref::StoreOp::create(*this, vector, vectors, std::exchange(at, at + 1).materialize(*this));
    }
    return;
  }
  for (int64_t at : llvm::seq(std::ssize(elements)))
    store(elements[at], memory, position + at);
}

Size KernelBody::peel(Size &flat, const Size &extent) {
  if (extent.is(1))
    return 0;
  Value dividend = flat.materialize(*this), divisor = extent.materialize(*this);
  flat = Size(*this, createOrFold<arith::DivUIOp>(dividend, divisor));
  return {*this, createOrFold<arith::RemUIOp>(dividend, divisor)};
}

Shape KernelBody::unflatten(Size flat, ArrayRef<Size> extents) {
  // A GPU divides in 32 bits much more quickly, and the mask tells LLVM that it may.
  bool isShort = llvm::all_of(extents, std::mem_fn(&Size::isStatic)) &&
                 product(extents).staticValue() <= INT32_MAX;
  if (target.getDevice() == Device::Cuda && extents.size() > 1 && isShort)
    flat = {*this, createOrFold<arith::AndIOp>(flat.materialize(*this),
                                               Size(INT32_MAX).materialize(*this))};
  Shape indices(extents.size());
  for (int64_t i = std::ssize(extents) - 1; i >= 0; --i)
    indices[i] = i == 0 ? flat : peel(flat, extents[i]);
  return indices;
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
  symbol = b.getStringAttr(name + "_" + Twine(nextNumber++));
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

/// A shader's indices have 31 bits, and its buffers' sizes 32.
static bool fitsShader(ImplicitLocOpBuilder &b, const Buffer &buffer) {
  int64_t bytes = std::max<int64_t>(bytesOfElement(buffer.type), 2);
  Size count = product(buffer.shape), limit = (int64_t{1} << 32) / bytes;
  if (count.isStatic() && count.staticValue() < limit.staticValue())
    return true;
  Value fits = arith::CmpIOp::create(b, arith::CmpIPredicate::slt, count.materialize(b),
                                     limit.materialize(b));
  cf::AssertOp::create(b, fits, "a tensor is too large for Vulkan");
  return !count.isStatic();
}

/// How many numbers, of 64 bits each, a dispatch can pass. Vulkan promises 128 bytes. Elsewhere
/// IREE allows 256, and may use one number for the offset of each buffer.
static size_t roomForNumbers(Target target, size_t buffers) {
  return target.isVulkan() ? 16 : 32 - std::min<size_t>(buffers, 32);
}

static Value asBits(ImplicitLocOpBuilder &b, Value number) {
  Type type = number.getType();
  if (type.isIndex())
    return arith::IndexCastOp::create(b, b.getI64Type(), number);
  number = b.createOrFold<arith::BitcastOp>(b.getIntegerType(type.getIntOrFloatBitWidth()), number);
  return number.getType().isInteger(64) ? number
                                        : arith::ExtUIOp::create(b, b.getI64Type(), number);
}

static Value fromBits(ImplicitLocOpBuilder &b, Value bits, Type type) {
  if (type.isIndex())
    return arith::IndexCastOp::create(b, type, bits);
  if (type.getIntOrFloatBitWidth() < 64)
    bits = arith::TruncIOp::create(b, b.getIntegerType(type.getIntOrFloatBitWidth()), bits);
  return b.createOrFold<arith::BitcastOp>(type, bits);
}

Value Kernels::tableOf(ImplicitLocOpBuilder &b, ArrayRef<Value> numbers) {
  // Each kernel copies the table so far, and appends the numbers that it has room for.
  SmallVector<Buffer, 1> earlier;
  for (int64_t done = 0; done < std::ssize(numbers);) {
    ArrayRef<Value> added = numbers.drop_front(done).take_front(roomForNumbers(target, 2));
    int64_t count = done + std::ssize(added);
    Buffer table{{}, RankedTensorType::get(count, b.getI64Type()), {count}};
    table.value = dispatch(b, "numbers", {1}, earlier, table, [&](KernelBody &body) {
      for (int64_t at : llvm::seq(count))
        body.store(at < done ? body.load(body.memory(earlier[0].value), at, b.getI64Type())
                             : asBits(body, body.importNumber(numbers[at])),
                   body.memory({}), at);
    })[0];
    earlier = {table};
    done = count;
  }
  return earlier[0].value;
}

void KernelBody::readNumbersFromTable() {
  unsigned first = inputs, count = block->getNumArguments() - buffers.size();
  Value binding = block->insertArgument(first, block->getArguments().back().getType(), getLoc());
  setInsertionPointToStart(block);
  Value table = subspan(binding, count, getI64Type());
  for (int64_t at : llvm::seq(count)) {
    Value number = block->getArgument(first + 1);
    number.replaceAllUsesWith(fromBits(*this, load(table, at, getI64Type()), number.getType()));
    block->eraseArgument(first + 1);
  }
}

SmallVector<Value> Kernels::dispatch(ImplicitLocOpBuilder &b, StringRef name, const Grid &grid,
                                     ArrayRef<Buffer> inputs, ArrayRef<Buffer> results,
                                     function_ref<void(KernelBody &)> emit) {
  SmallVector<Buffer> buffers;
  SmallVector<Value> arguments;
  for (const Buffer &input : inputs) {
    if (!llvm::is_contained(arguments, input.value)) {
      arguments.push_back(input.value);
      buffers.push_back(input);
    }
  }
  bool isTooLarge = false;
  for (const Buffer &buffer : llvm::concat<const Buffer>(inputs, results))
    isTooLarge |= target.isVulkan() && !fitsShader(b, buffer);
  if (isTooLarge)
    return llvm::map_to_vector(results, [&](const Buffer &result) -> Value {
      return tensor::EmptyOp::create(b, result.type, dynamicSizes(b, result));
    });
  SmallVector<Value> inputSizes = dynamicSizes(b, buffers), resultSizes = dynamicSizes(b, results);
  SmallVector<Type> types;
  for (const Buffer &result : results) {
    buffers.push_back({{}, result.type, result.shape});
    types.push_back(result.type);
  }

  auto function = func::FuncOp::create(b.getLoc(), "kernel", b.getFunctionType({}, {}));
  if (!target.isCpu())
    function->setAttr("translation_info",
                      opaque(b, kCodegen,
                             "translation_info<pipeline = #iree_codegen.no_pipeline "
                             "workgroup_size = [" +
                                 Twine(grid.threads) + ", 1, 1]>"));
  KernelBody body(b.getLoc(), function.addEntryBlock(), buffers, arguments.size(), target);
  body.updated = results[0].value;
  emit(body);
  body.setInsertionPointToEnd(body.block);
  func::ReturnOp::create(body);
  // A kernel that needs no dynamic size can run ahead, if it reads only weights.
  eraseDeadOps(function);
  SmallVector<Value> numbers;
  for (Value number : body.hostNumbers) {
    if (body.block->getArgument(arguments.size() + numbers.size()).use_empty())
      body.block->eraseArgument(arguments.size() + numbers.size());
    else
      numbers.push_back(number);
  }
  if (numbers.size() > roomForNumbers(target, buffers.size())) {
    body.readNumbersFromTable();
    numbers = {tableOf(b, numbers)};
  }
  llvm::append_range(arguments, numbers);
  function.setType(b.getFunctionType(body.block->getArgumentTypes(), {}));
  SmallVector<int64_t> updated(results.size(), -1);
  if (results[0].value) {
    updated[0] = std::ssize(arguments);
    arguments.push_back(results[0].value);
    llvm::append_range(inputSizes, resultSizes);
  }
  StringAttr symbol = add(name, function);

  SmallVector<Value> operands{grid.workgroups.materialize(b)};
  SmallVector<int32_t> segments{1};
  for (const auto &segment : {arguments, inputSizes, resultSizes}) {
    llvm::append_range(operands, segment);
    segments.push_back(static_cast<int32_t>(segment.size()));
  }
  Attribute entry = SymbolRefAttr::get(symbol, FlatSymbolRefAttr::get(symbol));
  return createOp(b, "flow.dispatch", operands, types,
                  {{"entry_points", b.getArrayAttr(entry)},
                   {"operandSegmentSizes", b.getDenseI32ArrayAttr(segments)},
                   {"tied_operands", b.getIndexArrayAttr(updated)}})
      ->getResults();
}

} // namespace kiln::iree
