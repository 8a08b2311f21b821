#include "StageLoader.h"

namespace kiln {

StageLoader::StageLoader(const GroupCode &code, const GpuSchedule &s, Workgroup &workgroup,
                         Side side, const Shape &at, const Size &first)
    : code(code), workgroup(workgroup), b(code.b), group(code.group), s(s),
      perWord(elementsInWord(s.factors[0].getType())), kLoop(group.reductionLoops.back()),
      length(runLength(group.extents[kLoop], kChunkWords * perWord)), reader(code, s, side, length),
      isComputed(side == Side::Lhs && s.prologue) {
  bool isLhs = side == Side::Lhs;
  const Loops &loops = isLhs ? s.rowLoops : s.columnLoops;
  int64_t rows = isLhs ? s.tile.rows : s.tile.columns, perRow = s.tile.words / kChunkWords;
  Size count = b.import(isLhs ? s.rows : s.columns);

  // Neighbouring threads read neighbouring memory. If there are more threads than chunks, some
  // repeat others. Rows past the end repeat the last.
  bool goesAlongK = isBetterAlongK(loops);
  int64_t inner = goesAlongK ? perRow : rows, outer = rows * perRow / inner;
  int64_t step = std::min(workgroup.threads / inner, outer);
  Shape own = b.unflatten(workgroup.thread, {workgroup.threads / inner / step, step, inner});
  for (int64_t start = 0; start < outer; start += step) {
    Size row = goesAlongK ? own[1] + start : own[2];
    Size word = (goesAlongK ? own[2] : own[1] + start) * kChunkWords;
    bool isWhole = count.isStatic() && (count % rows).is(0);
    Shape place = code.moved(at, loops, isWhole ? first + row : min(first + row, count - 1));
    Chunk &chunk = chunks.emplace_back();
    chunk.k = word * perWord;
    chunk.position = (row + (isLhs ? 0 : s.tile.rows)) * s.tile.stride() + word;
    for (int64_t input : reader.inputs)
      chunk.distances[input] = code.distance(input, place);
  }
}

bool StageLoader::isBetterAlongK(const Loops &rowLoops) const {
  const Shape &strides = group.inputs[reader.inputs.back()].strides;
  return (strides[kLoop].is(1) && length > 1) || rowLoops.empty() ||
         !strides[rowLoops.back()].isStatic() || strides[rowLoops.back()].staticValue() > 4;
}

Size StageLoader::distance(const Chunk &chunk, int64_t input, const Size &k) const {
  Shape at = code.moved(code.origin(), group.reductionLoops, min(k, b.import(s.k) - length));
  return chunk.distances.at(input) + code.distance(input, at);
}

bool StageLoader::copiesAsync() const {
  return b.target.has("async_copy") && reader.isStoredAsIs() && length == kChunkWords * perWord &&
         hasAlignedRuns(group, group.inputs[reader.inputs.back()], kLoop, length);
}

void StageLoader::copy(const Size &firstK, const Size &endK, Value shared,
                       const Size &stage) const {
  if (!copiesAsync())
    return;
  const View &view = group.inputs[reader.inputs.back()];
  for (const Chunk &chunk : chunks) {
    Size k = firstK + chunk.k,
         word = b.import(view.offset) + distance(chunk, reader.inputs.back(), k);
    b.peel(word, perWord);
    workgroup.copyAsync(b.words(view.buffer.value), word, shared, stage + chunk.position,
                        b.isBelow(k, endK));
  }
}

void StageLoader::fetchChunks(const Size &firstK, Values &fetched) const {
  for (const Chunk &chunk : chunks)
    for (int64_t start = 0; start < kChunkWords * perWord; start += length)
      reader.fetch([&](int64_t input) { return distance(chunk, input, firstK + chunk.k + start); },
                   fetched);
}

void StageLoader::fetch(const Size &firstK, Values &fetched) const {
  if (!copiesAsync() && !isComputed)
    fetchChunks(firstK, fetched);
}

Values StageLoader::packed(const Size &k, Values values) const {
  if (length >= perWord)
    values = asWords(b, values);
  if (s.k.isStatic() && (s.k % s.stageLength()).is(0))
    return values;
  Value exists = b.isBelow(k, b.import(s.k));
  Value zero = arith::ConstantOp::create(b, b.getZeroAttr(values[0].getType()));
  for (Value &value : values)
    value = arith::SelectOp::create(b, exists, value, zero);
  return values;
}

void StageLoader::store(const Size &firstK, ArrayRef<Value> &fetched, Value shared,
                        const Size &stage) const {
  if (copiesAsync())
    return;
  Values computed;
  if (isComputed)
    fetchChunks(firstK, computed);
  ArrayRef<Value> rest = computed;
  for (const Chunk &chunk : chunks) {
    Values values;
    for (int64_t start = 0; start < kChunkWords * perWord; start += length)
      values.append(packed(firstK + chunk.k + start, reader.take(isComputed ? rest : fetched)));
    b.storeRun(asWords(b, values), shared, stage + chunk.position);
  }
}

} // namespace kiln
