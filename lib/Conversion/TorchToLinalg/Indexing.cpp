// Ops that read or write at indices given by a tensor. An index out of range is clamped,
// so that no access leaves its tensor, and fails a cf.assert.
#include "kiln/Analysis/Views.h"
#include "kiln/Conversion/TorchToLinalg/Builder.h"

namespace kiln::to_linalg {

/// The smaller tensor that `expanded` broadcasts, if there is one and all sizes are static.
static std::optional<Tensor> beforeExpanding(Builder &b, const Tensor &expanded) {
  auto copy = Value(expanded).getDefiningOp<linalg::GenericOp>();
  if (!isCopy(copy) || copy.hasDynamicShape() || !copy.getIndexingMapsArray().back().isIdentity())
    return std::nullopt;
  Value source = copy->getOperand(0);
  auto type = cast<ShapedType>(source.getType());
  int64_t dim = expanded.rank() - type.getRank();
  if (dim < 0 || type.getNumElements() >= product(expanded.shape()).staticValue())
    return std::nullopt;
  AffineMap map = copy.getIndexingMapsArray().front();
  for (auto [size, index] : llvm::zip(type.getShape(), map.getResults()))
    if (index != b.getAffineDimExpr(dim++) && size != 1)
      return std::nullopt;
  return Tensor(b, source, expanded.dtype(), shapeOf(b, source));
}

namespace {

class CheckedIndex {
public:
  enum class Negative : uint8_t { IsError, CountsFromEnd };

  CheckedIndex(Builder &b, const Tensor &given, Size size, Negative negative)
      : b(&b), indices(given), size(size), negative(negative), needsClamp(b.checksValues) {
    if (!b.checksValues)
      return;
    // No clamping helps in an empty tensor, so this check comes before any kernel runs.
    if (!size.isStatic())
      b.require((b.scalar(size) > 0) | equal(b.scalar(product(given.shape())), 0),
                "index out of range");
    std::optional<Tensor> few = beforeExpanding(b, given);
    b.requireNone(
        few.value_or(given),
        [&](Scalar index) { return (wrapped(index) < 0) | (wrapped(index) >= b.scalar(size)); },
        "index out of range");
    // Then each is clamped once, and constant ones when compiling.
    if (few && size.staticValue() > 0) {
      indices = b.generate(few->shape(), torch::int64Dtype(b.getContext()),
                           [&](const Indices &at) { return clamped(wrapped((*few)[at])); });
      this->negative = Negative::IsError;
      needsClamp = false;
    }
  }

  /// The index at `at`, within bounds.
  Size operator[](const Indices &at) const {
    Scalar index = wrapped(indices.broadcast(at));
    return (needsClamp ? clamped(index) : index).toSize();
  }

private:
  Scalar clamped(Scalar index) const { return max(min(index, b->scalar(size - 1)), index.like(0)); }

  Scalar wrapped(Scalar index) const {
    index = index.to(torch::int64Dtype(b->getContext()));
    return negative == Negative::IsError ? index
                                         : (index < 0).select(index + b->scalar(size), index);
  }

  Builder *b;
  Tensor indices;
  Size size;
  Negative negative;
  bool needsClamp;
};

} // namespace

static bool holdsIndices(const Tensor &tensor) {
  return tensor.dtype().isSignedInteger(64) || tensor.dtype().isSignedInteger(32);
}

static Tensor atLeastVector(Builder &b, const Tensor &input) {
  return input.rank() == 0 ? b.reshape(input, {1}) : input;
}

// result[i, j, k] = input[i, j, index[i, j, k]], for dim = 2.
static Lowered gather(Builder &b, Tensor input, Dims dims, Tensor index) {
  if (index.isEmpty() && b.resultType().getSizes() == ArrayRef(staticShape(index.shape())))
    return b.empty(index.shape(), input.dtype());
  bool givesScalar = index.rank() == 0;
  if (std::max<int64_t>(input.rank(), 1) != std::max<int64_t>(index.rank(), 1))
    return refuse("the input has rank {0} and the index has rank {1}", input.rank(), index.rank());
  if (!holdsIndices(index))
    return refuse("'index' must hold int32 or int64");
  input = atLeastVector(b, input);
  index = atLeastVector(b, index);
  int64_t dim = dims.empty() ? 0 : dims[0];

  // Some exporters drop the index's expand, so a static 1 stretches to a static declared size.
  Indices shape = index.shape();
  for (auto [size, declared] : llvm::zip(shape, b.resultType().getSizes()))
    if (size.is(1) && ShapedType::isStatic(declared))
      size = declared;
  for (int64_t other : llvm::seq(input.rank()))
    if (other != dim && !b.requireAtLeast(input.size(other) - shape[other], 0,
                                          "gather's index is larger than its input"))
      return refuse("the index is larger than the input in dimension {0}", other);

  CheckedIndex checked(b, index, input.size(dim), CheckedIndex::Negative::IsError);
  Tensor result = b.generate(shape, input.dtype(), [&](const Indices &at) {
    return input.extract(at.with(dim, checked[at]));
  });
  return givesScalar ? b.reshape(result, {}) : result;
}

/// Replaces dimension `dim` of the input with all dimensions of the index.
static Tensor take(Builder &b, const Tensor &input, int64_t dim, const Tensor &index) {
  CheckedIndex checked(b, index, input.size(dim), CheckedIndex::Negative::IsError);
  Indices shape = input.shape().slice(0, dim) + index.shape() + input.shape().slice(dim + 1);
  int64_t end = dim + index.rank();
  return b.generate(shape, input.dtype(), [&](const Indices &at) {
    return input.extract(at.slice(0, dim) + checked[at.slice(dim, end)] + at.slice(end));
  });
}

static Lowered indexSelect(Builder &b, Tensor input, Dims dims, Tensor index) {
  if (!holdsIndices(index) || index.rank() > 1)
    return refuse("'index' must be a vector of int32 or int64");
  Tensor result =
      take(b, atLeastVector(b, input), dims.empty() ? 0 : dims[0], atLeastVector(b, index));
  return input.rank() == 0 ? b.reshape(result, {}) : result;
}

static Lowered embedding(Builder &b, Tensor weight, Tensor indices) {
  if (!holdsIndices(indices) || weight.rank() != 2)
    return refuse("it needs a matrix of weights and indices of int32 or int64");
  return take(b, weight, 0, indices);
}

using OptionalTensors = SmallVector<std::optional<Tensor>, 4>;

namespace {

/// NumPy's advanced indexing. The indices' common shape replaces the indexed
/// dimensions if they are adjacent, and comes first otherwise.
struct AdvancedIndex {
  Ints indexed, untouched;
  SmallVector<CheckedIndex, 4> checked;
  Indices common, others;
  /// Where `common` stands among `others`.
  int64_t first = 0;

  Indices shape() const { return others.slice(0, first) + common + others.slice(first); }

  Lowered plan(Builder &b, const Tensor &input, OptionalTensors indices) {
    if (std::ssize(indices) > input.rank())
      return refuse("{0} indices are too many for a tensor of rank {1}", indices.size(),
                    input.rank());
    indices.resize(input.rank());
    for (int64_t dim : llvm::seq(input.rank())) {
      const std::optional<Tensor> &index = indices[dim];
      (index ? indexed : untouched).push_back(dim);
      if (!index) {
        others.push_back(input.size(dim));
        continue;
      }
      if (!holdsIndices(*index))
        return refuse("indices must hold int32 or int64");
      auto both = b.broadcastShapes(common, index->shape());
      if (!both)
        return refuse("index shapes {0} and {1} do not broadcast", describe(common),
                      describe(index->shape()));
      common = *both;
      checked.emplace_back(b, *index, input.size(dim), CheckedIndex::Negative::CountsFromEnd);
    }
    if (!indexed.empty() && indexed.back() - indexed.front() + 1 == std::ssize(indexed))
      first = indexed.front();
    return {};
  }
};

} // namespace

static Lowered index(Builder &b, Tensor input, OptionalTensors indices) {
  AdvancedIndex index;
  if (Lowered problem = index.plan(b, input, indices); !problem.refusal.empty())
    return problem;
  int64_t end = index.first + std::ssize(index.common);
  return b.generate(index.shape(), input.dtype(), [&](const Indices &at) {
    Indices source = at.slice(0, index.first) + at.slice(end);
    for (auto [dim, checked] : llvm::zip(index.indexed, index.checked))
      source.insert(source.begin() + dim, checked[at.slice(index.first, end)]);
    return input.extract(source);
  });
}

/// At one position, the update is a single pass.
static Tensor putOne(Builder &b, const Tensor &input, const AdvancedIndex &index,
                     const Tensor &values, Update update) {
  Indices origin(index.common.size(), 0);
  Type wide = update == Update::Replace ? input.dtype() : torch::computeDtype(input.dtype());
  return b.generate(input.shape(), input.dtype(), [&](const Indices &at) {
    Indices from;
    for (int64_t dim : index.untouched)
      from.push_back(at[dim]);
    from = from.slice(0, index.first) + origin + from.slice(index.first);
    Scalar old = input[at].to(wide), isHit = b.constant(1, b.getI1Type());
    for (auto [dim, checked] : llvm::zip(index.indexed, index.checked)) {
      Scalar place = b.scalar(checked[origin]);
      isHit = isHit & equal(place, b.scalar(at[dim]));
    }
    return isHit.select(updated(update, old, values.broadcast(from).to(wide)), old);
  });
}

static Lowered indexPut(Builder &b, Tensor input, OptionalTensors indices, Tensor values,
                        bool accumulates) {
  AdvancedIndex index;
  if (Lowered problem = index.plan(b, input, indices); !problem.refusal.empty())
    return problem;
  Indices shape = index.shape();
  while (values.rank() > std::ssize(shape) && values.size(0).is(1))
    values = b.reshape(values, values.shape().slice(1));
  auto both = b.broadcastShapes(shape, values.shape());
  if (!both || failed(verifyCompatibleShape(staticShape(*both), staticShape(shape))))
    return refuse("'values' of shape {0} do not broadcast to {1}", describe(values.shape()),
                  describe(shape));

  Update update = accumulates ? Update::Add : Update::Replace;
  bool isWhole = b.isMarked(kWholeAttribute);
  // A loop that fills a tensor row by row scatters in place, and so copies it only once. Nothing
  // else may read it: its uses are this op, and the cast that gave `input`.
  Operation *op = b.replaced();
  bool fills = Target::isForCpu(op) && torch::operatorName(op->getParentOp()) == "prim.Loop" &&
               isa<BlockArgument>(op->getOperand(0)) && op->getOperand(0).hasNUses(2) &&
               Value(input).use_empty();
  if (!isWhole && !fills && product(index.common).is(1))
    return putOne(b, input, index, values, update);
  int64_t rank = std::ssize(index.common);
  Tensor updates = b.generate(index.common + index.others, input.dtype(), [&](const Indices &at) {
    return values.broadcast(at.slice(rank, rank + index.first) + at.slice(0, rank) +
                            at.slice(rank + index.first));
  });
  if (isWhole)
    return b.put(input, updates, rank, [&](const Indices &at) {
      Indices place = at.slice(rank);
      for (auto [dim, checked] : llvm::zip(index.indexed, index.checked))
        place.insert(place.begin() + dim, checked[at.slice(0, rank)]);
      return place;
    });
  Tensor rows = b.generate(index.common, torch::int64Dtype(b.getContext()), [&](const Indices &at) {
    Size flat = 0;
    for (auto [dim, checked] : llvm::zip(index.indexed, index.checked))
      flat = flat * input.size(dim) + checked[at];
    return b.scalar(flat);
  });
  Ints order = index.indexed;
  llvm::append_range(order, index.untouched);
  Tensor target = b.transpose(input, order);
  Size count = product(index.common), width = product(index.others);
  Tensor result = b.scatter(
      b.reshape(target, {1, product(target.shape().slice(0, std::ssize(index.indexed))), width}),
      b.reshape(rows, {1, count}), b.reshape(updates, {1, count, width}), update);
  return b.transpose(b.reshape(result, target.shape()), invertPermutationVector(order));
}

/// The number of dimensions of `tensor` before the last ones, along which it only repeats itself.
static int64_t varyingRank(const Tensor &tensor) {
  auto copy = Value(tensor).getDefiningOp<linalg::GenericOp>();
  int64_t rank = tensor.rank();
  if (isCopy(copy) && copy.getIndexingMapsArray().back().isIdentity())
    while (rank > 0 && tensor.size(rank - 1).staticValue() > 0 &&
           !copy.getIndexingMapsArray().front().isFunctionOfDim(rank - 1))
      --rank;
  return rank;
}

// result[i, j, index[i, j, k]] = source[i, j, k], for dim = 2.
template <Update update>
static Lowered scatter(Builder &b, Tensor input, Dim dim, Tensor index, Tensor source) {
  if (!holdsIndices(index) || index.rank() != input.rank() || source.rank() != input.rank())
    return refuse("it needs an index of int32 or int64 and a source, both of rank {0}",
                  input.rank());
  for (int64_t other : llvm::seq(input.rank())) {
    Size room = other == dim ? source.size(other) : min(source.size(other), input.size(other));
    if (!b.requireAtLeast(room - index.size(other), 0,
                          "scatter's index is larger than its operands"))
      return refuse("the index is larger than the input or the source in dimension {0}", other);
  }
  // Dimensions along which the index is only expanded make up rows that move as one.
  int64_t end = std::max(varyingRank(index), dim + 1);
  Indices origin(input.rank(), 0), steps(input.rank(), 1);
  Indices places = index.shape().slice(0, end) + steps.slice(end);
  Tensor varying = end < input.rank() ? b.slice(index, origin, places, steps) : index;
  CheckedIndex checked(b, varying, input.size(dim), CheckedIndex::Negative::IsError);
  Tensor rows =
      b.generate(places, index.dtype(), [&](const Indices &at) { return b.scalar(checked[at]); });

  Ints order = llvm::to_vector(llvm::seq(input.rank()));
  std::swap(order[dim], order[end - 1]);
  Indices touched = index.shape().with(dim, input.size(dim));
  Tensor target = b.transpose(b.slice(input, origin, touched, steps), order);
  Tensor updates =
      b.transpose(b.slice(b.convert(source, input.dtype()), origin, index.shape(), steps), order);
  Size lines = product(places.with(dim, 1)), width = product(index.shape().slice(end));
  Tensor result = b.scatter(b.reshape(target, {lines, input.size(dim), width}),
                            b.reshape(b.transpose(rows, order), {lines, index.size(dim)}),
                            b.reshape(updates, {lines, index.size(dim), width}), update);
  return b.insertSlice(b.transpose(b.reshape(result, target.shape()), order), input, origin, steps);
}

static Lowered scatterNumber(Builder &b, Tensor input, Dim dim, Tensor index, Scalar number) {
  return scatter<Update::Replace>(b, input, dim, index,
                                  b.fill(index.shape(), number.to(input.dtype())));
}

static Lowered scatterReduce(Builder &b, Tensor input, Dim dim, Tensor index, Tensor source,
                             StringRef kind, bool includesInput) {
  auto rule = kind == "sum"    ? scatter<Update::Add>
              : kind == "prod" ? scatter<Update::Multiply>
              : kind == "amax" ? scatter<Update::Max>
              : kind == "amin" ? scatter<Update::Min>
                               : nullptr;
  if (!rule || !includesInput)
    return refuse("'reduce' must be sum, prod, mean, amax or amin");
  return rule(b, input, dim, index, source);
}

Scalar updated(Update update, Scalar old, Scalar element) {
  return update == Update::Add        ? old + element
         : update == Update::Multiply ? old * element
         : update == Update::Max      ? max(old, element)
         : update == Update::Min      ? min(old, element)
                                      : element;
}

Tensor Builder::scatter(const Tensor &target, const Tensor &indices, const Tensor &updates,
                        Update update) {
  if (target.isEmpty() || updates.isEmpty())
    return target;
  // A loop of one step would leave a bare tensor.insert, which IREE gets wrong.
  if (product(updates.shape()).is(1)) {
    Type wide = update == Update::Replace ? target.dtype() : torch::computeDtype(target.dtype());
    return generate(target.shape(), target.dtype(), [&](const Indices &at) {
      Scalar row = indices[{at[0], 0}].to(torch::int64Dtype(context)), old = target[at].to(wide);
      return equal(row, scalar(at[1]))
          .select(updated(update, old, updates[at.with(1, 0)].to(wide)), old);
    });
  }
  auto values = [&](const Indices &sizes) {
    return llvm::map_to_vector(sizes, [&](const Size &size) { return size.materialize(*this); });
  };
  scf::LoopNest nest = scf::buildLoopNest(
      *this, getLoc(), values({0, 0, 0}), values(updates.shape()), values({1, 1, 1}), Value(target),
      [&](OpBuilder &, Location, ValueRange loops, ValueRange carried) -> scf::ValueVector {
        Indices from = {Size(*this, loops[0]), Size(*this, loops[1]), Size(*this, loops[2])};
        Indices to = from.with(1, indices.extract(from.slice(0, 2)).toSize());
        Scalar element = updates.extract(from);
        if (update != Update::Replace) {
          Type wide = torch::computeDtype(target.dtype());
          Scalar old = Tensor(*this, carried[0], target.dtype(), target.shape()).extract(to);
          element = updated(update, old.to(wide), element.to(wide)).to(target.dtype());
        }
        return {tensor::InsertOp::create(*this, element, carried[0], values(to))};
      });
  return wrap(nest.results[0], target.dtype(), target.shape());
}

void addIndexingRules(LinalgRules &rules) {
  rules.add({"aten.index_put", "aten.index_put.hacked_twin", "aten._unsafe_index_put"}, indexPut);
  rules.add("aten.scatter.src", scatter<Update::Replace>);
  rules.add("aten.scatter_add", scatter<Update::Add>);
  rules.add("aten.scatter_reduce.two", scatterReduce);
  rules.add("aten.scatter.value", scatterNumber);
  rules.add("aten.gather", gather);
  rules.add("aten.index_select", indexSelect);
  rules.add("aten.embedding", embedding);
  rules.add({"aten.index.Tensor", "aten.index.Tensor_hacked_twin", "aten._unsafe_index.Tensor"},
            index);
}

} // namespace kiln::to_linalg
