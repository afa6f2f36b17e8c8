// Runs a launch: its blocks in a shuffled order, and each block's threads one at a time from barrier to barrier.
#include <cfenv>
#include <cstring>
#include <numeric>

#include "machine.hpp"

namespace emulator::ptx {

const Instruction* Thread::enter(const Function& function) {
  for (const std::size_t variable : function.locals)
    std::memset(local + block->variables[variable].offset, garbage, block->variables[variable].bytes);
  return &block->program.code[function.entry];
}

namespace {

/// A thread that runs this long is taken to be spinning on another, which cannot run meanwhile.
constexpr std::uint64_t longest_run = 1'000'000'000;

/// Selects the default rounding with no flushing and no traps, and restores the host's mode and flags afterwards.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

std::size_t volume(const std::array<unsigned, 3>& size) { return std::size_t{size[0]} * size[1] * size[2]; }

void set_position(std::uint64_t* to, std::size_t index, const std::array<unsigned, 3>& size) {
  to[0] = index % size[0];
  to[1] = index / size[0] % size[1];
  to[2] = index / size[0] / size[1];
}

/// The registers are kept from launch to launch, as a large kernel has megabytes of them and touches few.
std::uint64_t* register_storage(std::size_t count) {
  static auto* const storage = new std::vector<std::uint64_t>;
  if (storage->size() < count) storage->assign(count, ~std::uint64_t{0});
  return storage->data();
}

class Executor {
 public:
  Executor(const Program& program, const Launch& launch, std::mt19937_64& random)
      : random_(random),
        threads_(volume(launch.block)),
        order_(threads_.size()),
        local_(threads_.size() * program.local_bytes, std::byte{garbage}),
        block_{program, launch, program.variables,
               std::vector<std::byte>(program.shared_bytes + launch.dynamic_shared_bytes),
               RaceDetector(program.shared_bytes + launch.dynamic_shared_bytes, threads_.size())} {
    if (program.dynamic_shared != 0) {
      block_.variables[program.dynamic_shared].offset = program.shared_bytes;
      block_.variables[program.dynamic_shared].bytes = launch.dynamic_shared_bytes;
    }
    std::uint64_t* registers = register_storage(threads_.size() * program.registers);
    for (unsigned i = 0; i < threads_.size(); ++i, registers += program.registers) {
      order_[i] = &threads_[i];
      threads_[i].registers = registers;
      threads_[i].local = local_.data() + i * program.local_bytes;
      threads_[i].block = &block_;
      threads_[i].index = i;
      registers[fixed::zero] = 0;
      registers[fixed::globals] = reinterpret_cast<std::uintptr_t>(launch.globals);
      registers[fixed::lane] = i % warp_size;
      registers[fixed::warp] = i / warp_size;
      registers[fixed::dynamic_shared_bytes] = launch.dynamic_shared_bytes;
      set_position(registers + fixed::thread_index, i, launch.block);
      std::ranges::copy(launch.block, registers + fixed::block_size);
      std::ranges::copy(launch.grid, registers + fixed::grid_size);
    }
  }

  KernelCounts run() {
    std::vector<std::size_t> blocks(volume(block_.launch.grid));
    std::iota(blocks.begin(), blocks.end(), 0);
    std::ranges::shuffle(blocks, random_);
    for (const Instruction& instruction : block_.program.code) instruction.executed = 0;
    for (const std::size_t index : blocks) {
      try {
        run_block(index);
      } catch (const Fault& fault) {
        throw Fault(std::string(fault.what()) + "\n  at `" + text_of(*current_) + "`\n  in block " +
                    std::to_string(index) + ", thread " + std::to_string(current_->index));
      }
    }
    KernelCounts& counts = block_.counts;
    counts.launches = 1;
    counts.blocks = blocks.size();
    for (const Instruction& instruction : block_.program.code) {
      if (instruction.uses_fp64) counts.fp64_operations += instruction.executed;
      if (instruction.flushes || instruction.approximate) counts.inexact_instructions += instruction.executed;
    }
    return counts;
  }

 private:
  [[nodiscard]] std::string text_of(const Thread& thread) const {
    std::string text;
    for (const char c : block_.program.texts[thread.at - block_.program.code.data()]) {
      if (c > ' ' || !text.ends_with(' ')) text += std::max(c, ' ');
    }
    return text;
  }

  void run_block(std::size_t index) {
    std::ranges::fill(block_.shared, std::byte{garbage});
    block_.races.block_barrier();
    std::array<std::uint64_t, 3> position{};
    set_position(position.data(), index, block_.launch.grid);
    for (Thread& thread : threads_) {
      std::ranges::copy(position, thread.registers + fixed::block_index);
      thread.calls.clear();
      thread.state = ThreadState::ready;
      thread.at = thread.enter(block_.program.functions[0]);
    }
    do {
      std::ranges::shuffle(order_, random_);
      do {
        for (Thread* thread : order_) {
          if (thread->state == ThreadState::ready) run_thread(*thread);
        }
      } while (release_warps());
    } while (release_block());
  }

  void run_thread(Thread& thread) {
    current_ = &thread;
    std::uint64_t count = 0;
    for (const Instruction* in = thread.at; in != nullptr;) {
      thread.at = in;
      if (++count == longest_run) throw Fault("deadlock: this thread seems to loop for ever");
      if (thread.get<bool>(in->guard)) {
        ++in->executed;
        in = in->run(*in, thread);
      } else {
        ++in;
      }
    }
    block_.counts.instructions += count;
  }

  static void resume(Thread& thread) {
    thread.state = ThreadState::ready;
    ++thread.at;
  }

  /// The lanes that complete `thread`'s warp instruction, or 0 if some have yet to arrive.
  static std::uint32_t arrivals(std::span<Thread> warp, const Thread& thread) {
    std::uint32_t arrived = 0;
    for (unsigned lane = 0; lane < warp.size(); ++lane) {
      const Thread& other = warp[lane];
      if ((thread.mask >> lane & 1) == 0 || other.state == ThreadState::ended) continue;
      if (other.state != ThreadState::waiting_for_warp || other.mask != thread.mask ||
          other.completion != thread.completion || other.at->variant != thread.at->variant)
        return 0;
      arrived |= 1U << lane;
    }
    return arrived;
  }

  bool release_warps() {
    bool any = false;
    for (Thread& thread : threads_) {
      if (thread.state != ThreadState::waiting_for_warp) continue;
      current_ = &thread;
      const std::size_t first = thread.index - thread.index % warp_size;
      const auto warp = std::span(threads_).subspan(first, std::min<std::size_t>(warp_size, threads_.size() - first));
      const std::uint32_t arrived = arrivals(warp, thread);
      if (arrived == 0) continue;
      thread.completion(warp, arrived);
      for (unsigned lane = 0; lane < warp.size(); ++lane) {
        if ((arrived >> lane & 1) != 0) resume(warp[lane]);
      }
      any = true;
    }
    return any;
  }

  /// No thread can run when this is called. Returns false if they have all ended.
  bool release_block() {
    const auto first_in = [&](ThreadState state) { return std::ranges::find(threads_, state, &Thread::state); };
    if (const auto stuck = first_in(ThreadState::waiting_for_warp); stuck != threads_.end()) {
      current_ = &*stuck;
      throw Fault("deadlock: a lane that the warp mask names waits elsewhere, or with another mask");
    }
    const auto waiting = first_in(ThreadState::waiting_for_block);
    if (waiting == threads_.end()) return false;
    current_ = &*waiting;
    for (const Thread& other : threads_) {
      const bool ended = other.state == ThreadState::ended;
      if (ended || other.at != waiting->at || other.mask != waiting->mask || other.calls != waiting->calls) {
        throw Fault("divergent barrier: thread " + std::to_string(other.index) +
                    (ended ? " has ended without reaching it" : " waits at another"));
      }
    }
    waiting->completion(threads_, 0);
    for (Thread& thread : threads_) resume(thread);
    return true;
  }

  std::mt19937_64& random_;
  std::vector<Thread> threads_;
  std::vector<Thread*> order_;
  std::vector<std::byte> local_;
  Block block_;
  const Thread* current_ = nullptr;  // the one that a fault is reported in
};

}  // namespace

KernelCounts execute(const Program& program, const Launch& launch, std::mt19937_64& random) {
  const DefaultFloatMode mode;
  return Executor(program, launch, random).run();
}

}  // namespace emulator::ptx
