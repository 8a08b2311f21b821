#include "kiln/Codegen/GPU/Workgroup.h"

namespace kiln {

bool isMultiple(const Size &size, int64_t number) {
  Factors whole, part;
  whole.multiply(size);
  part.multiply(number);
  return whole.divide(part);
}

int64_t runLength(const Size &extent, int64_t most) {
  return isMultiple(extent, most) ? most : runLength(extent, most / 2);
}

int64_t alignedLength(const View &view, int64_t most) {
  for (const Size &stride : ArrayRef(view.strides).drop_back())
    most = runLength(stride, most);
  return runLength(view.offset, most);
}

Values loadWords(iree::KernelBody &b, Value memory, const Size &position, int64_t count,
                 Type type) {
  return iree::bitcast(b, iree::scalarsOf(b, b.loadRun(memory, position, count, b.getI32Type())),
                       type);
}

Values added(ImplicitLocOpBuilder &b, Values lhs, ValueRange rhs) {
  for (auto [sum, term] : llvm::zip(lhs, rhs))
    sum = sum.getType().isInteger() ? Value(arith::AddIOp::create(b, sum, term))
                                    : arith::AddFOp::create(b, sum, term);
  return lhs;
}

Value addProducts(ImplicitLocOpBuilder &b, Value sum, ValueRange lhs, ValueRange rhs) {
  for (auto [x, y] : llvm::zip(lhs, rhs))
    sum = sum.getType().isInteger()
              ? Value(arith::AddIOp::create(b, sum, arith::MulIOp::create(b, x, y)))
              : math::FmaOp::create(b, x, y, sum);
  return sum;
}

static Size threadId(iree::KernelBody &b) {
  ImplicitLocOpBuilder first = b.atStart();
  return {b, iree::createOp(first, "gpu.thread_id", {}, b.getIndexType(),
                            {{"dimension", iree::opaque(b, iree::kGpu, "dim<x>")}})
                 ->getResult(0)};
}

Workgroup::Workgroup(iree::KernelBody &b, int64_t threads)
    : b(b), threads(threads), lanes(std::min(lanesOf(b.target), threads)), thread(threadId(b)),
      subgroup(b.unflatten(thread, {threads / lanes, lanes})[0]) {}

int64_t Workgroup::lanesOf(Target target) {
  // A Vulkan driver may give a shader smaller subgroups than it reports, as Intel's gives 8 for 32.
  constexpr int64_t kSureOnVulkan = 8;
  return !target.has("shuffle") ? 1
         : target.isVulkan()    ? std::min(target.getSubgroupSize(), kSureOnVulkan)
                                : target.getSubgroupSize();
}

Value Workgroup::shared(int64_t count, Type element) {
  sharedBytes += count * element.getIntOrFloatBitWidth() / 8;
  if (sharedBytes > b.target.getSharedMemoryBytes())
    llvm::report_fatal_error("a kernel takes more shared memory than its target has");
  ImplicitLocOpBuilder first = b.atStart();
  Attribute space = iree::GpuDialect::Space::get(b.getContext());
  return memref::AllocOp::create(first, MemRefType::get(count, element, AffineMap(), space),
                                 b.getI64IntegerAttr(4 * kChunkWords));
}

void Workgroup::barrier() { iree::createOp(b, "gpu.barrier"); }

void Workgroup::copyAsync(Value source, const Size &from, Value shared, const Size &to,
                          Value exists) {
  Type token = OpaqueType::get(b.getStringAttr(iree::kNvgpu), "device.async.token");
  Value count =
      arith::SelectOp::create(b, exists, Size(kChunkWords).materialize(b), Size(0).materialize(b));
  iree::createOp(b, "nvgpu.device_async_copy",
                 {shared, to.materialize(b), source, from.materialize(b), count}, token,
                 {{"dstElements", b.getIndexAttr(kChunkWords)},
                  {"bypassL1", b.getUnitAttr()},
                  {"operandSegmentSizes", b.getDenseI32ArrayAttr({1, 1, 1, 1, 1})}});
}

void Workgroup::commitCopies() { iree::createOp(b, "nvvm.cp.async.commit.group"); }

void Workgroup::awaitCopies(int64_t pending) {
  iree::createOp(b, "nvvm.cp.async.wait.group", {}, {},
                 {{"n", b.getI32IntegerAttr(static_cast<int32_t>(pending))}});
}

Value Workgroup::shuffleXor(Value value, int64_t mask) {
  auto number = [&](int64_t x) -> Value { return arith::ConstantIntOp::create(b, x, 32); };
  // For SPIR-V, the width must be that of the target.
  return iree::createOp(b, "gpu.shuffle", {value, number(mask), number(b.target.getSubgroupSize())},
                        {value.getType(), b.getI1Type()},
                        {{"mode", iree::opaque(b, iree::kGpu, "shuffle_mode<xor>")}})
      ->getResult(0);
}

Value Workgroup::reduce(Value value, Combiner combine) {
  for (int64_t mask = lanes / 2; mask > 0; mask /= 2)
    value = combine(value, shuffleXor(value, mask));
  if (threads == lanes)
    return value;
  Value partial = shared(threads / lanes, value.getType());
  {
    OpBuilder::InsertionGuard guard(b);
    b.enterLoop(thread - subgroup * lanes, 1);
    b.store(value, partial, subgroup);
  }
  barrier();
  value = b.load(partial, 0, value.getType());
  for (int64_t other : llvm::seq<int64_t>(1, threads / lanes))
    value = combine(value, b.load(partial, other, value.getType()));
  // The next item stores here again.
  barrier();
  return value;
}

Values Workgroup::forEach(const Size &count, const Values &carried,
                          function_ref<Values(const Size &, const Values &)> body) {
  auto step = [&](OpBuilder &, Location, Value index, ValueRange values) {
    scf::YieldOp::create(b, body(Size(b, index), values));
  };
  return scf::ForOp::create(b, thread.materialize(b), count.materialize(b),
                            Size(threads).materialize(b), carried, step)
      .getResults();
}

Values dispatchWorkgroups(const KernelContext &context, StringRef name, const Size &items,
                          int64_t threads, ArrayRef<iree::Buffer> inputs,
                          ArrayRef<iree::Buffer> results, function_ref<void(Workgroup &)> emit) {
  // CUDA cannot launch none. Beyond the limit, each takes several items.
  Size workgroups = max(min(items, context.target().getMaxWorkgroups()), 1);
  auto emitItems = [&](iree::KernelBody &b) {
    Workgroup workgroup(b, threads);
    if (!workgroups.sameAs(items))
      b.item = {b, b.enterLoop(b.item, b.import(items), b.import(workgroups)).getInductionVar()};
    emit(workgroup);
  };
  return context.kernels.dispatch(context.b, name, {workgroups, threads}, inputs, results,
                                  emitItems);
}

Values dispatchThreads(const KernelContext &context, StringRef name, const Size &items,
                       ArrayRef<iree::Buffer> inputs, ArrayRef<iree::Buffer> results,
                       function_ref<void(iree::KernelBody &)> emit) {
  // Small workgroups spread over more multiprocessors, and large ones are quicker to start.
  bool areFew = items.isStatic() && items.staticValue() < 1 << 16;
  int64_t threads = areFew ? 64 : std::min<int64_t>(context.target().getMaxWorkgroupThreads(), 256);
  auto emitThread = [&](Workgroup &workgroup) {
    iree::KernelBody &b = workgroup.b;
    b.item = b.item * threads + workgroup.thread;
    b.enterIfBelow(b.item, b.import(items));
    emit(b);
  };
  return dispatchWorkgroups(context, name, ceilDiv(items, threads), threads, inputs, results,
                            emitThread);
}

} // namespace kiln
