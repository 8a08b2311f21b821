#include "kiln/Codegen/Fusion/Projections.h"

namespace kiln {

/// With more rows, the work of a kernel is far more than the cost of starting it.
constexpr int64_t kMostProjectedRows = 4;
/// Each work item repeats the prologue.
constexpr int64_t kMostPrologueElements = 1 << 14;

std::optional<size_t> ProjectionsGroup::numberOf(Value tensor) const {
  if (auto fixed = tensor.getDefiningOp<RowMajorOp>())
    tensor = fixed.getSource();
  const Value *found = llvm::find(computed, tensor);
  return found == computed.end() ? std::nullopt : std::optional(found - computed.begin());
}

/// Whether `view` reads of an earlier matmul just the columns that the same work item has written.
static bool readsOwnColumns(const TiledGroup &reader, const View &view, const TiledGroup &writer) {
  const View &written = reader.group.output;
  return reader.s.columns.sameAs(writer.s.columns) && reader.s.nr() == writer.s.nr() &&
         view.offset.is(0) && llvm::all_of(reader.group.parallelLoops(), [&](int64_t loop) {
           return view.strides[loop].sameAs(written.strides[loop]);
         });
}

static bool canRead(const ProjectionsGroup &group, const TiledGroup &matmul, int64_t input) {
  const View &view = matmul.group.inputs[input];
  Value tensor = view.buffer.value;
  std::optional<size_t> number = group.numberOf(beforeViews(tensor));
  if (!number)
    return true;
  if (tensor != beforeViews(tensor) || matmul.group.isRhsOrScale(input))
    return false;
  return *number >= group.matmuls.size() ||
         (input != matmul.group.lhs() && readsOwnColumns(matmul, view, group.matmuls[*number]));
}

std::optional<ProjectionsGroup> ProjectionsGroup::of(Views &views, ArrayRef<GroupOp> parts,
                                                     ValueRange yielded) {
  if (parts.size() < 2)
    return std::nullopt;
  GroupOp first = parts[0];
  Target target = Target::of(first);
  ProjectionsGroup group;
  size_t buffers = 0;
  if (first.getKind() == GroupKind::RowReduction) {
    group.prologue = RowReductionGroup::of(views, first);
    Size elements = group.prologue ? group.prologue->rows * group.prologue->columns : 0;
    if (elements.staticValue() < 1 || elements.staticValue() > kMostPrologueElements)
      return std::nullopt;
    buffers = group.prologue->inputs().size();
  }
  for (GroupOp part : parts.drop_front(group.prologue.has_value())) {
    std::optional<ContractionGroup> matmul = ContractionGroup::of(views, part);
    if (!matmul || !matmul->rhsIsWeight || matmul->border || matmul->isChannelwise())
      return std::nullopt;
    const Schedule &s = group.matmuls.emplace_back(*matmul, target).s;
    if (!s.batches.is(1) || !s.rows.isStatic() || s.rows.staticValue() > kMostProjectedRows ||
        !s.columns.isStatic() || s.blocksOfK > 1)
      return std::nullopt;
    group.computed.push_back(part.getResult(0));
    buffers += matmul->inputs.size() + 1;
  }
  if (group.prologue)
    llvm::append_range(group.computed, first.getResults());
  for (const TiledGroup &matmul : group.matmuls)
    for (int64_t input : llvm::seq(std::ssize(matmul.group.inputs)))
      if (!canRead(group, matmul, input))
        return std::nullopt;
  group.yielded = yielded;
  auto isStored = [&](Value x) { return group.numberOf(x).value_or(~0U) < group.matmuls.size(); };
  return buffers <= target.maxTensors() && llvm::all_of(yielded, isStored) ? std::optional(group)
                                                                           : std::nullopt;
}

} // namespace kiln
