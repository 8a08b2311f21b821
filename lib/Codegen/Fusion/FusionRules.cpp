// What fuses. A rule is given the first op of a possible group, and finds the others.
#include "Planner.h"
#include "kiln/Codegen/Fusion/Attention.h"
#include "kiln/Codegen/Fusion/DepthFirst.h"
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
