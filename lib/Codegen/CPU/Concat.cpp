// A concatenation, and any padding after it. Kernels whose results only it reads write them
// straight into its own. One more kernel copies the other parts.
#include "Tiles.h"
#include "kiln/Codegen/Common/Emitters.h"
#include "kiln/Codegen/Common/ScalarKernels.h"

namespace kiln {

/// The padding of whole rows that is the only reader of `concat`, or null.
static tensor::PadOp borderOf(tensor::ConcatOp concat) {
  auto pad = concat->hasOneUse() ? dyn_cast<tensor::PadOp>(*concat->user_begin()) : nullptr;
  return pad && pad->getBlock() == concat->getBlock() && isBorder(pad) &&
                 pad.getStaticLow().back() + pad.getStaticHigh().back() == 0
             ? pad
             : nullptr;
}

/// The group that gives `part`, if it can write that at `offsets` of `whole` instead.
static std::optional<ContractionGroup> writerOf(Views &views, tensor::ConcatOp concat, Value part,
                                                const iree::Buffer &whole, const Shape &offsets) {
  auto op = part.getDefiningOp<GroupOp>();
  if (!op || !part.hasOneUse() || op->getBlock() != concat->getBlock() ||
      !llvm::is_contained({GroupKind::Contraction, GroupKind::Pooling, GroupKind::Elementwise},
                          op.getKind()))
    return std::nullopt;
  std::optional<ContractionGroup> group = ContractionGroup::of(views, op);
  if (!group || group->border)
    return std::nullopt;
  group->storeInto(whole, offsets);
  return group->output.strides[group->vectorLoop].is(1) ? group : std::nullopt;
}

/// The loops of the elementwise op that gives `part`, if nothing else needs that.
static std::optional<LoopNest> formulaOf(const KernelContext &context, tensor::ConcatOp concat,
                                         Value part) {
  auto op = part.getDefiningOp<linalg::GenericOp>();
  if (!isElementwise(op) || isCopy(op) || !part.hasOneUse() ||
      op->getBlock() != concat->getBlock() || updatingResult(op.getOutputs()[0]))
    return std::nullopt;
  return LoopNest::of(context, op);
}

namespace {
struct Copy {
  View from, to;
  Sweep sweep;
};
} // namespace

static Value emitCopies(const KernelContext &context, ArrayRef<Copy> copies,
                        const iree::Buffer &whole) {
  Shape starts{0};
  for (const Copy &copy : copies)
    starts.push_back(starts.back() + copy.sweep.items());
  auto emit = [&](iree::KernelBody &b) {
    for (size_t number = 0; const Copy &copy : copies) {
      Size item = b.item - b.import(starts[number]);
      scf::IfOp isOwn = b.enterIfBelow(b.item, b.import(starts[++number]));
      copy.sweep.run(b, item, [&](const Shape &at) {
        Value element = readView(b, copy.from, at);
        b.store(element, b.memory({}),
                positionOf(b.import(copy.to.offset), b.import(copy.to.strides), at));
      });
      b.setInsertionPointToStart(isOwn.elseBlock());
    }
  };
  auto inputs = llvm::map_to_vector(copies, [](const Copy &copy) { return copy.from.buffer; });
  return context.dispatch("concat", starts.back(), inputs, whole, emit)[0];
}

SmallVector<Operation *> replaceOnCpu(const KernelContext &context, tensor::ConcatOp concat) {
  tensor::PadOp pad = borderOf(concat);
  Operation *last = pad ? pad.getOperation() : concat;
  context.b.setInsertionPoint(last);
  Views &views = context.views;
  iree::Buffer whole = views.buffer(last->getResult(0));
  whole.value = {};
  Shape before(concat.getRank(), 0), inner = views.shape(concat);
  if (pad)
    llvm::copy(pad.getStaticLow(), before.begin());

  SmallVector<Operation *> writers;
  SmallVector<Copy, 0> copies;
  for (Shape offsets = before; Value part : concat.getInputs()) {
    Shape shape = views.shape(part), strides = contiguousStrides(whole.shape);
    View to{whole, positionOf(0, strides, offsets), strides};
    Size &offset = offsets[concat.getDim()], next = offset + shape[concat.getDim()];
    if (auto group = writerOf(views, concat, part, whole, offsets)) {
      OpBuilder::InsertionGuard guard(context.b);
      context.b.setLoc(writers.emplace_back(part.getDefiningOp())->getLoc());
      whole.value = emitOnCpu(context, *group)[0];
    } else if (auto nest = formulaOf(context, concat, part)) {
      context.b.setLoc(part.getLoc());
      whole.value = emitLoops(context, *nest, to);
    } else {
      View from = views.of(part);
      joinLoops(shape, llvm::to_vector(llvm::seq(std::ssize(shape))), {&from.strides, &strides});
      copies.push_back({from, to, Sweep(shape)});
    }
    offset = next;
  }
  context.b.setLoc(concat.getLoc());
  for (ArrayRef<Copy> rest = copies; !rest.empty();) {
    size_t count = std::min(rest.size(), context.target().maxTensors() - 1);
    whole.value = emitCopies(context, rest.take_front(count), whole);
    rest = rest.drop_front(count);
  }
  if (pad)
    whole.value = emitBorder(context, whole, before, inner, pad.getConstantPaddingValue());
  views.noteShape(whole.value, whole.shape);
  last->getResult(0).replaceAllUsesWith(whole.value);
  if (pad)
    pad.erase();
  concat.erase();
  return writers;
}

} // namespace kiln
