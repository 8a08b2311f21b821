// Operands, run-time checks, and linalg.generic ops from formulas.
#include "kiln/Conversion/TorchToLinalg/Builder.h"
#include "kiln/Conversion/Driver.h"

namespace kiln::to_linalg {

Indices Indices::with(int64_t dim, const Size &index) const {
  Indices result = *this;
  result[dim] = index;
  return result;
}

Indices Indices::slice(int64_t first, std::optional<int64_t> last) const {
  return {begin() + first, last ? begin() + *last : end()};
}

Indices Indices::operator+(ArrayRef<Size> more) const {
  Indices result = *this;
  llvm::append_range(result, more);
  return result;
}

static bool hasNoElements(const Indices &shape) {
  return llvm::is_contained(staticShape(shape), 0);
}

std::string describe(const Indices &shape) {
  auto text = [](const Size &size) {
    return size.isStatic() ? std::to_string(size.staticValue()) : "?";
  };
  return "[" + llvm::join(llvm::map_range(shape, text), ", ") + "]";
}

bool Tensor::isEmpty() const { return hasNoElements(sizes); }

Scalar Tensor::operator[](const Indices &at) const { return b->load(*this, at, false); }
Scalar Tensor::window(const Indices &at) const { return b->load(*this, at, true); }

Scalar Tensor::broadcast(const Indices &at) const {
  Indices own = at.slice(std::ssize(at) - rank());
  for (auto [index, size] : llvm::zip(own, sizes))
    if (size.is(1))
      index = 0;
  return (*this)[own];
}

Scalar Tensor::extract(const Indices &at) const {
  if (isEmpty())
    return b->constant(0, type);
  auto indices = llvm::map_to_vector(at, [&](const Size &index) { return index.materialize(*b); });
  return {*b, tensor::ExtractOp::create(*b, value, indices), type};
}

std::string Builder::read(Value value, Tensor &out) {
  if (std::string problem = tensorProblem(value); !problem.empty())
    return problem;
  Type dtype = cast<torch::ValueTensorType>(value.getType()).getDtype();
  Value builtin =
      torch::castAcrossDialects(*this, getLoc(), value, torch::builtinTypeOf(value.getType()));
  Value computed = mostStatic(builtin);
  auto known = knownShapes.find(computed);
  out = {*this, computed, dtype,
         known != knownShapes.end() ? known->second : shapeOf(*this, computed)};
  return "";
}

std::string Builder::read(Value value, Scalar &out) {
  TypedAttr known;
  bool isConstant = matchPattern(value, m_Constant(&known));
  Type type = isConstant ? known.getType() : torch::builtinTypeOf(value.getType());
  if (!type || !type.isIntOrFloat())
    return "must be an int, a float or a bool";
  Value builtin = isConstant ? arith::ConstantOp::create(*this, known)
                             : torch::castAcrossDialects(*this, getLoc(), value, type);
  out = {*this, builtin, type.isInteger(64) ? torch::int64Dtype(context) : type};
  return "";
}

std::string Builder::read(Value value, Size &out) {
  if (auto known = torch::constantInt(value)) {
    out = *known;
    return "";
  }
  Scalar number;
  if (!isa<torch::IntType>(value.getType()) || !read(value, number).empty())
    return "must be an int";
  out = number.toSize();
  return "";
}

Scalar Builder::doublings(const Size &size) {
  Scalar count = scalar(0);
  for (int64_t power = 1; power < kMostElements; power *= 2)
    count = count + (scalar(power) < scalar(size)).to(count.dtype());
  return count;
}

Tensor Builder::wrap(Value value, Type dtype, const Indices &shape) {
  auto type = RankedTensorType::get(staticShape(shape), torch::signless(dtype));
  if (value.getType() != type)
    value = tensor::CastOp::create(*this, type, value);
  knownShapes[value] = shape;
  return {*this, value, dtype, shape};
}

Tensor Builder::empty(const Indices &shape, Type dtype) {
  return wrap(tensor::EmptyOp::create(*this, mixedSizes(*this, shape), torch::signless(dtype)),
              dtype, shape);
}

Tensor Builder::fill(const Indices &shape, Scalar element) {
  Tensor result = empty(shape, element.dtype());
  if (result.isEmpty())
    return result;
  return wrap(linalg::FillOp::create(*this, Value(element), Value(result)).getResult(0),
              element.dtype(), shape);
}

/// The linalg.generic under construction.
struct Builder::Loops {
  unsigned count;
  Block *body;
  SmallVector<Value> inputs;
  SmallVector<AffineMap> maps;

  Value addInput(Value input, ArrayRef<AffineExpr> indices) {
    auto map = AffineMap::get(count, 0, indices, input.getContext());
    for (size_t i = 0; i < inputs.size(); ++i)
      if (inputs[i] == input && maps[i] == map)
        return body->getArgument(i);
    inputs.push_back(input);
    maps.push_back(map);
    return body->insertArgument(inputs.size() - 1, getElementTypeOrSelf(input), input.getLoc());
  }
};

/// `index` in terms of the loops, or null.
static AffineExpr asAffine(Value index, bool allowWindows) {
  if (auto loop = index.getDefiningOp<linalg::IndexOp>())
    return getAffineDimExpr(loop.getDim(), index.getContext());
  Operation *op = index.getDefiningOp();
  if (!allowWindows || !isa_and_nonnull<arith::AddIOp, arith::MulIOp>(op))
    return {};
  AffineExpr lhs = asAffine(op->getOperand(0), true);
  if (auto factor = getConstantIntValue(op->getOperand(1)); lhs && factor)
    return isa<arith::MulIOp>(op) ? lhs * *factor : lhs + *factor;
  AffineExpr rhs = asAffine(op->getOperand(1), true);
  return lhs && rhs && isa<arith::AddIOp>(op) ? lhs + rhs : AffineExpr();
}

Scalar Builder::load(const Tensor &input, const Indices &at, bool allowWindows) {
  if (auto filled = Value(input).getDefiningOp<linalg::FillOp>())
    return {*this, filled.value(), input.dtype()};
  if (SplatElementsAttr splat; matchPattern(Value(input), m_Constant(&splat)))
    return {*this, arith::ConstantOp::create(*this, splat.getSplatValue<TypedAttr>()),
            input.dtype()};

  SmallVector<AffineExpr> indices;
  for (auto [index, size] : llvm::zip(at, input.shape()))
    indices.push_back(index.is(0) && size.is(1) ? getAffineConstantExpr(0)
                      : index.isStatic()        ? AffineExpr()
                                                : asAffine(index.dynamicValue(), allowWindows));
  if (!loops || input.isEmpty() || llvm::is_contained(indices, AffineExpr()))
    return input.extract(at);
  return {*this, loops->addInput(input, indices), input.dtype()};
}

Tensor Builder::reduce(const Tensor &initial, const Indices &inner, Step step) {
  if (initial.isEmpty() || hasNoElements(inner))
    return initial;
  Region region;
  Loops state{static_cast<unsigned>(initial.rank() + inner.size()), &region.emplaceBlock(), {}, {}};
  auto all = getMultiDimIdentityMap(state.count);
  {
    InsertionGuard guard(*this);
    setInsertionPointToStart(state.body);
    Indices at;
    for (unsigned loop : llvm::seq(state.count))
      at.emplace_back(*this, linalg::IndexOp::create(*this, loop));
    Scalar accumulator(*this, state.body->addArgument(torch::signless(initial.dtype()), getLoc()),
                       initial.dtype());
    loops = &state;
    Scalar next = step(at.slice(0, initial.rank()), at.slice(initial.rank()), accumulator);
    loops = nullptr;
    linalg::YieldOp::create(*this, Value(next.to(initial.dtype())));
  }

  // Each loop takes its extent from an operand, if need be from one that is never read.
  auto innerLoops = all.getResults().take_back(inner.size());
  if (!llvm::all_of(innerLoops, [&](AffineExpr loop) {
        return llvm::any_of(
            state.maps, [&](AffineMap map) { return llvm::is_contained(map.getResults(), loop); });
      }))
    state.addInput(empty(inner, initial.dtype()), innerLoops);

  state.maps.push_back(all.getMajorSubMap(initial.rank()));
  if (initial.rank() == 0)
    state.maps.back() = AffineMap::get(state.count, 0, context);
  SmallVector<utils::IteratorType> kinds(initial.rank(), utils::IteratorType::parallel);
  kinds.append(inner.size(), utils::IteratorType::reduction);
  auto generic = linalg::GenericOp::create(*this, Value(initial).getType(), state.inputs,
                                           Value(initial), state.maps, kinds);
  generic.getRegion().takeBody(region);
  return wrap(generic.getResult(0), initial.dtype(), initial.shape());
}

Tensor Builder::generate(const Indices &shape, Type dtype, Formula formula) {
  return reduce(empty(shape, dtype), {},
                [&](const Indices &at, const Indices &, Scalar) { return formula(at); });
}

Tensor Builder::convert(const Tensor &input, Type dtype) {
  if (input.dtype() == dtype)
    return input;
  return generate(input.shape(), dtype, [&](const Indices &at) { return input[at]; });
}

void Builder::require(Scalar condition, StringRef message) {
  if (!matchPattern(Value(condition), m_One()))
    cf::AssertOp::create(*this, condition, message);
}

bool Builder::requireEqual(const Size &lhs, const Size &rhs) {
  if (lhs.sameAs(rhs) || (lhs.isStatic() && rhs.isStatic()))
    return lhs.sameAs(rhs);
  require(equal(scalar(lhs), scalar(rhs)), "sizes that must be equal differ");
  return true;
}

bool Builder::requireAtLeast(const Size &size, int64_t minimum, StringRef message) {
  if (size.isStatic())
    return size.staticValue() >= minimum;
  if (!max(size, minimum).sameAs(size))
    require(scalar(size) >= scalar(minimum), message);
  return true;
}

void Builder::requireNone(const Tensor &input, function_ref<Scalar(Scalar)> isBad,
                          StringRef message) {
  if (input.isEmpty() || !checksValues)
    return;
  if (auto filled = Value(input).getDefiningOp<linalg::FillOp>();
      filled && matchPattern(Value(isBad({*this, filled.value(), input.dtype()})), m_Zero()))
    return;
  Type flag = getIntegerType(32, /*isSigned=*/true);
  Tensor found = reduce(fill({}, constant(0, flag)), input.shape(),
                        [&](const Indices &, const Indices &at, Scalar seen) {
                          return seen | isBad(input[at]).to(flag);
                        });
  require(equal(found.extract({}), 0), message);
}

std::optional<Indices> Builder::broadcastShapes(const Indices &lhs, const Indices &rhs) {
  Indices shape = lhs.size() >= rhs.size() ? lhs : rhs;
  const Indices &shorter = lhs.size() >= rhs.size() ? rhs : lhs;
  for (auto [size, other] : llvm::zip(llvm::reverse(shape), llvm::reverse(shorter))) {
    if (other.is(1))
      continue;
    if (!size.is(1) && !requireEqual(size, other))
      return std::nullopt;
    if (size.is(1) || other.isStatic())
      size = other;
  }
  return shape;
}

} // namespace kiln::to_linalg
