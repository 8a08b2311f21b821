// One step of a tile's reduction: loads one word of the RHS, and feeds the microkernel's
// instruction.
#include "Tiles.h"

namespace kiln {

/// The levels for one term, from words of eight int4, in `kr` times as many lanes.
Value TileCode::nibblesOf(Value words, int64_t term) {
  int64_t kr = s.packing.kr(), width = 32 / kr;
  VectorCode parts(b, kr * lanes);
  Type type = b.getIntegerType(width);
  auto bits = [&](int64_t count) { return parts.splat(b.getIntegerAttr(type, count)); };
  words = b.createOrFold<vector::BitCastOp>(parts.vectorOf(type), words);
  Value high = arith::ShLIOp::create(b, words, bits(width - 4 - 4 * term));
  return s.packing.isSigned ? Value(arith::ShRSIOp::create(b, high, bits(width - 4)))
                            : arith::ShRUIOp::create(b, high, bits(width - 4));
}

Value TileCode::readTerm(int64_t input, const Size &row, int64_t vector, int64_t term) {
  const Packing &packing = s.packing;
  int64_t kr = packing.kr();
  bool isRhs = input == group.rhs;
  Size start = row + (term ? inputs[input].strides[packing.loop] * (term * kr) : 0);
  if (isRhs && packing.kernel->storage == Element::I4) {
    Value levels = nibblesOf(read(input, start, vector, false), term);
    return kr > 1 ? levels : arith::TruncIOp::create(b, vectorOf(b.getI8Type()), levels);
  }
  if (kr == 1 || llvm::is_contained(group.scales, input))
    return read(input, start, vector, !columns.isStatic());
  Value word = VectorCode(b, isRhs ? kr * lanes : kr)
                   .load(inputs[input].memref, start + (isRhs ? kr * lanes * vector : 0));
  if (!isRhs)
    word = vector::ShuffleOp::create(
        b, word, word,
        llvm::map_to_vector(llvm::seq(kr * lanes), [&](int64_t i) { return i % kr; }));
  const Instruction &instruction = *packing.kernel->instruction;
  return widenedIntegers(b, word, typeOf(isRhs ? instruction.rhs : instruction.lhs, b.getContext()),
                         isRhs ? packing.isSigned : packing.isLhsSigned);
}

Value TileCode::rhsOperand(function_ref<Value(int64_t)> read) {
  int64_t kr = s.packing.kr();
  if (sumsLevels() && group.products->zero) {
    Value levels = read(*group.rhs), zeros = read(*group.products->zero);
    zeros = vector::ShuffleOp::create(
        b, zeros, zeros,
        llvm::map_to_vector(llvm::seq(kr * lanes), [&](int64_t i) { return i / kr; }));
    return arith::SubIOp::create(b, levels, arith::ExtSIOp::create(b, levels.getType(), zeros));
  }
  if (!group.weight || group.isDequantised || kr > 1)
    return read(*group.rhs);
  Value unused = splat(group.initial);
  auto operand = [&](int64_t input) { return group.isRhsOrScale(input) ? read(input) : unused; };
  return evaluate(*group.reduction, unused, operand, group.weight);
}

Values TileCode::addScaled(Position position, Values totals, const Values &sums) {
  Value unused = splat(group.initial);
  for (int64_t scale : group.scales)
    if (s.prefetches && tiled.isPacked(scale))
      prefetch(inputs[scale], position(scale, 0) + panelElements(scale), s.nr(), 2);
  for (int64_t vector : llvm::seq(s.vectors)) {
    auto operand = [&](int64_t input) {
      return llvm::is_contained(group.scales, input)
                 ? readTerm(input, position(input, 0), vector, 0)
                 : unused;
    };
    Value scale = evaluate(*group.reduction, unused, operand, group.products->scale);
    for (size_t i = vector; i < totals.size(); i += s.vectors)
      totals[i] = vector::FMAOp::create(b, arith::SIToFPOp::create(b, unused.getType(), sums[i]),
                                        scale, totals[i]);
  }
  return totals;
}

static Value masked(ImplicitLocOpBuilder &b, Value vector, Value bits) {
  Value words = vector::BitCastOp::create(b, cast<VectorType>(bits.getType()), vector);
  return vector::BitCastOp::create(b, cast<VectorType>(vector.getType()),
                                   b.createOrFold<arith::AndIOp>(words, bits));
}

Values TileCode::regrouped(Values sums) {
  if (s.packing.rows() == 1)
    return sums;
  sums.resize(llvm::alignTo(sums.size(), 2 * s.vectors), sums.back());
  for (int64_t i : llvm::seq(std::ssize(sums)))
    if (i / s.vectors % 2 == 0)
      std::tie(sums[i], sums[i + s.vectors]) = swapBlocks(sums[i], sums[i + s.vectors], lanes / 2);
  return sums;
}

Values TileCode::addTerms(Position position, Values totals, int64_t height, const Size &early) {
  const Instruction *instruction = s.packing.kernel->instruction;
  int64_t count = height * s.vectors;
  // The weight of a repeated step is 0, which would make a NaN of an infinity. So both are.
  Value kept;
  if (!early.is(0) && instruction->sum == Element::F32)
    kept = b.createOrFold<arith::SelectOp>(isAtMost(early, 0), splat(b.getI32IntegerAttr(-1)),
                                           splat(b.getI32IntegerAttr(-0x10000)));
  for (int64_t term : llvm::seq(s.packing.terms())) {
    // An input that does not vary along the rows, or along the lanes, is loaded once for them.
    DenseMap<std::tuple<int64_t, int64_t, int64_t>, Value> loaded;
    Values weights(s.vectors);
    for (int64_t i : llvm::seq(count)) {
      auto inRow = [&](int64_t input, int64_t row) {
        int64_t vector = inputs[input].strides[group.vectorLoop].is(0) ? 0 : i % s.vectors;
        Value &value = loaded[{input, row, vector}];
        if (value)
          return value;
        value = readTerm(input, position(input, row), vector, term);
        return value = kept && input == group.lhs() ? masked(b, value, kept) : value;
      };
      int64_t row = i / s.vectors;
      auto operand = [&](int64_t input) {
        return inRow(input, group.isRhsOrScale(input) ? 0 : row);
      };
      if (!instruction) {
        totals[i] = evaluate(*group.reduction, totals[i], operand);
        continue;
      }
      Value lhs = operand(group.lhs()), &whole = weights[i % s.vectors];
      Value rhs = whole ? whole : whole = rhsOperand(operand);
      if (instruction->rows == 2) {
        // The sums of an even row are those of both rows for the first half of the columns.
        auto half = [&](Value first, Value second, int64_t start) -> Value {
          return vector::ShuffleOp::create(
              b, first, second, llvm::to_vector(llvm::seq(start, start + 2 * instruction->kr)));
        };
        Value upper = inRow(group.lhs(), row & ~1), lower = inRow(group.lhs(), row | 1);
        lhs = half(upper, lower, (lanes - 1) * instruction->kr);
        rhs = half(rhs, rhs, row % 2 * 2 * instruction->kr);
      }
      totals[i] = instruction->emit(b, b.target, totals[i], lhs, rhs);
    }
    std::rotate(totals.begin(), totals.begin() + count, totals.end());
  }
  return totals;
}

Value TileCode::weightsAt(const Size &panel, const Size &first, const Shape &at, int64_t term) {
  enterPanel(panel);
  return rhsOperand([&](int64_t input) {
    int64_t each = tiled.isPacked(input) ? tiled.packedWidth(input) / s.nr() : 0;
    Size start = inputs[input].offset + distance(inputs[input], group.reductionLoops, at);
    return readTerm(input, start + first * each, 0, term);
  });
}

} // namespace kiln
