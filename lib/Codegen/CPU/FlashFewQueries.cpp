// Attention for a step of text generation. A work item takes all queries that share a head of keys,
// so that each block of the cache comes from memory once.
#include "FlashAttention.h"
#include "kiln/Support/Math.h"

#include <numeric>

namespace kiln {

/// The queries of a work item. Their sums must fit its scratch memory.
constexpr int64_t kMostQueries = 32;
/// Fewer keys do not pay for the kernel that joins their parts.
constexpr int64_t kFewestSplitKeys = 512;

namespace {

struct FewQueriesPlan {
  FewQueriesPlan(const FlashAttention &a, Target target) {
    while (a.group % heads != 0 || heads * a.queries.staticValue() > kMostQueries)
      --heads;
    rows = heads * a.queries.staticValue();
    items = a.batches * (a.heads / heads);
    int64_t threads = target.getThreads(), count = items.staticValue();
    if (items.isStatic() && count < 4 * threads &&
        !(a.keys.isStatic() && a.keys.staticValue() < kFewestSplitKeys))
      parts = threads / std::gcd(count, threads);
    floats = (llvm::divideCeilSigned(a.width, target.lanes()) + 2) * target.lanes();
  }

  /// The query heads of a work item, and all their queries.
  int64_t heads = kMostQueries, rows;
  /// The keys of each item are cut into parts, for as many threads.
  Size items;
  int64_t parts = 1;
  /// Of a query's state: vectors of its peak and of its total weight, and then its sums.
  int64_t floats;
};

class FewQueries : FlashCode {
public:
  FewQueries(iree::KernelBody &b, const FlashAttention &a, const FewQueriesPlan &plan)
      : FlashCode(b, a), plan(plan), item(b.item) {}

  /// With several parts, the result is the state of each.
  void attend() {
    Size part = b.peel(item, plan.parts);
    scores = b.scratch(kKeysPerBlock, b.getF32Type());
    memory = plan.parts > 1 ? b.result(0) : b.scratch(plan.rows * plan.floats, b.getF32Type());
    auto stateOf = [&](const Size &row) {
      return ((plan.parts > 1 ? b.item * plan.rows : 0) + row) * plan.floats;
    };
    repeat(0, plan.rows, [&](const Size &row) {
      for (int64_t at = 0; at < plan.floats; at += lanes)
        store(at ? number(0) : lowestPeak(), memory, stateOf(row) + at);
    });
    Span keys = visibleKeys(plan.rows, [&](const Size &row) { return queryAt(row); });
    if (plan.parts > 1) {
      Size each = ceilDiv(max(keys.end - keys.first, 0), plan.parts * lanes) * lanes;
      keys = {keys.first + part * each, min(keys.first + (part + 1) * each, keys.end)};
    }
    eachBlock(keys, [&](const Size &first, const Size &count) {
      repeat(0, plan.rows,
             [&](const Size &row) { addBlock(queryAt(row), stateOf(row), first, count); });
    });
    if (plan.parts == 1)
      repeat(0, plan.rows, [&](const Size &row) { finish(row, {stateOf(row)}); });
  }

  void joinParts(Value states) {
    memory = b.memory(states);
    repeat(0, b.import(plan.items), [&](const Size &number) {
      item = number;
      repeat(0, plan.rows, [&](const Size &row) {
        finish(row, llvm::map_to_vector<4>(llvm::seq(plan.parts), [&](int64_t part) {
                 return ((item * plan.parts + part) * plan.rows + row) * plan.floats;
               }));
      });
    });
  }

private:
  Row queryAt(const Size &row) {
    Shape at = b.unflatten(item * plan.rows + row, b.import({a.batches, a.heads, a.queries}));
    return {at[0], at[1], at[2]};
  }

  /// The scores of `count` keys from `first` on, as many as a vector holds. Other lanes get -inf.
  Value score(const Row &query, const Values &features, const Size &first, const Size &count) {
    Size head = query.head / a.group;
    Value products = sumsOf(llvm::map_to_vector(llvm::seq(lanes), [&](int64_t lane) {
      Row key{query.batch, head, first + min(count - 1, lane)};
      Value sum = arith::MulFOp::create(b, features[0], read(a.key, key, 0, a.depth));
      for (int64_t vector : llvm::seq<int64_t>(1, std::ssize(features)))
        sum = vector::FMAOp::create(b, features[vector], read(a.key, key, vector, a.depth), sum);
      return sum;
    }));
    Value scores =
        vector::FMAOp::create(b, products, number(a.scale), readMask(query, first, count));
    Size visible = a.isCausal ? min(count, query.position + 1 - first) : count;
    return arith::SelectOp::create(b, mask(visible), scores, number(-kInfinity));
  }

  void addBlock(const Row &query, const Size &state, const Size &first, const Size &count) {
    Values features = llvm::map_to_vector(llvm::seq(vectorsFor(a.depth)), [&](int64_t vector) {
      return read(a.query, query, vector, a.depth);
    });
    Size vectors = ceilDiv(count, lanes);
    Value before = load(memory, state);
    Value peak = repeat(0, vectors, {before}, [&](const Size &vector, const Values &most) {
      Value own = score(query, features, first + vector * lanes, count - vector * lanes);
      store(own, scores, vector * lanes);
      return Values{higher(most[0], own)};
    })[0];
    peak = acrossLanes(peak, [&](Value lhs, Value rhs) { return higher(lhs, rhs); });
    store(peak, memory, state);
    Value factor = weightOf(before, peak);
    auto addTo = [&](int64_t vector, Value sum) {
      Size position = state + vector * lanes;
      store(vector::FMAOp::create(b, load(memory, position), factor, sum), memory, position);
    };
    addTo(1, repeat(0, vectors, {number(0)}, [&](const Size &vector, const Values &total) {
            Value weights = weightOf(load(scores, vector * lanes), peak);
            store(weights, scores, vector * lanes);
            return Values{arith::AddFOp::create(b, total[0], weights)};
          })[0]);

    Size head = query.head / a.group;
    int64_t all = vectorsFor(a.width), most = b.target.getVectorRegisters() / 2;
    for (int64_t done = 0; done < all; done += most) {
      auto step = [&](const Size &key, Values sums) {
        Value weight = load(scores, key, 0);
        for (int64_t i : llvm::seq(std::ssize(sums)))
          sums[i] = vector::FMAOp::create(
              b, weight, read(a.value, {query.batch, head, first + key}, done + i, a.width),
              sums[i]);
        return sums;
      };
      Values sums = repeat(0, count, Values(std::min(most, all - done), number(0)), step);
      for (int64_t i : llvm::seq(std::ssize(sums)))
        addTo(2 + done + i, sums[i]);
    }
  }

  void finish(const Size &row, const Shape &states) {
    Value peak = lowestPeak();
    for (const Size &state : states)
      peak = higher(peak, load(memory, state));
    Values factors = llvm::map_to_vector(
        states, [&](const Size &state) { return weightOf(load(memory, state), peak); });
    auto joined = [&](int64_t vector) {
      Value sum = number(0);
      for (auto [state, factor] : llvm::zip(states, factors))
        sum = vector::FMAOp::create(b, load(memory, state + vector * lanes), factor, sum);
      return sum;
    };
    Value divisor = divisorFor(acrossLanes(joined(1), [&](Value lhs, Value rhs) -> Value {
      return arith::AddFOp::create(b, lhs, rhs);
    }));
    Row query = queryAt(row);
    for (int64_t vector : llvm::seq(vectorsFor(a.width)))
      writeResult(arith::DivFOp::create(b, joined(2 + vector), divisor), query, vector);
  }

  const FewQueriesPlan &plan;
  Size item;
  /// That of the states, and of one query's scores for a block.
  Value memory, scores;
};

} // namespace

Value emitFewQueries(const KernelContext &context, const FlashAttention &a) {
  FewQueriesPlan plan(a, context.target());
  Shape shape{plan.items * plan.parts * plan.rows * plan.floats};
  iree::Buffer states{{}, RankedTensorType::get(staticShape(shape), context.b.getF32Type()), shape};
  states.value = context.dispatch("flash_attention_" + a.sizes(), plan.items * plan.parts,
                                  a.inputs(), plan.parts > 1 ? states : a.result,
                                  [&](iree::KernelBody &b) { FewQueries(b, a, plan).attend(); })[0];
  if (plan.parts == 1)
    return states.value;
  return context.dispatch("join_attention", 1, states, a.result, [&](iree::KernelBody &b) {
    FewQueries(b, a, plan).joinParts(states.value);
  })[0];
}

} // namespace kiln
