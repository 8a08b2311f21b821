// Copies the shared input of a nest into the order in which its tiles read it.
#include "Tiles.h"

namespace kiln {

namespace {

/// Copies one panel of a shared input. The result is [batch, panel, reduction, column].
class PackCode : PanelCode {
public:
  using PanelCode::PanelCode;

  void emit(int64_t input) {
    Memory source = import(nest.inputs[input]);
    Value packed = b.memory({});
    Loops loops = tiled.packedLoops(input);
    Shape bounds = extentsOf(loops), steps = contiguousStrides(bounds);
    Size item = b.item(), batch = item, first = firstColumn(b.peel(batch, b.import(s.panels)));
    Size base = source.offset + distance(source, s.batchLoops, unflatten(batch, s.batchLoops));
    int64_t each = tiled.packedWidth(input) / s.panelWidth();

    nested(bounds, {}, [&](const Shape &at, const Values &) {
      Size from = base + distance(source, loops, at),
           row = positionOf(item * product(bounds), steps, at);
      for (int64_t start = 0; start < s.panelWidth(); start += s.lanes) {
        auto across = [&](const Size &position) {
          return readAcross(source, position, first + start);
        };
        Value vector = input == nest.shared && s.words.steps > 1
                           ? joined(source, from, at.back(), across)
                           : across(from);
        store(vector, packed, (row * s.panelWidth() + start) * each);
      }
      return Values();
    });
  }

private:
  Value readAcross(const Memory &source, const Size &position, const Size &first) {
    const Size &stride = source.strides[nest.vectorLoop];
    if (stride.is(1))
      return load(source.memref, position + first, 1,
                  columns.isStatic() ? Value() : mask(columns - first));
    Values elements;
    for (int64_t lane : llvm::seq(s.lanes)) {
      Size column = columns.isStatic() ? first + lane : min(first + lane, columns - 1);
      elements.push_back(
          memref::LoadOp::create(b, source.memref, (position + column * stride).materialize(b)));
    }
    return vector::FromElementsOp::create(b, vectorOf(elements[0].getType()), elements);
  }

  /// Word number `word` of each column, from its first step on.
  Value joined(const Memory &source, const Size &from, const Size &word,
               function_ref<Value(const Size &)> across) {
    auto levels = [&](int64_t step) {
      return across(from + (step - overlap(word)) * source.strides[s.words.loop]);
    };
    auto number = [&](int64_t value) { return splat(b.getIntegerAttr(s.words.type, value)); };
    Value words = number(0);
    if (s.words.steps == Words::kPair) {
      Value first = b.createOrFold<arith::SelectOp>(isAtMost(overlap(word), 0), levels(0), words);
      return vector::InterleaveOp::create(b, first, levels(1));
    }
    for (int64_t step : llvm::seq(s.words.steps)) {
      Value nibble = arith::ExtUIOp::create(b, words.getType(), levels(step));
      nibble = arith::AndIOp::create(b, nibble, number(15));
      words = arith::OrIOp::create(b, words, arith::ShLIOp::create(b, nibble, number(4 * step)));
    }
    return words;
  }
};

} // namespace

/// If a row of a weight has become a column of `packed`, lookups of rows read it there.
static void shareTable(const Nest &nest, const Schedule &s, Value packed) {
  const View &view = nest.inputs[*nest.shared];
  const Shape &table = view.buffer.shape;
  if (!isWeight(view.buffer.value) || table.size() != 2 || !view.buffer.type.hasStaticShape() ||
      !s.batches.is(1) || !s.columns.sameAs(table[0]) || nest.reductionLoops.size() != 1 ||
      !view.strides[nest.vectorLoop].sameAs(table[1]) ||
      !view.strides[nest.reductionLoops[0]].is(1) ||
      !nest.extents[nest.reductionLoops[0]].sameAs(table[1]))
    return;
  lookUpInCopy(view.buffer.value, packed.getDefiningOp(), [&](auto &, const Shape &at) {
    Size panel = max(at[0], 0) / s.panelWidth();
    return Shape{0, panel, at[1], at[0] - min(panel * s.panelWidth(), s.columns - s.panelWidth())};
  });
}

bool TiledNest::isPacked(int64_t input) const {
  return s.packs && nest.isShared(input) && !nest.inputs[input].strides[nest.vectorLoop].is(0);
}

Loops TiledNest::packedLoops(int64_t input) const {
  return llvm::filter_to_vector(nest.reductionLoops, [&](int64_t loop) {
    return input == nest.shared || !nest.inputs[input].strides[loop].is(0);
  });
}

int64_t TiledNest::packedWidth(int64_t input) const {
  return s.panelWidth() * (input == nest.shared ? s.words.elements() : 1);
}

void TiledNest::pack(const KernelContext &context) {
  for (int64_t input : llvm::seq(std::ssize(nest.inputs))) {
    if (!isPacked(input) || packed.contains(input))
      continue;
    const iree::Buffer &source = nest.inputs[input].buffer;
    Shape shape{s.batches, s.panels, nest.iterations(packedLoops(input)), packedWidth(input)};
    Type element = input == nest.shared ? s.words.type : source.type.getElementType();
    iree::Buffer result{{}, RankedTensorType::get(staticShape(shape), element), shape};
    result.value =
        context.kernels.dispatch(context.b, "pack", s.batches * s.panels, source, result,
                                 [&](iree::KernelBody &b) { PackCode(b, *this).emit(input); });
    packed[input] = result;
    if (input == nest.shared && s.words.steps == 1)
      shareTable(nest, s, result.value);
  }
}

} // namespace kiln
