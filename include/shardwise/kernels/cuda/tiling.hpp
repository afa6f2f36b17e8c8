// How work is cut up for a GPU. All of its tuning numbers are here.
#pragma once

#include <cstdint>

#include "../measure/measurement.hpp"

namespace shardwise::detail::gpu {

inline constexpr int warp_threads = 32;
inline constexpr int block_threads = 128;
/// The most blocks that share one list of pieces.
inline constexpr int max_blocks = 1024;

/// The widest load or store.
inline constexpr int packet_bytes = 16;

/// A thread of the norm has this many packets in flight. With three blocks on a multiprocessor that is 48 KB, over
/// twice what an H100's bandwidth and latency call for.
inline constexpr int packets_per_thread = 8;
/// A tile is what one block reads at a time.
inline constexpr int tile_bytes = block_threads * packets_per_thread * packet_bytes;

/// A thread of the tensor math loads two chunks at a time, unless one chunk of all its operands is larger than this.
inline constexpr int most_bytes_for_two_chunks = 32;

/// A reduction is cut into at least this many blocks if it can be, which fills any GPU, and at most about this many.
/// Neither depends on the GPU, so that all GPUs add in the same order.
inline constexpr int fewest_reducing_blocks = 1024;
inline constexpr int most_reducing_blocks = 8192;

/// How many elements lie between the last 16-byte boundary and this address.
SHARDWISE_HD inline int misalignment_of(const void* address, int element_size) {
  return static_cast<int>(reinterpret_cast<std::uintptr_t>(address) % packet_bytes) / element_size;
}

/// A dense piece's first tile starts this many elements before the piece, so that its packets are aligned.
SHARDWISE_HD inline int padding_before(const Piece& piece, int element_size) {
  return piece.strides < 0 ? misalignment_of(piece.data, element_size) : 0;
}

/// On the GPU a piece's length in its list is its number of tiles.
inline std::int64_t tiles_of(const Piece& piece) {
  return ceil_div(piece.count + padding_before(piece, size_of(piece.type)), tile_bytes / size_of(piece.type));
}

/// The tiles [first, last) of a list.
struct TileRange {
  std::int64_t first = 0;
  std::int64_t last = 0;

  [[nodiscard]] SHARDWISE_HD bool empty() const { return first >= last; }
};

}  // namespace shardwise::detail::gpu
