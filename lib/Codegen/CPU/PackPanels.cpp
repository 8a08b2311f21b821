// Copies the RHS of a group into the order in which its tiles read it.
#include "Tiles.h"

namespace kiln {

namespace {

/// Copies one panel of the RHS or a scale. The result is [batch, panel, reduction, column].
class PackCode : PanelCode {
public:
  PackCode(iree::KernelBody &b, const TiledGroup &tiled, bool stepsBack)
      : PanelCode(b, tiled), stepsBack(stepsBack) {}

  void emit(int64_t input) {
    Memory source = import(group.inputs[input]);
    Value packed = b.memory({});
    Loops loops = tiled.packedLoops(input);
    Shape bounds = extentsOf(loops), steps = contiguousStrides(bounds);
    Size item = b.item, batch = item, first = b.peel(batch, b.import(s.panels)) * s.nr();
    // As firstColumn does.
    if (stepsBack)
      first = min(first, columns - s.nr());
    Size base = source.offset + distance(source, s.batchLoops, unflatten(batch, s.batchLoops));
    int64_t each = tiled.packedWidth(input) / s.nr();

    if (Loops order = inOrderOfMemory(source, loops); !order.empty() && s.packing.steps == 1) {
      // The last square steps back over its neighbour.
      Size k = product(bounds);
      return repeat(0, ceilDiv(k, lanes), [&](const Size &square) {
        Size step = min(square * lanes, k - lanes);
        repeat(0, s.vectors, [&](const Size &vector) {
          auto read = llvm::map_to_vector(llvm::seq(lanes), [&](int64_t lane) {
            Size column = first + vector * lanes + lane;
            return load(source.memref, base + column * source.strides[group.vectorLoop] + step);
          });
          for (int64_t lane = 0; Value turned : transposed(read)) {
            Size row = item * k;
            for (auto [loop, index] : llvm::zip(order, unflatten(step + lane++, order)))
              row = row + index * steps[llvm::find(loops, loop) - loops.begin()];
            store(turned, packed, row * s.nr() + vector * lanes);
          }
        });
      });
    }
    nested(bounds, {}, [&](const Shape &at, const Values &) {
      Size from = base + distance(source, loops, at),
           row = positionOf(item * product(bounds), steps, at);
      for (int64_t start = 0; start < s.nr(); start += s.lanes) {
        auto across = [&](const Size &position) {
          return readAcross(source, position, first + start);
        };
        Value vector = input == group.rhs && s.packing.steps > 1
                           ? joined(source, from, at.back(), across)
                           : across(from);
        store(vector, packed, (row * s.nr() + start) * each);
      }
      return Values();
    });
  }

private:
  Value readAcross(const Memory &source, const Size &position, const Size &first) {
    const Size &stride = source.strides[group.vectorLoop];
    if (stride.is(1))
      return load(source.memref, position + first, 1, stepsBack ? Value() : mask(columns - first));
    if (stepsBack)
      return gather(source.memref, position + first * stride, stride);
    return gather(source.memref, position + min(first, columns - 1) * stride, stride,
                  mask(columns - first));
  }

  /// The loops from the outermost, if each column is one run of floats that fills vectors. Squares
  /// of those are turned in registers.
  Loops inOrderOfMemory(const Memory &source, Loops loops) {
    auto stride = [&](int64_t loop) { return source.strides[loop].staticValue(); };
    llvm::stable_sort(loops, [&](int64_t x, int64_t y) { return stride(x) > stride(y); });
    Shape bounds = extentsOf(loops);
    bool isRun = llvm::all_of_zip(loops, contiguousStrides(bounds), [&](int64_t loop, Size step) {
      return step.isStatic() && stride(loop) == step.staticValue();
    });
    return isRun && stepsBack && product(bounds).staticValue() >= lanes &&
                   llvm::isPowerOf2_64(lanes) && getElementTypeOrSelf(source.memref).isF32()
               ? loops
               : Loops();
  }

  /// Word number `word` of each column, from its first step on.
  Value joined(const Memory &source, const Size &from, const Size &word,
               function_ref<Value(const Size &)> across) {
    auto levels = [&](int64_t step) {
      return across(from + (step - overlap(word)) * source.strides[s.packing.loop]);
    };
    auto number = [&](int64_t value) { return splat(b.getIntegerAttr(s.packing.type, value)); };
    Value words = splat(b.getZeroAttr(s.packing.type));
    if (s.packing.kernel->storage != Element::I4) {
      Values steps = llvm::map_to_vector(llvm::seq(s.packing.steps), levels);
      for (Value &step : MutableArrayRef(steps).take_front(s.packing.overlap))
        step = b.createOrFold<arith::SelectOp>(isAtMost(overlap(word), 0), step, words);
      for (size_t half = steps.size() / 2; half > 0; half /= 2)
        for (size_t i : llvm::seq(half))
          steps[i] = vector::InterleaveOp::create(b, steps[i], steps[i + half]);
      return steps[0];
    }
    for (int64_t step : llvm::seq(s.packing.steps)) {
      Value nibble = arith::ExtUIOp::create(b, words.getType(), levels(step));
      nibble = arith::AndIOp::create(b, nibble, number(15));
      // Each of the instruction's kr elements gets its own part of the word.
      int64_t kr = s.packing.kr(), shift = step % kr * (32 / kr) + step / kr * 4;
      words = arith::OrIOp::create(b, words, arith::ShLIOp::create(b, nibble, number(shift)));
    }
    return words;
  }

  bool stepsBack;
};

} // namespace

/// If a row of a weight has become a column of `packed`, lookups of rows read it there.
static void shareTable(const ContractionGroup &group, const Schedule &s, Value packed) {
  const View &view = group.inputs[*group.rhs];
  const Shape &table = view.buffer.shape;
  int64_t kr = s.packing.kr();
  if (!isWeight(view.buffer.value) || table.size() != 2 || !view.buffer.type.hasStaticShape() ||
      !s.batches.is(1) || !s.columns.sameAs(table[0]) || group.reductionLoops.size() != 1 ||
      !view.strides[group.vectorLoop].sameAs(table[1]) ||
      !view.strides[group.reductionLoops[0]].is(kr) ||
      !(group.extents[group.reductionLoops[0]] * kr).sameAs(table[1]))
    return;
  lookUpInCopy(view.buffer.value, packed.getDefiningOp(), [&](auto &, const Shape &at) {
    Size panel = max(at[0], 0) / s.nr();
    Size column = at[0] - min(panel * s.nr(), s.columns - s.nr());
    return Shape{0, panel, max(at[1], 0) / kr, column * kr + max(at[1], 0) % kr};
  });
}

bool TiledGroup::isPacked(int64_t input) const {
  return s.packs && group.isRhsOrScale(input) &&
         !group.inputs[input].strides[group.vectorLoop].is(0);
}

Loops TiledGroup::packedLoops(int64_t input) const {
  return llvm::filter_to_vector(group.reductionLoops, [&](int64_t loop) {
    return input == group.rhs || !group.inputs[input].strides[loop].is(0);
  });
}

int64_t TiledGroup::packedWidth(int64_t input) const {
  return s.nr() * (input == group.rhs ? s.packing.elements() : 1);
}

static Value emitPacking(const KernelContext &context, TiledGroup tiled, int64_t input,
                         iree::Buffer result) {
  View &source = tiled.group.inputs[input];
  Size items = tiled.s.batches * tiled.s.panels;
  bool stepsBack = tiled.s.columns.isStatic();
  OpBuilder::InsertionGuard guard(context.b);
  // A weight is packed only once, so its kernel had better be one that others share.
  if (isWeight(source.buffer.value) && source.buffer.type.hasStaticShape()) {
    // It could not be hoisted from within a loop.
    Block *body = source.buffer.value.getParentBlock(), *own = context.b.getInsertionBlock();
    if (own != body && items.isStatic() && source.offset.isStatic() &&
        result.type.hasStaticShape() && ShapedType::isStaticShape(staticShape(source.strides)))
      context.b.setInsertionPoint(body->findAncestorOpInBlock(*own->getParentOp()));
    for (Shape *sizes :
         {&tiled.group.extents, &source.strides, &source.buffer.shape, &result.shape})
      *sizes = asArguments(context.b, *sizes);
    for (Size *size : {&tiled.s.panels, &tiled.s.columns, &source.offset})
      *size = asArgument(context.b, *size);
  }
  return context.dispatch("pack", items, source.buffer, result, [&](iree::KernelBody &b) {
    PackCode(b, tiled, stepsBack).emit(input);
  })[0];
}

void TiledGroup::pack(const KernelContext &context) {
  for (int64_t input : llvm::seq(std::ssize(group.inputs))) {
    if (!isPacked(input) || packed.contains(input))
      continue;
    const iree::Buffer &source = group.inputs[input].buffer;
    Shape shape{s.batches, s.panels, group.iterations(packedLoops(input)), packedWidth(input)};
    Type element = input == group.rhs ? s.packing.type : source.type.getElementType();
    iree::Buffer result{{}, RankedTensorType::get(staticShape(shape), element), shape};
    result.value = emitPacking(context, *this, input, result);
    packed[input] = result;
    if (input == group.rhs && s.packing.kernel->storage != Element::I4)
      shareTable(group, s, result.value);
  }
}

} // namespace kiln
