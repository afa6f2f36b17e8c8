// A few consecutive elements in a thread's registers, and how they are loaded and stored.
//
// Dense, aligned elements move 16 bytes at a time. All others are gathered into the same registers, with zeros in the
// slots that have no element, so that each kernel has one path for its arithmetic.
#pragma once

#include <cstdint>

#include "../arithmetic/scalar.hpp"
#include "launch.cuh"

namespace shardwise::detail::gpu {

/// Sixteen bytes, which move in one instruction.
struct alignas(packet_bytes) Packet {
  std::uint32_t word[4];
};

template <class T>
inline constexpr int slots_in_packet = packet_bytes / sizeof(T);

/// The slots [begin, end) have elements. The range may reach past either end of a chunk.
struct SlotRange {
  int begin = 0;
  int end = 0;

  /// For a chunk of `slots` that starts at index `first` of `count` elements.
  __device__ static SlotRange of(std::int64_t first, std::int64_t count, int slots) {
    return {first < 0 ? static_cast<int>(-first) : 0, static_cast<int>(smaller<std::int64_t>(count - first, slots))};
  }

  [[nodiscard]] __device__ bool has(int slot) const { return slot >= begin && slot < end; }
  [[nodiscard]] __device__ bool has_all(int slots) const { return begin <= 0 && end >= slots; }
  [[nodiscard]] __device__ bool empty() const { return end <= 0 || end <= begin; }

  /// The same range, counted from another slot.
  [[nodiscard]] __device__ SlotRange from(int slot) const { return {begin - slot, end - slot}; }
};

template <class Bits>
__device__ Bits bits_in(const Packet& packet, int slot) {
  if constexpr (sizeof(Bits) == 8) {
    return packet.word[2 * slot] | (Bits{packet.word[2 * slot + 1]} << 32);
  } else {
    return static_cast<Bits>(packet.word[slot * sizeof(Bits) / 4] >> (slot * sizeof(Bits) % 4 * 8));
  }
}

/// The slot must hold zero.
template <class Bits>
__device__ void set_bits(Packet& packet, int slot, Bits bits) {
  packet.word[slot * sizeof(Bits) / 4] |= static_cast<std::uint32_t>(bits) << (slot * sizeof(Bits) % 4 * 8);
  if constexpr (sizeof(Bits) == 8) packet.word[2 * slot + 1] |= static_cast<std::uint32_t>(bits >> 32);
}

__device__ inline Packet load_packet(const void* from) { return bit_cast<Packet>(*static_cast<const uint4*>(from)); }
__device__ inline void store_packet(void* to, const Packet& packet) {
  *static_cast<uint4*>(to) = bit_cast<uint4>(packet);
}

__device__ inline bool is_one_access(const void* first, std::int64_t stride, SlotRange valid, int slots) {
  return stride == 1 && valid.has_all(slots) && misalignment_of(first, 1) == 0;
}

/// The slots must hold zero.
template <class Bits>
__device__ void load_slots(const Bits* at, std::int64_t stride, SlotRange valid, Packet& packet) {
#pragma unroll
  for (int slot = 0; slot < slots_in_packet<Bits>; ++slot, at += stride)
    set_bits<Bits>(packet, slot, valid.has(slot) ? *at : 0);
}

template <class Bits>
__device__ void store_slots(Bits* at, std::int64_t stride, SlotRange valid, const Packet& packet) {
#pragma unroll
  for (int slot = 0; slot < slots_in_packet<Bits>; ++slot, at += stride) {
    if (valid.has(slot)) *at = bits_in<Bits>(packet, slot);
  }
}

// Gathering and scattering are not inlined, because kernels call them in many places and seldom take those calls.

template <class Bits>
__device__ __noinline__ Packet gather(const Bits* first, std::int64_t stride, SlotRange valid) {
  Packet packet{};
  load_slots(first, stride, valid, packet);
  return packet;
}

template <class Bits>
__device__ __noinline__ void scatter(Bits* first, std::int64_t stride, SlotRange valid, Packet packet) {
  store_slots(first, stride, valid, packet);
}

/// Calls `visit(address of slot 0, stride, slots)` for each row of a block that a packet meets. Null strides are dense.
template <class Bits, class Visit>
__device__ void for_each_row(Bits* block, const Strides* strides, std::int64_t first, SlotRange valid, Visit visit) {
  const std::int64_t stride = strides != nullptr ? strides->stride[strides->dims - 1] : 1;
  const int last = smaller(valid.end, packet_bytes / static_cast<int>(sizeof(Bits)));
#pragma unroll 1
  for (int begin = larger(valid.begin, 0), end = 0; begin < last; begin = end) {
    std::int64_t offset = first + begin;
    end = last;
    if (strides != nullptr) {
      const std::int64_t row_length = strides->extent[strides->dims - 1];
      end = static_cast<int>(smaller<std::int64_t>(last, begin + row_length - offset % row_length));
      offset = strides->offset_of(offset);
    }
    visit(block + offset - begin * stride, stride, SlotRange{begin, end});
  }
}

template <class Bits>
__device__ __noinline__ Packet gather_rows(const Bits* block, const Strides* strides, std::int64_t first,
                                           SlotRange valid) {
  Packet packet{};
  for_each_row(block, strides, first, valid, [&](const Bits* at, std::int64_t stride, SlotRange slots) {
    if (is_one_access(at, stride, slots, slots_in_packet<Bits>)) {
      packet = load_packet(at);
    } else {
      load_slots(at, stride, slots, packet);
    }
  });
  return packet;
}

template <class Bits>
__device__ __noinline__ void scatter_rows(Bits* block, const Strides* strides, std::int64_t first, SlotRange valid,
                                          Packet packet) {
  for_each_row(block, strides, first, valid, [&](Bits* at, std::int64_t stride, SlotRange slots) {
    is_one_access(at, stride, slots, slots_in_packet<Bits>) ? store_packet(at, packet)
                                                            : store_slots(at, stride, slots, packet);
  });
}

/// A block of elements, indexed in row-major order.
struct Block {
  void* data;
  const Strides* strides;  // null if it is dense
};

/// `Length` elements, which fill a whole number of packets.
template <class T, int Length = slots_in_packet<T>>
struct Chunk {
  using Bits = BitsOf<T>;
  static constexpr int slots = slots_in_packet<T>;
  static constexpr int packets = Length / slots;
  static_assert(packets * slots == Length);

  Packet packet[packets] = {};

  [[nodiscard]] __device__ Bits bits(int slot) const { return bits_in<Bits>(packet[slot / slots], slot % slots); }

  template <class V>
  [[nodiscard]] __device__ V value(int slot) const {
    if constexpr (std::is_same_v<T, bf16>) {
      // This is one instruction for either half of the word.
      const std::uint32_t pair = packet[slot / slots].word[slot % slots / 2];
      return scalar::value_of<V, float>(slot % 2 == 0 ? pair << 16 : pair & 0xffff0000);
    } else {
      return scalar::value_of<V, T>(bits(slot));
    }
  }

  /// The chunk whose elements have the bits `bits_at(slot)`.
  template <class BitsAt>
  __device__ static Chunk of_bits(BitsAt bits_at) {
    Chunk chunk;
#pragma unroll
    for (int slot = 0; slot < Length; ++slot) set_bits<Bits>(chunk.packet[slot / slots], slot % slots, bits_at(slot));
    return chunk;
  }

  /// The chunk whose elements are `value_at(slot)`, rounded to nearest.
  template <class ValueAt>
  __device__ static Chunk of_values(ValueAt value_at) {
    if constexpr (sizeof(T) == 2 && sizeof(value_at(0)) == 4) {
      Chunk chunk;
#pragma unroll
      for (int slot = 0; slot < Length; slot += 2)
        chunk.packet[slot / slots].word[slot % slots / 2] = rounded_pair(value_at(slot), value_at(slot + 1));
      return chunk;
    } else {
      return of_bits([&](int slot) { return scalar::rounded_bits<T>(value_at(slot)); });
    }
  }

  /// Loads dense elements from an aligned address.
  __device__ static Chunk load(const void* first) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < packets; ++i) chunk.packet[i] = load_packet(static_cast<const Packet*>(first) + i);
    return chunk;
  }

  __device__ void store(void* first) const {
#pragma unroll
    for (int i = 0; i < packets; ++i) store_packet(static_cast<Packet*>(first) + i, packet[i]);
  }

  /// Loads elements that lie `stride` apart.
  __device__ static Chunk load(const void* first, std::int64_t stride, SlotRange valid) {
    if (is_one_access(first, stride, valid, Length)) return load(first);
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < packets; ++i)
      chunk.packet[i] = gather(static_cast<const Bits*>(first) + i * slots * stride, stride, valid.from(i * slots));
    return chunk;
  }

  __device__ void store(void* first, std::int64_t stride, SlotRange valid) const {
    if (is_one_access(first, stride, valid, Length)) return store(first);
#pragma unroll
    for (int i = 0; i < packets; ++i)
      scatter(static_cast<Bits*>(first) + i * slots * stride, stride, valid.from(i * slots), packet[i]);
  }

  /// Loads a block's elements, starting at index `first`.
  __device__ static Chunk load(Block block, std::int64_t first, SlotRange valid) {
    const auto* data = static_cast<const Bits*>(block.data);
    if (block.strides == nullptr && is_one_access(data + first, 1, valid, Length)) return load(data + first);
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < packets; ++i)
      chunk.packet[i] = gather_rows(data, block.strides, first + i * slots, valid.from(i * slots));
    return chunk;
  }

  __device__ void store(Block block, std::int64_t first, SlotRange valid) const {
    auto* data = static_cast<Bits*>(block.data);
    if (block.strides == nullptr && is_one_access(data + first, 1, valid, Length)) return store(data + first);
#pragma unroll
    for (int i = 0; i < packets; ++i)
      scatter_rows(data, block.strides, first + i * slots, valid.from(i * slots), packet[i]);
  }

 private:
  __device__ static std::uint32_t rounded_pair(IeeeFloat low, IeeeFloat high) {
    std::uint32_t pair = 0;
    if constexpr (std::is_same_v<T, f16>) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high.value), "f"(low.value));
    } else {
      static_assert(std::is_same_v<T, bf16>, "shardwise: add this element type's conversion here.");
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high.value), "f"(low.value));
    }
    return pair;
  }
};

}  // namespace shardwise::detail::gpu
