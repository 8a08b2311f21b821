// The steps of an RNN, GRU or LSTM, as a kiln.recurrence.
#include "Pointwise.h"
#include "kiln/Dialect/Kiln/Kiln.h"

namespace kiln::to_linalg {
namespace {

using Scalars = SmallVector<Scalar, 4>;

/// One unit's next state, from the gates of the input, those of the hidden state, and its state.
struct Cell {
  StringLiteral name;
  int64_t gates, states;
  Scalars (*next)(ArrayRef<Scalar> input, ArrayRef<Scalar> hidden, ArrayRef<Scalar> state);
};

Scalar squashed(Scalar x) { return x.apply<math::TanhOp>(); }

Scalars lstm(ArrayRef<Scalar> input, ArrayRef<Scalar> hidden, ArrayRef<Scalar> state) {
  auto gate = [&](size_t number) { return input[number] + hidden[number]; };
  Scalar kept = sigmoid(gate(1)) * state[1], admitted = sigmoid(gate(0));
  Scalar memory = kept + admitted * squashed(gate(2)), emitted = sigmoid(gate(3));
  return {emitted * squashed(memory), memory};
}

Scalars gru(ArrayRef<Scalar> input, ArrayRef<Scalar> hidden, ArrayRef<Scalar> state) {
  Scalar reset = sigmoid(input[0] + hidden[0]), keep = sigmoid(input[1] + hidden[1]);
  Scalar candidate = squashed(input[2] + reset * hidden[2]);
  return {(state[0] - candidate) * keep + candidate};
}

Scalars tanhCell(ArrayRef<Scalar> input, ArrayRef<Scalar> hidden, ArrayRef<Scalar>) {
  return {squashed(input[0] + hidden[0])};
}

Scalars reluCell(ArrayRef<Scalar> input, ArrayRef<Scalar> hidden, ArrayRef<Scalar>) {
  Scalar sum = input[0] + hidden[0];
  return {(sum < 0).select(sum.like(0), sum)};
}

constexpr Cell kCells[] = {
    {"lstm", 4, 2, lstm}, {"gru", 3, 1, gru}, {"tanh", 1, 1, tanhCell}, {"relu", 1, 1, reluCell}};

} // namespace

static Lowered recurrence(Builder &b, Tensor inputs, Tensor weight, Tensor bias, Tensor initial,
                          std::optional<Tensor> lengths, StringRef name) {
  const Cell *cell = llvm::find_if(kCells, [&](const Cell &x) { return x.name == name; });
  if (cell == std::end(kCells) || inputs.rank() != 4 || initial.rank() != 4 ||
      !b.requireEqual(inputs.size(1), initial.size(2)))
    return refuse("it needs a known cell, and inputs and a state of rank 4 with one batch");
  if (lengths && (lengths->rank() != 1 || !b.requireEqual(inputs.size(1), lengths->size(0))))
    return refuse("it needs one length for each sequence");
  Indices shape = inputs.shape().with(3, initial.size(3));
  Value init = b.empty(shape, inputs.dtype());
  auto op = RecurrenceOp::create(b, init.getType(), Value(initial).getType(), inputs, weight, bias,
                                 init, initial, lengths ? Value(*lengths) : Value());
  {
    OpBuilder::InsertionGuard guard(b);
    Block *body = b.createBlock(&op.getCell());
    auto arguments = [&](int64_t count) {
      return llvm::map_to_vector(llvm::seq(count), [&](int64_t) {
        return Scalar(b, body->addArgument(inputs.dtype(), b.getLoc()), inputs.dtype());
      });
    };
    auto input = arguments(cell->gates), hidden = arguments(cell->gates);
    YieldOp::create(b,
                    llvm::to_vector_of<Value>(cell->next(input, hidden, arguments(cell->states))));
  }
  return {b.wrap(op.getOutputs(), inputs.dtype(), shape),
          b.wrap(op.getLast(), inputs.dtype(), initial.shape())};
}

void addRecurrenceRules(LinalgRules &rules) { rules.add("kiln.recurrence", recurrence); }

} // namespace kiln::to_linalg
