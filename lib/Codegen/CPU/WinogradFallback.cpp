#include "WinogradFallback.h"

namespace kiln {

/// An output is off by a few rounding errors of the products. So at each pixel, some filter's must
/// reach this share of their mean size. In a ResNet it is typically several times that mean.
constexpr double kLeastShareOfProducts = 1.0 / 8;
/// Products that add up to less cannot overflow on their way to an output.
constexpr double kLargestProducts = 0x1p120;

Value isAccurate(VectorCode &code, const WinogradTile &tile, const Values &products,
                 const Values &outputs) {
  using enum arith::CmpFPredicate;
  iree::KernelBody &b = code.b;
  auto magnitudeOf = [&](Value x) -> Value { return math::AbsFOp::create(b, x); };
  auto number = [&](double x) { return code.splat(b.getF32FloatAttr(static_cast<float>(x))); };
  auto inAnyLane = [&](Value holds) -> Value {
    return vector::ReductionOp::create(b, vector::CombiningKind::OR, holds);
  };

  // In a tree, so that no addition waits long. A NaN survives it, and fails each comparison.
  Values terms = llvm::map_to_vector(products, magnitudeOf);
  for (size_t next = 0; next + 1 < terms.size(); next += 2)
    terms.push_back(arith::AddFOp::create(b, terms[next], terms[next + 1]));
  Value total = code.acrossLanes(
      terms.back(), [&](Value x, Value y) -> Value { return arith::AddFOp::create(b, x, y); });
  auto count = static_cast<double>(std::ssize(products) * code.lanes);
  Value least = arith::MulFOp::create(b, total, number(kLeastShareOfProducts / count));

  Value result = inAnyLane(arith::CmpFOp::create(b, OLT, total, number(kLargestProducts)));
  for (int64_t slot : llvm::seq(std::ssize(outputs))) {
    Value passes = inAnyLane(arith::CmpFOp::create(b, OGE, magnitudeOf(outputs[slot]), least));
    for (auto [step, existing] :
         llvm::zip(std::array{slot / tile.side, slot % tile.side}, tile.counts))
      passes = b.createOrFold<arith::OrIOp>(passes, code.isAtMost(existing, step));
    result = arith::AndIOp::create(b, result, passes);
  }
  return result;
}

void sumDirectly(VectorCode &code, const WinogradTile &tile, const ContractionGroup &group,
                 const ConvolutionLoops &loops, const TiledGroup &direct, Value sums) {
  // The sums of so many rows fit the registers of any CPU.
  constexpr int64_t kRows = 2;
  iree::KernelBody &b = code.b;
  TileCode filters(b, direct);
  Memory image = code.import(group.inputs[group.lhs()]);
  const Size &filter = tile.corner[group.vectorLoop];
  Size panel = filter / direct.s.nr(), first = filter - filters.firstColumn(panel);
  int64_t terms = direct.s.packing.terms();
  Values zeros(kRows * tile.side, code.splat(group.initial));
  Shape window{3, 3, group.iterations(loops.slices)};

  auto sumChannels = [&](const Size &row, const Shape &tap) {
    Shape starts, at = tile.corner;
    std::tie(at[loops.taps[0]], at[loops.taps[1]]) = std::pair(tap[0], tap[1]);
    for (int64_t loop : loops.slices)
      at[loop] = tap[2];
    for (int64_t slot : llvm::seq(std::ssize(zeros))) {
      Shape steps{row + slot / tile.side, slot % tile.side};
      for (auto [loop, step, existing] : llvm::zip(loops.plane, steps, tile.counts))
        at[loop] = tile.corner[loop] + min(step, existing - 1);
      starts.push_back(positionOf(image.offset, image.strides, at));
    }
    auto addWord = [&](const Size &word, Values totals) {
      Shape place = llvm::map_to_vector<4>(direct.group.reductionLoops, [&](int64_t loop) {
        return loop == loops.channel ? word : at[loop];
      });
      for (int64_t term : llvm::seq(terms)) {
        Value weights = filters.weightsAt(panel, first, place, term);
        for (auto [total, start] : llvm::zip(totals, starts))
          total = vector::FMAOp::create(b, code.load(image.memref, start + word * terms + term, 0),
                                        weights, total);
      }
      return totals;
    };
    return code.repeat(0, direct.group.extents[loops.channel], zeros, addWord);
  };
  code.repeat(0, tile.side / kRows, [&](const Size &group) {
    Values totals = code.nested(window, zeros, [&](const Shape &tap, Values soFar) {
      for (auto [total, part] : llvm::zip(soFar, sumChannels(group * kRows, tap)))
        total = arith::AddFOp::create(b, total, part);
      return soFar;
    });
    for (Size slot = group * std::ssize(totals); Value total : totals)
      code.store(total, sums, std::exchange(slot, slot + 1) * code.lanes);
  });
}

} // namespace kiln
