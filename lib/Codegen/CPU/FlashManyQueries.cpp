// Attention for a block of queries, which lie along the lanes. Both matmuls then take single
// numbers of the keys and values, which need no transposing, and the softmax never crosses lanes.
#include "FlashAttention.h"
#include "kiln/Support/Math.h"

namespace kiln {

/// The vectors of queries in a block.
constexpr int64_t kQueryVectors = 2;

namespace {

class ManyQueries : FlashCode {
public:
  ManyQueries(iree::KernelBody &b, const FlashAttention &a)
      : FlashCode(b, a), block(kQueryVectors * lanes), height(b.target.getVectorRegisters() / 4),
        stride(std::max(vectorsFor(std::max(a.depth, a.width)) * lanes,
                        llvm::divideCeilSigned(a.width, height) * height)),
        instruction(a.key.buffer.type.getElementType().isBF16() && kHalfDot.runsOn(b.target, lanes)
                        ? kHalfDot
                        : kFma),
        kr(instruction.kr) {
    int64_t used = 0;
    auto take = [&](int64_t floats) { return std::exchange(used, used + floats); };
    queries = take(stride * block);
    sums = take(stride * block);
    scores = take(kKeysPerBlock * block);
    added = take(kKeysPerBlock * block);
    peaks = take(block);
    totals = take(block);
    staged = take(kKeysPerBlock * stride);
    memory = b.scratch(used, b.getF32Type());
  }

  void emit() {
    Shape item = b.unflatten(b.item, b.import({a.batches, a.heads, ceilDiv(a.queries, block)}));
    start = {item[0], item[1], item[2] * block};
    for (int64_t vector : llvm::seq(wordVectors()))
      storeTransposed(queries + vector * lanes * block, [&](const Row &row) {
        Value words = readWords(a.query, row, vector);
        return kr == 1 ? scaled(words) : words;
      });
    repeat(0, stride * kQueryVectors,
           [&](const Size &i) { store(number(0), memory, sums + i * lanes); });
    put(peaks, 0, Values(kQueryVectors, lowestPeak()));
    put(totals, 0, Values(kQueryVectors, number(0)));
    eachBlock(visibleKeys(block, [&](const Size &number) { return queryAt(number); }),
              [&](const Size &first, const Size &count) { addBlock(first, count); });
    finish();
  }

private:
  /// Those past the end repeat the last one.
  Row queryAt(const Size &number) {
    return {start.batch, start.head, min(start.position + number, b.import(a.queries) - 1)};
  }

  // A row of scratch memory has a number for each query.

  Values get(int64_t part, const Size &row) {
    return llvm::map_to_vector(llvm::seq(kQueryVectors), [&](int64_t vector) {
      return load(memory, part + row * block + vector * lanes);
    });
  }
  void put(int64_t part, const Size &row, const Values &vectors) {
    for (int64_t vector : llvm::seq(kQueryVectors))
      store(vectors[vector], memory, part + row * block + vector * lanes);
  }

  /// Fills as many rows as a vector has lanes, from a vector for each query.
  void storeTransposed(const Size &position, function_ref<Value(const Row &)> vectorOf) {
    repeat(0, kQueryVectors, [&](const Size &vector) {
      Values rows = transposed(llvm::map_to_vector(llvm::seq(lanes), [&](int64_t lane) {
        return vectorOf(queryAt(vector * lanes + lane));
      }));
      for (int64_t row : llvm::seq(lanes))
        store(rows[row], memory, position + row * block + vector * lanes);
    });
  }

  Value scaled(Value scores) { return arith::MulFOp::create(b, scores, number(a.scale)); }

  // A word is a float32, or the bits of two bfloat16 that are steps of one sum.

  /// Rounds half up, which is exact for numbers that were bfloat16.
  Value paired(Value first, Value second) {
    auto constant = [&](int32_t bits) { return splat(b.getI32IntegerAttr(bits)); };
    auto rounded = [&](Value x) -> Value {
      return arith::AddIOp::create(b, arith::BitcastOp::create(b, vectorOf(b.getI32Type()), x),
                                   constant(0x8000));
    };
    Value low = arith::ShRUIOp::create(b, rounded(first), constant(16));
    Value high = arith::AndIOp::create(b, rounded(second), constant(-0x10000));
    return arith::BitcastOp::create(b, first.getType(), arith::OrIOp::create(b, low, high));
  }

  /// Word number `word` of `count` steps.
  Value wordOf(const Size &word, const Size &count, function_ref<Value(const Size &)> step) {
    if (kr == 1)
      return step(word);
    Value first = step(2 * word), second = step(min(2 * word + 1, count - 1));
    return paired(
        first, b.createOrFold<arith::SelectOp>(isAtMost(2 * word + 2, count), second, number(0)));
  }

  int64_t wordVectors() const { return llvm::divideCeilSigned(vectorsFor(a.depth), kr); }
  /// Of a query or a key.
  Value readWords(const View &view, const Row &row, int64_t vector) {
    return wordOf(vector, vectorsFor(a.depth),
                  [&](const Size &part) { return read(view, row, part.staticValue(), a.depth); });
  }

  /// Copies rows of keys or values, so that they are words and close together.
  void stage(const Size &rows, int64_t vectors, function_ref<Value(const Size &, int64_t)> words) {
    repeat(0, rows, [&](const Size &row) {
      for (int64_t vector : llvm::seq(vectors))
        store(words(row, vector), memory, staged + row * stride + vector * lanes);
    });
  }

  Value unpacked(Value words) {
    return b.createOrFold<vector::BitCastOp>(
        VectorType::get(kr * lanes, typeOf(instruction.lhs, b.getContext())), words);
  }

  /// A tile of `height` rows. Its step k adds row k of `part`, times a staged number for each row.
  Values multiply(int64_t part, const Size &steps,
                  function_ref<Size(int64_t row, const Size &k)> position) {
    return repeat(
        0, steps, Values(height * kQueryVectors, number(0)), [&](const Size &k, Values tile) {
          Values vectors = get(part, k);
          for (int64_t row : llvm::seq(height)) {
            Value factor = load(memory, staged + position(row, k), 0);
            for (auto [i, vector] : llvm::enumerate(vectors)) {
              Value &sum = tile[row * kQueryVectors + i];
              sum = instruction.emit(b, b.target, sum, unpacked(factor), unpacked(vector));
            }
          }
          return tile;
        });
  }

  Value withoutFuture(Value score, const Size &key, int64_t vector) {
    // The lanes of the queries before the key.
    Value isBefore = mask(key - start.position - vector * lanes);
    return arith::SelectOp::create(b, isBefore, number(-kInfinity), score);
  }

  /// Turns the scores into weights, and gives the factors for what was summed before.
  Values softmax(const Size &first, const Size &count) {
    if (a.mask)
      repeat(0, ceilDiv(count, lanes), [&](const Size &part) {
        storeTransposed(added + part * (lanes * block), [&](const Row &row) {
          return readMask(row, first + part * lanes, count - part * lanes);
        });
      });
    Values before = get(peaks, 0);
    Values peak = repeat(0, count, before, [&](const Size &key, Values most) {
      Values row = get(scores, key);
      for (int64_t i : llvm::seq(kQueryVectors)) {
        if (a.isCausal)
          row[i] = withoutFuture(row[i], first + key, i);
        if (a.mask)
          row[i] = arith::AddFOp::create(b, row[i], get(added, key)[i]);
        most[i] = higher(most[i], row[i]);
      }
      if (a.mask || a.isCausal)
        put(scores, key, row);
      return most;
    });
    Values total =
        repeat(0, count, Values(kQueryVectors, number(0)), [&](const Size &key, Values sum) {
          Values row = get(scores, key);
          for (int64_t i : llvm::seq(kQueryVectors))
            sum[i] = arith::AddFOp::create(b, sum[i], row[i] = weightOf(row[i], peak[i]));
          put(scores, key, row);
          return sum;
        });
    Values factors;
    for (int64_t i : llvm::seq(kQueryVectors)) {
      factors.push_back(weightOf(before[i], peak[i]));
      total[i] = vector::FMAOp::create(b, get(totals, 0)[i], factors[i], total[i]);
    }
    put(peaks, 0, peak);
    put(totals, 0, total);
    return factors;
  }

  void addBlock(const Size &first, const Size &count) {
    auto rowOf = [](const Values &tile, int64_t row) {
      return Values(ArrayRef(tile).slice(row * kQueryVectors, kQueryVectors));
    };
    auto keyAt = [&](const Size &key) {
      return Row{start.batch, start.head / a.group, first + key};
    };
    stage(count, wordVectors(),
          [&](const Size &key, int64_t vector) { return readWords(a.key, keyAt(key), vector); });
    repeat(0, ceilDiv(count, height), [&](const Size &number) {
      Values tile = multiply(queries, std::min(a.depth, wordVectors() * lanes),
                             [&](int64_t row, const Size &feature) {
                               return (number * height + row) * stride + feature;
                             });
      // Scaled queries would no longer be bfloat16.
      for (Value &score : tile)
        score = kr == 1 ? score : scaled(score);
      for (int64_t row : llvm::seq(height))
        put(scores, number * height + row, rowOf(tile, row));
    });
    Values factors = softmax(first, count);
    Size words = ceilDiv(count, kr);
    if (kr > 1)
      repeat(0, words, [&](const Size &word) {
        put(scores, word, llvm::map_to_vector(llvm::seq(kQueryVectors), [&](int64_t i) {
              return wordOf(word, count, [&](const Size &key) { return get(scores, key)[i]; });
            }));
      });
    stage(words, vectorsFor(a.width), [&](const Size &word, int64_t vector) {
      return wordOf(word, count,
                    [&](const Size &key) { return read(a.value, keyAt(key), vector, a.width); });
    });
    repeat(0, ceilDiv(a.width, height), [&](const Size &number) {
      Values tile = multiply(scores, words, [&](int64_t row, const Size &key) {
        return key * stride + number * height + row;
      });
      for (int64_t row : llvm::seq(height)) {
        Values next = rowOf(tile, row), old = get(sums, number * height + row);
        for (int64_t i : llvm::seq(kQueryVectors))
          next[i] = vector::FMAOp::create(b, old[i], factors[i], next[i]);
        put(sums, number * height + row, next);
      }
    });
  }

  void finish() {
    repeat(0, kQueryVectors, [&](const Size &part) {
      Value divisor = divisorFor(load(memory, totals + part * lanes));
      Value factor = arith::DivFOp::create(b, number(1), divisor);
      for (int64_t vector : llvm::seq(vectorsFor(a.width))) {
        Values rows = transposed(llvm::map_to_vector(llvm::seq(lanes), [&](int64_t i) -> Value {
          Value sum = load(memory, sums + (vector * lanes + i) * block + part * lanes);
          return arith::MulFOp::create(b, sum, factor);
        }));
        for (int64_t lane : llvm::seq(lanes))
          store(rows[lane], memory, staged + (part * lanes + lane) * stride + vector * lanes);
      }
    });
    repeat(0, min(b.import(a.queries) - start.position, block), [&](const Size &number) {
      for (int64_t vector : llvm::seq(vectorsFor(a.width)))
        writeResult(load(memory, staged + number * stride + vector * lanes), queryAt(number),
                    vector);
    });
  }

  /// The queries of a block, the rows of a tile, and the floats of a staged key or value.
  const int64_t block, height, stride;
  const Instruction &instruction;
  const int64_t kr;
  Value memory;
  /// Where these start in that memory.
  int64_t queries, sums, scores, added, peaks, totals, staged;
  Row start;
};

} // namespace

Value emitManyQueries(const KernelContext &context, const FlashAttention &a) {
  Size blocks = ceilDiv(a.queries, kQueryVectors * context.target().lanes());
  Value result =
      context.dispatch("flash_attention_" + a.sizes(), a.batches * a.heads * blocks, a.inputs(),
                       a.result, [&](iree::KernelBody &b) { ManyQueries(b, a).emit(); })[0];
  if (a.bounds.empty() && !a.isCausal)
    noteOperations(result, a.batches * a.heads * a.queries * a.keys * (2 * (a.depth + a.width)));
  return result;
}

} // namespace kiln
