// Sorts each row in one work item: by insertion if only a few keys are wanted, and else by radix.
#include "kiln/Codegen/CPU/Vectors.h"
#include "kiln/Codegen/Common/Emitters.h"
#include "kiln/Codegen/Common/ScalarKernels.h"

namespace kiln {
namespace {

constexpr int64_t kMostInserted = 64, kDigitBits = 8, kDigits = 1 << kDigitBits;

class RowSorter {
public:
  RowSorter(iree::KernelBody &b, const View &keys, const Size &length, const Size &count)
      : b(b), code(b, 1), keys(keys), type(keys.buffer.type.getElementType()),
        length(b.import(length)), count(b.import(count)) {}

  void byInsertion(const Size &row) {
    Value best = b.scratch(count.staticValue(), type);
    auto keep = [&](const Size &slot, Value key, const Size &place) {
      b.store(key, best, slot);
      storeIndex(place, b.result(0), row * count + slot);
    };
    auto insert = [&](const Size &place) {
      Value key = keyAt(row, place);
      auto goesOn = [&](OpBuilder &, Location, ValueRange slot) {
        Size at(b, slot[0]);
        Value isEarlier = isBelow(key, b.load(best, max(at - 1, 0), type));
        scf::ConditionOp::create(b, arith::AndIOp::create(b, b.isBelow(0, at), isEarlier), slot);
      };
      auto shift = [&](OpBuilder &, Location, ValueRange slot) {
        Size at(b, slot[0]);
        keep(at, b.load(best, at - 1, type), loadIndex(b.result(0), row * count + at - 1));
        scf::YieldOp::create(b, (at - 1).materialize(b));
      };
      auto loop = scf::WhileOp::create(b, b.getIndexType(), min(place, count - 1).materialize(b),
                                       goesOn, shift);
      keep({b, loop.getResult(0)}, key, place);
    };
    // The first key is compared with this, though to no effect.
    b.store(arith::ConstantOp::create(b, b.getZeroAttr(type)), best, 0);
    code.repeat(0, min(count, length), insert);
    code.repeat(count, length, [&](const Size &place) {
      code.branch(
          isBelow(keyAt(row, place), b.load(best, count - 1, type)), [&] { insert(place); }, [] {});
    });
  }

  /// From the lowest digit, between the two halves of the row's spare memory.
  void byRadix(const Size &row) {
    int64_t passes = type.getIntOrFloatBitWidth() / kDigitBits;
    Value spare = b.result(1), counts = b.scratch(passes * kDigits, b.getI64Type());
    auto counterOf = [&](const Size &place, const Size &pass) {
      Value shift = arith::IndexCastOp::create(b, type, (pass * kDigitBits).materialize(b));
      Value digit = arith::TruncIOp::create(b, b.getIntegerType(kDigitBits),
                                            arith::ShRUIOp::create(b, keyAt(row, place), shift));
      return pass * kDigits + Size(b, arith::IndexCastUIOp::create(b, b.getIndexType(), digit));
    };
    auto add = [&](const Size &counter) {
      Size old = loadIndex(counts, counter);
      storeIndex(old + 1, counts, counter);
      return old;
    };
    Size first = row * length * 2;
    code.repeat(0, passes * kDigits, [&](const Size &counter) { storeIndex(0, counts, counter); });
    code.repeat(0, length, [&](const Size &place) {
      storeIndex(place, spare, first + place);
      for (int64_t pass : llvm::seq(passes))
        add(counterOf(place, pass));
    });
    auto sortByDigit = [&](const Size &pass, const Values &half) {
      Size from(b, half[0]), to = length - from;
      // All keys may share a digit, as small integers do.
      Value differ = b.isBelow(loadIndex(counts, counterOf(0, pass)), length);
      auto distribute = [&] {
        code.repeat(pass * kDigits, (pass + 1) * kDigits, {Size(0).materialize(b)},
                    [&](const Size &counter, const Values &start) {
                      Size own = loadIndex(counts, counter);
                      storeIndex({b, start[0]}, counts, counter);
                      return Values{(Size(b, start[0]) + own).materialize(b)};
                    });
        code.repeat(0, length, [&](const Size &rank) {
          Size place = loadIndex(spare, first + from + rank);
          storeIndex(place, spare, first + to + add(counterOf(place, pass)));
        });
      };
      code.branch(differ, distribute, [] {});
      return Values{arith::SelectOp::create(b, differ, to.materialize(b), half[0])};
    };
    Size sorted(b,
                code.repeat(0, min(length, 1) * passes, {Size(0).materialize(b)}, sortByDigit)[0]);
    code.repeat(0, min(count, length), [&](const Size &rank) {
      storeIndex(loadIndex(spare, first + sorted + rank), b.result(0), row * count + rank);
    });
  }

private:
  Value keyAt(const Size &row, const Size &place) { return readView(b, keys, {row, place}); }
  Value isBelow(Value x, Value y) {
    return arith::CmpIOp::create(b, arith::CmpIPredicate::ult, x, y);
  }
  Size loadIndex(Value memory, const Size &position) {
    Value number = b.load(memory, position, getElementTypeOrSelf(memory));
    return {b, arith::IndexCastOp::create(b, b.getIndexType(), number)};
  }
  void storeIndex(const Size &index, Value memory, const Size &position) {
    b.store(arith::IndexCastOp::create(b, getElementTypeOrSelf(memory), index.materialize(b)),
            memory, position);
  }

  iree::KernelBody &b;
  VectorCode code;
  const View &keys;
  Type type;
  Size length, count;
};

} // namespace

Values emitOnCpu(const KernelContext &context, SortOp op) {
  View keys = context.views.of(op.getKeys());
  Size length = context.views.shape(op.getKeys())[1];
  SmallVector<iree::Buffer, 2> results{context.views.buffer(op.getResult())};
  results[0].value = {};
  Size rows = results[0].shape[0], count = results[0].shape[1];
  bool inserts = count.staticValue() > 0 && count.staticValue() <= kMostInserted;
  if (!inserts) {
    Shape shape{rows, 2, length};
    Type index = context.b.getIntegerType(llvm::isUInt<31>(length.staticValue()) ? 32 : 64);
    results.push_back({{}, RankedTensorType::get(staticShape(shape), index), shape});
  }
  Size rowsEach = max(kGrain / max(length, 1), 1);
  auto emit = [&](iree::KernelBody &b) {
    RowSorter sorter(b, keys, length, count);
    Size first = b.item * b.import(rowsEach), end = min(first + b.import(rowsEach), b.import(rows));
    Size row(b, b.enterLoop(first, end).getInductionVar());
    inserts ? sorter.byInsertion(row) : sorter.byRadix(row);
  };
  return {context.dispatch("sort", ceilDiv(rows, rowsEach), keys.buffer, results, emit)[0]};
}

} // namespace kiln
