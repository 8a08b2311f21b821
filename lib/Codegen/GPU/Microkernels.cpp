#include "kiln/Codegen/GPU/Microkernels.h"

namespace kiln {
namespace {

/// Each of 4 by 8 threads has one sum.
struct MultiplyAdd : Multiplier {
  MultiplyAdd() : Multiplier(4, 8, kChunkWords) {}

  int64_t lanes(Target) const override { return mr * nr; }

  Values zeros(const Team &team) const override {
    return {arith::ConstantOp::create(team.b, team.b.getZeroAttr(team.sum))};
  }

  Values load(const Team &team, Side side, const Size &first, int64_t stride) const override {
    Size row = team.b.unflatten(team.lane, {mr, nr})[side == Side::Rhs];
    return loadWords(team.b, team.shared, first + row * stride, words, team.operand);
  }

  Values multiply(const Team &team, Values sums, ValueRange lhs, ValueRange rhs) const override {
    return {addProducts(team.b, sums[0], lhs, rhs)};
  }

  void store(const Team &team, ValueRange sums, const Size &first, int64_t stride) const override {
    Shape at = team.b.unflatten(team.lane, {mr, nr});
    team.b.storeRun(asWords(team.b, sums), team.shared, first + at[0] * stride + at[1]);
  }
};

/// Two of CUDA's mma.sync of 16 by 8, side by side. The PTX manual has the layout of their
/// fragments.
struct MmaSync : Multiplier {
  MmaSync() : Multiplier(16, 16, 8) {}

  Values zeros(const Team &team) const override {
    Value zero = arith::ConstantOp::create(team.b, team.b.getZeroAttr(sumsType(team)));
    return {zero, zero};
  }

  /// ldmatrix reads four blocks of 8 rows by 4 words, and each thread gives the address of a row.
  Values load(const Team &team, Side side, const Size &first, int64_t stride) const override {
    iree::KernelBody &b = team.b;
    Shape at = b.unflatten(team.lane, {2, 2, 8});
    bool isLhs = side == Side::Lhs;
    Size position = first + (at[isLhs] * 8 + at[2]) * stride + at[!isLhs] * 4;
    Value blocks =
        iree::createOp(b, "nvgpu.ldmatrix", {team.shared, position.materialize(b)},
                       VectorType::get({4, 1}, b.getI32Type()),
                       {{"numTiles", b.getI32IntegerAttr(4)}, {"transpose", b.getBoolAttr(false)}})
            ->getResult(0);
    if (team.operand.isF32())
      blocks = roundedToTf32(b, blocks);
    auto fragment = [&](int64_t start, int64_t count) -> Value {
      Value part = vector::ExtractStridedSliceOp::create(b, blocks, ArrayRef(start),
                                                         ArrayRef(count), ArrayRef<int64_t>{1});
      return vector::BitCastOp::create(
          b, VectorType::get({count, elementsInWord(team.operand)}, team.operand), part);
    };
    return isLhs ? Values{fragment(0, 4)} : Values{fragment(0, 2), fragment(2, 2)};
  }

  Values multiply(const Team &team, Values sums, ValueRange lhs, ValueRange rhs) const override {
    NamedAttrList attributes;
    attributes.set("mmaShape",
                   team.b.getI64ArrayAttr({16, 8, words * elementsInWord(team.operand)}));
    if (team.operand.isF32())
      attributes.set("tf32Enabled", team.b.getUnitAttr());
    for (auto [half, columns] : llvm::zip(sums, rhs))
      half = iree::createOp(team.b, "nvgpu.mma.sync", {lhs[0], columns, half}, sumsType(team),
                            attributes)
                 ->getResult(0);
    return sums;
  }

  void store(const Team &team, ValueRange sums, const Size &first, int64_t stride) const override {
    iree::KernelBody &b = team.b;
    Shape at = b.unflatten(team.lane, {8, 4});
    for (int64_t half : {0, 1}) {
      for (int64_t row : {0, 1}) {
        auto sum = [&](int64_t column) -> Value {
          return vector::ExtractOp::create(b, sums[half], ArrayRef<int64_t>{row, column});
        };
        b.storeRun(asWords(b, {sum(0), sum(1)}), team.shared,
                   first + (at[0] + row * 8) * stride + half * 8 + at[1] * 2);
      }
    }
  }

  /// The instruction would cut the low bits off, which makes every sum a little too small.
  static Value roundedToTf32(iree::KernelBody &b, Value blocks) {
    Values words;
    for (int64_t block : llvm::seq(4)) {
      Value word = vector::ExtractOp::create(b, blocks, ArrayRef<int64_t>{block, 0});
      Value number = arith::BitcastOp::create(b, b.getF32Type(), word);
      words.push_back(iree::createOp(b, "llvm.call_intrinsic", number, b.getI32Type(),
                                     {{"intrin", b.getStringAttr("llvm.nvvm.f2tf32.rna")},
                                      {"op_bundle_sizes", b.getDenseI32ArrayAttr({})},
                                      {"operandSegmentSizes", b.getDenseI32ArrayAttr({1, 0})}})
                          ->getResult(0));
    }
    return vector::FromElementsOp::create(b, cast<VectorType>(blocks.getType()), words);
  }

  static VectorType sumsType(const Team &team) { return VectorType::get({2, 2}, team.sum); }
};

/// Vulkan's, whose fragments only the driver knows.
struct CooperativeMatrix : Multiplier {
  CooperativeMatrix(int64_t side, int64_t words) : Multiplier(side, side, words) {}

  Values zeros(const Team &team) const override {
    Value zero = arith::ConstantOp::create(team.b, team.b.getZeroAttr(team.sum));
    return iree::createOp(team.b, "gpu.subgroup_mma_constant_matrix", zero, matrix(team.sum, 'C'))
        ->getResults();
  }

  Values load(const Team &team, Side side, const Size &first, int64_t stride) const override {
    iree::KernelBody &b = team.b;
    NamedAttrList attributes;
    attributes.set("leadDimension", b.getIndexAttr(stride));
    if (side == Side::Rhs)
      attributes.set("transpose", b.getUnitAttr());
    return iree::createOp(b, "gpu.subgroup_mma_load_matrix", {team.shared, first.materialize(b)},
                          matrix(team.operand, side == Side::Lhs ? 'A' : 'B'), attributes)
        ->getResults();
  }

  Values multiply(const Team &team, Values sums, ValueRange lhs, ValueRange rhs) const override {
    return iree::createOp(team.b, "gpu.subgroup_mma_compute", {lhs[0], rhs[0], sums[0]},
                          sums[0].getType())
        ->getResults();
  }

  void store(const Team &team, ValueRange sums, const Size &first, int64_t stride) const override {
    iree::KernelBody &b = team.b;
    iree::createOp(b, "gpu.subgroup_mma_store_matrix", {sums[0], team.shared, first.materialize(b)},
                   {}, {{"leadDimension", b.getIndexAttr(stride)}});
  }

  Type matrix(Type element, char role) const {
    int64_t k = words * elementsInWord(element);
    return OpaqueType::get(StringAttr::get(element.getContext(), iree::kGpu),
                           llvm::formatv("mma_matrix<{0}x{1}x{2}{3}, \"{4}Op\">",
                                         role == 'B' ? k : mr, role == 'A' ? k : nr,
                                         element.isInteger(8) ? "s" : "", element, role)
                               .str());
  }
};

} // namespace

Values TeamBlocks::zeros() const {
  Values sums, fragment = step.zeros(team);
  for (int64_t block = 0; block < rows.count * columns.count; ++block)
    sums.append(fragment);
  return sums;
}

void TeamBlocks::multiply(Values &sums, const Size &lhs, const Size &rhs, int64_t stride) const {
  auto left = llvm::map_to_vector(llvm::seq(rows.count), [&](int64_t row) {
    return step.load(team, Side::Lhs, lhs + rows.blockOf(row) * (step.mr * stride), stride);
  });
  size_t size = sums.size() / (rows.count * columns.count);
  for (int64_t column : llvm::seq(columns.count)) {
    Values right =
        step.load(team, Side::Rhs, rhs + columns.blockOf(column) * (step.nr * stride), stride);
    for (int64_t row : llvm::seq(rows.count)) {
      auto own = MutableArrayRef(sums).slice((row * columns.count + column) * size, size);
      llvm::copy(step.multiply(team, Values(own), left[row], right), own.begin());
    }
  }
}

void TeamBlocks::store(const Values &sums, const Size &first, int64_t stride, int64_t firstRow,
                       int64_t count) const {
  size_t size = sums.size() / (rows.count * columns.count);
  for (int64_t row : llvm::seq(count))
    for (int64_t column : llvm::seq(columns.count))
      step.store(team,
                 ArrayRef(sums).slice(((firstRow + row) * columns.count + column) * size, size),
                 first + rows.blockOf(row) * (step.mr * stride) + columns.blockOf(column) * step.nr,
                 stride);
}

ArrayRef<GpuMicrokernel> gpuMicrokernels() {
  static const MultiplyAdd multiplyAdd;
  static const MmaSync mmaSync;
  static const CooperativeMatrix cooperativeMatrix(16, 8), shortMatrix(16, 4), smallMatrix(8, 4),
      smallShortMatrix(8, 2);
  static const GpuMicrokernel table[] = {
      {"mma_f16", "mma_sync", "f16", "f32", &mmaSync, 512},
      {"mma_bf16", "mma_sync", "bf16", "f32", &mmaSync, 512},
      {"mma_i8", "mma_sync", "i8", "i32", &mmaSync, 512},
      {"mma_tf32", "mma_sync", "f32", "f32", &mmaSync, 512, true},
      {"cooperative_f16", "cooperative_matrix", "f16", "f32", &cooperativeMatrix, 512},
      {"cooperative8_f16", "cooperative_matrix8", "f16", "f32", &smallMatrix, 512},
      {"cooperative_i8", "cooperative_bytes32", "i8", "i32", &cooperativeMatrix, 512},
      {"cooperative_i8", "cooperative_bytes16", "i8", "i32", &shortMatrix, 512},
      {"cooperative8_i8", "cooperative_bytes8", "i8", "i32", &smallShortMatrix, 512},
      {"f32", "", "f32", "f32", &multiplyAdd, 128},
      {"i32", "", "i32", "i32", &multiplyAdd, 64},
  };
  return table;
}

} // namespace kiln
