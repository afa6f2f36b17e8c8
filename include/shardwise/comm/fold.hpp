// Combines one small value from each rank, in an order fixed by the ranks alone, so that all get the same bits.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>

#include "../core/bits.hpp"
#include "../core/function_ref.hpp"
#include "channel.hpp"

namespace shardwise::detail {

/// Up to this many ranks, a fold is one all-gather. Past it, that would bring each rank too many bytes.
inline constexpr int flat_fold_limit = 256;
inline constexpr int fold_fan = 32;

using FoldStep = FunctionRef<void(void* total, const std::byte* next)>;

/// Values go up a tree in rank order, and rank 0's total comes back down.
SHARDWISE_COLD inline void fold_over_tree(Channel& channel, void* value, std::size_t bytes, std::byte* inbox,
                                          FoldStep step) {
  const int rank = channel.rank();
  const auto child_count = [&](std::int64_t gap) {
    return static_cast<std::size_t>(smaller<std::int64_t>(fold_fan - 1, (channel.size() - 1 - rank) / gap));
  };
  std::int64_t gap = 1;
  for (; gap < channel.size() && rank % (gap * fold_fan) == 0; gap *= fold_fan) {
    std::array<Receive, fold_fan> receives{};
    const std::size_t children = child_count(gap);
    for (std::size_t i = 0; i < children; ++i) {
      receives[i] = {static_cast<int>(rank + (i + 1) * gap), inbox + i * bytes, bytes};
    }
    channel.exchange({}, {receives.data(), children});
    for (std::size_t i = 0; i < children; ++i) step(value, inbox + i * bytes);
  }
  if (rank != 0) {
    const int parent = static_cast<int>(rank - rank % (gap * fold_fan));
    const Send up{parent, value, bytes};
    const Receive down{parent, inbox, bytes};
    // The parent receives and sends in two exchanges. NCCL connects all directions of one before it moves anything.
    channel.exchange({&up, 1}, {});
    channel.exchange({}, {&down, 1});
    std::memcpy(value, inbox, bytes);
  }
  for (gap /= fold_fan; gap > 0; gap /= fold_fan) {
    std::array<Send, fold_fan> sends{};
    const std::size_t children = child_count(gap);
    for (std::size_t i = 0; i < children; ++i) sends[i] = {static_cast<int>(rank + (i + 1) * gap), value, bytes};
    channel.exchange({sends.data(), children}, {});
  }
}

[[gnu::noinline]] inline void fold_bytes(Channel& channel, void* value, std::size_t bytes, FoldStep step) {
  if (channel.size() > flat_fold_limit)
    return fold_over_tree(channel, value, bytes, channel.inbox(fold_fan * bytes), step);
  std::byte* inbox = channel.inbox(channel.size() * bytes);
  channel.all_gather(value, inbox, bytes);
  std::memcpy(value, inbox, bytes);
  for (int rank = 1; rank < channel.size(); ++rank) step(value, inbox + rank * bytes);
}

/// Collective. Replaces `value` with the total, by `add(T& total, const T& next)`. A null channel is one rank
/// alone.
template <class T, class Add>
void fold(Channel* channel, T& value, const Add& add) {
  static_assert(std::is_trivially_copyable_v<T>);
  if (channel == nullptr) return;
  const auto step = [&add](void* total, const std::byte* bytes) {
    T other;
    std::memcpy(&other, bytes, sizeof other);
    add(*static_cast<T*>(total), other);
  };
  fold_bytes(*channel, &value, sizeof value, step);
}

}  // namespace shardwise::detail
