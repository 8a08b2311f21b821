// A block's shared memory, which reports each access that no barrier parts from another thread's.
#pragma once

#include "Program.h"

namespace ptx {

class SharedMemory {
public:
  explicit SharedMemory(size_t bytes) : words(bytes / 4) {}

  void barrier() { ++epoch; }
  void startBlock() { start = ++epoch; }

  uint32_t read(Bits address, int thread) {
    Word &word = words.at(address / 4);
    if (word.copies > 0 || word.written.epoch < start)
      throw std::runtime_error("a read of shared memory that has no value yet");
    if (word.written.isByAnother(epoch, thread))
      throw std::runtime_error("a read that races with a write to shared memory");
    word.read.note(epoch, thread);
    return word.value;
  }

  /// Threads may write the same value together.
  void write(Bits address, int thread, uint32_t value) {
    Word &word = words.at(address / 4);
    bool isChanged = word.value != value;
    if (word.read.isByAnother(epoch, thread) || word.copies > 0 ||
        (isChanged && word.written.isByAnother(epoch, thread)))
      throw std::runtime_error("a write to shared memory that races with another access");
    word.written.note(epoch, thread);
    word.value = value;
  }

  /// An asynchronous copy may write at any time from its start to its end.
  void startCopy(Bits address, int thread) {
    Word &word = words.at(address / 4);
    if (word.read.isByAnother(epoch, thread))
      throw std::runtime_error("a copy that races with a read of shared memory");
    ++word.copies;
  }

  void endCopy(Bits address, int thread, uint32_t value) {
    Word &word = words.at(address / 4);
    --word.copies;
    word.written.note(epoch, thread);
    word.value = value;
  }

private:
  struct Access {
    bool isByAnother(int64_t now, int own) const { return epoch == now && thread != own; }
    void note(int64_t now, int own) { *this = {now, isByAnother(now, own) ? kSeveral : own}; }

    static constexpr int kSeveral = -1;
    int64_t epoch = 0;
    int thread = 0;
  };
  struct Word {
    uint32_t value = 0;
    int copies = 0;
    Access read, written;
  };

  std::vector<Word> words;
  /// Barriers part the epochs.
  int64_t epoch = 0, start = 0;
};

} // namespace ptx
