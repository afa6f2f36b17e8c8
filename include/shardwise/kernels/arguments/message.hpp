// What the kernels of a data-parallel step take: messages that each hold ranges of many tensors.
#pragma once

#include <cstddef>
#include <cstdint>

#include "../../core/function_ref.hpp"
#include "../../core/strides.hpp"

namespace shardwise::detail {

/// The elements of one tensor that one peer is responsible for, as they lie in this rank's memory. They are
/// [first, first + count) of a block, in row-major order.
struct alignas(16) PeerShare {
  void* block = nullptr;
  std::int64_t first = 0;
  std::int64_t count = 0;
  int strides = -1;  // an index into the message's strides; -1 if the block is dense
};

/// The elements [first, first + count) of each peer's share of one tensor, as far as that share has them.
struct alignas(16) MessageRange {
  /// Ranges start at multiples of this many elements, in the message and in a share, so that vectors are aligned.
  static constexpr int alignment = 16;

  std::int64_t start = 0;  // in the message
  std::int64_t first = 0;
  std::int64_t count = 0;
  int shares = 0;  // the index of peer 0's
  int tensor = 0;
  void* sums = nullptr;  // where the sums of this rank's share begin
  bool is_measured = false;
};

/// All peers' messages have the same ranges at the same places.
struct Message {
  /// Work is divided into tiles of this many elements.
  static constexpr int tile = 8192;

  const MessageRange* ranges = nullptr;
  const PeerShare* shares = nullptr;
  const Strides* strides = nullptr;
  int range_count = 0;
  std::int64_t length = 0;

  [[nodiscard]] SHARDWISE_HD std::int64_t tiles() const { return ceil_div(length, tile); }
};

/// One buffer for each peer.
struct PeerBuffers {
  std::byte* first = nullptr;
  std::size_t pitch = 0;

  [[nodiscard]] SHARDWISE_HD std::byte* of(int peer) const { return first + peer * pitch; }
};

/// `count` peers in a row, from `first` on, without `skipped`.
struct PeerRange {
  int first = 0;
  int count = 1;
  int skipped = INT32_MAX;

  [[nodiscard]] SHARDWISE_HD int operator[](std::int64_t index) const {
    const int peer = first + static_cast<int>(index);
    return peer < skipped ? peer : peer + 1;
  }
};

/// Copies the peers' shares into their messages, or back.
struct Packing {
  Message message;
  PeerRange peers;
  Direction direction = Direction::pack;
  PeerBuffers buffers{};  // if there are none, nothing is copied
  bool zeroes_source = false;
  bool uncached = false;          // on the host: its stores go straight to memory
  const bool* skipped = nullptr;  // if not null, a flag in device memory that cancels the copy
  /// On the host, this is called for the elements [first, first + count) of a tensor's share just before they are
  /// packed.
  FunctionRef<void(int tensor, std::int64_t first, std::int64_t count)> before{};
};

/// Adds up the ranks' terms for one peer's shares in rank order, in f32 or for f64 in f64.
struct Summation {
  Message message;
  PeerRange peers;
  PeerBuffers terms{};
  int term_count = 1;
  /// This term is read from the tensors themselves, which are then zeroed. -1 if there is none.
  int own_term = 0;
  /// The sum of the terms is divided by this.
  double divisor = 1;
  /// Null, or a flag on the device that says whether the result is added to the earlier sums.
  const bool* accumulates = nullptr;
  /// If there are any, the results go to these messages, and not to the ranges' sums.
  PeerBuffers messages{};
  /// If not null, it gets for each tile the sum of the squares of the measured ranges' results.
  double* squares = nullptr;
  bool uncached = false;  // on the host: the sums are too large to be worth caching
};

}  // namespace shardwise::detail
