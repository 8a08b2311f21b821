// Finds the loops of a linalg op, and extends it over the ops that consume its result.
#include "kiln/Codegen/Fusion/Contraction.h"

namespace kiln {

SmallVector<iree::Buffer> ContractionGroup::buffers() const {
  SmallVector<iree::Buffer> all;
  auto add = [&](const Stage &stage) {
    for (int64_t input : stage.sources)
      if (input >= 0)
        all.push_back(inputs[input].buffer);
  };
  if (reduction)
    add(*reduction);
  llvm::for_each(epilogue, add);
  return all;
}

Loops ContractionGroup::parallelLoops() const {
  Loops loops;
  for (const Loops &dim : resultDims)
    llvm::append_range(loops, dim);
  return loops;
}

Size ContractionGroup::iterations(const Loops &loops) const {
  return product(llvm::map_to_vector(loops, [&](int64_t loop) { return extents[loop]; }));
}

Shape ContractionGroup::moved(iree::KernelBody &b, Shape at, const Loops &loops,
                              const Size &flat) const {
  at.resize(extents.size(), 0);
  Shape counts = llvm::map_to_vector<4>(loops, [&](int64_t loop) { return extents[loop]; });
  for (auto [loop, index] : llvm::zip(loops, b.unflatten(flat, b.import(counts))))
    at[loop] = index;
  return at;
}

/// The `w` of a body that is total + x * w.
static Value factorOf(Block &body, Value x) {
  auto sum = dyn_cast_if_present<arith::AddFOp>(combinerOf(body));
  auto term = sum ? sum.getRhs().getDefiningOp<arith::MulFOp>() : nullptr;
  if (!term || !x.hasOneUse() || !llvm::is_contained(term->getOperands(), x))
    return {};
  return term.getLhs() == x ? term.getRhs() : term.getLhs();
}

bool ContractionGroup::readsOnlyAsLhs(Value tensor) const {
  return reduction && inputs[lhs()].buffer.value == tensor &&
         llvm::count_if(inputs,
                        [&](const View &x) { return beforeViews(x.buffer.value) == tensor; }) == 1;
}

static Operation *onlyUser(Value value) {
  if (value.use_empty() || !llvm::all_equal(value.getUsers()))
    return nullptr;
  return value.user_begin()->getBlock() == value.getParentBlock() ? *value.user_begin() : nullptr;
}

/// The program's order of dimensions, with the one that holds the vector loop moved last.
static SmallVector<int64_t> storageOrder(const ContractionGroup &group) {
  auto order = llvm::to_vector(llvm::seq(std::ssize(group.resultDims)));
  auto *vectorDim = llvm::find_if(order, [&](int64_t dim) {
    return llvm::is_contained(group.resultDims[dim], group.vectorLoop);
  });
  if (group.border || !llvm::all_of(llvm::make_range(vectorDim + 1, order.end()),
                                    [&](int64_t dim) { return group.resultDims[dim].empty(); }))
    std::rotate(vectorDim, vectorDim + 1, order.end());
  return order;
}

static void chooseLayout(ContractionGroup &group) {
  group.order = storageOrder(group);
  group.resultDims = applyPermutation(group.resultDims, group.order);
  auto type = cast<RankedTensorType>(group.ops.back()->getResult(0).getType());
  View &view = group.output;
  view.buffer.type = type.clone(applyPermutation(type.getShape(), group.order));
  tensor::PadOp pad = group.border;
  for (auto [dim, loops] : llvm::zip(group.order, group.resultDims)) {
    group.borderBefore.push_back(pad ? pad.getStaticLow()[dim] : 0);
    view.buffer.shape.push_back(group.iterations(loops) + group.borderBefore.back() +
                                (pad ? pad.getStaticHigh()[dim] : 0));
  }
  group.storeInto(view.buffer, group.borderBefore);
}

void ContractionGroup::storeInto(iree::Buffer buffer, const Shape &offsets) {
  Shape strides = contiguousStrides(buffer.shape);
  output = {std::move(buffer), positionOf(0, strides, offsets), Shape(extents.size(), 0)};
  for (auto [loops, stride] : llvm::zip(resultDims, strides))
    for (Size step = stride; int64_t loop : llvm::reverse(loops))
      output.strides[loop] = std::exchange(step, step * extents[loop]);
}

static bool readsWholeVectors(const View &view, int64_t loop) {
  return view.strides[loop].is(0) || view.strides[loop].is(1);
}

/// Whether `op` is a copy that all its readers take as well by strides. To store it, as for
/// attention's heads, a matmul might be cut into several.
static bool isReadByStrides(Operation *op) {
  return isCopy(op) && llvm::all_of(readersOf(op->getResult(0)), [](Operation *reader) {
           auto formula = dyn_cast<linalg::GenericOp>(reader);
           return isa<AttentionOp, PutOp>(reader) ||
                  (isElementwise(formula) && !formula.getBody()->getOps<scf::IfOp>().empty());
         });
}

namespace {

class Matcher {
public:
  Matcher(Views &views, Target target) : views(views), target(target) {}

  std::optional<ContractionGroup> match(linalg::GenericOp op) {
    if (!start(op) || !chooseVectorLoop(op))
      return std::nullopt;
    group.ops = {op};
    ContractionGroup matched = group;
    // Reshapes count only if an elementwise op or padding follows them.
    while (Operation *user = group.border ? nullptr : onlyUser(result)) {
      if (!absorb(user))
        break;
      result = user->getResult(0);
      group.ops.push_back(user);
      if (!isReshape(user) && !isReadByStrides(user))
        matched = group;
    }
    chooseLayout(matched);
    return matched;
  }

private:
  /// `loopsOf[i]` are the loops of the group that make up loop i of `op`.
  std::optional<Stage> addStage(linalg::GenericOp op, ArrayRef<Loops> loopsOf, Value previous) {
    Stage stage{op.getBody(), {}};
    for (OpOperand *input : op.getDpsInputOperands()) {
      if (input->get() == previous || !op.payloadUsesValueFromOperand(input)) {
        stage.sources.push_back(input->get() == previous ? Stage::kPrevious : Stage::kUnused);
        continue;
      }
      std::optional<View> view = views.through(input->get(), op.getMatchingIndexingMap(input));
      if (!view)
        return std::nullopt;
      Shape strides = std::exchange(view->strides, Shape(group.extents.size(), 0));
      for (auto [stride, loops] : llvm::zip(strides, loopsOf))
        for (Size step = stride; int64_t loop : llvm::reverse(loops))
          view->strides[loop] = std::exchange(step, step * group.extents[loop]);
      stage.sources.push_back(std::ssize(group.inputs));
      group.inputs.push_back(*view);
    }
    return stage;
  }

  void setResultDims(linalg::GenericOp op, ArrayRef<Loops> loopsOf) {
    AffineMap map = op.getIndexingMapsArray().back();
    group.resultDims.clear();
    for (unsigned dim : llvm::seq(map.getNumResults()))
      group.resultDims.push_back(loopsOf[map.getDimPosition(dim)]);
  }

  bool start(linalg::GenericOp op) {
    bool reduces = op.getNumReductionLoops() > 0;
    if (isCopy(op) || !isVectorizable(op) || !(reduces || isElementwise(op)) ||
        !op.getIndexingMapsArray().back().isProjectedPermutation())
      return false;
    group.initial = reduces ? constantStart(op) : nullptr;
    std::optional<Shape> extents = views.loopExtents(op);
    if (!extents ||
        (reduces &&
         !(group.initial && (group.initial.getType().isF32() ||
                             sumsByteProducts(*op.getBody(), /*mayBeUnsigned=*/target.isCpu())))))
      return false;

    group.extents = *extents;
    SmallVector<Loops> loopsOf;
    for (auto [loop, kind] : llvm::enumerate(op.getIteratorTypesArray())) {
      loopsOf.push_back(group.extents[loop].is(1) ? Loops() : Loops{static_cast<int64_t>(loop)});
      if (linalg::isReductionIterator(kind))
        llvm::append_range(group.reductionLoops, loopsOf.back());
    }
    std::optional<Stage> stage = addStage(op, loopsOf, {});
    if (!stage || llvm::is_contained(staticShape(group.extents), 0))
      return false;
    if (reduces)
      group.reduction = stage;
    else
      group.epilogue.push_back(*stage);
    result = op.getResult(0);
    setResultDims(op, loopsOf);
    return true;
  }

  /// The innermost parallel loop for which `accept` holds, or the outermost. In a convolution, that
  /// is the one over its filters.
  bool pickVectorLoop(function_ref<bool(int64_t)> accept, bool first = false) {
    Loops candidates = llvm::filter_to_vector(group.parallelLoops(), accept);
    if (!candidates.empty())
      group.vectorLoop = first ? candidates.front() : candidates.back();
    return !candidates.empty();
  }

  bool chooseVectorLoop(linalg::GenericOp op) {
    auto hasWindow = [](AffineMap map) {
      return !map.isProjectedPermutation(/*allowZeroInResults=*/true);
    };
    auto maps = op.getIndexingMapsArray();
    bool dequantises = op->hasAttr(kDequantisesAttribute) && group.inputs.size() >= 2 &&
                       group.reduction && group.reduction->sources[0] == 0;
    if (dequantises || (group.reduction && group.inputs.size() == 2 && op.getNumDpsInputs() == 2)) {
      // Weights that are the RHS are packed once, ahead of time.
      bool isRhsFirst =
          !dequantises &&
          (hasWindow(maps[1]) || (!hasWindow(maps[0]) && isWeight(group.inputs[0].buffer.value) &&
                                  !isWeight(group.inputs[1].buffer.value)));
      group.rhs = isRhsFirst ? 0 : 1;
      group.scales = llvm::to_vector(llvm::seq<int64_t>(2, std::ssize(group.inputs)));
      group.weight = factorOf(*op.getBody(), op.getBody()->getArgument(1 - *group.rhs));
      if (dequantises && op.getBody()->getArgument(0).getType().isInteger(16))
        group.products = ScaledProducts::of(*op.getBody());
      if (group.products && group.products->zero)
        group.products->zero = group.reduction->sources[*group.products->zero];
      group.rhsIsWeight = isWeight(group.inputs[*group.rhs].buffer.value);
      const View &rhs = group.inputs[*group.rhs], &other = group.inputs[1 - *group.rhs];
      auto isColumn = [&](int64_t loop) {
        return other.strides[loop].is(0) && !rhs.strides[loop].is(0);
      };
      auto isChannel = [&](int64_t loop) {
        return other.strides[loop].is(1) && !(dequantises && rhs.strides[loop].is(0));
      };
      bool isConvolution = llvm::any_of(maps, hasWindow);
      if (pickVectorLoop(isColumn, /*first=*/isConvolution) ||
          (isConvolution && pickVectorLoop(isChannel)))
        return true;
      if (isConvolution || dequantises)
        return false;
      // Such as the squared distances from a mean.
      group.rhs.reset();
      group.weight = {};
      group.rhsIsWeight = false;
    }
    // Anything else becomes scalar loops, unless it reduces columns, or that would lose the order
    // in which a kernel stored its input.
    const View *lead =
        llvm::find_if(group.inputs, [](const View &view) { return view.isReordered; });
    bool sumsColumns = group.reduction && target.isCpu() && !group.reductionLoops.empty() &&
                       group.initial.getType().isF32();
    bool needsWholeVectors = lead == group.inputs.end() && llvm::none_of(maps, hasWindow);
    if (group.inputs.empty() || (needsWholeVectors && !sumsColumns))
      return false;
    lead = lead == group.inputs.end() ? group.inputs.begin() : lead;
    return pickVectorLoop([&](int64_t loop) {
      bool isLong = !needsWholeVectors || group.extents[loop].staticValue() >= target.lanes();
      return isLong && lead->strides[loop].is(1) &&
             llvm::all_of(group.inputs,
                          [&](const View &view) { return readsWholeVectors(view, loop); });
    });
  }

  bool absorb(Operation *user) {
    bool fits = TypeSwitch<Operation *, bool>(user)
                    .Case([&](linalg::GenericOp op) { return absorbElementwise(op); })
                    .Case([&](tensor::CollapseShapeOp op) { return absorbCollapse(op); })
                    .Case([&](tensor::ExpandShapeOp op) { return absorbExpand(op); })
                    .Case([&](tensor::PadOp op) { return absorbPad(op); })
                    .Default([](Operation *op) { return isa<tensor::CastOp>(op); });
    // The lanes of a vector must stay neighbours within a dimension.
    return fits && llvm::any_of(group.resultDims, [&](const Loops &dim) {
             return !dim.empty() && dim.back() == group.vectorLoop;
           });
  }

  bool absorbElementwise(linalg::GenericOp op) {
    if (!isElementwise(op) || !isVectorizable(op) || op.getOutputs()[0] == result)
      return false;
    SmallVector<AffineMap> maps;
    for (OpOperand *input : op.getDpsInputOperands())
      if (input->get() == result)
        maps.push_back(op.getMatchingIndexingMap(input));
    if (!llvm::all_equal(maps) || !maps[0].isProjectedPermutation(/*allowZeroInResults=*/true))
      return false;

    SmallVector<Loops> loopsOf(op.getNumLoops());
    for (auto [expression, loops] : llvm::zip(maps[0].getResults(), group.resultDims))
      if (auto loop = dyn_cast<AffineDimExpr>(expression))
        loopsOf[loop.getPosition()] = loops;
    // A consumer that broadcasts our result would need it computed many times.
    for (auto [loops, extent] : llvm::zip(loopsOf, op.getStaticLoopRanges()))
      if (loops.empty() && extent != 1)
        return false;

    size_t known = group.inputs.size();
    std::optional<Stage> stage = addStage(op, loopsOf, result);
    if (!stage || group.inputs.size() >= target.maxTensors() ||
        !llvm::all_of(llvm::drop_begin(group.inputs, known),
                      [&](const View &view) { return readsWholeVectors(view, group.vectorLoop); }))
      return false;
    group.epilogue.push_back(*stage);
    setResultDims(op, loopsOf);
    return true;
  }

  bool absorbPad(tensor::PadOp op) {
    if (!isBorder(op))
      return false;
    for (auto [loops, low, high] :
         llvm::zip(group.resultDims, op.getStaticLow(), op.getStaticHigh()))
      if (low + high > 0 && llvm::is_contained(loops, group.vectorLoop))
        return false;
    group.border = op;
    return true;
  }

  bool absorbCollapse(tensor::CollapseShapeOp op) {
    SmallVector<Loops> dims;
    for (const ReassociationIndices &parts : op.getReassociationIndices()) {
      Loops &merged = dims.emplace_back();
      for (int64_t dim : parts)
        llvm::append_range(merged, group.resultDims[dim]);
    }
    group.resultDims = dims;
    return true;
  }

  /// Takes the `extent` innermost iterations of `loops` as a dimension of their own.
  std::optional<Loops> takeInnermost(Loops &loops, const Size &extent) {
    Loops taken;
    Factors wanted;
    wanted.multiply(extent);
    while (!wanted.isOne()) {
      if (loops.empty())
        return std::nullopt;
      int64_t loop = loops.pop_back_val();
      taken.insert(taken.begin(), loop);
      Factors own;
      own.multiply(group.extents[loop]);
      if (wanted.divide(own))
        continue;
      Size inner = wanted.product();
      bool wastesLanes = loop == group.vectorLoop &&
                         (!inner.isStatic() || inner.staticValue() % (2 * target.lanes()) != 0);
      if (wastesLanes || !own.divide(wanted))
        return std::nullopt;
      loops.push_back(std::ssize(group.extents));
      group.extents[loop] = inner;
      group.extents.push_back(own.product());
      for (View &view : group.inputs)
        view.strides.push_back(view.strides[loop] * inner);
      break;
    }
    return taken;
  }

  bool absorbExpand(tensor::ExpandShapeOp op) {
    Shape sizes = views.shape(op);
    SmallVector<Loops> dims(sizes.size());
    for (auto [parts, loops] : llvm::zip(op.getReassociationIndices(), group.resultDims)) {
      for (int64_t dim : llvm::reverse(parts)) {
        std::optional<Loops> taken = takeInnermost(loops, sizes[dim]);
        if (!taken)
          return false;
        dims[dim] = *taken;
      }
      if (!loops.empty())
        return false;
    }
    group.resultDims = dims;
    return true;
  }

  Views &views;
  Target target;
  ContractionGroup group;
  /// The last value computed.
  Value result;
};

} // namespace

std::optional<ContractionGroup> ContractionGroup::from(Views &views, linalg::GenericOp root) {
  return Matcher(views, Target::of(root)).match(root);
}

std::optional<ContractionGroup> ContractionGroup::of(Views &views, GroupOp op) {
  auto root = dyn_cast<linalg::GenericOp>(op.getBody()->front());
  std::optional<ContractionGroup> group = root ? from(views, root) : std::nullopt;
  if (!group || op.getNumResults() != 1)
    return std::nullopt;
  // Nothing else may be inside, but the transpose into the stored order.
  auto stored = op.getYielded()[0].getDefiningOp<linalg::TransposeOp>();
  bool isWhole = stored ? stored.getInput().getDefiningOp() == group->ops.back() &&
                              stored.getPermutation() == ArrayRef(group->order)
                        : op.getYielded()[0].getDefiningOp() == group->ops.back() &&
                              isIdentityPermutation(group->order);
  return isWhole && llvm::hasNItems(*op.getBody(), group->ops.size() + (stored ? 2 : 1))
             ? group
             : std::nullopt;
}

} // namespace kiln
