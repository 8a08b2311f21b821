// One step of a tile's reduction, on one word of the shared input.
#include "Tiles.h"

namespace kiln {

/// x[0] * w[0] + x[1] * w[1] for each column, in the form that LLVM makes one instruction of.
Values TileCode::addPairs(Position position, Values totals) {
  auto everyOther = [&](Value products, int64_t first) -> Value {
    auto places = llvm::map_to_vector(llvm::seq(lanes), [&](int64_t i) { return 2 * i + first; });
    return vector::ShuffleOp::create(b, products, products, places);
  };
  auto repeating = llvm::map_to_vector(llvm::seq(2 * lanes), [](int64_t i) { return i % 2; });
  auto loaded = [&](int64_t input, const Size &place, int64_t count) -> Value {
    Value memory = inputs[input].memref;
    return vector::LoadOp::create(b, VectorType::get(count, getElementTypeOrSelf(memory)), memory,
                                  place.materialize(b));
  };
  Type wide = VectorType::get(2 * lanes, b.getI32Type());
  Values weights;
  for (int64_t vector : llvm::seq(s.vectors))
    weights.push_back(arith::ExtSIOp::create(
        b, wide, loaded(*nest.shared, position(*nest.shared, 0) + 2 * lanes * vector, 2 * lanes)));
  for (int64_t row : llvm::seq(std::ssize(totals) / s.vectors)) {
    Value pair = loaded(streamedInput(nest), position(streamedInput(nest), row), 2);
    pair = arith::ExtSIOp::create(b, wide, vector::ShuffleOp::create(b, pair, pair, repeating));
    for (auto [total, weight] :
         llvm::zip(MutableArrayRef(totals).drop_front(row * s.vectors), weights)) {
      Value products = arith::MulIOp::create(b, pair, weight);
      Value even = everyOther(products, 0), odd = everyOther(products, 1);
      total = arith::AddIOp::create(b, total, arith::AddIOp::create(b, even, odd));
    }
  }
  return totals;
}

Values TileCode::addTerms(Position position, Values totals, int64_t height) {
  auto nibble = [&](Value words, int64_t number) -> Value {
    auto bits = [&](int64_t count) {
      return splat(b.getI32IntegerAttr(static_cast<int32_t>(count)));
    };
    Value high = arith::ShLIOp::create(b, words, bits(28 - 4 * number));
    Value level = s.words.areSigned ? Value(arith::ShRSIOp::create(b, high, bits(28)))
                                    : arith::ShRUIOp::create(b, high, bits(28));
    return arith::TruncIOp::create(b, vectorOf(b.getI8Type()), level);
  };
  int64_t count = height * s.vectors;
  for (int64_t term : llvm::seq(s.words.steps)) {
    // An input that does not vary along the rows, or along the lanes, is loaded once for them.
    DenseMap<std::tuple<int64_t, int64_t, int64_t>, Value> loaded;
    for (int64_t i : llvm::seq(count)) {
      totals[i] = evaluate(*nest.reduction, totals[i], [&](int64_t input) {
        int64_t row = nest.isShared(input) ? 0 : i / s.vectors;
        int64_t vector = inputs[input].strides[nest.vectorLoop].is(0) ? 0 : i % s.vectors;
        Value &value = loaded[{input, row, vector}];
        if (value)
          return value;
        Size within = term ? inputs[input].strides[s.words.loop] * term : 0;
        value = read(input, position(input, row) + within, vector, !columns.isStatic());
        return value = input == nest.shared && s.words.steps > 1 ? nibble(value, term) : value;
      });
    }
    std::rotate(totals.begin(), totals.begin() + count, totals.end());
  }
  return totals;
}

} // namespace kiln
