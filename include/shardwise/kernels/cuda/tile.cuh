// Gives each thread its elements of a tile of a piece, and walks a list of pieces tile by tile.
#pragma once

#include <cstdint>

#include "chunk.cuh"

namespace shardwise::detail::gpu {

/// One thread's elements of a tile. Its packets lie a block's width apart, so that a warp reads neighbouring ones.
template <class T>
using TileValues = Chunk<T, packets_per_thread * slots_in_packet<T>>;

template <class T>
class Tile {
 public:
  static constexpr int slots = slots_in_packet<T>;
  static constexpr int elements = tile_bytes / sizeof(T);
  static constexpr int per_thread = packets_per_thread * slots;

  /// `number` counts from the start of the list.
  __device__ Tile(const Piece& piece, const Strides* all_strides, std::int64_t number)
      : block_{piece.data, piece.strides < 0 ? nullptr : all_strides + piece.strides},
        first_((number - piece.start) * elements - padding_before(piece, sizeof(T))),
        valid_(SlotRange::of(first_, piece.count, elements)) {}

  /// The index in the piece of slot 0 of one of this thread's packets. It is negative for a slot before the piece.
  [[nodiscard]] __device__ std::int64_t index_of(int packet) const { return first_ + offset_of(packet); }

  /// How many slots of the whole tile have no element.
  [[nodiscard]] __device__ int empty_slots() const { return elements - (valid_.end - valid_.begin); }

  [[nodiscard]] __device__ Chunk<T> load(int packet) const {
    const SlotRange valid = valid_.from(offset_of(packet));
    return valid.empty() ? Chunk<T>{} : Chunk<T>::load(block_, index_of(packet), valid);
  }

  __device__ void store(int packet, const Chunk<T>& chunk) const {
    const SlotRange valid = valid_.from(offset_of(packet));
    if (!valid.empty()) chunk.store(block_, index_of(packet), valid);
  }

  [[nodiscard]] __device__ TileValues<T> load() const {
    TileValues<T> values;
    if (is_whole()) {
#pragma unroll
      for (int i = 0; i < packets_per_thread; ++i) values.packet[i] = load_packet(own_packets() + i * block_threads);
      return values;
    }
    // Gathering comes first, so that the tile does not occupy registers meanwhile.
    Packet gathered[packets_per_thread];
    const unsigned were_gathered = gather_irregular_packets(*this, gathered);
#pragma unroll
    for (int i = 0; i < packets_per_thread; ++i) {
      const Packet* from = (were_gathered >> i & 1) != 0 ? gathered + i : own_packets() + i * block_threads;
      if (offset_of(i) < valid_.end) values.packet[i] = load_packet(from);
    }
    return values;
  }

  __device__ void store(const TileValues<T>& values) const {
    if (!is_whole()) return store_partly(*this, values);
#pragma unroll
    for (int i = 0; i < packets_per_thread; ++i) store_packet(own_packets() + i * block_threads, values.packet[i]);
  }

  /// Calls `visit(bits, index)` for each of this thread's elements that is not +0. It is compact rather than fast.
  template <class Visit>
  __device__ void for_each_nonzero(Visit visit) const {
#pragma unroll 1
    for (int packet = 0; packet < packets_per_thread; ++packet) {
      const Chunk<T> chunk = load(packet);
#pragma unroll 1
      for (int slot = 0; slot < slots; ++slot) {
        if (chunk.bits(slot) != 0) visit(chunk.bits(slot), index_of(packet) + slot);
      }
    }
  }

 private:
  // These two are not inlined, so that what they need does not take registers from the loop over whole tiles.

  /// Gathers the packets that are strided or lie partly outside the piece. Returns a bit for each of them.
  __device__ __noinline__ static unsigned gather_irregular_packets(Tile tile, Packet* gathered) {
    unsigned which = 0;
#pragma unroll 1
    for (int i = 0; i < packets_per_thread && offset_of(i) < tile.valid_.end; ++i) {
      if (tile.block_.strides == nullptr && tile.valid_.from(offset_of(i)).has_all(slots)) continue;
      gathered[i] = tile.load(i).packet[0];
      which |= 1U << i;
    }
    return which;
  }

  __device__ __noinline__ static void store_partly(Tile tile, TileValues<T> values) {
#pragma unroll 1
    for (int i = 0; i < packets_per_thread; ++i) tile.store(i, {{values.packet[i]}});
  }

  __device__ static int offset_of(int packet) { return (packet * block_threads + thread_number()) * slots; }

  [[nodiscard]] __device__ bool is_whole() const { return block_.strides == nullptr && valid_.has_all(elements); }

  [[nodiscard]] __device__ Packet* own_packets() const {
    return reinterpret_cast<Packet*>(static_cast<BitsOf<T>*>(block_.data) + first_) + thread_number();
  }

  Block block_;
  std::int64_t first_;
  SlotRange valid_;
};

/// Calls `work(piece, its tiles)` for each piece that has tiles in the range.
template <class P, class Work>
__device__ void for_each_piece(const P* pieces, int count, TileRange tiles, Work work) {
  if (tiles.empty()) return;
#pragma unroll 1
  for (int index = index_at(pieces, count, tiles.first); !tiles.empty(); ++index) {
    const std::int64_t end = index + 1 < count ? smaller(tiles.last, pieces[index + 1].start) : tiles.last;
    work(P(pieces[index]), TileRange{tiles.first, end});
    tiles.first = end;
  }
}

/// This block's equal, contiguous share of the tiles.
__device__ inline TileRange share_of_block(TileRange all) {
  const std::int64_t count = all.last - all.first;
  return {all.first + count * blockIdx.x / gridDim.x, all.first + count * (blockIdx.x + 1) / gridDim.x};
}

}  // namespace shardwise::detail::gpu
