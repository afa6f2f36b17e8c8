// Loads, stores and atomics, with the checks of their bounds, alignment and races.
#include <cstring>

#include "decoder.hpp"
#include "floats.hpp"

namespace emulator::ptx {
namespace {

std::string describe(Access access, std::size_t bytes) {
  const std::array<std::string, 3> names{"load", "store", "atomic"};
  return names[static_cast<int>(access)] + " of " + std::to_string(bytes) + " bytes";
}

std::byte* locate_global(Block& block, U64 address, std::size_t bytes) {
  auto& recent = block.recent_allocations;
  if (std::ranges::none_of(recent, [&](const AddressRange& range) { return range.holds(address, bytes); }))
    recent[block.allocations_found++ % recent.size()] = block.launch.find_allocation(address, bytes);
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

std::byte* locate_variable(Thread& thread, Space space, Access access, U64 address, std::size_t bytes) {
  Block& block = *thread.block;
  const U64 index = address >> variable_address_bits;
  const Variable& variable = block.variables[index < block.variables.size() ? index : 0];
  const bool is_argument = space == Space::param && variable.space == Space::local;
  if (variable.space == Space::generic || (space != Space::generic && space != variable.space && !is_argument))
    throw Fault("out of bounds: this " + describe(access, bytes) + " is in no variable of its state space");
  const U64 offset = address - variable.address;
  if (!AddressRange{variable.address, variable.bytes}.holds(address, bytes)) {
    throw Fault("out of bounds: a " + describe(access, bytes) + " at offset " +
                std::to_string(static_cast<S64>(offset)) + " of " + std::string(variable.name) + ", which has " +
                std::to_string(variable.bytes) + " bytes");
  }
  if (variable.space == Space::local) return thread.local + variable.offset + offset;
  if (variable.space == Space::shared) {
    block.races.record(thread.index, access, variable.offset + offset, bytes);
    return block.shared.data() + variable.offset + offset;
  }
  if (access != Access::read) throw Fault("a kernel's parameters cannot be written");
  return const_cast<std::byte*>(block.launch.parameters.data()) + variable.offset + offset;
}

std::byte* locate(Thread& thread, Space space, Access access, U64 address, std::size_t bytes) {
  if ((address & (bytes - 1)) != 0) {
    throw Fault("misaligned address: a " + describe(access, bytes) + " is " + std::to_string(address % bytes) +
                " bytes past a multiple of its size");
  }
  // An address in shared memory may come from a 32-bit register, whose upper half is not kept clear.
  if (space == Space::shared) return locate_variable(thread, space, access, static_cast<U32>(address), bytes);
  if (space == Space::local || space == Space::param) return locate_variable(thread, space, access, address, bytes);
  if (space == Space::generic && (address ^ generic_tag) >> 32 == 0)
    return locate_variable(thread, space, access, address ^ generic_tag, bytes);
  KernelCounts& counts = thread.block->counts;
  if (space != Space::constant && access != Access::atomic) {
    ++(access == Access::read ? counts.global_loads : counts.global_stores);
    (access == Access::read ? counts.loaded_bytes : counts.stored_bytes) += bytes;
  }
  return locate_global(*thread.block, address, bytes);
}

template <class T>
const Instruction* run_load(const Instruction& in, Thread& thread) {
  const std::size_t count = in.variant;
  const std::byte* from = locate(thread, in.space, Access::read, thread.get(in.operands[count]), count * sizeof(T));
  for (std::size_t i = 0; i < count; ++i) {
    T value;
    std::memcpy(&value, from + i * sizeof(T), sizeof(T));
    thread.set(in.operands[i], value);
  }
  return &in + 1;
}

template <class T>
const Instruction* run_store(const Instruction& in, Thread& thread) {
  const std::size_t count = in.variant;
  std::byte* to = locate(thread, in.space, Access::write, thread.get(in.operands[0]), count * sizeof(T));
  for (std::size_t i = 0; i < count; ++i) {
    const T value = thread.get<T>(in.operands[1 + i]);
    std::memcpy(to + i * sizeof(T), &value, sizeof(T));
  }
  return &in + 1;
}

/// Only one thread runs at a time, so orders and scopes change nothing.
void take_memory_order(Decoder& d) {
  d.take_any({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc"});
  d.take_any({"cta", "gpu", "gl", "sys"});
}

Handler load_or_store(Decoder& d) {
  take_memory_order(d);
  const bool loads = d.opcode != "st";
  if (loads) d.take("nc");
  d.take_any({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  d.take_any({"L1::evict_normal", "L1::evict_unchanged", "L1::evict_first", "L1::evict_last", "L1::no_allocate"});
  d.take_any({"L2::64B", "L2::128B", "L2::256B"});
  d.instruction.space = d.take_space();
  d.instruction.variant = d.take("v4") ? 4 : d.take("v2") ? 2 : 1;
  d.require_operands(1 + d.instruction.variant);
  return d.with_type<U8, U16, U32, U64, S8, S16, S32, S64, float, double>(
      [&]<class T>(T /*type*/) -> Handler { return loads ? run_load<T> : run_store<T>; });
}

enum class Atomic : std::uint8_t { add, exch, cas, min, max, inc, dec, bit_and, bit_or, bit_xor };

template <class T>
T combine(const Instruction& in, T old, T b, T c) {
  const auto operation = static_cast<Atomic>(in.variant);
  if constexpr (std::is_same_v<T, float>) {
    // In global memory, this flushes subnormals whatever the compiler's flags are.
    return in.space == Space::shared ? old + b : flush_subnormal(flush_subnormal(old) + flush_subnormal(b));
  } else if constexpr (std::is_same_v<T, double>) {
    return old + b;
  } else {
    if (operation == Atomic::add) return from_bits<T>(to_bits(old) + to_bits(b));
    if (operation == Atomic::exch) return b;
    if (operation == Atomic::cas) return old == b ? c : old;
    if (operation == Atomic::min) return std::min(old, b);
    if (operation == Atomic::max) return std::max(old, b);
    if (operation == Atomic::inc) return old >= b ? 0 : old + 1;
    if (operation == Atomic::dec) return old == 0 || old > b ? b : old - 1;
    return operation == Atomic::bit_and ? old & b : operation == Atomic::bit_or ? old | b : old ^ b;
  }
}

/// `red` is decoded as an `atom` whose result is dropped.
Handler atomic(Decoder& d) {
  take_memory_order(d);
  Instruction& instruction = d.instruction;
  instruction.space = d.take_space();
  instruction.uses_fp64 = d.ends_with("f64");
  instruction.variant = d.is_float()
                            ? d.take_one({"add"})
                            : d.take_one({"add", "exch", "cas", "min", "max", "inc", "dec", "and", "or", "xor"});
  auto& operands = instruction.operands;
  if (d.opcode == "red") operands = {Operand{fixed::discard}, operands[0], operands[1]};
  return d.with_type<U32, U64, S32, S64, float, double>([]<class T>(T /*type*/) -> Handler {
    return [](const Instruction& in, Thread& thread) {
      std::byte* at = locate(thread, in.space, Access::atomic, thread.get(in.operands[1]), sizeof(T));
      T old;
      std::memcpy(&old, at, sizeof(T));
      const T result = combine(in, old, thread.get<T>(in.operands[2]), thread.get<T>(in.operands[3]));
      std::memcpy(at, &result, sizeof(T));
      thread.set(in.operands[0], old);
      return &in + 1;
    };
  });
}

Handler convert_address(Decoder& d) {
  d.take_one({"u64"});
  const bool from_generic = d.take("to");
  const Space space = d.take_space();
  if (space == Space::global || space == Space::constant) return d.compute([](U64 address) { return address; });
  if (from_generic) return d.compute([](U64 address) { return address - generic_tag; });
  return d.compute([](U64 address) { return address + generic_tag; });
}

const Instruction* run_nothing(const Instruction& in, Thread& /*thread*/) { return &in + 1; }

Handler fence(Decoder& d) {
  take_memory_order(d);
  return run_nothing;
}

Handler prefetch(Decoder& d) {
  d.take_space();
  d.take_one({"L1", "L2"});
  return run_nothing;
}

}  // namespace

Rules memory_rules() {
  return {{"ld", load_or_store}, {"ldu", load_or_store}, {"st", load_or_store},
          {"atom", atomic},      {"red", atomic},        {"cvta", convert_address},
          {"membar", fence},     {"fence", fence},       {"prefetch", prefetch}};
}

}  // namespace emulator::ptx
