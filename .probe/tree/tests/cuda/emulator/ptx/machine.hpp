// The state of a running block and its threads, as the instructions see it.
#pragma once

#include <bit>
#include <span>
#include <type_traits>

#include "program.hpp"
#include "races.hpp"

namespace emulator::ptx {

/// Signed values are extended, as a narrow load or conversion must fill a wider register.
template <class T>
std::uint64_t to_bits(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<std::uint32_t>(value);
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<std::uint64_t>(value);
  } else {
    return static_cast<std::uint64_t>(value);
  }
}

template <class T>
T from_bits(std::uint64_t bits) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<double>(bits);
  } else if constexpr (std::is_same_v<T, bool>) {
    return (bits & 1) != 0;
  } else {
    return static_cast<T>(bits);
  }
}

struct Block {
  const Program& program;
  const Launch& launch;
  std::vector<Variable> variables;  // the program's, with this launch's dynamic shared memory
  std::vector<std::byte> shared;
  RaceDetector races;
  KernelCounts counts{};
  std::array<AddressRange, 8> recent_allocations{};
  std::size_t allocations_found = 0;
};

/// Completes a barrier or a warp instruction once its threads have all arrived. It gets the whole block or warp.
using Completion = void (*)(std::span<Thread> threads, std::uint32_t mask);

enum class ThreadState : std::uint8_t { ready, waiting_for_warp, waiting_for_block, ended };

struct Thread {
  std::uint64_t* registers = nullptr;
  std::byte* local = nullptr;
  Block* block = nullptr;
  unsigned index = 0;
  ThreadState state = ThreadState::ready;
  const Instruction* at = nullptr;  // where it resumes, or what it waits in
  std::uint32_t mask = 0;           // the lanes, or the number of the block's barrier, that it waits for
  Completion completion = nullptr;
  std::vector<const Instruction*> calls;

  template <class T = std::uint64_t>
  [[nodiscard]] T get(const Operand& operand) const {
    return from_bits<T>(registers[operand.slot] + operand.constant);
  }

  template <class T>
  void set(const Operand& operand, T value) {
    registers[operand.slot] = to_bits(value);
  }

  /// Fills a function's local variables with garbage, and returns its first instruction.
  const Instruction* enter(const Function& function);
};

}  // namespace emulator::ptx
