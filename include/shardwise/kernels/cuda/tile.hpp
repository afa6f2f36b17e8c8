// Cuts pieces into tiles, one block's work at a time, and gives each thread its elements of a tile.
#pragma once

#include <cstdint>

#include "../measurement.hpp"
#include "place.hpp"

namespace shardwise::detail::gpu {

using scalar::from_float, scalar::to_double, scalar::to_float, scalar::without_sign;

inline constexpr int vector_bytes = 16;
inline constexpr int tile_bytes = block_threads * vectors_per_thread * vector_bytes;

/// On the GPU a piece's length in its list is its number of tiles.
SHARDWISE_HD inline std::int64_t tiles_of(const Piece& piece) {
  return ceil_div(piece.count, tile_bytes / size_of(piece.type));
}

/// Sixteen bytes, which move in one instruction.
template <class Bits>
struct alignas(vector_bytes) Packet {
  static constexpr int length = vector_bytes / sizeof(Bits);
  std::uint32_t word[4];

  [[nodiscard]] SHARDWISE_HD Bits get(int slot) const {
    if constexpr (sizeof(Bits) == 8) {
      return word[2 * slot] | (Bits{word[2 * slot + 1]} << 32);
    } else {
      return static_cast<Bits>(word[slot * sizeof(Bits) / 4] >> (slot * sizeof(Bits) % 4 * 8));
    }
  }

  /// Into a packet that started as zeros.
  SHARDWISE_HD void set(int slot, Bits bits) {
    word[slot * sizeof(Bits) / 4] |= static_cast<std::uint32_t>(bits) << (slot * sizeof(Bits) % 4 * 8);
    if constexpr (sizeof(Bits) == 8) word[2 * slot + 1] = static_cast<std::uint32_t>(bits >> 32);
  }
};

/// A dense piece is a head of fewer than 16 bytes, aligned packets, and a tail. Tile 0 takes the head and the tail.
template <class T>
class Tile {
 public:
  using Bits = BitsOf<T>;
  static constexpr int slots = Packet<Bits>::length;
  /// The most elements that a thread gets.
  static constexpr int most_per_thread = vectors_per_thread * slots + 2;

  SHARDWISE_HD Tile(const Piece& piece, const Strides* all_strides, std::int64_t number, int thread)
      : data_(static_cast<Bits*>(piece.data)),
        strides_(piece.strides < 0 ? nullptr : all_strides + piece.strides),
        count_(piece.count),
        number_(number),
        thread_(thread) {
    const auto misalignment = static_cast<int>(reinterpret_cast<std::uintptr_t>(piece.data) % vector_bytes / sizeof(T));
    head_ = static_cast<int>(smaller<std::int64_t>(count_, (slots - misalignment) % slots));
  }

  /// The index in the piece of an element of this thread's packets.
  [[nodiscard]] SHARDWISE_HD std::int64_t index_of(int packet, int slot) const {
    return head_ + packet_number(packet) * slots + slot;
  }

  /// Calls `packed(bits, packet, slot)` for each element in this thread's packets, `Batch` of which are loaded at a
  /// time, and `loose(bits, index)` for its others. If `Writes`, what those return is stored.
  template <int Batch, bool Writes, class Packed, class Loose>
  SHARDWISE_HD void visit(Packed packed, Loose loose) const {
    if (strides_ != nullptr) return visit_strided<Writes>(loose);
    const std::int64_t packets = (count_ - head_) / slots;
    auto* body = reinterpret_cast<Packet<Bits>*>(data_ + head_);
    SHARDWISE_DEVICE_ROLLED
    for (int first = 0; first < vectors_per_thread; first += Batch) {
      Packet<Bits> loaded[Batch] = {};
      SHARDWISE_DEVICE_UNROLL
      for (int i = 0; i < Batch; ++i) {
        if (packet_number(first + i) < packets) loaded[i] = body[packet_number(first + i)];
      }
      SHARDWISE_DEVICE_UNROLL
      for (int i = 0; i < Batch; ++i) {
        if (packet_number(first + i) < packets) visit_packet<Writes>(loaded[i], first + i, body, packed);
      }
    }
    if (number_ != 0) return;
    const std::int64_t index = thread_ < head_ ? thread_ : packets * slots + thread_;
    if (index < count_) visit_one<Writes>(data_[index], index, loose);
  }

  /// For an operation that treats all elements alike: `op(bits)`.
  template <int Batch, bool Writes = false, class Op>
  SHARDWISE_HD void each(Op op) const {
    visit<Batch, Writes>([&](Bits bits, int /*packet*/, int /*slot*/) { return op(bits); },
                         [&](Bits bits, std::int64_t /*index*/) { return op(bits); });
  }

 private:
  [[nodiscard]] SHARDWISE_HD std::int64_t packet_number(int packet) const {
    return (number_ * vectors_per_thread + packet) * block_threads + thread_;
  }

  template <bool Writes, class Packed>
  SHARDWISE_HD void visit_packet(const Packet<Bits>& in, int packet, Packet<Bits>* body, Packed& packed) const {
    [[maybe_unused]] Packet<Bits> out{};
    SHARDWISE_DEVICE_UNROLL
    for (int slot = 0; slot < slots; ++slot) {
      if constexpr (Writes) {
        out.set(slot, packed(in.get(slot), packet, slot));
      } else {
        packed(in.get(slot), packet, slot);
      }
    }
    if constexpr (Writes) body[packet_number(packet)] = out;
  }

  template <bool Writes, class Loose>
  SHARDWISE_HD static void visit_one(Bits& element, std::int64_t index, Loose& loose) {
    if constexpr (Writes) {
      element = loose(element, index);
    } else {
      loose(element, index);
    }
  }

  // Neighbouring threads take neighbouring elements, and divide only on entering a new row.
  template <bool Writes, class Loose>
  SHARDWISE_HD void visit_strided(Loose& loose) const {
    constexpr std::int64_t tile_elements = tile_bytes / sizeof(T);
    const std::int64_t end = smaller(count_, (number_ + 1) * tile_elements);
    const std::int64_t row_length = strides_->extent[strides_->dims - 1];
    const std::int64_t step = strides_->stride[strides_->dims - 1] * block_threads;
    std::int64_t row_end = 0;
    std::int64_t offset = 0;
    SHARDWISE_DEVICE_ROLLED
    for (std::int64_t index = number_ * tile_elements + thread_; index < end; index += block_threads, offset += step) {
      if (index >= row_end) {
        offset = strides_->offset_of(index);
        row_end = index - index % row_length + row_length;
      }
      visit_one<Writes>(data_[offset], index, loose);
    }
  }

  Bits* data_;
  const Strides* strides_;
  std::int64_t count_;
  std::int64_t number_;
  int thread_;
  int head_ = 0;
};

/// Calls `work(piece, tile)` for tiles [first, last) of a list.
template <class Work>
SHARDWISE_HD void for_tiles(const PieceList& list, std::int64_t first, std::int64_t last, int thread, Work work) {
  for (int index = first < last ? list.index_at(first) : 0; first < last; ++index) {
    const Piece piece = list.pieces[index];
    const std::int64_t end = smaller(last, piece.start + tiles_of(piece));
    with_number(piece.type, [&](auto number) {
      SHARDWISE_DEVICE_ROLLED
      for (std::int64_t tile = first; tile < end; ++tile) {
        work(piece, Tile<decltype(number)>(piece, list.strides, tile - piece.start, thread));
      }
    });
    first = end;
  }
}

/// The same for this block's share of all tiles.
template <class Work>
SHARDWISE_HD void for_own_tiles(const PieceList& list, Place place, Work work) {
  for_tiles(list, place.share_start(list.length, place.block), place.share_start(list.length, place.block + 1),
            place.thread, work);
}

}  // namespace shardwise::detail::gpu
