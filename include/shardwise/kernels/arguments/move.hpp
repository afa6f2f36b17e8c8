// What a move between ranks asks of a device: packing strided blocks, and combining the ranks' values.
#pragma once

#include <cstddef>
#include <cstdint>

#include "../../core/strides.hpp"

namespace shardwise::detail {

/// Copies elements [first, first + count) of a block, in row-major order, to or from a dense buffer.
struct Transfer {
  Direction direction;
  void* block;
  Strides strides;
  std::int64_t first;
  std::int64_t count;
  void* buffer;
  const bool* skipped = nullptr;  // if not null, a flag in device memory that cancels the copy
  bool uncached = false;          // on the host: what it writes is too large to be worth caching
};

/// The same dense elements from several ranks, to be reduced to one.
struct Combination {
  const std::byte* first = nullptr;  // the ranks' elements lie `pitch` bytes apart
  std::size_t pitch = 0;
  int ranks = 1;
  int own_rank = -1;  // except this rank's, which may lie elsewhere
  const void* own = nullptr;
  Reduction op = Reduction::sum;
  std::int64_t count = 0;
  void* out = nullptr;
  int terms = ranks;  // what an average divides by

  template <class T>
  [[nodiscard]] SHARDWISE_HD const T* input(int rank) const {
    return static_cast<const T*>(rank == own_rank ? own : first + rank * pitch);
  }
};

}  // namespace shardwise::detail
