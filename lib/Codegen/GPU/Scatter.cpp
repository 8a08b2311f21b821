// A scatter with a thread for each update. Updates may meet at one element, so they use atomics.
#include "kiln/Codegen/Common/UpdateNest.h"
#include "kiln/Support/Scalar.h"

namespace kiln {

/// Up to so many steps for each thread, a loop is as quick.
constexpr int64_t kFewUpdates = 64;

/// The `x` of a step that does target[i] += x, if the target has an atomic instruction for that.
static Value addendOf(UpdateNest &nest, tensor::ExtractOp old, Target target) {
  Operation *sum = nest.write.getScalar().getDefiningOp();
  if (!isa_and_nonnull<arith::AddFOp, arith::AddIOp>(sum) || !old->hasOneUse() ||
      !llvm::is_contained(sum->getOperands(), old.getResult()) ||
      !llvm::equal(old.getIndices(), nest.write.getIndices()))
    return {};
  Type type = old.getType();
  bool exists = type.isInteger(32) || (type.isInteger(64) && !target.isVulkan()) ||
                (isa<Float32Type, Float64Type>(type) && target.has("float_atomics"));
  return exists ? sum->getOperand(sum->getOperand(0) == old) : Value();
}

/// A copy with another type of float, and the shape of `like`.
static iree::Buffer converted(const KernelContext &context, const View &source,
                              const iree::Buffer &like, Type type) {
  iree::Buffer result{{}, RankedTensorType::get(like.type.getShape(), type), like.shape};
  auto emit = [&](iree::KernelBody &b, const Shape &at) {
    Value element = readView(b, source, at);
    b.store(Scalar(b, element, element.getType()).to(type), b.memory({}), b.item);
  };
  result.value = dispatchEach(context, "convert", like.shape, source.buffer, result, emit);
  return result;
}

Value emitScatter(const KernelContext &context, UpdateNest &nest, const ScalarCode &code,
                  const iree::Buffer &target) {
  std::array<SmallVector<scf::ForOp>, 2> loops;
  std::array<Shape, 2> extents;
  for (scf::ForOp loop : nest.loops) {
    loops[nest.isParallel(loop)].push_back(loop);
    extents[nest.isParallel(loop)].push_back(context.views.size(loop.getUpperBound()));
  }
  Size steps = product(extents[0]), lanes = product(extents[1]);
  auto reads =
      llvm::filter_to_vector(nest.write.getDest().getUsers(), llvm::IsaPred<tensor::ExtractOp>);
  Value addend = reads.size() == 1
                     ? addendOf(nest, cast<tensor::ExtractOp>(reads[0]), context.target())
                     : Value();
  SmallVector<iree::Buffer> inputs = code.buffers();
  if ((steps.isStatic() && steps.staticValue() <= kFewUpdates) || (!reads.empty() && !addend) ||
      inputs.size() + 2 > context.target().maxTensors())
    return {};

  using Finish =
      function_ref<void(iree::KernelBody &, const Size &position, Value step, IRMapping &)>;
  auto eachUpdate = [&](StringRef name, const iree::Buffer &result, Finish finish) {
    auto emit = [&](iree::KernelBody &b) {
      Shape at = b.unflatten(b.item, b.import({steps, lanes}));
      IRMapping values;
      for (size_t kind : {0, 1})
        nest.mapStep(b, loops[kind], extents[kind], at[kind], values);
      Size position =
          nest.copyStep(b, code, target.shape, values, [&](const Size &, Type type) -> Value {
            return arith::ConstantOp::create(b, b.getZeroAttr(type));
          });
      finish(b, position, arith::IndexCastOp::create(b, b.getI32Type(), at[0].materialize(b)),
             values);
    };
    return context.dispatch(name, steps * lanes, inputs, result, emit)[0];
  };
  if (addend) {
    // CUDA's own addition of float32 flushes subnormals, so LLVM would retry in a loop instead.
    bool widens = addend.getType().isF32();
    Type sum = widens ? context.b.getF64Type() : addend.getType();
    iree::Buffer sums =
        widens ? converted(context, context.views.of(nest.loops[0].getInitArgs()[0]), target, sum)
               : target;
    sums.value = eachUpdate(
        "scatter_add", sums,
        [&](iree::KernelBody &b, const Size &position, Value, IRMapping &values) {
          Value term = code.lookup(b, addend, values);
          memref::AtomicRMWOp::create(
              b, sum.isInteger() ? arith::AtomicRMWKind::addi : arith::AtomicRMWKind::addf,
              widens ? arith::ExtFOp::create(b, sum, term) : term, b.memory({}),
              position.materialize(b));
        });
    return widens ? converted(context, {sums, 0, contiguousStrides(sums.shape)}, target,
                              addend.getType())
                        .value
                  : sums.value;
  }

  // As in eager, the last update of an element stays. A table first learns which that is.
  ImplicitLocOpBuilder &host = context.b;
  Value fits = host.createOrFold<arith::CmpIOp>(arith::CmpIPredicate::sle, steps.materialize(host),
                                                Size(INT32_MAX).materialize(host));
  cf::AssertOp::create(host, fits, "a scatter has too many indices for a GPU");
  iree::Buffer last{
      {}, RankedTensorType::get(target.type.getShape(), host.getI32Type()), target.shape};
  last.value = eachUpdate("scatter_clear", last,
                          [](iree::KernelBody &b, const Size &position, Value, IRMapping &) {
                            b.store(arith::ConstantIntOp::create(b, 0, 32), b.memory({}), position);
                          });
  last.value = eachUpdate("scatter_last", last,
                          [](iree::KernelBody &b, const Size &position, Value step, IRMapping &) {
                            memref::AtomicRMWOp::create(b, arith::AtomicRMWKind::maxs, step,
                                                        b.memory({}), position.materialize(b));
                          });
  inputs.push_back(last);
  return eachUpdate(
      "scatter", target,
      [&](iree::KernelBody &b, const Size &position, Value step, IRMapping &values) {
        Value isLast =
            arith::CmpIOp::create(b, arith::CmpIPredicate::eq, step,
                                  b.load(b.memory(last.value), position, b.getI32Type()));
        b.setInsertionPointToStart(scf::IfOp::create(b, isLast).thenBlock());
        b.store(code.lookup(b, nest.write.getScalar(), values), b.memory({}), position);
      });
}

} // namespace kiln
