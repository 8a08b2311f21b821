#include "kiln/Analysis/Views.h"
#include "kiln/IREE/Kernels.h"
#include "kiln/Passes.h"

#include "llvm/Support/JSON.h"

namespace kiln {
#define GEN_PASS_DEF_RUNTIMEINTERFACE
#include "kiln/Passes.h.inc"

/// A cf.assert on a tensor's value stops the device until the host has read it. So the checks
/// become a result instead: 0, or the number of the first that failed. Returns their messages.
static SmallVector<StringRef> gatherStatus(func::FuncOp function) {
  SmallVector<StringRef> messages;
  SetVector<Value> flags;
  for (auto check : llvm::make_early_inc_range(function.front().getOps<cf::AssertOp>())) {
    if (Value flag = checkedFlag(check)) {
      if (flags.insert(flag))
        messages.push_back(check.getMsg());
      check.erase();
    }
  }

  Operation *results = function.front().getTerminator();
  Operation &standIn = *llvm::find_if(function.front(), [&](Operation &op) {
    return &op == results || op.hasAttr(kStatusAttribute);
  });
  ImplicitLocOpBuilder b(function.getLoc(), &standIn);
  iree::Kernels kernels(function->getParentOfType<ModuleOp>());
  Value status;
  // From the last flag, with as many in each kernel as it can bind.
  for (size_t end = flags.size(); end > 0;) {
    size_t first = end - std::min(end, kernels.target.maxTensors() - 2);
    auto type = RankedTensorType::get({}, b.getI32Type());
    SmallVector<iree::Buffer> inputs;
    for (Value flag : flags.getArrayRef().slice(first, end - first))
      inputs.push_back({flag, type, {}});
    if (status)
      inputs.push_back({status, type, {}});
    auto emit = [&](iree::KernelBody &body) {
      auto number = [&](size_t value) -> Value {
        return arith::ConstantIntOp::create(body, static_cast<int64_t>(value), 32);
      };
      auto read = [&](Value word) { return body.load(body.memory(word), 0, body.getI32Type()); };
      Value failed = status ? read(status) : number(0);
      for (size_t index : llvm::reverse(llvm::seq(first, end))) {
        Value passed =
            arith::CmpIOp::create(body, arith::CmpIPredicate::eq, read(flags[index]), number(0));
        failed = arith::SelectOp::create(body, passed, failed, number(index + 1));
      }
      body.store(failed, body.memory({}), 0);
    };
    status = kernels.dispatch(b, "status", {1}, inputs, iree::Buffer{{}, type, {}}, emit)[0];
    end = first;
  }
  if (status)
    results->insertOperands(results->getNumOperands(), status);
  if (&standIn != results) {
    standIn.replaceAllUsesWith(ValueRange(status ? status : standIn.getOperand(0)));
    standIn.erase();
  }
  return messages;
}

/// Moves the checks of sizes to the start, where they do not split the device's work.
static void checkSizesFirst(Block &body) {
  DenseSet<Operation *> early;
  Operation *last = nullptr;
  for (Operation &op : llvm::make_early_inc_range(body)) {
    bool isOnSizes = isa<cf::AssertOp, tensor::DimOp>(op) ||
                     op.getName().getStringRef() == "util.global.load" ||
                     isa_and_nonnull<arith::ArithDialect>(op.getDialect());
    if (!isOnSizes || !llvm::all_of(op.getOperands(), [&](Value operand) {
          return !operand.getDefiningOp() || early.contains(operand.getDefiningOp());
        }))
      continue;
    op.moveBefore(&body, last ? std::next(last->getIterator()) : body.begin());
    early.insert(last = &op);
  }
}

/// About how long one core takes for a dispatch, or infinity if a size is dynamic.
static double nanosecondsOf(Operation *dispatch) {
  constexpr double kOperationsEach = 64, kBytesEach = 32;
  auto bytesOf = [](TypeRange types) {
    double bytes = 0;
    for (Type each : types)
      if (auto type = dyn_cast<RankedTensorType>(each))
        bytes += type.hasStaticShape()
                     ? static_cast<double>(type.getNumElements() * iree::bytesOfElement(type))
                     : INFINITY;
    return bytes;
  };
  auto noted = dispatch->getAttrOfType<IntegerAttr>("kiln.operations");
  double operations = noted ? static_cast<double>(noted.getInt()) : 0;
  double written = bytesOf(dispatch->getResultTypes()), read = bytesOf(dispatch->getOperandTypes());
  // A lookup reads little of its table.
  if (noted && std::isfinite(read))
    read = std::min(read, 2 * (operations + written));
  return operations / kOperationsEach + (read + written) / kBytesEach;
}

/// Whether other threads would save less time than it takes to wake them, and to wait for them.
/// A loop waits at each step.
static bool isSerial(func::FuncOp function) {
  constexpr double kWakingNanoseconds = 50e3, kStepNanoseconds = 200e3;
  double shared = 0, worthwhile = kWakingNanoseconds;
  function.walk([&](Operation *op) {
    if (isa<scf::WhileOp>(op))
      worthwhile = kStepNanoseconds;
    if (iree::isDispatch(op) && !matchPattern(op->getOperand(0), m_One()))
      shared += nanosecondsOf(op);
  });
  return shared < worthwhile;
}

/// On a CPU, IREE pools 64 MB for intermediate tensors, and takes new pages for more at each call.
/// On a GPU it pools none. It can use the caller's memory instead, if the sizes of the arguments
/// tell how much it needs.
static bool takesWorkspace(func::FuncOp function) {
  constexpr int64_t kPooledBytes = 32 << 20;
  int64_t bytes = 0;
  for (Operation &op : function.front()) {
    if (isa<tensor::ExtractOp, RegionBranchOpInterface>(op))
      return false;
    if (!iree::isDispatch(&op) || iree::updatedTensor(&op) ||
        llvm::all_of(op.getUsers(), llvm::IsaPred<func::ReturnOp>))
      continue;
    for (Type result : op.getResultTypes()) {
      auto type = cast<RankedTensorType>(result);
      bytes += type.hasStaticShape() ? type.getNumElements() * type.getElementTypeBitWidth() / 8
                                     : kPooledBytes;
    }
  }
  return bytes >= (Target::of(function).isCpu() ? kPooledBytes : 1);
}

static llvm::json::Array numbersOfKept(const BitVector &dropped) {
  llvm::json::Array numbers;
  for (unsigned index : llvm::seq(dropped.size()))
    if (!dropped[index])
      numbers.push_back(index);
  return numbers;
}

static bool isEmpty(Type type) {
  return llvm::is_contained(cast<RankedTensorType>(type).getShape(), 0);
}

static Value readWeight(ImplicitLocOpBuilder &b, size_t number, Type type) {
  return iree::readParameter(b, "weight" + std::to_string(number), cast<RankedTensorType>(type));
}

namespace {

/// Weights of one element type that share a parameter, each with the element where it starts.
struct Bundle {
  SmallVector<std::pair<BlockArgument, int64_t>> members;
  int64_t length = 0;
};

} // namespace

/// IREE's compile time is quadratic in the number of parameters, so very many are bundled.
static SmallVector<Bundle> bundlesOf(Block &body) {
  // The alignment is the most that Vulkan can ask of a binding.
  constexpr int64_t kMostAlone = 768, kMostMembers = 64, kMostBytes = 64 << 20, kAlignment = 256;
  auto weights = llvm::filter_to_vector(
      body.getArguments(), [](BlockArgument x) { return isWeight(x) && !x.use_empty(); });
  if (weights.size() <= kMostAlone)
    return {};
  // Programs can share a weight only if it stands alone, so the first large ones do.
  constexpr int64_t kLargeElements = 1 << 16;
  int64_t room = kMostAlone;
  SmallVector<Bundle> bundles;
  DenseMap<Type, size_t> open;
  for (BlockArgument weight : weights) {
    auto type = cast<RankedTensorType>(weight.getType());
    Type element = type.getElementType();
    int64_t bytes = element.isIntOrFloat() ? element.getIntOrFloatBitWidth() / 8 : 0;
    if (!llvm::isPowerOf2_64(bytes) || !type.hasStaticShape() || isEmpty(type) ||
        type.getNumElements() * bytes > kMostBytes / 2 || weight.isUsedOutsideOfBlock(&body) ||
        (type.getNumElements() >= kLargeElements && room-- > 0))
      continue;
    auto [place, isNew] = open.try_emplace(element);
    if (isNew || bundles[place->second].members.size() == kMostMembers ||
        bundles[place->second].length * bytes > kMostBytes) {
      place->second = bundles.size();
      bundles.emplace_back();
    }
    Bundle &bundle = bundles[place->second];
    bundle.members.emplace_back(weight, bundle.length);
    bundle.length +=
        static_cast<int64_t>(llvm::alignTo(type.getNumElements() * bytes, kAlignment)) / bytes;
  }
  return bundles;
}

/// Removes the arguments that are unused or weights, and notes in `manifest` what became of each.
static void convertArguments(func::FuncOp function, llvm::json::Object &manifest) {
  Block &body = function.front();
  auto b = ImplicitLocOpBuilder::atBlockBegin(function.getLoc(), &body);
  llvm::json::Array elements, parameters;
  auto noteElement = [&](Value input) {
    elements.push_back(llvm::formatv("{0}", getElementTypeOrSelf(input)).str());
  };
  llvm::for_each(body.getArguments(), noteElement);

  llvm::json::Array bundles;
  for (const Bundle &bundle : bundlesOf(body)) {
    Type element = getElementTypeOrSelf(bundle.members.front().first);
    Value whole = readWeight(b, elements.size(), RankedTensorType::get(bundle.length, element));
    llvm::json::Array members;
    for (auto [weight, start] : bundle.members) {
      weight.replaceAllUsesWith(
          iree::partOf(b, whole, start, cast<RankedTensorType>(weight.getType())));
      members.push_back(llvm::json::Array{weight.getArgNumber(), start});
    }
    bundles.push_back(llvm::json::Array{elements.size(), bundle.length, std::move(members)});
    parameters.push_back(elements.size());
    noteElement(whole);
  }
  if (!bundles.empty())
    manifest["bundles"] = std::move(bundles);

  BitVector dropped;
  for (BlockArgument argument : body.getArguments()) {
    if (isWeight(argument) && !argument.use_empty()) {
      parameters.push_back(argument.getArgNumber());
      argument.replaceAllUsesWith(readWeight(b, argument.getArgNumber(), argument.getType()));
    }
    auto overwrites = [&](Operation *user) { return iree::updatedTensor(user) == argument; };
    if (updatingResult(argument) && llvm::any_of(argument.getUsers(), overwrites))
      iree::takeOver(b, argument);
    dropped.push_back(argument.use_empty());
  }
  body.eraseArguments(dropped);
  manifest["inputs"] = numbersOfKept(dropped);
  manifest["parameters"] = std::move(parameters);
  manifest["input_elements"] = std::move(elements);
}

static void applyConvention(func::FuncOp function, ArrayRef<unsigned> unsized,
                            ArrayRef<unsigned> only, bool allowsWorkspace) {
  Block &body = function.front();
  Operation *results = body.getTerminator();
  Builder b(function);

  llvm::json::Array types;
  BitVector droppedResults;
  SmallVector<bool> hasBuffer;
  llvm::json::Array overwriting;
  for (auto [index, type] : llvm::enumerate(results->getOperandTypes())) {
    auto tensor = cast<RankedTensorType>(type);
    Value result = results->getOperand(index), target = iree::beforeUpdates(result);
    bool overwrites = target != result && updatingResult(target) == index && !isEmpty(type);
    if (overwrites)
      overwriting.push_back(index);
    types.push_back(llvm::json::Array{llvm::formatv("{0}", tensor.getElementType()).str(),
                                      llvm::json::Array(tensor.getShape())});
    bool isLeftOut = only.size() == 2 && (index < only[0] || index - only[0] >= only[1]);
    droppedResults.push_back(isLeftOut || (isEmpty(type) && !llvm::is_contained(unsized, index)));
    if (!droppedResults.back())
      hasBuffer.push_back(!llvm::is_contained(unsized, index) && !overwrites);
  }
  results->eraseOperands(droppedResults);
  llvm::json::Object manifest{{"outputs", numbersOfKept(droppedResults)},
                              {"output_types", std::move(types)},
                              {"checks", llvm::json::Array(gatherStatus(function))}};
  if (!overwriting.empty())
    manifest["overwriting"] = std::move(overwriting);
  hasBuffer.resize(results->getNumOperands(), true);
  iree::eraseDeadOps(function);
  manifest["is_serial"] = isSerial(function);
  checkSizesFirst(body);
  convertArguments(function, manifest);

  SmallVector<DictionaryAttr> attributes(body.getNumArguments(), b.getDictionaryAttr({}));
  auto addBuffer = [&](StringRef role, Attribute value) {
    body.addArgument(OpaqueType::get(b.getStringAttr(iree::kHal), "buffer"), function.getLoc());
    attributes.push_back(b.getDictionaryAttr({{role, value}}));
  };
  for (unsigned index : llvm::seq(results->getNumOperands()))
    if (hasBuffer[index])
      addBuffer("iree.abi.output", b.getIndexAttr(index));
  if (allowsWorkspace && unsized.empty() && takesWorkspace(function))
    addBuffer("iree.abi.transients", b.getUnitAttr());
  function.setType(b.getFunctionType(body.getArgumentTypes(), results->getOperandTypes()));
  function.setAllArgAttrs(attributes);
  function.removeResAttrsAttr();
  Attribute text = b.getStringAttr(llvm::formatv("{0}", llvm::json::Value(std::move(manifest))));
  function->setAttr("iree.reflection", b.getDictionaryAttr({{"kiln.manifest", text}}));
}

/// Removes the other functions, and the kernels that only they called.
static void keepOnly(ModuleOp module, func::FuncOp function) {
  DenseSet<StringAttr> used{function.getNameAttr()};
  function.walk([&](Operation *op) {
    op->getAttrDictionary().walk(
        [&](SymbolRefAttr symbol) { used.insert(symbol.getRootReference()); });
  });
  if (Builder b(module); used.contains(b.getStringAttr(iree::kBufferLimit)))
    used.insert(b.getStringAttr(iree::kSetBufferLimit));
  for (Operation &op : llvm::make_early_inc_range(module))
    if (!used.contains(op.getAttrOfType<StringAttr>(SymbolTable::getSymbolAttrName())))
      op.erase();
}

namespace {

struct RuntimeInterface : impl::RuntimeInterfaceBase<RuntimeInterface> {
  using Base::Base;

  void runOnOperation() override {
    auto function = getOperation().lookupSymbol<func::FuncOp>(entry);
    auto isTensor = llvm::IsaPred<RankedTensorType>;
    if (!function || !function.getBody().hasOneBlock() ||
        !llvm::all_of(function.getResultTypes(), isTensor) ||
        !llvm::all_of(function.getArgumentTypes(), isTensor)) {
      getOperation().emitError("expected a function @")
          << entry << " of one block that takes and returns ranked tensors";
      return signalPassFailure();
    }
    applyConvention(function, unsized, only, workspace);
    keepOnly(getOperation(), function);
    getOperation()->removeAttr(Target::kAttribute);
  }
};

} // namespace
} // namespace kiln
