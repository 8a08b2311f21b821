// Ops that read at indices given by a tensor. An index out of range is clamped,
// so that no read leaves its tensor, and fails a cf.assert.
#include "kiln/Conversion/TorchToLinalg/Builder.h"

namespace kiln::to_linalg {

namespace {

class CheckedIndex {
public:
  enum class Negative : uint8_t { IsError, CountsFromEnd };

  CheckedIndex(Builder &b, Tensor indices, Size size, Negative negative)
      : b(&b), indices(std::move(indices)), size(size), negative(negative) {
    b.requireNone(
        this->indices,
        [&](Scalar index) { return (wrapped(index) < 0) | (wrapped(index) >= b.scalar(size)); },
        "index out of range");
  }

  /// The index at `at`, within bounds.
  Size operator[](const Indices &at) const {
    Scalar index = wrapped(indices.broadcast(at));
    return max(min(index, b->scalar(size - 1)), index.like(0)).toSize();
  }

private:
  Scalar wrapped(Scalar index) const {
    index = index.to(torch::int64Dtype(b->getContext()));
    return negative == Negative::IsError ? index
                                         : (index < 0).select(index + b->scalar(size), index);
  }

  Builder *b;
  Tensor indices;
  Size size;
  Negative negative;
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

// NumPy's advanced indexing. The indices' common shape replaces the indexed
// dimensions if they are adjacent, and comes first otherwise.
static Lowered index(Builder &b, Tensor input, SmallVector<std::optional<Tensor>, 4> indices) {
  if (std::ssize(indices) > input.rank())
    return refuse("{0} indices are too many for a tensor of rank {1}", indices.size(),
                  input.rank());
  indices.resize(input.rank());
  Ints indexed;
  Indices common, others;
  SmallVector<CheckedIndex, 4> checked;
  for (auto [dim, index] : llvm::enumerate(indices)) {
    if (!index) {
      others.push_back(input.shape()[dim]);
      continue;
    }
    if (!holdsIndices(*index))
      return refuse("indices must hold int32 or int64; a mask gives a size that depends on data");
    auto shape = b.broadcastShapes(common, index->shape());
    if (!shape)
      return refuse("index shapes {0} and {1} do not broadcast", describe(common),
                    describe(index->shape()));
    common = *shape;
    indexed.push_back(static_cast<int64_t>(dim));
    checked.emplace_back(b, *index, input.shape()[dim], CheckedIndex::Negative::CountsFromEnd);
  }
  if (indexed.empty())
    return input;

  int64_t first = indexed.back() - indexed.front() + 1 == std::ssize(indexed) ? indexed.front() : 0;
  int64_t end = first + std::ssize(common);
  return b.generate(others.slice(0, first) + common + others.slice(first), input.dtype(),
                    [&](const Indices &at) {
                      Indices source = at.slice(0, first) + at.slice(end);
                      for (auto [dim, index] : llvm::zip(indexed, checked))
                        source.insert(source.begin() + dim, index[at.slice(first, end)]);
                      return input.extract(source);
                    });
}

void addIndexingRules(LinalgRules &rules) {
  rules.add("aten.gather", gather);
  rules.add("aten.index_select", indexSelect);
  rules.add("aten.embedding", embedding);
  rules.add({"aten.index.Tensor", "aten.index.Tensor_hacked_twin", "aten._unsafe_index.Tensor"},
            index);
}

} // namespace kiln::to_linalg
