// Runs a kernel's PTX, one block after the other. Each thread goes on until it needs its warp or
// its block. It throws at what a GPU would fault on, or would leave to chance.
#pragma once

#include "Arithmetic.h"
#include "SharedMemory.h"

#include <cstring>
#include <deque>
#include <span>

namespace ptx {

class Machine {
public:
  using RangeCheck = bool (*)(const void *address, size_t bytes);

  Machine(Program &program, int threadCount, size_t sharedBytes, RangeCheck isAllocated)
      : program(program), shared(sharedBytes), isAllocated(isAllocated) {
    size_t threadSlot = program.slotOf("%tid.x");
    blockSlot = program.slotOf("%ctaid.x");
    for (const Instruction &op : program.instructions)
      steps.push_back(stepFor(op));
    for (int number = 0; number < threadCount; ++number)
      threads.emplace_back(number, program.initial).slots[threadSlot] = number;
  }

  void runBlock(unsigned block) {
    shared.startBlock();
    for (Thread &thread : threads) {
      thread.slots[blockSlot] = block;
      thread.next = 0;
    }
    try {
      do {
        for (size_t first = 0; first < threads.size(); first += kWarp)
          runWarp(std::span(threads).subspan(first, std::min(kWarp, threads.size() - first)));
        shared.barrier();
      } while (passes(threads, "bar"));
    } catch (const std::exception &error) {
      throw std::runtime_error(std::string(error.what()) + ", at " +
                               program.instructions[current].text);
    }
  }

  /// From global memory.
  size_t bytesRead = 0;

private:
  static constexpr size_t kWarp = 32;

  struct Thread {
    Thread(int number, std::vector<Bits> slots) : number(number), slots(std::move(slots)) {}
    Bits operator[](const Operand &x) const { return (slots[x.slots[0]] + x.offset) ^ x.isNegated; }

    int number;
    std::vector<Bits> slots;
    size_t next = 0;
    /// The addresses and words of its asynchronous copies, by group. The last group is open.
    std::deque<std::vector<std::pair<Bits, uint32_t>>> copies{1};
  };
  using Warp = std::span<Thread>;
  /// Empty for an instruction at which a thread stops.
  using Step = std::function<void(Thread &)>;

  /// Whether the threads have stopped at such an instruction. Then all must be at the same one.
  bool passes(Warp some, const char *name) {
    auto waiting = std::ranges::find_if(
        some, [&](const Thread &x) { return program.instructions[x.next].name == name; });
    if (waiting == some.end())
      return false;
    current = waiting->next;
    for (Thread &thread : some)
      if (thread.next++ != current)
        throw std::runtime_error("threads that should work together have diverged");
    return true;
  }

  void runWarp(Warp warp) {
    while (true) {
      for (Thread &thread : warp)
        runThread(thread);
      if (passes(warp, "shfl"))
        shuffle(warp, program.instructions[current]);
      else if (passes(warp, "ldmatrix"))
        loadMatrices(warp, program.instructions[current]);
      else if (passes(warp, "mma"))
        multiplyMatrices(warp, program.instructions[current]);
      else
        return;
    }
  }

  void runThread(Thread &thread) {
    while (true) {
      const Operand &guard = program.instructions[current = thread.next].guard;
      bool isSkipped = !guard.slots.empty() && !(thread[guard] & 1);
      if (!isSkipped && !steps[current])
        return;
      ++thread.next;
      if (!isSkipped)
        steps[current](thread);
    }
  }

  Step stepFor(const Instruction &op) {
    const std::vector<Operand> &x = op.operands;
    if (Formula formula = formulaOf(op))
      return [formula, &x](Thread &thread) {
        Sources sources{};
        for (size_t at = 1; at < x.size(); ++at)
          sources[at - 1] = thread[x[at]];
        thread.slots[x[0].slots[0]] = formula(sources);
      };
    if (op.name == "mov")
      return [&](Thread &thread) { move(thread, op); };
    if (op.name == "bra")
      return [&](Thread &thread) { thread.next = thread[x[0]]; };
    if ((op.name == "ld" || op.name == "st") && (op.has("global") || op.has("shared")))
      return [this, &op, isLoad = op.name == "ld", isShared = op.has("shared")](Thread &thread) {
        access(thread, op, isLoad, isShared);
      };
    if (op.name == "fence" || op.name == "membar")
      return [](Thread &) {};
    if (op.name == "atom")
      return atomic(op);
    if (op.name == "cp")
      return [this, &op](Thread &thread) { copyAsync(thread, op); };
    for (const char *name : {"ret", "bar", "shfl", "ldmatrix", "mma"})
      if (op.name == name)
        return {};
    return [](Thread &) { throw std::runtime_error("an instruction that the stand-in lacks"); };
  }

  /// Threads run one at a time anyway.
  Step atomic(const Instruction &op) const {
    Instruction plain = op;
    plain.name = op.modifiers.back();
    plain.modifiers.clear();
    return [this, &op, formula = formulaOf(plain)](Thread &thread) {
      size_t bytes = op.types[0].width / 8;
      char *memory = global(thread[op.operands[1]], bytes, /*isLoad=*/false);
      Bits &old = thread.slots[op.operands[0].slots[0]] = 0;
      std::memcpy(&old, memory, bytes);
      Bits updated = formula({old, thread[op.operands[2]]});
      std::memcpy(memory, &updated, bytes);
    };
  }

  /// Either side may be a vector of the value's parts.
  static void move(Thread &thread, const Instruction &op) {
    const std::vector<size_t> &to = op.operands[0].slots, &from = op.operands[1].slots;
    Type part{Type::Unsigned, op.types[0].width / static_cast<int>(from.size())};
    Bits whole = 0;
    for (size_t at = 0; at < from.size(); ++at)
      whole |= static_cast<Bits>(integerOf(thread.slots[from[at]], part)) << (at * part.width);
    for (size_t at = 0; at < to.size(); ++at)
      thread.slots[to[at]] = whole >> (at * op.types[0].width / to.size());
  }

  static Bits aligned(Bits address, size_t bytes) {
    if (address % bytes != 0)
      throw std::runtime_error("a misaligned address");
    return address;
  }

  /// LLVM may widen a load past the end of a tensor, which cannot fault since it is aligned.
  char *global(Bits address, size_t bytes, bool isLoad) const {
    if (!isAllocated(std::bit_cast<char *>(aligned(address, bytes)), isLoad ? 1 : bytes))
      throw std::runtime_error("an address in no allocation");
    return std::bit_cast<char *>(address);
  }

  void access(Thread &thread, const Instruction &op, bool isLoad, bool isShared) {
    const std::vector<size_t> &slots = op.operands[!isLoad].slots;
    size_t size = op.types[0].width / 8, bytes = size * slots.size();
    Bits address = aligned(thread[op.operands[isLoad]], bytes);
    std::array<uint32_t, 8> words{};
    char *memory =
        isShared ? reinterpret_cast<char *>(words.data()) : global(address, bytes, isLoad);
    bytesRead += isLoad && !isShared ? bytes : 0;
    for (size_t at = 0; isShared && isLoad && 4 * at < bytes; ++at)
      words[at] = shared.read(aligned(address, 4) + 4 * at, thread.number);
    for (size_t at = 0; at < slots.size(); ++at) {
      Bits &value = thread.slots[slots[at]];
      if (isLoad) {
        std::memcpy(&value, memory + at * size, size);
        value = integerOf(value, op.types[0]);
      } else {
        std::memcpy(memory + at * size, &value, size);
      }
    }
    for (size_t at = 0; isShared && !isLoad && 4 * at < bytes; ++at)
      shared.write(aligned(address, 4) + 4 * at, thread.number, words[at]);
  }

  void copyAsync(Thread &thread, const Instruction &op) {
    const std::vector<Operand> &x = op.operands;
    if (op.has("commit_group")) {
      thread.copies.emplace_back();
    } else if (op.has("wait_group")) {
      for (; thread.copies.size() > thread[x[0]] + 1; thread.copies.pop_front())
        for (auto [address, word] : thread.copies.front())
          shared.endCopy(address, thread.number, word);
    } else {
      size_t bytes = thread[x[2]], read = static_cast<uint32_t>(thread[x.back()]);
      std::array<uint32_t, 4> words{};
      bytesRead += read;
      std::memcpy(words.data(), global(thread[x[1]], bytes, /*isLoad=*/false), read);
      for (size_t at = 0; 4 * at < bytes; ++at) {
        Bits address = aligned(static_cast<uint32_t>(thread[x[0]]), bytes) + 4 * at;
        shared.startCopy(address, thread.number);
        thread.copies.back().emplace_back(address, words[at]);
      }
    }
  }

  static void shuffle(Warp warp, const Instruction &op) {
    if (!op.has("bfly") || warp.size() != kWarp)
      throw std::runtime_error("a shuffle that the stand-in lacks");
    std::array<Bits, kWarp> values{};
    for (size_t lane = 0; lane < kWarp; ++lane)
      values[lane] = warp[lane ^ (warp[lane][op.operands[2]] % kWarp)][op.operands[1]];
    for (size_t lane = 0; lane < kWarp; ++lane)
      warp[lane].slots[op.operands[0].slots[0]] = values[lane];
  }

  /// Lanes 8 i to 8 i + 7 give the rows of matrix i, and four lanes get the four words of a row.
  void loadMatrices(Warp warp, const Instruction &op) {
    const std::vector<size_t> &results = op.operands[0].slots;
    for (size_t matrix = 0; matrix < results.size(); ++matrix) {
      for (size_t lane = 0; lane < kWarp; ++lane) {
        Bits row = aligned(warp[8 * matrix + lane / 4][op.operands[1]], 16);
        warp[lane].slots[results[matrix]] = shared.read(row + lane % 4 * 4, warp[lane].number);
      }
    }
  }

  /// m16n8k8 for TF32, m16n8k16 for 16 bits and m16n8k32 for 8, by the manual's figures of their
  /// fragments.
  static void multiplyMatrices(Warp warp, const Instruction &op) {
    Type sum = op.types[0], element = op.types[1];
    size_t each = 32 / element.width;
    auto read = [&](int operand, size_t index, size_t k) {
      size_t number = operand == 1 ? index / 8 + k / (4 * each) * 2 : k / (4 * each);
      Bits bits = warp[index % 8 * 4 + k / each % 4].slots[op.operands[operand].slots[number]];
      bits >>= k % each * element.width;
      bits &= each == 1 ? 0xffffe000 : ~Bits{0};
      return isFloat(element) ? floatOf(bits, element)
                              : static_cast<double>(integerOf(bits, element));
    };
    std::array<std::array<Bits, 4>, kWarp> results{};
    for (size_t lane = 0; lane < kWarp; ++lane) {
      for (size_t at = 0; at < 4; ++at) {
        double total = 0;
        for (size_t k = 0; k < 8 * each; ++k)
          total += read(1, lane / 4 + at / 2 * 8, k) * read(2, lane % 4 * 2 + at % 2, k);
        Bits start = warp[lane].slots[op.operands[3].slots[at]];
        results[lane][at] = isFloat(sum)
                                ? bitsOf(floatOf(start, sum) + total, sum)
                                : std::clamp<Wide>(integerOf(start, sum) + static_cast<Wide>(total),
                                                   INT32_MIN, INT32_MAX);
      }
    }
    for (size_t lane = 0; lane < kWarp; ++lane)
      for (size_t at = 0; at < 4; ++at)
        warp[lane].slots[op.operands[0].slots[at]] = results[lane][at];
  }

  Program &program;
  SharedMemory shared;
  RangeCheck isAllocated;
  std::vector<Step> steps;
  std::vector<Thread> threads;
  size_t blockSlot, current = 0;
};

} // namespace ptx
