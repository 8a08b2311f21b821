#include "kiln/Codegen/GPU/AttentionSchedule.h"

namespace kiln {

constexpr AttentionTile kAttentionTiles[] = {
    {64, 64, 256}, {32, 128, 256}, {32, 64, 256}, {16, 128, 256},
    {16, 64, 128}, {16, 32, 128},  {16, 16, 128},
};
/// More would not fit its registers.
constexpr int64_t kMostWordsOfThread = 96;

static AttentionSchedule laidOut(AttentionSchedule s, int64_t depth, int64_t width) {
  // Every instruction's blocks divide these.
  constexpr int64_t kWords = 8, kRows = 16;
  int64_t perWord = elementsInWord(s.operand);
  int64_t words = llvm::divideCeilSigned(depth, kWords * perWord) * kWords;
  int64_t features = llvm::divideCeilSigned(width, kRows) * kRows;
  s.query = {0, s.queries, words};
  s.key = {s.query.end(), s.keys, words};
  s.value = {s.key.end(), features, s.keys / perWord};
  s.weights = {s.value.end(), s.queries, s.keys / perWord};
  s.products = {s.weights.end(), s.queries, std::max(s.keys, features)};
  return s;
}

static bool staysWithin(const AttentionSchedule &s, Target target) {
  int64_t held = s.keys * s.key.words + s.value.rows * (s.value.words + 2 * s.queries);
  return s.threads <= target.getMaxWorkgroupThreads() &&
         s.threadsPerQuery() <= Workgroup::lanesOf(target) &&
         4 * s.products.end() <= target.getSharedMemoryBytes() &&
         held <= kMostWordsOfThread * s.threads;
}

SmallVector<AttentionSchedule, 0> AttentionSchedule::fitting(Target target, Type dtype,
                                                             int64_t depth, int64_t width) {
  AttentionSchedule s{};
  std::string name = llvm::formatv("{0}", dtype);
  s.kernel = llvm::find_if(gpuMicrokernels(), [&](const GpuMicrokernel &kernel) {
    return kernel.operand == "f32" ? kernel.feature.empty()
                                   : kernel.operand == name && target.has(kernel.feature);
  });
  s.operand = s.kernel->operand == name ? dtype : Float32Type::get(dtype.getContext());
  SmallVector<AttentionSchedule, 0> all;
  for (auto [number, tile] : llvm::enumerate(kAttentionTiles)) {
    static_cast<AttentionTile &>(s) = tile;
    size_t forced = target.getForcedTile();
    if (s = laidOut(s, depth, width); staysWithin(s, target) && (!forced || forced == number + 1))
      all.push_back(s);
  }
  return all;
}

} // namespace kiln
