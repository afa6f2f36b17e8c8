// Branches, calls, barriers and the instructions that a warp executes together.
#include <cstring>

#include "decoder.hpp"

namespace emulator::ptx {
namespace {

const Instruction* target_of(const Operand& label, const Thread& thread) {
  return &thread.block->program.code[label.constant];
}

const Instruction* run_branch(const Instruction& in, Thread& thread) { return target_of(in.operands[0], thread); }

const Instruction* run_indexed_branch(const Instruction& in, Thread& thread) {
  const Instruction* table = target_of(in.operands[1], thread);
  const U32 index = thread.get<U32>(in.operands[0]);
  if (index >= table->operands[1].constant) throw Fault("out of bounds: branch target " + std::to_string(index));
  return target_of(table[1 + index].operands[0], thread);
}

void copy_variables(Thread& thread, const std::vector<std::size_t>& from, const std::vector<std::size_t>& to) {
  for (std::size_t i = 0; i < std::min(from.size(), to.size()); ++i) {
    const Variable& source = thread.block->variables[from[i]];
    const Variable& target = thread.block->variables[to[i]];
    std::memcpy(thread.local + target.offset, thread.local + source.offset, std::min(source.bytes, target.bytes));
  }
}

const Call& call_of(const Instruction& in, const Thread& thread) {
  return thread.block->program.calls[in.operands[0].constant];
}

const Instruction* run_call(const Instruction& in, Thread& thread) {
  const Call& call = call_of(in, thread);
  for (const Instruction* outer : thread.calls) {
    if (call_of(*outer, thread).function == call.function) throw Fault("the interpreter does not support recursion");
  }
  const Function& callee = thread.block->program.functions[call.function];
  copy_variables(thread, call.arguments, callee.parameters);
  thread.calls.push_back(&in);
  return thread.enter(callee);
}

const Instruction* run_exit(const Instruction& /*in*/, Thread& thread) {
  thread.state = ThreadState::ended;
  return nullptr;
}

const Instruction* run_return(const Instruction& in, Thread& thread) {
  if (thread.calls.empty()) return run_exit(in, thread);
  const Instruction* caller = thread.calls.back();
  thread.calls.pop_back();
  const Call& call = call_of(*caller, thread);
  copy_variables(thread, thread.block->program.functions[call.function].results, call.results);
  return caller + 1;
}

const Instruction* run_trap(const Instruction& /*in*/, Thread& /*thread*/) { throw Fault("the kernel trapped"); }

template <Handler Run>
Handler jump(Decoder& d) {
  d.take("uni");
  if (d.opcode == "brx") d.take_one({"idx"});
  return Run;
}

/// Operand `Mask` names the lanes to wait for, or the block's barrier.
template <ThreadState State, int Mask, Completion Complete>
const Instruction* run_wait(const Instruction& in, Thread& thread) {
  thread.mask = thread.get<U32>(in.operands[Mask]);
  if (State == ThreadState::waiting_for_warp && (thread.mask >> thread.index % warp_size & 1) == 0)
    throw Fault("the warp mask leaves out this thread's own lane");
  thread.state = State;
  thread.completion = Complete;
  return nullptr;
}

template <int Mask, Completion Complete>
constexpr Handler wait_for_warp = run_wait<ThreadState::waiting_for_warp, Mask, Complete>;

template <class Visit>
void for_each_lane(U32 mask, Visit visit) {
  for (; mask != 0; mask &= mask - 1) visit(static_cast<U32>(std::countr_zero(mask)));
}

void complete_barrier(std::span<Thread> threads, U32 /*mask*/) { threads[0].block->races.block_barrier(); }

void complete_reduction(std::span<Thread> threads, U32 mask) {
  const Instruction& in = *threads[0].at;
  const std::size_t count =
      std::ranges::count_if(threads, [&](Thread& each) { return each.get<bool>(in.operands[2]); });
  const std::size_t results[] = {count, count == threads.size() ? 1U : 0U, count > 0 ? 1U : 0U};
  for (Thread& thread : threads) thread.set(in.operands[0], results[in.variant]);
  complete_barrier(threads, mask);
}

void complete_warp_barrier(std::span<Thread> warp, U32 mask) { warp[0].block->races.warp_barrier(warp[0].index, mask); }

Handler barrier(Decoder& d) {
  d.take("cta");
  d.take("aligned");
  if (d.take("red")) {
    d.require_operands(3);
    d.take_type();
    d.instruction.variant = d.take_one({"popc", "and", "or"});
    return run_wait<ThreadState::waiting_for_block, 1, complete_reduction>;
  }
  d.take_one({"sync"});
  d.require_operands(1);
  if (d.take("warp")) return wait_for_warp<0, complete_warp_barrier>;
  return run_wait<ThreadState::waiting_for_block, 0, complete_barrier>;
}

/// Unlike a warp barrier, this orders no accesses to memory.
void complete_shuffle(std::span<Thread> warp, U32 mask) {
  std::array<U32, warp_size> values{};
  // The value of a lane that takes no part is undefined.
  values.fill(0x01010101U * garbage);
  for_each_lane(mask, [&](U32 lane) { values[lane] = warp[lane].get<U32>(warp[lane].at->operands[2]); });
  for_each_lane(mask, [&](U32 lane) {
    Thread& thread = warp[lane];
    const Instruction& in = *thread.at;
    const int own = static_cast<int>(lane);
    const int b = thread.get<S32>(in.operands[3]) & 31;
    const int c = thread.get<S32>(in.operands[4]);
    const int segment = c >> 8 & 31;
    const int bound = (own & segment) | (c & 31 & ~segment);
    const int sources[] = {own - b, own + b, own ^ b, (own & segment) | (b & ~segment)};
    const bool in_range = in.variant == 0 ? sources[0] >= bound : sources[in.variant] <= bound;
    const int source = in_range ? sources[in.variant] : own;
    if (((thread.mask & ~mask) >> source & 1) != 0)
      throw Fault("the warp mask names lane " + std::to_string(source) + ", which is read but is not running");
    thread.set(in.operands[0], values[source]);
    thread.set(in.operands[1], in_range);
  });
}

Handler shuffle(Decoder& d) {
  d.take_one({"sync"});
  d.take_one({"b32"});
  d.instruction.variant = d.take_one({"up", "down", "bfly", "idx"});
  d.require_operands(d.has_second_result ? 6 : 5);
  auto& all = d.instruction.operands;
  if (!d.has_second_result) all = {all[0], {fixed::discard}, all[1], all[2], all[3], all[4]};
  return wait_for_warp<5, complete_shuffle>;
}

void complete_vote(std::span<Thread> warp, U32 mask) {
  U32 votes = 0;
  for_each_lane(mask, [&](U32 lane) { votes |= (warp[lane].get<U32>(warp[lane].at->operands[1]) & 1) << lane; });
  const U32 results[] = {votes == mask ? 1U : 0U, votes != 0 ? 1U : 0U, votes == 0 || votes == mask ? 1U : 0U, votes};
  for_each_lane(mask, [&](U32 lane) { warp[lane].set(warp[lane].at->operands[0], results[warp[lane].at->variant]); });
}

Handler vote(Decoder& d) {
  d.take_one({"sync"});
  d.take_type();
  d.instruction.variant = d.take_one({"all", "any", "uni", "ballot"});
  return wait_for_warp<2, complete_vote>;
}

template <class T>
void complete_warp_reduction(std::span<Thread> warp, U32 mask) {
  const auto value = [&](U32 lane) { return S64{warp[lane].get<T>(warp[lane].at->operands[1])}; };
  const auto first = static_cast<U32>(std::countr_zero(mask));
  S64 a = value(first);
  for_each_lane(mask & (mask - 1), [&](U32 lane) {
    const S64 b = value(lane);
    a = std::array{a + b, std::min(a, b), std::max(a, b), a & b, a | b, a ^ b}[warp[first].at->variant];
  });
  for_each_lane(mask, [&](U32 lane) { warp[lane].set(warp[lane].at->operands[0], a); });
}

Handler warp_reduction(Decoder& d) {
  d.take_one({"sync"});
  d.instruction.variant = d.take_one({"add", "min", "max", "and", "or", "xor"});
  return d.with_type<U32, S32>([]<class T>(T /*type*/) { return wait_for_warp<2, complete_warp_reduction<T>>; });
}

}  // namespace

Rules control_rules() {
  return {{"bra", jump<run_branch>}, {"brx", jump<run_indexed_branch>},
          {"call", jump<run_call>},  {"ret", jump<run_return>},
          {"exit", jump<run_exit>},  {"trap", jump<run_trap>},
          {"bar", barrier},          {"barrier", barrier},
          {"shfl", shuffle},         {"vote", vote},
          {"redux", warp_reduction}};
}

}  // namespace emulator::ptx
