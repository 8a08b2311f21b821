// What fuses. A rule is given the first op of a possible group, and finds the others.
#include "Planner.h"
#include "kiln/Codegen/Fusion/Attention.h"
#include "kiln/Codegen/Fusion/DepthFirst.h"
#include "kiln/Codegen/Fusion/Projections.h"
#include "kiln/Codegen/Fusion/Prologue.h"
#include "kiln/Codegen/GPU/Schedule.h"

#include <map>

namespace kiln {

/// Each pass along a row repeats the steps before it.
constexpr size_t kMostRowSteps = 12;

static std::optional<Fusion> fuseEpilogue(const Planner &planner, linalg::GenericOp root) {
  std::optional<ContractionGroup> group = ContractionGroup::from(planner.views, root);
  if (!group || !(planner.target.isCpu() || suitsGpu(*group, planner.target)))
    return std::nullopt;
  GroupKind kind = group->rhs         ? GroupKind::Contraction
                   : group->reduction ? GroupKind::Pooling
                                      : GroupKind::Elementwise;
  return Fusion{kind, group->ops, group->order};
}

/// Whether the rows of the group's first step have a length that pays on the target.
static bool suitsRows(const RowReductionGroup &group, Target target) {
  int64_t columns = group.columns.staticValue();
  // Shorter rows leave most lanes empty.
  if (target.isCpu())
    return !group.columns.isStatic() || columns >= 8;
  // One workgroup takes a row. Where rows share an input, as in a matmul, tiles read it less often.
  return columns >= 32 && columns <= 1 << 16 && llvm::none_of(group.operands, [](const auto &x) {
           ArrayRef<Size> strides = x.view.strides;
           return !strides.back().is(0) && llvm::is_contained(staticShape(strides.drop_back()), 0);
         });
}

static std::optional<Fusion> fuseRows(const Planner &planner, linalg::GenericOp root) {
  RowReductionGroup group;
  if (root.getNumReductionLoops() == 0 || !group.append(planner.views, root) ||
      !suitsRows(group, planner.target))
    return std::nullopt;
  // Readers are taken in the program's order. So those left outside come after the whole group.
  // A kiln.row_major has no place, and so comes first: it stands right after the op that it reads.
  Fusion fusion{GroupKind::RowReduction, {root}};
  std::map<size_t, Operation *> readers;
  // Such as the maximum after the minimum of a row.
  for (Operation *other :
       root.getNumDpsInputs() == 1 ? readersOf(root.getOperand(0)) : SetVector<Operation *>())
    if (auto reduction = dyn_cast<linalg::GenericOp>(other);
        reduction && reduction.getNumReductionLoops() > 0 && reduction.getNumDpsInputs() == 1 &&
        planner.places.lookup(other) > planner.places.lookup(root))
      readers[planner.places.lookup(other)] = other;
  while (fusion.ops.size() < kMostRowSteps) {
    for (Operation *reader : readersOf(fusion.ops.back()->getResult(0)))
      readers[planner.places.lookup(reader)] = reader;
    auto next = dyn_cast_if_present<linalg::GenericOp>(
        readers.empty() ? nullptr : readers.extract(readers.begin()).mapped());
    if (!next || isView(next) || next->getBlock() != root->getBlock() ||
        !group.append(planner.views, next))
      break;
    // Any step may turn out to be stored.
    if (group.inputs().size() + group.steps.size() > planner.target.maxTensors())
      break;
    fusion.ops.push_back(next);
  }
  return fusion;
}

/// The first `count` groups from `root` on, if each is the only reader of the one before.
template <typename Group, GroupKind kind, size_t count>
static std::optional<Fusion> fuseChain(const Planner &planner, GroupOp root) {
  SmallVector<GroupOp> parts{root};
  while (parts.size() < count) {
    SetVector<Operation *> readers = readersOf(parts.back().getResult(0));
    if (parts.back().getNumResults() != 1 || readers.size() != 1 || !isa<GroupOp>(readers[0]) ||
        readers[0]->getBlock() != root->getBlock())
      return std::nullopt;
    parts.push_back(cast<GroupOp>(readers[0]));
  }
  if (!Group::of(planner.views, parts))
    return std::nullopt;
  return Fusion{kind, llvm::to_vector_of<Operation *>(parts)};
}

/// Moves `op` to just after `anchor`, with the views and start values that it needs. Gives false,
/// and leaves `op` where it is, if it needs anything else that comes later.
static bool moveUp(Operation *op, Operation *&anchor) {
  SetVector<Value> used(llvm::from_range, op->getOperands());
  getUsedValuesDefinedAbove(op->getRegions(), used);
  for (Value value : used) {
    Operation *producer = value.getDefiningOp();
    if (!producer || producer->getBlock() != op->getBlock() || !anchor->isBeforeInBlock(producer))
      continue;
    bool isFree =
        isView(producer) || isa<linalg::FillOp, tensor::EmptyOp, arith::ConstantOp>(producer);
    if (!isFree || !moveUp(producer, anchor))
      return false;
  }
  op->moveAfter(std::exchange(anchor, op));
  return true;
}

/// `root`, and the groups after it that read its rows, or the same rows as it does.
static std::optional<Fusion> fuseProjections(const Planner &planner, GroupOp root) {
  bool isPrologue = root.getKind() == GroupKind::RowReduction;
  std::optional<ContractionGroup> first = ContractionGroup::of(planner.views, root);
  if (!isPrologue && !(first && first->rhs))
    return std::nullopt;
  SmallVector<Value> rows(root.getResults());
  if (!isPrologue)
    rows = {first->inputs[first->lhs()].buffer.value};
  SetVector<Operation *> readers;
  for (Value value : rows)
    readers.insert_range(readersOf(value));
  auto candidates = llvm::filter_to_vector(readers, [&](Operation *op) {
    return isPrologue || (op->getBlock() == root->getBlock() && root->isBeforeInBlock(op));
  });
  if (llvm::any_of(candidates, [&](Operation *op) { return op->getBlock() != root->getBlock(); }))
    return std::nullopt;
  llvm::sort(candidates, std::mem_fn(&Operation::isBeforeInBlock));

  SmallVector<GroupOp> parts{root};
  Fusion fusion{GroupKind::Projections, {root}};
  for (Operation *op : candidates) {
    // The parts must be neighbours, since other readers of their results come after the group.
    Operation *anchor = fusion.ops.back();
    auto users = anchor->getUsers();
    auto found = llvm::find_if(users, llvm::IsaPred<RowMajorOp>);
    Operation *fixed = found == users.end() ? nullptr : *found;
    if (fixed)
      fixed->moveAfter(std::exchange(anchor, fixed));
    parts.push_back(dyn_cast<GroupOp>(op));
    if (!parts.back() || !ProjectionsGroup::of(planner.views, parts) || !moveUp(op, anchor))
      // The prologue's results never reach memory.
      return isPrologue || fusion.ops.size() == 1 ? std::nullopt : std::optional(fusion);
    if (fixed)
      fusion.ops.push_back(fixed);
    fusion.ops.push_back(op);
  }
  return parts.size() > 1 ? std::optional(fusion) : std::nullopt;
}

/// `root` and its first reader. Any other reader then comes after both.
static std::optional<Fusion> fusePrologue(const Planner &planner, GroupOp root) {
  SetVector<Operation *> readers = readersOf(root.getResult(0));
  if (readers.empty())
    return std::nullopt;
  auto first =
      dyn_cast<GroupOp>(*llvm::min_element(readers, std::mem_fn(&Operation::isBeforeInBlock)));
  ValueRange yielded = readers.size() > 1 ? root.getResults() : ValueRange();
  if (!first || !PrologueGroup::of(planner.views, {root, first}, yielded))
    return std::nullopt;
  return Fusion{GroupKind::Prologue, {root, first}};
}

namespace {
template <typename Root> struct FusionRule {
  std::optional<Fusion> (*match)(const Planner &, Root);
  bool onCpu, onGpu;
};
} // namespace

// The first rule that matches is taken.
constexpr FusionRule<linalg::GenericOp> kRulesForOps[] = {
    {fuseEpilogue, true, true},
    {fuseRows, true, true},
};
constexpr FusionRule<GroupOp> kRulesForGroups[] = {
    {fuseChain<AttentionGroup, GroupKind::Attention, 3>, true, false},
    {fuseChain<DepthFirstGroup, GroupKind::DepthFirst, 3>, true, false},
    {fuseChain<DepthFirstGroup, GroupKind::DepthFirst, 2>, true, false},
    {fuseProjections, true, false},
    {fusePrologue, false, true},
};

std::optional<Fusion> findFusion(const Planner &planner, Operation *root) {
  auto firstOf = [&](const auto &rules, auto op) -> std::optional<Fusion> {
    for (const auto &rule : rules)
      if (op && (planner.target.isCpu() ? rule.onCpu : rule.onGpu))
        if (std::optional<Fusion> fusion = rule.match(planner, op))
          return fusion;
    return std::nullopt;
  };
  return isa<GroupOp>(root) ? firstOf(kRulesForGroups, cast<GroupOp>(root))
                            : firstOf(kRulesForOps, dyn_cast<linalg::GenericOp>(root));
}

} // namespace kiln
