// Finds the loop nest of a linalg op, and extends it over the ops that consume its result.
#include "kiln/Tuning/Nest.h"

namespace kiln {

Loops Nest::parallelLoops() const {
  Loops loops;
  for (const Loops &dim : resultDims)
    llvm::append_range(loops, dim);
  return loops;
}

Size Nest::iterations(const Loops &loops) const {
  return product(llvm::map_to_vector(loops, [&](int64_t loop) { return extents[loop]; }));
}

static bool isStorable(Type element) {
  return element.isF32() || element.isF16() || element.isBF16() ||
         (isa<IntegerType>(element) && !element.isInteger(1));
}

bool isVectorizable(linalg::GenericOp op) {
  if (op.getNumResults() != 1 || !isStorable(getElementTypeOrSelf(op.getResult(0))))
    return false;
  auto isAvailable = [&](Value operand) {
    Type type = operand.getType();
    return (isStorable(type) || type.isInteger(1)) &&
           (operand.getParentBlock() == op.getBody() || matchPattern(operand, m_Constant()));
  };
  return llvm::all_of(op.getInputs().getTypes(), llvm::IsaPred<RankedTensorType>) &&
         llvm::all_of(*op.getBody(), [&](Operation &inner) {
           return (inner.hasTrait<OpTrait::Vectorizable>() || isa<linalg::YieldOp>(inner)) &&
                  llvm::all_of(inner.getOperands(), isAvailable);
         });
}

bool sumsByteProducts(Block &body) {
  auto widened = [&](unsigned index) {
    return m_Op<arith::ExtSIOp>(matchers::m_Val(body.getArgument(index)));
  };
  Operation *last = body.getTerminator()->getOperand(0).getDefiningOp();
  if (body.getNumArguments() != 3 || !last || !body.getArgument(2).getType().isInteger(32) ||
      !m_Op<arith::AddIOp>(matchers::m_Val(body.getArgument(2)),
                           m_Op<arith::MulIOp>(widened(0), widened(1)))
           .match(last))
    return false;
  return body.getArgument(0).getType().isInteger(8) || body.getArgument(1).getType().isInteger(8);
}

/// The `w` of a body that is total + x * w.
static Value factorOf(Block &body, Value x) {
  auto sum = dyn_cast_if_present<arith::AddFOp>(combinerOf(body));
  auto term = sum ? sum.getRhs().getDefiningOp<arith::MulFOp>() : nullptr;
  if (!term || !x.hasOneUse() || !llvm::is_contained(term->getOperands(), x))
    return {};
  return term.getLhs() == x ? term.getRhs() : term.getLhs();
}

Operation *onlyUser(Value value) {
  auto users = llvm::make_filter_range(value.getUsers(), std::not_fn(llvm::IsaPred<tensor::DimOp>));
  if (users.empty() || !llvm::all_equal(users) ||
      (*users.begin())->getBlock() != value.getParentBlock())
    return nullptr;
  return *users.begin();
}

bool hasOneReader(Value value) {
  Operation *user = onlyUser(value);
  if (isa_and_nonnull<tensor::CastOp, tensor::ExpandShapeOp, tensor::CollapseShapeOp>(user))
    return hasOneReader(user->getResult(0));
  return user;
}

static bool isElementwise(linalg::GenericOp op) {
  return op.getNumReductionLoops() == 0 && isVectorizable(op) &&
         op.getIndexingMapsArray().back().isPermutation() &&
         !op.payloadUsesValueFromOperand(op.getDpsInitOperand(0));
}

static bool readsWholeVectors(const View &view, int64_t loop) {
  return view.strides[loop].is(0) || view.strides[loop].is(1);
}

namespace {

class Matcher {
public:
  Matcher(ImplicitLocOpBuilder &b, Views &views, const CpuTarget &target)
      : b(b), views(views), target(target) {}

  std::optional<Nest> match(linalg::GenericOp op) {
    b.setInsertionPoint(op);
    if (!start(op) || !chooseVectorLoop(op))
      return std::nullopt;
    Nest matched = nest;
    // Reshapes count only if an elementwise op or padding follows them.
    while (Operation *user = onlyUser(nest.result)) {
      b.setInsertionPoint(user);
      if (!absorb(user))
        break;
      nest.result = user->getResult(0);
      if (isa<linalg::GenericOp, tensor::PadOp>(user))
        matched = nest;
      if (nest.border)
        break;
    }
    b.setInsertionPoint(matched.result.getDefiningOp());
    return matched;
  }

private:
  /// `loopsOf[i]` are the loops of the nest that make up loop i of `op`.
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
      Shape strides = std::exchange(view->strides, Shape(nest.extents.size(), 0));
      for (auto [stride, loops] : llvm::zip(strides, loopsOf))
        for (Size step = stride; int64_t loop : llvm::reverse(loops))
          view->strides[loop] = std::exchange(step, step * nest.extents[loop]);
      stage.sources.push_back(std::ssize(nest.inputs));
      nest.inputs.push_back(*view);
    }
    return stage;
  }

  void setResultDims(linalg::GenericOp op, ArrayRef<Loops> loopsOf) {
    AffineMap map = op.getIndexingMapsArray().back();
    nest.resultDims.clear();
    for (unsigned dim : llvm::seq(map.getNumResults()))
      nest.resultDims.push_back(loopsOf[map.getDimPosition(dim)]);
  }

  bool start(linalg::GenericOp op) {
    bool reduces = op.getNumReductionLoops() > 0;
    if (isCopy(op) || !(reduces ? isVectorizable(op) : isElementwise(op)) ||
        !op.getIndexingMapsArray().back().isProjectedPermutation())
      return false;
    auto fill = op.getOutputs()[0].getDefiningOp<linalg::FillOp>();
    if (reduces && (!fill || !(fill.value().getType().isF32() || sumsByteProducts(*op.getBody())) ||
                    !matchPattern(fill.value(), m_Constant(&nest.initial))))
      return false;

    SmallVector<Loops> loopsOf;
    for (auto [loop, kind] : llvm::enumerate(op.getIteratorTypesArray())) {
      Value operand;
      unsigned dim = 0;
      for (OpOperand &candidate : op->getOpOperands())
        if (auto found =
                op.getMatchingIndexingMap(&candidate).getResultPosition(b.getAffineDimExpr(loop)))
          std::tie(operand, dim) = std::pair(candidate.get(), *found);
      nest.extents.push_back(views.shape(operand)[dim]);
      loopsOf.push_back(nest.extents.back().is(1) ? Loops() : Loops{static_cast<int64_t>(loop)});
      if (linalg::isReductionIterator(kind))
        llvm::append_range(nest.reductionLoops, loopsOf.back());
    }
    std::optional<Stage> stage = addStage(op, loopsOf, {});
    if (!stage || llvm::is_contained(staticShape(nest.extents), 0))
      return false;
    if (reduces)
      nest.reduction = stage;
    else
      nest.epilogue.push_back(*stage);
    nest.result = op.getResult(0);
    setResultDims(op, loopsOf);
    return true;
  }

  /// The innermost parallel loop for which `accept` holds.
  bool pickVectorLoop(function_ref<bool(int64_t)> accept) {
    Loops candidates = llvm::filter_to_vector(nest.parallelLoops(), accept);
    if (!candidates.empty())
      nest.vectorLoop = candidates.back();
    return !candidates.empty();
  }

  bool chooseVectorLoop(linalg::GenericOp op) {
    auto hasWindow = [](AffineMap map) {
      return !map.isProjectedPermutation(/*allowZeroInResults=*/true);
    };
    auto maps = op.getIndexingMapsArray();
    bool decodes = op->hasAttr(kDecodesAttribute) && nest.inputs.size() >= 2 && nest.reduction &&
                   nest.reduction->sources[0] == 0;
    if (decodes || (nest.reduction && nest.inputs.size() == 2 && op.getNumDpsInputs() == 2)) {
      // Sharing the weights lets them be packed once, ahead of time.
      bool sharesFirst =
          !decodes &&
          (hasWindow(maps[1]) || (!hasWindow(maps[0]) && isWeight(nest.inputs[0].buffer.value) &&
                                  !isWeight(nest.inputs[1].buffer.value)));
      nest.shared = sharesFirst ? 0 : 1;
      nest.scales = llvm::to_vector(llvm::seq<int64_t>(2, std::ssize(nest.inputs)));
      nest.weight = factorOf(*op.getBody(), op.getBody()->getArgument(1 - *nest.shared));
      nest.sharesWeights = isWeight(nest.inputs[*nest.shared].buffer.value);
      const View &shared = nest.inputs[*nest.shared], &other = nest.inputs[1 - *nest.shared];
      auto isColumn = [&](int64_t loop) {
        return other.strides[loop].is(0) && !shared.strides[loop].is(0);
      };
      auto isChannel = [&](int64_t loop) {
        return other.strides[loop].is(1) && !(decodes && shared.strides[loop].is(0));
      };
      return pickVectorLoop(isColumn) ||
             (llvm::any_of(maps, hasWindow) && pickVectorLoop(isChannel));
    }
    // Anything else becomes scalar loops, unless that would lose the order in which a kernel stored
    // its input.
    const View *lead =
        llvm::find_if(nest.inputs, [](const View &view) { return view.isReordered; });
    if (lead == nest.inputs.end() && !(llvm::any_of(maps, hasWindow) && !nest.inputs.empty()))
      return false;
    lead = lead == nest.inputs.end() ? nest.inputs.begin() : lead;
    return pickVectorLoop([&](int64_t loop) {
      return lead->strides[loop].is(1) && llvm::all_of(nest.inputs, [&](const View &view) {
               return readsWholeVectors(view, loop);
             });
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
    return fits && llvm::any_of(nest.resultDims, [&](const Loops &dim) {
             return !dim.empty() && dim.back() == nest.vectorLoop;
           });
  }

  bool absorbElementwise(linalg::GenericOp op) {
    if (!isElementwise(op) || op.getOutputs()[0] == nest.result)
      return false;
    SmallVector<AffineMap> maps;
    for (OpOperand *input : op.getDpsInputOperands())
      if (input->get() == nest.result)
        maps.push_back(op.getMatchingIndexingMap(input));
    if (!llvm::all_equal(maps) || !maps[0].isProjectedPermutation(/*allowZeroInResults=*/true))
      return false;

    SmallVector<Loops> loopsOf(op.getNumLoops());
    for (auto [expression, loops] : llvm::zip(maps[0].getResults(), nest.resultDims))
      if (auto loop = dyn_cast<AffineDimExpr>(expression))
        loopsOf[loop.getPosition()] = loops;
    // A consumer that broadcasts our result would need it computed many times.
    for (auto [loops, extent] : llvm::zip(loopsOf, op.getStaticLoopRanges()))
      if (loops.empty() && extent != 1)
        return false;

    size_t known = nest.inputs.size();
    std::optional<Stage> stage = addStage(op, loopsOf, nest.result);
    if (!stage || nest.inputs.size() > kMostInputs ||
        !llvm::all_of(llvm::drop_begin(nest.inputs, known),
                      [&](const View &view) { return readsWholeVectors(view, nest.vectorLoop); }))
      return false;
    nest.epilogue.push_back(*stage);
    setResultDims(op, loopsOf);
    return true;
  }

  bool absorbPad(tensor::PadOp op) {
    Value element = op.getConstantPaddingValue();
    if (!element || !matchPattern(element, m_Constant()) || !op.getLow().empty() ||
        !op.getHigh().empty())
      return false;
    for (auto [loops, low, high] :
         llvm::zip(nest.resultDims, op.getStaticLow(), op.getStaticHigh()))
      if (std::min(low, high) < 0 || (low + high > 0 && llvm::is_contained(loops, nest.vectorLoop)))
        return false;
    nest.border = op;
    return true;
  }

  bool absorbCollapse(tensor::CollapseShapeOp op) {
    SmallVector<Loops> dims;
    for (const ReassociationIndices &group : op.getReassociationIndices()) {
      Loops &merged = dims.emplace_back();
      for (int64_t dim : group)
        llvm::append_range(merged, nest.resultDims[dim]);
    }
    nest.resultDims = dims;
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
      own.multiply(nest.extents[loop]);
      if (wanted.divide(own))
        continue;
      Size inner = wanted.product();
      bool wastesLanes = loop == nest.vectorLoop &&
                         (!inner.isStatic() || inner.staticValue() % (2 * target.lanes) != 0);
      if (wastesLanes || !own.divide(wanted))
        return std::nullopt;
      loops.push_back(std::ssize(nest.extents));
      nest.extents[loop] = inner;
      nest.extents.push_back(own.product());
      for (View &view : nest.inputs)
        view.strides.push_back(view.strides[loop] * inner);
      break;
    }
    return taken;
  }

  bool absorbExpand(tensor::ExpandShapeOp op) {
    Shape sizes = views.shape(op);
    SmallVector<Loops> dims(sizes.size());
    for (auto [group, loops] : llvm::zip(op.getReassociationIndices(), nest.resultDims)) {
      for (int64_t dim : llvm::reverse(group)) {
        std::optional<Loops> taken = takeInnermost(loops, sizes[dim]);
        if (!taken)
          return false;
        dims[dim] = *taken;
      }
      if (!loops.empty())
        return false;
    }
    nest.resultDims = dims;
    return true;
  }

  /// IREE limits the buffers of one kernel.
  static constexpr size_t kMostInputs = 12;

  ImplicitLocOpBuilder &b;
  Views &views;
  const CpuTarget &target;
  Nest nest;
};

} // namespace

std::optional<Nest> matchNest(ImplicitLocOpBuilder &b, Views &views, linalg::GenericOp op,
                              const CpuTarget &target) {
  return Matcher(b, views, target).match(op);
}

} // namespace kiln
