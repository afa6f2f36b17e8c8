// Adds up one value from each thread of a launch, in a fixed order and with no floating-point atomics.
#pragma once

#include <cstdint>

#include "place.hpp"

namespace shardwise::detail::gpu {

inline constexpr int tree_levels = 7;
static_assert(1 << tree_levels == block_threads);

/// One value for each thread of a block, in shared memory.
template <class T>
struct Slots {
  // An odd number of words apart, so that neighbouring threads use different banks.
  struct Slot {
    T value;
    std::uint64_t padding[sizeof(T) / 8 % 2 + 1];
  };
  Slot slot[block_threads];
  bool last_block;

  SHARDWISE_HD T& operator[](int thread) { return slot[thread].value; }

  /// After all levels, slot 0 holds the total of the first `used`, added in thread order.
  template <class Add>
  SHARDWISE_HD void add_level(int level, int thread, int used, Add add) {
    const int gap = 1 << level;
    if (thread % (2 * gap) == 0 && thread + gap < used) add(slot[thread].value, slot[thread + gap].value);
  }

  /// Gives each thread's slot the total of a contiguous share of `values`.
  template <class Add>
  SHARDWISE_HD void gather(const T* values, int count, int thread, Add add) {
    const Place share{0, thread, block_threads};
    const std::int64_t first = share.share_start(count, thread);
    const std::int64_t last = share.share_start(count, thread + 1);
    if (first < last) slot[thread].value = values[first];
    for (std::int64_t i = first + 1; i < last; ++i) add(slot[thread].value, values[i]);
  }
};

/// Counts finished blocks, and returns how many came before. Fences publish this block's writes and admit the others'.
SHARDWISE_HD inline unsigned take_ticket(unsigned* counter) {
#if defined(__CUDA_ARCH__)
  __threadfence();
  const unsigned ticket = atomicAdd(counter, 1U);
  __threadfence();
  return ticket;
#else
  return (*counter)++;
#endif
}

/// Each block adds its threads' slots, and whichever finishes last adds the blocks' totals.
template <class T>
struct GridSum {
  static constexpr int phases = 2 * tree_levels + 3;

  T* partials = nullptr;        // one for each block
  unsigned* counter = nullptr;  // zero between launches; null to stop at the partials

  /// Returns true in the one thread and phase in which `slots[0]` holds the total.
  template <class Add>
  SHARDWISE_HD bool step(int phase, Place place, Slots<T>& slots, Add add) const {
    if (phase < tree_levels) {
      slots.add_level(phase, place.thread, block_threads, add);
    } else if (phase == tree_levels) {
      if (place.thread != 0) return false;
      partials[place.block] = slots[0];
      slots.last_block = counter != nullptr && take_ticket(counter) + 1 == static_cast<unsigned>(place.blocks);
    } else if (!slots.last_block) {
      return false;
    } else if (phase == tree_levels + 1) {
      slots.gather(partials, place.blocks, place.thread, add);
    } else if (phase + 1 < phases) {
      slots.add_level(phase - tree_levels - 2, place.thread,
                      place.blocks < block_threads ? place.blocks : block_threads, add);
    } else if (place.thread == 0) {
      *counter = 0;
      return true;
    }
    return false;
  }
};

}  // namespace shardwise::detail::gpu
