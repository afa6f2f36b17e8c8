// A kernel and the functions that it calls, decoded and ready to run.
//
// Recursion is not supported, so every register and variable has one fixed place in each thread.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "../control.hpp"
#include "module.hpp"

namespace emulator::ptx {

struct Instruction;
struct Thread;

/// Executes an instruction. Returns the next one, or null if the thread now waits or has ended.
using Handler = const Instruction* (*)(const Instruction&, Thread&);

/// The registers that every thread starts with. Each of the last four has an x, a y and a z.
namespace fixed {
constexpr std::uint32_t zero = 0, discard = 1, globals = 2, lane = 3, warp = 4, dynamic_shared_bytes = 5;
constexpr std::uint32_t thread_index = 6, block_size = 9, block_index = 12, grid_size = 15, count = 18;
}  // namespace fixed

/// Its value is a register plus a constant. That covers immediates and addresses with no branch,
/// and negated predicates too, as only a predicate's lowest bit is read.
struct Operand {
  std::uint32_t slot = fixed::zero;
  std::uint64_t constant = 0;
};

enum class Type : std::uint8_t { pred, u8, u16, u32, u64, s8, s16, s32, s64, f16, bf16, f32, f64, f16x2, bf16x2 };
enum class Space : std::uint8_t { generic, global, constant, shared, local, param };
enum class Rounding : std::uint8_t { nearest, zero, down, up };

struct Instruction {
  Handler run = nullptr;
  Operand guard{fixed::zero, 1};
  mutable std::uint64_t executed = 0;  // in the current launch
  Type type = Type::u32;
  Type source_type = Type::u32;
  Space space = Space::generic;
  Rounding rounding = Rounding::nearest;
  std::uint8_t variant = 0;  // its meaning depends on the opcode
  bool flushes = false;
  bool saturates = false;
  bool approximate = false;
  bool uses_fp64 = false;
  std::array<Operand, 6> operands;  // in the order of the text, with braces flattened
};

/// Each shared, local or parameter variable has a range of addresses to itself, so that an overrun hits no other.
constexpr int variable_address_bits = 18;
/// A generic address is the address in the variable's state space plus this, which no host address has.
constexpr std::uint64_t generic_tag = std::uint64_t{1} << 62;

struct Variable {
  std::string_view name;
  Space space = Space::generic;  // the parameters of device functions are local
  std::uint64_t address = 0;
  std::size_t bytes = 0;
  std::size_t offset = 0;  // in the storage of its space
};

/// Variables are given by their index in `Program::variables`.
struct Function {
  std::string_view name;
  std::size_t entry = 0;
  std::vector<std::size_t> results{};
  std::vector<std::size_t> parameters{};
  std::vector<std::size_t> locals{};
};

struct Call {
  std::size_t function = 0;
  std::vector<std::size_t> results;
  std::vector<std::size_t> arguments;
};

struct Program {
  std::vector<Instruction> code;
  std::vector<std::string_view> texts;  // of each instruction
  std::vector<std::string> problems;    // why instructions could not be decoded
  std::vector<Variable> variables{1};   // the first is empty, so that null is no address
  std::vector<Function> functions;      // the first is the kernel
  std::vector<Call> calls;
  std::uint32_t registers = fixed::count;
  std::size_t parameter_bytes = 0;
  std::size_t local_bytes = 0;
  std::size_t shared_bytes = 0;
  std::size_t dynamic_shared = 0;  // the variable that all `extern __shared__` arrays name, or 0
  std::uint64_t max_threads = 1024;
};

/// Decodes a kernel. An unknown instruction is a fault only when a thread reaches it.
Program load(const Module& module, std::string_view kernel);

struct AddressRange {
  std::uint64_t begin = 0;
  std::uint64_t bytes = 0;

  [[nodiscard]] bool holds(std::uint64_t address, std::uint64_t length) const {
    return address - begin < bytes && length <= bytes - (address - begin);
  }
};

struct Launch {
  std::array<unsigned, 3> grid{};
  std::array<unsigned, 3> block{};
  std::size_t dynamic_shared_bytes = 0;
  std::vector<std::byte> parameters;
  std::byte* globals = nullptr;  // this GPU's copy of the module's variables
  /// Returns the allocation that holds an access, or throws a `Fault`.
  std::function<AddressRange(std::uint64_t address, std::size_t bytes)> find_allocation;
};

/// Runs all blocks, one after another, and throws a `Fault` if one breaks a rule. Only one launch may run at a time.
KernelCounts execute(const Program& program, const Launch& launch, std::mt19937_64& random);

/// Memory that nothing has written is filled with this, which makes a NaN in every floating-point type.
constexpr int garbage = 0xff;

}  // namespace emulator::ptx
