#include "kiln/Codegen/Fusion/Prologue.h"
#include "kiln/Codegen/GPU/Schedule.h"

namespace kiln {

/// One workgroup reads all parts of a row.
constexpr int64_t kMostRowParts = 1 << 15;

static bool feedsMatmul(const PrologueGroup &group, Target target) {
  const ContractionGroup &producer = group.producer, &matmul = *group.matmul;
  if (group.isStored || !producer.isChannelwise() || !matmul.readsOnlyAsLhs(group.produced) ||
      matmul.reductionLoops.size() != 1 ||
      producer.inputs.size() + matmul.inputs.size() > target.maxTensors())
    return false;
  // K must run over the channels of one pixel.
  int64_t k = matmul.reductionLoops[0];
  int64_t channels = producer.extents[producer.vectorLoop].staticValue();
  return channels > 0 && matmul.extents[k].is(channels) &&
         hasAlignedRuns(matmul, matmul.inputs[matmul.lhs()], k, channels) &&
         paysAsPrologue(producer, matmul, target);
}

static bool feedsRows(const PrologueGroup &group, Target target) {
  const RowReductionGroup &rows = *group.rows;
  auto readsInPlace = [&](const RowReductionGroup::Operand &operand) {
    const View &view = operand.view;
    Shape shape = operand.extents;
    shape.push_back(rows.columns);
    return beforeViews(view.buffer.value) != group.produced ||
           (view.buffer.value == group.produced && view.offset.is(0) &&
            llvm::equal(view.strides, contiguousStrides(shape), areEqual));
  };
  std::optional<GpuSchedule> s = GpuSchedule::of(group.producer, target);
  size_t tensors = group.producer.inputs.size() + rows.inputs().size() + rows.outputs.size();
  return s && s->parts.staticValue() > 1 &&
         (s->parts * rows.columns).staticValue() <= kMostRowParts &&
         areEqual(product(group.producer.output.buffer.shape), rows.rows * rows.columns) &&
         llvm::all_of(rows.operands, readsInPlace) && tensors <= target.maxTensors();
}

std::optional<PrologueGroup> PrologueGroup::of(Views &views, ArrayRef<GroupOp> parts,
                                               ValueRange yielded) {
  std::optional<ContractionGroup> producer =
      parts.size() == 2 ? ContractionGroup::of(views, parts[0]) : std::nullopt;
  if (!producer || producer->border)
    return std::nullopt;
  GroupOp consumer = parts[1];
  Value produced = parts[0]->getResult(0);
  PrologueGroup group{*producer, produced, llvm::is_contained(yielded, produced), {}, {}};
  if (consumer.getKind() == GroupKind::Contraction)
    group.matmul = ContractionGroup::of(views, consumer);
  else if (consumer.getKind() == GroupKind::RowReduction)
    group.rows = RowReductionGroup::of(views, consumer);
  Target target = Target::of(consumer);
  bool fits = group.matmul ? feedsMatmul(group, target) : group.rows && feedsRows(group, target);
  return fits ? std::optional(group) : std::nullopt;
}

} // namespace kiln
