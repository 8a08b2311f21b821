// Vulkan binds neither an empty buffer nor one beyond the device's maxStorageBufferRange.
#include "kiln/Analysis/Views.h"
#include "kiln/IREE/Kernels.h"
#include "kiln/Passes.h"

namespace kiln {
#define GEN_PASS_DEF_FITVULKANBINDINGS
#include "kiln/Passes.h.inc"

constexpr StringLiteral kSegments = "operandSegmentSizes";

static SmallVector<ValueRange> operandGroups(Operation *dispatch) {
  SmallVector<ValueRange> groups;
  ValueRange rest = dispatch->getOperands();
  for (int32_t count : dispatch->getAttrOfType<DenseI32ArrayAttr>(kSegments).asArrayRef()) {
    groups.push_back(rest.take_front(count));
    rest = rest.drop_front(count);
  }
  return groups;
}

static bool isWellFormed(Operation *dispatch) {
  auto counts = dispatch->getAttrOfType<DenseI32ArrayAttr>(kSegments);
  if (!counts || counts.size() != 4 || llvm::min_element(counts.asArrayRef())[0] < 0 ||
      llvm::sum_of(counts.asArrayRef(), int64_t{0}) != dispatch->getNumOperands() ||
      !llvm::all_of(dispatch->getResultTypes(), llvm::IsaPred<RankedTensorType>))
    return false;
  auto areSizesOf = [](ValueRange sizes, ValueRange values) {
    size_t dynamic = 0;
    for (Type type : values.getTypes())
      if (auto tensor = dyn_cast<RankedTensorType>(type))
        dynamic += tensor.getNumDynamicDims();
    return dynamic == sizes.size() && llvm::all_of(sizes.getTypes(), llvm::IsaPred<IndexType>);
  };
  SmallVector<ValueRange> groups = operandGroups(dispatch);
  return areSizesOf(groups[2], groups[1]) && areSizesOf(groups[3], dispatch->getResults());
}

static ValueRange createWithGroups(ImplicitLocOpBuilder &b, StringRef name, TypeRange types,
                                   ArrayRef<ValueRange> groups, NamedAttrList attributes = {}) {
  SmallVector<Value> operands;
  SmallVector<int32_t> counts;
  for (ValueRange group : groups) {
    llvm::append_range(operands, group);
    counts.push_back(static_cast<int32_t>(group.size()));
  }
  attributes.set(kSegments, b.getDenseI32ArrayAttr(counts));
  return iree::createOp(b, name, operands, types, attributes)->getResults();
}

namespace {

/// A tensor that a dispatch reads or writes.
struct Binding {
  /// Takes the tensor's dynamic sizes from the front of `rest`.
  Binding(Value tensor, ValueRange &rest)
      : tensor(tensor), type(cast<RankedTensorType>(tensor.getType())),
        sizes(rest.take_front(type.getNumDynamicDims())) {
    rest = rest.drop_front(sizes.size());
  }

  Size count(ImplicitLocOpBuilder &b) const {
    Size total = 1;
    for (int64_t size : type.getShape())
      total = total * (ShapedType::isStatic(size) ? size : 1);
    for (Value size : sizes)
      total = total * Size(b, size);
    return total;
  }

  Value tensor;
  RankedTensorType type;
  SmallVector<Value> sizes;
};

/// Kernels get each tensor that may be empty as a vector with room for at least one element. They
/// pass that on to each other, and only other ops see a slice of the true size.
class Padding {
public:
  void rewrite(Operation *dispatch) {
    ImplicitLocOpBuilder b(dispatch->getLoc(), dispatch);
    SmallVector<ValueRange> groups = operandGroups(dispatch);
    SmallVector<Binding, 1> results;
    SmallVector<Type> types;
    SmallVector<Value> arguments(groups[1]), sizes, resultSizes;
    bool padsResults = false;
    for (Value result : dispatch->getResults())
      padsResults |= !hasElements(results.emplace_back(result, groups[3]));
    bool isChanged = padsResults;
    for (Value &argument : arguments) {
      if (!isa<RankedTensorType>(argument.getType()))
        continue;
      Binding input(argument, groups[2]);
      bool isUpdated = iree::updatedTensor(dispatch) && &argument == &arguments.back();
      if (isUpdated ? padsResults : !hasElements(input)) {
        argument = padded(b, input);
        sizes.push_back(roomFor(b, input));
        isChanged = true;
      } else {
        llvm::append_range(sizes, input.sizes);
      }
    }
    if (!isChanged) {
      for (const Binding &result : results)
        known[result.tensor] = true;
      return;
    }

    for (const Binding &result : results) {
      types.push_back(padsResults ? vectorOf(result) : result.type);
      llvm::append_range(resultSizes, padsResults ? SmallVector{roomFor(b, result)} : result.sizes);
    }
    ValueRange values =
        createWithGroups(b, "flow.dispatch", types, {groups[0], arguments, sizes, resultSizes},
                         dispatch->getAttrDictionary());
    for (auto [number, result] : llvm::enumerate(results)) {
      Value value = values[number];
      if (padsResults) {
        Value count = result.count(b).materialize(b), zero = Size(0).materialize(b);
        value = createWithGroups(b, "flow.tensor.slice", types[number],
                                 {value, resultSizes[number], zero, count, count})[0];
        value = createWithGroups(b, "flow.tensor.reshape", result.type,
                                 {value, count, result.sizes})[0];
        paddedForms[value] = values[number];
      }
      known[value] = !padsResults;
      result.tensor.replaceAllUsesWith(value);
    }
    dispatch->erase();
  }

private:
  static RankedTensorType vectorOf(const Binding &binding) {
    return binding.type.clone({ShapedType::kDynamic});
  }

  static Value roomFor(ImplicitLocOpBuilder &b, const Binding &binding) {
    return max(binding.count(b), 1).materialize(b);
  }

  Value padded(ImplicitLocOpBuilder &b, const Binding &input) {
    if (Value whole = paddedForms.lookup(beforeReshapes(input.tensor)))
      return whole;
    Type type = vectorOf(input);
    Value count = input.count(b).materialize(b), room = roomFor(b, input);
    Value whole = tensor::EmptyOp::create(b, type, room), zero = Size(0).materialize(b);
    if (llvm::is_contained(input.type.getShape(), 0))
      return whole;
    Value flat =
        createWithGroups(b, "flow.tensor.reshape", type, {input.tensor, input.sizes, count})[0];
    return createWithGroups(b, "flow.tensor.update", type, {whole, room, zero, flat, count})[0];
  }

  bool hasElements(const Binding &binding) {
    return isPositive(binding.tensor) ||
           (!llvm::is_contained(binding.type.getShape(), 0) && arePositive(binding.sizes));
  }

  bool arePositive(ValueRange values) {
    return llvm::all_of(values, [&](Value value) { return isPositive(value); });
  }

  /// Whether a size, or each size of a tensor, is known to be above zero.
  bool isPositive(Value value) {
    if (auto found = known.find(value); found != known.end())
      return found->second;
    bool result = derivePositive(value);
    // A dispatch that is not rewritten yet is about to be erased.
    if (!value.getDefiningOp() || !iree::isDispatch(value.getDefiningOp()))
      known[value] = result;
    return result;
  }

  bool derivePositive(Value value) {
    if (auto number = getConstantIntValue(value))
      return *number > 0;
    auto type = dyn_cast<RankedTensorType>(value.getType());
    if (type && (type.hasStaticShape() || llvm::is_contained(type.getShape(), 0)))
      return !llvm::is_contained(type.getShape(), 0);
    auto argument = dyn_cast<BlockArgument>(value);
    unsigned number = argument ? argument.getArgNumber() : cast<OpResult>(value).getResultNumber();
    // A call with a size of 0 gets a program of its own, and a loop's tensors keep their shapes.
    return TypeSwitch<Operation *, bool>(argument ? argument.getOwner()->getParentOp()
                                                  : value.getDefiningOp())
        .Case([&](func::FuncOp) { return static_cast<bool>(type); })
        .Case([&](scf::ForOp op) {
          return type && isPositive(op.getInitArgs()[argument ? number - 1 : number]);
        })
        .Case([&](scf::WhileOp op) {
          return type && number < op.getNumOperands() && op.getOperand(number).getType() == type &&
                 isPositive(op.getOperand(number));
        })
        .Case<tensor::DimOp, tensor::ExpandShapeOp, tensor::CollapseShapeOp, tensor::CastOp,
              arith::IndexCastOp>([&](auto op) { return isPositive(op->getOperand(0)); })
        .Case<arith::AddIOp, arith::MulIOp, arith::MinSIOp>(
            [&](auto op) { return arePositive(op->getOperands()); })
        .Case([&](arith::MaxSIOp op) { return isPositive(op.getLhs()) || isPositive(op.getRhs()); })
        .Default(false);
  }

  DenseMap<Value, bool> known;
  DenseMap<Value, Value> paddedForms;
};

} // namespace

/// A saved model meets other devices than its target's, so the runtime sets the limit.
static Value loadBufferLimit(func::FuncOp forward) {
  ImplicitLocOpBuilder b(forward.getLoc(), forward);
  NamedAttribute global("global", FlatSymbolRefAttr::get(b.getContext(), iree::kBufferLimit));
  iree::createOp(b, "util.global", {}, {},
                 {{"sym_name", b.getStringAttr(iree::kBufferLimit)},
                  {"sym_visibility", b.getStringAttr("private")},
                  {"type", TypeAttr::get(b.getI64Type())},
                  {"is_mutable", b.getUnitAttr()},
                  {"initial_value", b.getI64IntegerAttr(int64_t{1} << 32)}});
  auto setter =
      func::FuncOp::create(b, iree::kSetBufferLimit, b.getFunctionType(b.getI64Type(), {}));
  b.setInsertionPointToStart(setter.addEntryBlock());
  iree::createOp(b, "util.global.store", setter.getArgument(0), {}, global);
  func::ReturnOp::create(b);
  b.setInsertionPointToStart(&forward.front());
  return iree::createOp(b, "util.global.load", {}, b.getI64Type(), global)->getResult(0);
}

static void checkBufferSizes(func::FuncOp forward, ArrayRef<Operation *> dispatches) {
  Value limit = loadBufferLimit(forward);
  ImplicitLocOpBuilder b(forward.getLoc(), limit.getDefiningOp()->getNextNode());
  auto check = [&](const Size &bytes) {
    Value number = arith::IndexCastOp::create(b, b.getI64Type(), bytes.materialize(b));
    cf::AssertOp::create(b, arith::CmpIOp::create(b, arith::CmpIPredicate::sle, number, limit),
                         "a tensor is too large for this Vulkan device's maxStorageBufferRange");
  };

  int64_t largest = 0;
  for (Operation *op : dispatches)
    for (Type type : llvm::concat<Type>(TypeRange(op->getOperands()), TypeRange(op->getResults())))
      if (auto tensor = dyn_cast<RankedTensorType>(type); tensor && tensor.hasStaticShape())
        largest = std::max(largest, tensor.getNumElements() * iree::bytesOfElement(tensor));
  check(largest);

  for (Operation *dispatch : dispatches) {
    b.setInsertionPoint(dispatch);
    SmallVector<ValueRange> groups = operandGroups(dispatch);
    SmallVector<Binding> bindings;
    for (Value result : dispatch->getResults())
      bindings.emplace_back(result, groups[3]);
    for (Value argument : groups[1])
      if (isa<RankedTensorType>(argument.getType()))
        bindings.emplace_back(argument, groups[2]);
    for (const Binding &binding : bindings) {
      Operation *producer = binding.tensor.getDefiningOp();
      bool isChecked = producer && producer != dispatch && iree::isDispatch(producer);
      if (!binding.sizes.empty() && !isChecked)
        check(binding.count(b) * iree::bytesOfElement(binding.type));
    }
  }
}

namespace {

struct FitVulkanBindings : impl::FitVulkanBindingsBase<FitVulkanBindings> {
  void runOnOperation() override {
    auto forward = getOperation().lookupSymbol<func::FuncOp>("forward");
    if (!Target::of(getOperation()).isVulkan() || !forward || forward.isExternal() ||
        getOperation().lookupSymbol(iree::kBufferLimit))
      return;
    SmallVector<Operation *> dispatches;
    forward.walk([&](Operation *op) {
      if (iree::isDispatch(op) && isWellFormed(op))
        dispatches.push_back(op);
    });
    checkBufferSizes(forward, dispatches);
    Padding padding;
    for (Operation *dispatch : dispatches)
      padding.rewrite(dispatch);
  }
};

} // namespace
} // namespace kiln
