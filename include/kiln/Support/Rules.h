// A rule is a plain function of a builder and an op's leading operands:
//
//   Lowered flip(Builder &b, Tensor input, Dims dims);
//
// Rules<Builder> reads each operand as the parameter's type asks, and refuses
// the op where it cannot. Decompositions and conversions are both written so.
#pragma once

#include "kiln/Dialect/Torch/Dtype.h"
#include "kiln/Dialect/Torch/SchemaOp.h"
#include "kiln/Support/Limits.h"

namespace kiln {

using Ints = SmallVector<int64_t>;

/// Marks an aten.amax that gives the lowest value for an empty dimension, instead of raising.
constexpr StringLiteral kMayBeEmptyAttribute = "kiln.may_be_empty";
/// Marks an op that becomes one op of the kiln dialect, instead of upstream ones.
constexpr StringLiteral kWholeAttribute = "kiln.whole";
/// Marks a matmul or convolution that may round its float32 operands to TF32. In linalg, its
/// multiplication has the flag `afn` instead.
constexpr StringLiteral kTf32Attribute = "kiln.tf32";

/// The values that replace an op's results, or the reason why there are none.
/// A value may be null if its result is unused.
struct Lowered {
  Lowered() = default;
  template <typename... Results>
    requires(std::is_convertible_v<Results, Value> && ...)
  Lowered(const Results &...results) : values{Value(results)...} {}

  SmallVector<Value> values;
  std::string refusal;
};

template <typename... Args> Lowered refuse(const char *reason, Args &&...args) {
  Lowered refused;
  refused.refusal = llvm::formatv(reason, std::forward<Args>(args)...).str();
  return refused;
}

/// A dimension of the op's first operand, made non-negative.
struct Dim {
  int64_t index = 0;
  operator int64_t() const { return index; }
};

/// Distinct dimensions of the op's first operand, in order, from an int or a
/// list. None and the empty list mean all.
struct Dims : Ints {
  bool wasEmptyList = false;
  bool contains(int64_t dim) const { return llvm::find(*this, dim) != end(); }
};

inline std::optional<int64_t> normalizeDim(int64_t dim, int64_t rank) {
  if (dim < -rank || dim >= rank)
    return std::nullopt;
  return dim < 0 ? dim + rank : dim;
}

/// Repeats a single value for each of `count` dimensions, and checks the values.
inline bool expandToRank(Ints &values, size_t count, int64_t minimum) {
  if (values.size() == 1)
    values.resize(count, values.front());
  return values.size() == count && llvm::all_of(values, [&](int64_t x) { return x >= minimum; });
}

/// Reads the operands whose form does not depend on the builder. Each `read`
/// returns what is wrong with the operand, or nothing.
class ConstantReader {
public:
  explicit ConstantReader(Operation *op) : op(op) {}
  std::string read(Value value, Value &out);
  std::string read(Value value, int64_t &out);
  std::string read(Value value, bool &out);
  std::string read(Value value, double &out);
  std::string read(Value value, StringRef &out);
  std::string read(Value value, Dim &out);
  std::string read(Value value, Dims &out);
  Lowered refuseOperand(unsigned index, StringRef problem);

private:
  int64_t rank();
  Operation *op;
};

/// What stops `value` from being a tensor that rules can compute with, or nothing.
std::string tensorProblem(Value value);

template <typename Builder> class OperandReader : public ConstantReader {
public:
  OperandReader(Builder &builder, Operation *op) : ConstantReader(op), builder(builder) {}
  using ConstantReader::read;

  template <typename T>
  auto read(Value value, T &out) -> decltype(std::declval<Builder &>().read(value, out)) {
    return builder.read(torch::unwrapped(value), out);
  }

  template <typename T> std::string read(Value value, std::optional<T> &out) {
    return torch::isNone(value) ? "" : read(value, out.emplace());
  }

  template <typename T, unsigned N> std::string read(Value value, SmallVector<T, N> &out) {
    auto elements = torch::listElements(value);
    if (!elements)
      return "must be a list of known length";
    for (Value element : *elements)
      if (std::string problem = read(element, out.emplace_back()); !problem.empty())
        return problem;
    return "";
  }

private:
  Builder &builder;
};

/// One operator name, or several that share a rule.
struct Names : SmallVector<StringRef> {
  Names(const char *name) : SmallVector{name} {}
  Names(std::initializer_list<StringRef> names) : SmallVector(names) {}
};

template <typename Builder> class Rules {
public:
  using Rule = std::function<Lowered(Builder &, Operation *)>;

  template <typename... Operands>
  void add(const Names &names, Lowered (*rule)(Builder &, Operands...)) {
    addRaw(names, [rule](Builder &builder, Operation *op) -> Lowered {
      if (op->getNumOperands() < sizeof...(Operands))
        return refuse("it has too few operands");
      OperandReader<Builder> reader(builder, op);
      return std::apply(
          [&](auto &&...operands) {
            unsigned count = 0;
            std::string problem;
            if (((problem = reader.read(op->getOperand(count++), operands)).empty() && ...))
              return rule(builder, operands...);
            return reader.refuseOperand(count - 1, problem);
          },
          std::tuple<std::decay_t<Operands>...>());
    });
  }

  /// Adds a rule that reads its own operands.
  void addRaw(const Names &names, const Rule &rule) {
    for (StringRef name : names)
      rules[name] = rule;
  }

  const Rule *find(Operation *op) const {
    auto found = rules.find(torch::operatorName(op));
    return found == rules.end() ? nullptr : &found->second;
  }

  auto names() const { return rules.keys(); }

private:
  llvm::StringMap<Rule> rules;
};

/// The base of the builders that rules receive. It inserts before the op being replaced.
class RuleBuilder : public ImplicitLocOpBuilder {
public:
  explicit RuleBuilder(MLIRContext *context)
      : ImplicitLocOpBuilder(UnknownLoc::get(context), context) {}

  void startReplacing(Operation *replaced) {
    op = replaced;
    setLoc(op->getLoc());
    setInsertionPoint(op);
  }

  Operation *replaced() const { return op; }
  /// The type that the replaced op declares. Its rank and dtype are known.
  torch::ValueTensorType resultType(unsigned index = 0) const {
    return cast<torch::ValueTensorType>(op->getResult(index).getType());
  }
  bool isMarked(StringRef attribute) const { return op->hasAttr(attribute); }
  Type resultDtype() const { return resultType().getDtype(); }
  /// Whether the first result's only use is to be given another shape.
  bool isReshapedNext() const {
    Value result = op->getResult(0);
    return result.hasOneUse() &&
           llvm::is_contained({"aten.view", "aten._unsafe_view", "aten.clone"},
                              torch::operatorName(*result.user_begin()));
  }
  bool isResultUsed(unsigned index) const {
    return index < op->getNumResults() && !op->getResult(index).use_empty();
  }

protected:
  Operation *op = nullptr;
};

/// Why no rule can produce one of the used results of `op`, or nothing.
std::string resultProblem(Operation *op);

/// What a rule has built. `after` is null at the start of a block.
SmallVector<Operation *> opsBetween(Operation *after, Operation *before);

/// Why one of the results of `ops` cannot exist, or nothing.
std::string shapeProblem(ArrayRef<Operation *> ops);

} // namespace kiln
