// Copies the shared input of a nest into the order in which its tiles read it.
#include "Tiles.h"

namespace kiln {

namespace {

/// Copies one panel of the shared input. The result is [batch, panel, reduction, column].
class PackCode : PanelCode {
public:
  using PanelCode::PanelCode;

  void emit() {
    Memory source = import(nest.inputs[*nest.shared]);
    Value packed = b.memory({});
    Shape bounds = reductionExtents(), steps = contiguousStrides(bounds);
    Size item = b.item(), batch = item, first = firstColumn(b.peel(batch, b.import(s.panels)));
    Size base = source.offset + distance(source, s.batchLoops, unflatten(batch, s.batchLoops));
    VectorType type = vectorOf(getElementTypeOrSelf(packed));

    nested(bounds, {}, [&](const Shape &at, const Values &) {
      Size from = base + distance(source, nest.reductionLoops, at), row = item * product(bounds);
      for (auto [index, step] : llvm::zip(at, steps))
        row = row + index * step;
      for (int64_t start = 0; start < s.panelWidth(); start += s.lanes) {
        Value vector;
        if (source.strides[nest.vectorLoop].is(1)) {
          vector = load(source.memref, from + first + start, 1,
                        columns.isStatic() ? Value() : mask(columns - first - start));
        } else {
          Values elements;
          for (int64_t lane : llvm::seq(start, start + s.lanes)) {
            Size column = columns.isStatic() ? first + lane : min(first + lane, columns - 1);
            Size index = from + column * source.strides[nest.vectorLoop];
            elements.push_back(memref::LoadOp::create(b, source.memref, index.materialize(b)));
          }
          vector = vector::FromElementsOp::create(b, type, elements);
        }
        store(vector, packed, row * s.panelWidth() + start);
      }
      return Values();
    });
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

void TiledNest::pack(const KernelContext &context) {
  if (!s.packs)
    return;
  const iree::Buffer &shared = nest.inputs[*nest.shared].buffer;
  Shape shape{s.batches, s.panels, nest.iterations(nest.reductionLoops), s.panelWidth()};
  packed = {{}, shared.type.clone(staticShape(shape)), shape};
  packed.value = context.kernels.dispatch(context.b, "pack", s.batches * s.panels, shared, packed,
                                          [&](iree::KernelBody &b) { PackCode(b, *this).emit(); });
  shareTable(nest, s, packed.value);
}

} // namespace kiln
