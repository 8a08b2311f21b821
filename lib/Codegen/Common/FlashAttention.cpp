#include "kiln/Codegen/Common/FlashAttention.h"
#include "kiln/Codegen/Common/ScalarKernels.h"

namespace kiln {

/// A view whose last stride is 1, or 0 for a last size of 1. Sizes of 1 broadcast.
static View rowsOf(const KernelContext &context, Value tensor) {
  Views &views = context.views;
  Shape shape = views.shape(tensor);
  View view = views.of(tensor);
  if (!view.strides.back().is(1) && !shape.back().is(1))
    view = {emitCopy(context, tensor), 0, contiguousStrides(shape)};
  for (auto [stride, size] : llvm::zip(view.strides, shape))
    stride = size.is(1) ? 0 : stride;
  return view;
}

/// If a model has repeated each head of `tensor` for a group of query heads, as in
/// x[:, :, None].expand(...).flatten(1, 2), the view of x and the size of the groups.
static std::optional<std::pair<View, int64_t>> beforeRepeating(Views &views, Value tensor) {
  Value source = beforeReshapes(tensor);
  Shape whole = views.shape(tensor), parts = views.shape(source);
  View view = views.of(source);
  if (parts.size() != 5 || !parts[2].isStatic() || !view.strides[2].is(0) ||
      !view.strides[4].is(1) || !areEqual(parts[0], whole[0]) ||
      !areEqual(parts[1] * parts[2], whole[1]) || !areEqual(parts[4], whole[3]))
    return std::nullopt;
  view.strides.erase(view.strides.begin() + 2);
  return std::pair(view, parts[2].staticValue());
}

FlashAttention::FlashAttention(const KernelContext &context, AttentionOp op)
    : query(rowsOf(context, op.getQuery())), result(context.views.buffer(op.getInit())),
      batches(result.shape[0]), queries(result.shape[op.getHeadsFirst() ? 2 : 1]),
      keys(context.views.shape(op.getKey())[2]), heads(op.getQuery().getType().getDimSize(1)),
      group(heads / op.getKey().getType().getDimSize(1)),
      depth(op.getQuery().getType().getDimSize(3)), width(op.getValue().getType().getDimSize(3)),
      scale(op.getScale().convertToFloat()), isCausal(op.getCausal()),
      isHeadsFirst(op.getHeadsFirst()) {
  Views &views = context.views;
  result.value = {};
  auto ownKeys = beforeRepeating(views, op.getKey()),
       ownValues = beforeRepeating(views, op.getValue());
  bool isRepeated = ownKeys && ownValues && ownKeys->second == ownValues->second;
  key = isRepeated ? ownKeys->first : rowsOf(context, op.getKey());
  value = isRepeated ? ownValues->first : rowsOf(context, op.getValue());
  group *= isRepeated ? ownKeys->second : 1;
  for (View *cached : {&key, &value}) {
    // A GPU must still see that rows are aligned.
    const Size &offset = cached->offset;
    int64_t unit = !context.target().isCpu() && offset.isStatic() && (offset % 8).is(0) ? 8 : 1;
    cached->offset = asArgument(context.b, offset / unit) * unit;
  }
  if (op.getMask())
    mask = rowsOf(context, op.getMask());
  for (Value bound : op.getBounds())
    bounds.push_back(rowsOf(context, bound));
}

SmallVector<iree::Buffer> FlashAttention::inputs() const {
  SmallVector<iree::Buffer> buffers{query.buffer, key.buffer, value.buffer};
  if (mask)
    buffers.push_back(mask->buffer);
  for (const View &bound : bounds)
    buffers.push_back(bound.buffer);
  return buffers;
}

std::string FlashAttention::sizes() const {
  return spelled({batches * heads, queries, keys, depth});
}

} // namespace kiln
