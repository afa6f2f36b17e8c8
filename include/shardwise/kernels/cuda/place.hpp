// The shape of every launch, and a thread's place in it. All of the GPU's tuning numbers are here.
#pragma once

#include <cstdint>

#include "../../core/bits.hpp"

namespace shardwise::detail::gpu {

inline constexpr int block_threads = 128;
inline constexpr int blocks_per_multiprocessor = 4;
inline constexpr int max_blocks = 1024;

/// A thread has this many 16-byte loads in flight. That is 64 KB for each multiprocessor, about three times
/// what an H100's bandwidth and latency call for.
inline constexpr int vectors_per_thread = 8;

struct Place {
  int thread;
  int block;
  int blocks;

  /// Blocks take equal, contiguous shares of `count` items. This is where a block's share starts.
  [[nodiscard]] SHARDWISE_HD std::int64_t share_start(std::int64_t count, int of_block) const {
    return count / blocks * of_block + smaller<std::int64_t>(count % blocks, of_block);
  }
};

/// Base of kernels that have one phase, no shared memory, and always work to do.
struct SimpleKernel {
  struct Shared {};
  static constexpr int phases = 1;
  [[nodiscard]] SHARDWISE_HD static bool idle() { return false; }
};

}  // namespace shardwise::detail::gpu
