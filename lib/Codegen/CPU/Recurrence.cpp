// All steps of a recurrent layer in one kernel. A work item is one direction of some sequences, so
// it waits for no other, and its weights stay in one core's cache.
#include "Tiles.h"
#include "kiln/Codegen/Common/Emitters.h"
#include "kiln/Codegen/Common/ScalarKernels.h"

namespace kiln {
namespace {

class RecurrenceCode {
public:
  RecurrenceCode(const KernelContext &context, RecurrenceOp op)
      : context(context), op(op), inputs(context.views.of(op.getInputs())),
        bias(context.views.of(op.getBias())), initial(context.views.of(op.getInitial())),
        outputs(context.views.buffer(op.getOutputs())), last(context.views.buffer(op.getLast())),
        steps(outputs.shape[0]), batch(outputs.shape[1]),
        directions(outputs.shape[2].staticValue()), units(op.units()), width(op.gates() * units) {
    outputs.value = last.value = {};
    if (op.getLengths())
      lengths = context.views.of(op.getLengths());
    // A dynamic batch is cut into a few tiles.
    constexpr int64_t kDynamicRows = 8;
    int64_t parts = llvm::divideCeilSigned(context.target().getThreads(), directions);
    int64_t most = kMostScratchFloats / (width + op.states() * units + 2 * kCacheLineFloats);
    rows = std::min(most, batch.isStatic() ? ceilDiv(batch, parts).staticValue() : kDynamicRows);
  }

  Values emit() {
    Region products;
    TiledGroup matmul(hiddenGates(products), context.target(), rows);
    matmul.pack(context);
    SmallVector<iree::Buffer> buffers = matmul.buffers();
    buffers.append({inputs.buffer, bias.buffer, initial.buffer});
    if (lengths)
      buffers.push_back(lengths->buffer);
    Values results = context.dispatch("recurrence_" + spelled({steps, batch, directions, units}),
                                      ceilDiv(batch, rows) * directions, buffers, {outputs, last},
                                      [&](iree::KernelBody &b) { emitItem(b, matmul); });
    noteOperations(results[0], steps * batch * (2 * directions * width * units));
    return results;
  }

private:
  /// The hidden state times the weights, from scratch memory into scratch memory.
  ContractionGroup hiddenGates(Region &region) const {
    ImplicitLocOpBuilder b(context.b.getLoc(), context.b.getContext());
    Type f32 = b.getF32Type();
    Block *body = b.createBlock(&region, {}, {f32, f32, f32}, {b.getLoc(), b.getLoc(), b.getLoc()});
    Value term = arith::MulFOp::create(b, body->getArgument(0), body->getArgument(1));
    linalg::YieldOp::create(b, Value(arith::AddFOp::create(b, body->getArgument(2), term)));

    View weight = context.views.of(op.getWeight());
    weight.strides.insert(weight.strides.begin() + 1, 0);
    ContractionGroup group;
    group.extents = {directions, batch.isStatic() ? rows : batch, width, units};
    group.resultDims = {{0}, {1}, {2}};
    group.vectorLoop = 2;
    group.reductionLoops = {3};
    group.inputs = {{{}, 0, {0, units, 0, 1}}, weight};
    group.output = {{}, 0, {0, width, 1, 0}};
    group.reduction = {body, {0, 1}};
    group.initial = b.getZeroAttr(f32);
    group.rhs = 1;
    group.rhsIsWeight = isWeight(weight.buffer.value);
    group.weight = body->getArgument(1);
    return group;
  }

  /// Runs `body` for each vector of units in `count` rows.
  void eachVector(VectorCode &code, const Size &count,
                  function_ref<void(const Size &row, const Size &unit, Value mask)> body) const {
    code.repeat(0, count, [&](const Size &row) {
      code.repeat(0, units / code.lanes,
                  [&](const Size &vector) { body(row, vector * code.lanes, {}); });
      if (int64_t rest = units % code.lanes)
        body(row, units - rest, code.mask(rest));
    });
  }

  Size lengthOf(iree::KernelBody &b, const Size &sequence) const {
    return {b, arith::IndexCastOp::create(b, b.getIndexType(), readView(b, *lengths, sequence))};
  }

  Size longestOf(VectorCode &code, const Size &first, const Size &count) const {
    auto longer = [&](const Size &sequence, const Values &most) {
      return Values{max(Size(code.b, most[0]), lengthOf(code.b, sequence)).materialize(code.b)};
    };
    return {code.b, code.repeat(first, first + count, {Size(0).materialize(code.b)}, longer)[0]};
  }

  void emitItem(iree::KernelBody &b, const TiledGroup &matmul) const {
    VectorCode code(b, b.target.lanes());
    Size part = b.item, direction = b.peel(part, directions), sequences = b.import(batch);
    // The last item of a static batch steps back over its neighbour.
    Size first = batch.isStatic() ? min(part * rows, batch - rows) : part * rows;
    Size count = batch.isStatic() ? rows : min(sequences - first, rows), length = b.import(steps);
    Value state = b.scratch(op.states() * rows * units, b.getF32Type());
    auto inState = [&](int64_t number, const Size &row, const Size &unit) {
      return (row + number * rows) * units + unit;
    };
    auto read = [&](const View &view, const Shape &at, Value mask) {
      Memory memory = code.import(view);
      return code.gather(memory.memref, positionOf(memory.offset, memory.strides, at),
                         memory.strides.back(), mask);
    };
    auto write = [&](Value vector, size_t result, const Shape &at, Value mask) {
      Shape strides = contiguousStrides(b.import((result ? last : outputs).shape));
      code.store(vector, b.result(result), positionOf(0, strides, at), mask);
    };
    eachVector(code, count, [&](const Size &row, const Size &unit, Value mask) {
      for (int64_t number : llvm::seq(op.states()))
        code.store(read(initial, {number, direction, first + row, unit}, mask), state,
                   inState(number, row, unit), mask);
    });

    TileCode tiles(b, matmul, direction);
    tiles.inputs[0].memref = state;
    Value gates = tiles.output.memref = b.scratch(rows * width, b.getF32Type());
    Stage cell{op.getBody(), llvm::to_vector(llvm::seq<int64_t>(op.getBody()->getNumArguments()))};
    auto advance = [&](const Size &time, const Size &row, const Size &unit, Value mask) {
      Values given;
      for (int64_t gate : llvm::seq(op.gates()))
        given.push_back(read(inputs, {time, first + row, direction, unit + gate * units}, mask));
      for (int64_t gate : llvm::seq(op.gates())) {
        Value sum = code.load(gates, row * width + unit + gate * units, 1, mask);
        given.push_back(
            arith::AddFOp::create(b, sum, read(bias, {direction, unit + gate * units}, mask)));
      }
      for (int64_t number : llvm::seq(op.states()))
        given.push_back(code.load(state, inState(number, row, unit), 1, mask));
      for (int64_t number = 0; Value wanted : op.getBody()->getTerminator()->getOperands()) {
        Value next = code.evaluate(cell, {}, [&](int64_t at) { return given[at]; }, wanted);
        if (number == 0)
          write(next, 0, {time, first + row, direction, unit}, mask);
        code.store(next, state, inState(number++, row, unit), mask);
      }
    };
    Size longest = lengths ? longestOf(code, first, count) : length;
    code.repeat(0, length, [&](const Size &step) {
      Size time = step + direction * (length - 1 - step * 2), panels = matmul.s.panels;
      // Weights that overflow the cache are read back and forth, so that the latest are still
      // there.
      auto multiply = [&] {
        code.repeat(0, panels, [&](const Size &number) {
          Size panel = number + step % 2 * (panels - 1 - number * 2);
          tiles.run({panel, panel + 1}, {0, count});
        });
      };
      lengths ? code.branch(b.isBelow(time, longest), multiply, [] {}) : multiply();
      eachVector(code, count, [&](const Size &row, const Size &unit, Value mask) {
        if (!lengths)
          return advance(time, row, unit, mask);
        code.branch(
            b.isBelow(time, lengthOf(b, first + row)), [&] { advance(time, row, unit, mask); },
            [&] {
              write(code.splat(b.getF32FloatAttr(0)), 0, {time, first + row, direction, unit},
                    mask);
            });
      });
    });

    eachVector(code, count, [&](const Size &row, const Size &unit, Value mask) {
      for (int64_t number : llvm::seq(op.states()))
        write(code.load(state, inState(number, row, unit), 1, mask), 1,
              {number, direction, first + row, unit}, mask);
    });
  }

  const KernelContext &context;
  mutable RecurrenceOp op;
  View inputs, bias, initial;
  std::optional<View> lengths;
  iree::Buffer outputs, last;
  Size steps, batch;
  /// `width` counts the gates of all units, and `rows` the sequences of a work item.
  int64_t directions, units, width, rows;
};

} // namespace

Values emitOnCpu(const KernelContext &context, RecurrenceOp op) {
  return RecurrenceCode(context, op).emit();
}

} // namespace kiln
