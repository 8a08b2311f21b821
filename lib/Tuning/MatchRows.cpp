// Finds the ops that can share a kernel with a reduction along rows.
#include "kiln/Tuning/Rows.h"

#include <map>

namespace kiln {

/// Shorter rows leave most lanes empty.
constexpr int64_t kFewestColumns = 8;
/// IREE limits the buffers of one kernel, and each pass along a row repeats the steps before it.
constexpr size_t kMostOperands = 24, kMostSteps = 12;

namespace {

class RowMatcher {
public:
  RowMatcher(const KernelContext &context, const Places &available)
      : context(context), available(available) {}

  std::optional<Rows> match(linalg::GenericOp first) {
    std::optional<Rows> matched;
    waiting[0] = first;
    while (!waiting.empty() && found.steps.size() < kMostSteps) {
      linalg::GenericOp op = waiting.extract(waiting.begin()).mapped();
      context.b.setInsertionPoint(op);
      if (!add(op) || found.operands.size() > kMostOperands)
        break;
      if (waiting.empty())
        matched = found;
      if (!awaitUsers(op.getResult(0)))
        break;
    }
    if (matched)
      context.b.setInsertionPoint(matched->steps.back().result.getDefiningOp());
    return matched;
  }

private:
  bool awaitUsers(Value value) {
    return llvm::all_of(value.getUsers(), [&](Operation *user) {
      if (user->getBlock() != value.getParentBlock())
        return false;
      if (isCopy(user) || isa<tensor::CastOp, tensor::ExpandShapeOp, tensor::CollapseShapeOp>(user))
        return awaitUsers(user->getResult(0));
      auto op = dyn_cast<linalg::GenericOp>(user);
      if (op && available.contains(op))
        return waiting[available.at(op)] = op, true;
      return isa<tensor::DimOp>(user);
    });
  }

  static bool readReduction(linalg::GenericOp op, Rows::Step &step) {
    auto fill = op.getOutputs()[0].getDefiningOp<linalg::FillOp>();
    Value total = op.getBody()->getArguments().back();
    step.combiner = combinerOf(*op.getBody());
    return fill && total.getType().isF32() &&
           matchPattern(fill.value(), m_Constant(&step.initial)) &&
           isa_and_nonnull<arith::AddFOp, arith::MaximumFOp, arith::MinimumFOp>(step.combiner);
  }

  bool add(linalg::GenericOp op) {
    AffineMap written = op.getIndexingMapsArray().back();
    std::optional<Shape> extents = context.views.loopExtents(op);
    if (!isVectorizable(op) || !written.isProjectedPermutation() || !extents ||
        llvm::is_contained(staticShape(*extents), 0))
      return false;
    Loops rowLoops, reduced;
    for (unsigned dim : llvm::seq(written.getNumResults()))
      if (!(*extents)[written.getDimPosition(dim)].is(1))
        rowLoops.push_back(written.getDimPosition(dim));
    for (int64_t loop : llvm::seq(std::ssize(*extents)))
      if (!written.isFunctionOfDim(loop) && !(*extents)[loop].is(1))
        reduced.push_back(loop);
    auto counts = [&] {
      return llvm::map_to_vector<4>(rowLoops, [&](int64_t loop) { return (*extents)[loop]; });
    };

    Rows::Step step{{op.getBody(), {}}, false, nullptr, {}, op.getResult(0)};
    std::optional<int64_t> column;
    if (op.payloadUsesValueFromOperand(op.getDpsInitOperand(0))) {
      if (reduced.size() != 1 || !readReduction(op, step))
        return false;
      column = reduced[0];
      if (found.steps.empty())
        std::tie(found.rows, found.columns) = std::pair(product(counts()), (*extents)[*column]);
    } else if (found.steps.empty() || !reduced.empty()) {
      return false;
    } else if (!rowLoops.empty() && !areEqual(product(counts()), found.rows)) {
      column = rowLoops.pop_back_val();
      step.isWide = true;
    }
    if (!areEqual(product(counts()), found.rows) ||
        (column && !areEqual((*extents)[*column], found.columns)) ||
        (found.columns.isStatic() && found.columns.staticValue() < kFewestColumns))
      return false;

    for (OpOperand *input : op.getDpsInputOperands()) {
      std::optional<View> view =
          context.views.through(input->get(), op.getMatchingIndexingMap(input));
      if (!view)
        return false;
      Shape strides = std::exchange(view->strides, {});
      for (int64_t loop : rowLoops)
        view->strides.push_back(strides[loop]);
      view->strides.push_back(column ? strides[*column] : 0);
      step.stage.sources.push_back(std::ssize(found.operands));
      if (!addOperand({std::nullopt, *view, counts()}))
        return false;
    }
    found.steps.push_back(step);
    return true;
  }

  bool addOperand(Rows::Operand operand) {
    const View &view = operand.view;
    auto *step = llvm::find_if(found.steps, [&](const Rows::Step &earlier) {
      return earlier.result == view.buffer.value;
    });
    bool fits = view.strides.back().is(0) || view.strides.back().is(1);
    if (step != found.steps.end()) {
      // Each element must be read where it was computed.
      operand.step = step - found.steps.begin();
      Shape shape = operand.extents;
      shape.push_back(step->isWide ? found.columns : 1);
      Shape own = contiguousStrides(shape);
      own.back() = step->isWide ? 1 : 0;
      fits = view.offset.is(0) &&
             llvm::all_of_zip(view.strides, own,
                              [](const Size &x, const Size &y) { return continues(x, y, 1); });
    }
    found.operands.push_back(operand);
    return fits;
  }

  const KernelContext &context;
  const Places &available;
  /// The users of the steps so far, in the program's order.
  std::map<size_t, linalg::GenericOp> waiting;
  Rows found;
};

} // namespace

std::optional<Rows> matchRows(const KernelContext &context, linalg::GenericOp op,
                              const Places &available) {
  return op.getNumReductionLoops() > 0 ? RowMatcher(context, available).match(op) : std::nullopt;
}

} // namespace kiln
