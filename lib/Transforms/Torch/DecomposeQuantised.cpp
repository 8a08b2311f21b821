// Quantising and dequantising as PyTorch computes them, and the zero points of integer
// contractions.
#include "kiln/Transforms/Torch/Quantised.h"

namespace kiln::decompose {

constexpr StringLiteral kQuantize = "quantized_decomposed.quantize_per_",
                        kDequantize = "quantized_decomposed.dequantize_per_";

bool isQuantize(Operation *op) { return op && torch::operatorName(op).starts_with(kQuantize); }
bool isDequantize(Operation *op) { return op && torch::operatorName(op).starts_with(kDequantize); }

/// "tensor", "tensor.tensor", "channel", "token" or "channel_group".
static StringRef granularityOf(Operation *op) {
  return torch::operatorName(op).drop_front(isQuantize(op) ? kQuantize.size() : kDequantize.size());
}

std::optional<Tensor> asTensor(Builder &b, Value parameter) {
  return isa<torch::ValueTensorType>(parameter.getType()) ? std::optional(Tensor(b, parameter))
                                                          : std::nullopt;
}

static bool isAllZero(Value value) {
  Operation *op = value.getDefiningOp();
  StringRef name = op ? torch::operatorName(op) : "";
  return torch::isNone(value) || name == "aten.zeros" || name == "aten.zeros_like" ||
         ((name == "aten.full" || name == "aten.full_like") &&
          torch::constantNumber(op->getOperand(1)) == 0.0);
}

/// choose_qparams widens its results, which a device without 64-bit types need not follow.
static Tensor beforeWidening(Tensor number) {
  Operation *op = Value(number).getDefiningOp();
  if (!op || !llvm::is_contained({"aten._to_copy", "aten.to.dtype"}, torch::operatorName(op)) ||
      !tensorProblem(op->getOperand(0)).empty())
    return number;
  Tensor source(number.builder(), op->getOperand(0));
  bool isExact = number.dtype().isF64()
                     ? source.dtype().isF32()
                     : number.dtype().isInteger(64) && source.dtype().isInteger();
  return isExact ? source : number;
}

/// The parameter of `op` with the input's rank, or null.
static Value aligned(Tensor parameter, Tensor input, Operation *op) {
  StringRef granularity = granularityOf(op);
  Builder &b = input.builder();
  if (granularity == "tensor.tensor")
    return beforeWidening(parameter).view({});
  Sizes sizes(input.rank(), b.value(1));
  if (granularity == "token") {
    if (parameter.rank() > input.rank())
      return {};
    llvm::copy(parameter.sizes(), sizes.end() - parameter.rank());
  } else if (granularity == "channel") {
    int64_t given = torch::constantInt(op->getOperand(3)).value_or(input.rank());
    std::optional<int64_t> axis = normalizeDim(given, input.rank());
    if (!axis || parameter.rank() == 0)
      return {};
    sizes[*axis] = parameter.size(0);
  } else {
    int64_t group = torch::constantInt(op->getOperand(6)).value_or(0);
    int64_t length = input.rank() > 0 ? input.shape().back() : 0;
    if (granularity != "channel_group" || group < 1 || length < 1 ||
        length % std::min(group, length) != 0)
      return {};
    sizes = input.sizes();
    sizes.back() = b.value(length / std::min(group, length));
  }
  return parameter.view(sizes);
}

std::optional<Quantised> readQuantised(Builder &b, Operation *op) {
  Quantised read;
  if (!torch::Schema::lookup(torch::operatorName(op)) ||
      !b.read(op->getOperand(0), read.input).empty())
    return std::nullopt;
  auto parameter = [&](Value value) -> Value {
    value = torch::unwrapped(value);
    if (isa<torch::IntType, torch::FloatType>(value.getType()))
      return value;
    return tensorProblem(value).empty() ? aligned({b, value}, read.input, op) : Value();
  };
  read.scale = parameter(op->getOperand(1));
  Value zero = torch::unwrapped(op->getOperand(2));
  // Zeros of a float dtype would widen the arithmetic only beyond that of the scale.
  auto type = dyn_cast<torch::ValueTensorType>(zero.getType());
  bool mayWiden = type && type.hasRankAndDtype() && torch::isFloat(type.getDtype()) && read.scale &&
                  torch::resultDtype({read.scale.getType(), type}) !=
                      torch::resultDtype({read.scale.getType()});
  read.zero = isAllZero(zero) && !mayWiden ? b.value(0) : parameter(zero);
  return read.scale && read.zero ? std::optional(read) : std::nullopt;
}

/// Gives each group a dimension of its own, along which the parameters broadcast.
static void separateGroups(Builder &b, Quantised &q) {
  Tensor scale(b, q.scale);
  Sizes sizes = scale.sizes();
  sizes.push_back(b.value(q.input.shape().back() / scale.shape().back()));
  q.input = q.input.view(sizes);
  for (Value *parameter : {&q.scale, &q.zero})
    if (auto tensor = asTensor(b, *parameter))
      *parameter = tensor->unsqueeze(tensor->rank());
}

static Value reciprocal(Builder &b, Value scale) {
  if (auto number = torch::constantNumber(scale))
    return b.value(1 / *number);
  if (auto tensor = asTensor(b, scale))
    return tensor->map("aten.reciprocal");
  return b.call("aten.div.float", b.getType<torch::FloatType>(), {1.0, scale});
}

static Tensor quantize(Builder &b, Operation *op, const Quantised &q) {
  StringRef granularity = granularityOf(op);
  bool roundsFirst = granularity != "token" && granularity != "channel_group";
  Tensor steps = (roundsFirst ? q.input.widened() : q.input) * reciprocal(b, q.scale);
  steps = roundsFirst ? steps.map("aten.round") + q.zero : (steps + q.zero).map("aten.round");
  unsigned bounds = granularity == "channel" ? 4 : 3;
  return b.tensor("aten.clamp", steps.shape(), steps.dtype(),
                  {steps, op->getOperand(bounds), op->getOperand(bounds + 1)});
}

static Tensor dequantize(Builder &b, Operation *op, const Quantised &q) {
  bool isPerTensor = granularityOf(op).starts_with("tensor");
  Tensor levels = isPerTensor ? q.input.to(b.resultDtype()) : q.input;
  if (torch::constantInt(q.zero) != 0)
    levels = levels - q.zero;
  return (isPerTensor ? levels.widened() : levels) * q.scale;
}

static Lowered asWritten(Builder &b, Operation *op) {
  std::optional<Quantised> q = readQuantised(b, op);
  if (!q)
    return refuse("its scales or zero points do not fit its input");
  Sizes sizes = q->input.sizes();
  bool isGrouped = granularityOf(op) == "channel_group";
  if (isGrouped)
    separateGroups(b, *q);
  Tensor result = (isQuantize(op) ? quantize : dequantize)(b, op, *q).to(b.resultDtype());
  return isGrouped ? result.view(sizes) : result;
}

static Lowered scaledSum(Builder &b, Tensor sum, TensorOrNumber scale) {
  return sum.to(b.resultDtype()) * scale;
}

// The integer contractions come down to a signed RHS, and an LHS of the sign that the target
// prefers. Only a convolution keeps a zero point, the constant one of its input, since that is also
// its padding.

/// Gives whether the levels had the other sign.
static bool giveSign(Builder &b, bool isSigned, Tensor &levels, Value &zero) {
  if (levels.dtype() != b.getIntegerType(8, !isSigned))
    return false;
  int64_t shift = isSigned ? 128 : -128;
  levels = (levels.to(b.getIntegerType(32, true)) - shift).to(b.getIntegerType(8, isSigned));
  auto tensor = asTensor(b, zero);
  zero = tensor ? Value(*tensor - shift) : b.integer("aten.sub.int", zero, shift);
  return true;
}

static bool giveSigns(Builder &b, Tensor &lhs, Value &lhsZero, Tensor &rhs, Value &rhsZero) {
  bool hasChanged = giveSign(b, !Target::of(b.replaced()).prefersUnsignedBytes(), lhs, lhsZero);
  return giveSign(b, /*isSigned=*/true, rhs, rhsZero) || hasChanged;
}

static Lowered integerMatmul(Builder &b, Tensor lhs, Tensor rhs, TensorOrNumber lhsZero,
                             TensorOrNumber rhsZero) {
  if (lhs.rank() < 2 || rhs.rank() < 2)
    return refuse("it needs matrices");
  bool hasNewSigns = giveSigns(b, lhs, lhsZero, rhs, rhsZero);
  bool shiftsLhs = torch::constantInt(lhsZero) != 0, shiftsRhs = torch::constantInt(rhsZero) != 0;
  if (!hasNewSigns && !shiftsLhs && !shiftsRhs)
    return refuse("it is plain already");
  Tensor sum = b.instead("kiln.integer_matmul", {lhs, rhs, 0, 0});
  if (shiftsLhs)
    sum = sum - rhs.to(sum.dtype()).sum({rhs.rank() - 2}) * lhsZero;
  if (shiftsRhs)
    sum = sum - (lhs.to(sum.dtype()) - lhsZero).sum({lhs.rank() - 1}) * rhsZero;
  return sum;
}

static Lowered intMm(Builder &b, Tensor lhs, Tensor rhs) {
  return b.instead("kiln.integer_matmul", {lhs, rhs, 0, 0});
}

static Lowered integerConvolution(Builder &b, Tensor input, Tensor filter, TensorOrNumber inputZero,
                                  TensorOrNumber filterZero, Value stride, Value padding,
                                  Value dilation, Value transposed, Value outputPadding,
                                  Value groups) {
  if (input.rank() == 0 || input.rank() != std::ssize(b.resultType().getSizes()))
    return refuse("its input and its result must have one rank");
  bool hasNewSigns = giveSigns(b, input, inputZero, filter, filterZero);
  auto convolve = [&](Tensor x, Tensor w, const Operand &xZero, const Operand &wZero) {
    Ints shape(b.resultType().getSizes());
    shape[0] = x.shape()[0];
    return b.tensor(
        "kiln.integer_convolution", shape, b.resultDtype(),
        {x, w, xZero, wZero, stride, padding, dilation, transposed, outputPadding, groups});
  };
  int64_t padded = torch::constantInt(inputZero).value_or(256);
  if (!(input.dtype().isUnsignedInteger() ? llvm::isUInt<8>(padded) : llvm::isInt<8>(padded))) {
    Sizes image = input.sizes();
    image[0] = b.value(1);
    return convolve(input, filter, 0, filterZero) -
           convolve(b.full(image, 1, input.dtype()), filter, 0, filterZero) * inputZero;
  }
  if (torch::constantInt(filterZero) != 0)
    return convolve(input, filter, inputZero, 0) -
           convolve(input, b.full(filter.sizes(), 1, filter.dtype()), inputZero, 0) * filterZero;
  return hasNewSigns ? convolve(input, filter, inputZero, 0) : refuse("it is plain already");
}

void addQuantisedDecompositions(Decompositions &rules) {
  for (StringRef prefix : {kQuantize, kDequantize})
    for (StringRef granularity : {"tensor", "tensor.tensor", "channel", "token", "channel_group"})
      rules.addRaw((prefix + granularity).str().c_str(), asWritten);
  rules.add("kiln.dequantize", scaledSum);
  rules.add("kiln.integer_matmul", integerMatmul);
  rules.add("kiln.integer_convolution", integerConvolution);
  rules.add("aten._int_mm", intMm);
}

} // namespace kiln::decompose
