// Flash attention. For each block of keys, a workgroup's teams multiply queries by keys, its
// threads turn the scores into weights, and the teams multiply those by the values. Each step
// passes its result on through shared memory, so any microkernel will do.
#include "kiln/Codegen/Common/Emitters.h"
#include "kiln/Codegen/Common/FlashAttention.h"
#include "kiln/Codegen/Common/ScalarKernels.h"
#include "kiln/Codegen/GPU/AttentionSchedule.h"
#include "kiln/Support/Math.h"

namespace kiln {
namespace {

/// A part's record for a query is its peak, its total, two unused numbers, and its sums.
constexpr int64_t kRecordHead = 4;

/// Between float32 and a 16-bit float.
Scalar convertedFloat(ImplicitLocOpBuilder &b, Value value, Type type) {
  Scalar x(b, value, value.getType());
  if (x.dtype() == type)
    return x;
  return x.dtype().isBF16() ? widenBFloat16(b, x)
         : type.isBF16()    ? roundToBFloat16(b, x)
                            : x.to(type);
}

/// Ignores a score of NaN, which still spreads through its weight.
Scalar higher(Scalar peak, Scalar score) { return (score > peak).select(score, peak); }

/// Where all keys are hidden, a peak of -inf would make NaN of their weights.
Scalar lowestPeak(ImplicitLocOpBuilder &b) {
  return Scalar::constant(b, std::numeric_limits<float>::lowest(), b.getF32Type());
}

Scalar weightOf(iree::KernelBody &b, Scalar score, Scalar peak) {
  return b.target.isVulkan() ? float32Exp(b, score - peak) : (score - peak).apply<math::ExpOp>();
}

Scalar divisorFor(Scalar total) { return equal(total, 0).select(total.like(1), total); }

class WorkgroupAttention {
public:
  WorkgroupAttention(Workgroup &workgroup, const FlashAttention &a, const AttentionSchedule &s,
                     int64_t parts)
      : workgroup(workgroup), b(workgroup.b), a(a), s(s), parts(parts),
        perWord(elementsInWord(s.operand)), rows(b.import(a.queries) * a.group),
        item(b.unflatten(
            b.item, {b.import(a.batches), a.heads / a.group, ceilDiv(rows, s.queries), parts})),
        place(b.unflatten(workgroup.thread, {s.queries, s.threadsPerQuery()})),
        own(queryAt(place[0])), shared(workgroup.shared(s.products.end(), b.getI32Type())) {}

  void emit() {
    findKeys();
    // The peak, the thread's share of the total, and its sums.
    Values state(2 + s.value.rows / s.threadsPerQuery(), number(0));
    state[0] = lowestPeak(b);
    auto branch = scf::IfOp::create(
        b, b.isBelow(firstKey, endKey),
        [&](OpBuilder &, Location) { scf::YieldOp::create(b, sumOverKeys(state)); },
        [&](OpBuilder &, Location) { scf::YieldOp::create(b, state); });
    finish(branch.getResults());
  }

private:
  Scalar number(double value) const { return Scalar::constant(b, value, b.getF32Type()); }
  Scalar scalar(Value value) const { return {b, value, value.getType()}; }

  /// The batch, head and position of a row of the tile. Heads that share keys share tiles, and rows
  /// past the end repeat the last.
  Shape queryAt(const Size &row) const {
    Shape at =
        b.unflatten(min(item[2] * s.queries + row, rows - 1), {b.import(a.queries), a.group});
    return {item[0], item[1] * a.group + at[1], at[0]};
  }

  /// Those that any of the tile's queries can see, and of them this part's.
  void findKeys() {
    endKey = b.import(a.keys);
    if (!a.bounds.empty()) {
      auto widen = [&](OpBuilder &, Location, Value row, ValueRange span) {
        auto bound = [&](const View &view) -> Size {
          return {b, arith::IndexCastOp::create(b, b.getIndexType(),
                                                readView(b, view, queryAt({b, row})))};
        };
        scf::YieldOp::create(b, Values{min({b, span[0]}, bound(a.bounds[0])).materialize(b),
                                       max({b, span[1]}, bound(a.bounds[1])).materialize(b)});
      };
      Value zero = Size(0).materialize(b);
      auto loop =
          scf::ForOp::create(b, zero, min(rows, s.queries).materialize(b), Size(1).materialize(b),
                             Values{endKey.materialize(b), zero}, widen);
      firstKey = {b, loop.getResult(0)};
      endKey = {b, loop.getResult(1)};
    }
    if (a.isCausal)
      endKey = min(endKey, queryAt(s.queries - 1)[2] + 1);
    if (parts == 1)
      return;
    Size length = ceilDiv(max(endKey - firstKey, 0), parts * s.keys) * s.keys;
    firstKey = firstKey + item[3] * length;
    endKey = min(endKey, firstKey + length);
  }

  /// The next block's keys and values are on their way while one is worked on.
  Values sumOverKeys(Values start) {
    Values queries;
    eachChunk(s.query, [&](const Size &row, const Size &word) {
      fetch(a.query, queryAt(row), word * perWord, a.depth, queries);
    });
    size_t kept = start.size();
    start.append(fetchBlock(firstKey));
    queries = iree::scalarsOf(b, queries);
    ArrayRef<Value> rest = queries;
    storeRows(s.query, rest);

    auto body = [&](OpBuilder &, Location, Value index, ValueRange carried) {
      Size first(b, index);
      storeBlock(first, iree::scalarsOf(b, carried.drop_front(kept)));
      Values state = carried.take_front(kept), next = fetchBlock(first + s.keys);
      multiply(s.query, s.key);
      Scalar shrinking = weigh(first, state[0], state[1]);
      multiply(s.weights, s.value);
      for (auto [sum, term] : llvm::zip(MutableArrayRef(state).drop_front(2), share(s.value.rows)))
        sum = math::FmaOp::create(b, sum, shrinking, term);
      state.append(next);
      scf::YieldOp::create(b, state);
    };
    auto loop = scf::ForOp::create(b, firstKey.materialize(b), endKey.materialize(b),
                                   Size(s.keys).materialize(b), start, body);
    return loop.getResults().take_front(kept);
  }

  /// Deals out a grid, of which the last dimension goes to neighbouring threads. If the threads do
  /// not divide it, some repeat the last place.
  void eachOf(int64_t outer, int64_t inner, function_ref<void(const Size &, const Size &)> body) {
    for (int64_t count = outer * inner, start = 0; start < count; start += s.threads) {
      Size flat = workgroup.thread + start;
      Shape at =
          b.unflatten(start + s.threads > count ? min(flat, count - 1) : flat, {outer, inner});
      body(at[0], at[1]);
    }
  }

  void eachChunk(const SharedMatrix &matrix, function_ref<void(const Size &, const Size &)> body) {
    eachOf(matrix.rows, matrix.words / kChunkWords,
           [&](const Size &row, const Size &chunk) { body(row, chunk * kChunkWords); });
  }

  int64_t chunkLength() const { return kChunkWords * perWord; }

  /// Appends a chunk of a row's features as they come from memory, since any work on them would
  /// wait for it. Those past the row's end are others.
  void fetch(const View &view, const Shape &row, const Size &feature, int64_t features,
             Values &fetched) {
    int64_t length = alignedLength(view, runLength(features, chunkLength()));
    Size start =
        positionOf(b.import(view.offset), b.import(view.strides), {row[0], row[1], row[2], 0});
    for (int64_t step = 0; step < chunkLength(); step += length)
      fetched.append(b.loadRun(b.memory(view.buffer.value),
                               start + min(feature + step, features - length), length,
                               view.buffer.type.getElementType()));
  }

  /// Takes a chunk from the front of `fetched`, as operands of the microkernel.
  Values take(ArrayRef<Value> &fetched) {
    Values chunk;
    for (Value element : fetched.take_front(chunkLength()))
      chunk.push_back(convertedFloat(b, element, s.operand));
    fetched = fetched.drop_front(chunkLength());
    return chunk;
  }

  Value zeroUnless(Value condition, Value value) {
    Value zero = arith::ConstantOp::create(b, b.getZeroAttr(value.getType()));
    return b.createOrFold<arith::SelectOp>(condition, value, zero);
  }

  void storeRows(const SharedMatrix &matrix, ArrayRef<Value> &fetched) {
    eachChunk(matrix, [&](const Size &row, const Size &word) {
      Values chunk = take(fetched);
      for (auto [step, element] : llvm::enumerate(chunk))
        if (a.depth < matrix.words * perWord)
          element =
              zeroUnless(b.isBelow(word * perWord + static_cast<int64_t>(step), a.depth), element);
      b.storeRun(asWords(b, chunk), shared, matrix.at(row, word));
    });
  }

  /// For a chunk of features, and the keys of one word.
  void eachOfValues(function_ref<void(const Size &feature, const Size &word)> body) {
    eachOf(s.value.rows / chunkLength(), s.value.words,
           [&](const Size &chunk, const Size &word) { body(chunk * chunkLength(), word); });
  }

  Values fetchBlock(const Size &first) {
    Values fetched;
    auto keyAt = [&](const Size &key) {
      return Shape{item[0], item[1], min(first + key, endKey - 1)};
    };
    eachChunk(s.key, [&](const Size &key, const Size &word) {
      fetch(a.key, keyAt(key), word * perWord, a.depth, fetched);
    });
    eachOfValues([&](const Size &feature, const Size &word) {
      for (int64_t half : llvm::seq(perWord))
        fetch(a.value, keyAt(word * perWord + half), feature, a.width, fetched);
    });
    return fetched;
  }

  void storeBlock(const Size &first, ArrayRef<Value> fetched) {
    storeRows(s.key, fetched);
    eachOfValues([&](const Size &feature, const Size &word) {
      SmallVector<Values> columns(chunkLength());
      for (int64_t half : llvm::seq(perWord)) {
        // A weight of 0 would not hide an infinity.
        Value exists = b.isBelow(first + word * perWord + half, endKey);
        for (auto [column, element] : llvm::zip(columns, take(fetched)))
          column.push_back(zeroUnless(exists, element));
      }
      for (int64_t step : llvm::seq(chunkLength()))
        b.storeRun(asWords(b, columns[step]), shared, s.value.at(feature + step, word));
    });
  }

  /// Stores lhs @ rhs.T as the products, between two barriers.
  void multiply(const SharedMatrix &lhs, const SharedMatrix &rhs) {
    const Multiplier &step = *s.kernel->multiplier;
    int64_t lanes = step.lanes(b.target), teams = s.threads / lanes;
    int64_t rowBlocks = lhs.rows / step.mr, columnBlocks = rhs.rows / step.nr;
    int64_t rowTeams = std::gcd(teams, rowBlocks);
    int64_t columnTeams = std::gcd(teams / rowTeams, columnBlocks);
    // A team loads the least for a square of blocks.
    while (rowTeams > 1 && columnBlocks / columnTeams % 2 == 0 &&
           columnBlocks / columnTeams >= 4 * rowBlocks / rowTeams) {
      rowTeams /= 2;
      columnTeams *= 2;
    }
    workgroup.barrier();
    {
      OpBuilder::InsertionGuard guard(b);
      int64_t used = rowTeams * columnTeams;
      if (used < teams)
        b.enterIfBelow(workgroup.thread, used * lanes);
      Shape at = b.unflatten(workgroup.thread, {rowTeams, columnTeams, lanes});
      Team team{b, at[2], shared, s.operand, b.getF32Type()};
      TeamBlocks blocks{step,
                        team,
                        {at[0], rowTeams, rowBlocks / rowTeams},
                        {at[1], columnTeams, columnBlocks / columnTeams}};
      Values sums = blocks.zeros();
      for (int64_t word = 0; word < lhs.words; word += step.words)
        blocks.multiply(sums, lhs.at(0, word), rhs.at(0, word), lhs.stride());
      blocks.store(sums, s.products.start, s.products.stride(), 0, blocks.rows.count);
    }
    workgroup.barrier();
  }

  /// The threads of a query take turns at runs of its columns.
  int64_t runOf(int64_t columns) const {
    return runLength(columns / s.threadsPerQuery(), kChunkWords);
  }
  Size columnOf(int64_t index, int64_t columns) const {
    int64_t run = runOf(columns);
    return (place[1] + index / run * s.threadsPerQuery()) * run + index % run;
  }

  /// This thread's of the products.
  Values share(int64_t columns) {
    Values values;
    for (int64_t index = 0; index < columns / s.threadsPerQuery(); index += runOf(columns))
      values.append(loadWords(b, shared, s.products.at(place[0], columnOf(index, columns)),
                              runOf(columns), b.getF32Type()));
    return values;
  }

  Scalar overQuery(Scalar value, function_ref<Scalar(Scalar, Scalar)> combine) {
    for (int64_t mask = s.threadsPerQuery() / 2; mask > 0; mask /= 2)
      value = combine(value, scalar(workgroup.shuffleXor(value, mask)));
    return value;
  }

  /// Stores the block's weights, and returns the factor by which earlier ones shrink.
  Scalar weigh(const Size &first, Value &peak, Value &total) {
    Values scores = share(s.keys);
    Size end = a.isCausal ? min(endKey, own[2] + 1) : endKey;
    Scalar highest = scalar(peak);
    for (int64_t index : llvm::seq(std::ssize(scores))) {
      Size key = first + columnOf(index, s.keys);
      Scalar score = scalar(scores[index]) * a.scale;
      if (a.mask)
        score = score + scalar(readView(b, *a.mask, {own[0], own[1], own[2], min(key, endKey - 1)}))
                            .to(score.dtype());
      scores[index] = score = scalar(b.isBelow(key, end)).select(score, number(-kInfinity));
      highest = higher(highest, score);
    }
    highest = overQuery(highest, higher);
    Scalar shrinking = weightOf(b, scalar(peak), highest), sum = scalar(total) * shrinking;
    for (Value &score : scores) {
      Scalar weight = weightOf(b, scalar(score), highest);
      sum = sum + weight;
      score = convertedFloat(b, weight, s.operand);
    }
    for (int64_t run = runOf(s.keys), index = 0; index < std::ssize(scores); index += run) {
      Size word = columnOf(index, s.keys);
      b.peel(word, perWord);
      b.storeRun(asWords(b, ArrayRef(scores).slice(index, run)), shared,
                 s.weights.at(place[0], word));
    }
    peak = highest;
    total = sum;
    return shrinking;
  }

  /// Stores the result, or this part's record.
  void finish(Values state) {
    Scalar total = overQuery(scalar(state[1]), std::plus());
    OpBuilder::InsertionGuard guard(b);
    b.enterIfBelow(item[2] * s.queries + place[0], rows);
    Shape at = own;
    if (!a.isHeadsFirst)
      std::swap(at[1], at[2]);
    Size row = positionOf(0, contiguousStrides(b.import(ArrayRef(a.result.shape).drop_back())), at);
    Size start = parts == 1 ? row * a.width
                            : (row * parts + item[3]) * (kRecordHead + a.width) + kRecordHead;
    MutableArrayRef<Value> sums = MutableArrayRef(state).drop_front(2);
    for (Value &sum : parts == 1 ? sums : MutableArrayRef<Value>())
      sum = convertedFloat(b, scalar(sum) / divisorFor(total), a.result.type.getElementType());
    for (int64_t run = runLength(a.width, runOf(s.value.rows)), index = 0; index < std::ssize(sums);
         index += run) {
      OpBuilder::InsertionGuard inside(b);
      Size feature = columnOf(index, s.value.rows);
      if (a.width < s.value.rows)
        b.enterIfBelow(feature, a.width);
      b.storeRun(sums.slice(index, run), b.result(0), start + feature);
    }
    if (parts == 1)
      return;
    b.enterIfBelow(place[1], 1);
    b.store(state[0], b.result(0), start - kRecordHead);
    b.store(total, b.result(0), start - kRecordHead + 1);
  }

  Workgroup &workgroup;
  iree::KernelBody &b;
  const FlashAttention &a;
  const AttentionSchedule &s;
  int64_t parts, perWord;
  /// The queries of all heads that share keys.
  Size rows;
  /// The batch, the head of the keys, the tile and the part of the keys.
  Shape item;
  /// The thread's row of the tile and its number among that row's, and the query there.
  Shape place, own;
  Value shared;
  Size firstKey = 0, endKey;
};

} // namespace

/// With a thread for each element of the result.
static Value joinParts(const KernelContext &context, const FlashAttention &a,
                       const iree::Buffer &records, int64_t parts) {
  auto emit = [&](iree::KernelBody &b) {
    Size row = b.item, feature = b.peel(row, a.width);
    auto read = [&](int64_t part, const Size &field) {
      Size position = (row * parts + part) * (kRecordHead + a.width) + field;
      return Scalar(b, b.load(b.memory(records.value), position, b.getF32Type()), b.getF32Type());
    };
    Scalar peak = lowestPeak(b), total = peak.like(0), sum = total;
    for (int64_t part : llvm::seq(parts))
      peak = higher(peak, read(part, 0));
    for (int64_t part : llvm::seq(parts)) {
      Scalar weight = weightOf(b, read(part, 0), peak);
      total = total + weight * read(part, 1);
      sum = sum + weight * read(part, feature + kRecordHead);
    }
    b.store(convertedFloat(b, sum / divisorFor(total), a.result.type.getElementType()), b.result(0),
            b.item);
  };
  return dispatchThreads(context, "join_attention", product(a.result.shape), records, a.result,
                         emit)[0];
}

Values emitOnGpu(const KernelContext &context, AttentionOp op) {
  constexpr int64_t kMostParts = 16, kShortestPart = 128, kManyKeys = 512;
  FlashAttention a(context, op);
  Target target = context.target();
  auto choices =
      AttentionSchedule::fitting(target, op.getKey().getType().getElementType(), a.depth, a.width);
  if (choices.empty())
    return {};
  auto assumed = [](const Size &size, int64_t ifDynamic) {
    return size.isStatic() ? size.staticValue() : ifDynamic;
  };
  auto tilesFor = [&](const AttentionSchedule &s) {
    return assumed(a.batches, 1) * (a.heads / a.group) *
           llvm::divideCeilSigned(assumed(a.queries, 256) * a.group, s.queries);
  };
  // The largest tile that still gives each multiprocessor work.
  const AttentionSchedule &s = *llvm::find_if(choices, [&](const AttentionSchedule &x) {
    return tilesFor(x) >= target.getMultiprocessors() || x.queries == choices.back().queries;
  });
  int64_t keys = assumed(a.keys, kMostParts * kShortestPart), parts = 1;
  if (a.queries.isStatic() && keys >= kManyKeys)
    parts = std::clamp<int64_t>(
        std::min(target.getMultiprocessors() / tilesFor(s), keys / kShortestPart), 1, kMostParts);
  parts = target.getForcedParts() ? target.getForcedParts() : parts;

  Shape shape{product(ArrayRef(a.result.shape).drop_back()) * (parts * (kRecordHead + a.width))};
  iree::Buffer records{
      {}, RankedTensorType::get(staticShape(shape), context.b.getF32Type()), shape};
  Size items = a.batches * (a.heads / a.group * parts) * ceilDiv(a.queries * a.group, s.queries);
  std::string name =
      llvm::formatv("flash_attention_{0}_{1}x{2}", s.kernel->name, s.queries, s.keys);
  records.value = dispatchWorkgroups(
      context, name, items, s.threads, a.inputs(), parts == 1 ? a.result : records,
      [&](Workgroup &workgroup) { WorkgroupAttention(workgroup, a, s, parts).emit(); })[0];
  noteOperations(records.value,
                 a.batches * a.queries * a.keys * (2 * a.heads * (a.depth + a.width)));
  return {parts == 1 ? records.value : joinParts(context, a, records, parts)};
}

} // namespace kiln
