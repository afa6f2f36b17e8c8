// The kernels that scale or clamp a list of pieces, and that pack a strided block.
#pragma once

#include <cstdint>

#include "arithmetic.hpp"
#include "tile.hpp"

namespace shardwise::detail::gpu {

struct EditKernel : SimpleKernel {
  PieceList list;
  Edit edit;
  /// If not null, the scale is read from here, on the device.
  const double* scale = nullptr;

  [[nodiscard]] SHARDWISE_HD bool idle() const { return resolved().changes_nothing(); }

  SHARDWISE_HD void step(int /*phase*/, Place place, Shared& /*shared*/) const {
    const Edit change = resolved();
    for_own_tiles(list, place, [&](const Piece& /*piece*/, const auto& tile) { apply(change, tile); });
  }

 private:
  [[nodiscard]] SHARDWISE_HD Edit resolved() const { return scale != nullptr ? Edit{Edit::Kind::scale, *scale} : edit; }

  template <class T>
  SHARDWISE_HD static void apply(const Edit& change, const Tile<T>& tile) {
    using Bits = BitsOf<T>;
    if (change.kind == Edit::Kind::clamp) {
      const Bits limit = narrow_bits<T>(magnitude_bits(change.value));
      return tile.template each<4, true>([limit](Bits bits) {
        const Bits size = without_sign<T>(bits);
        return static_cast<Bits>(size > limit && size <= narrow_bits<T>(infinity_bits) ? (bits ^ size) | limit : bits);
      });
    }
    if constexpr (sizeof(T) < 8) {
      if (change.scales_in_float()) {
        const auto factor = bit_cast<float>(FloatFormat::narrow(bits_of(change.value)));
        return tile.template each<vectors_per_thread, true>(
            [factor](Bits bits) { return from_float<T>(product(to_float<T>(bits), factor)); });
      }
    }
    tile.template each<sizeof(T) == 8 ? vectors_per_thread : 1, true>(
        [&](Bits bits) { return narrow_bits<T>(bits_of(to_double<T>(bits) * change.value)); });
  }
};

/// Copies elements [first, first + count) of a block, in row-major order, to a dense buffer.
struct PackKernel : SimpleKernel {
  const void* block = nullptr;
  Strides strides;
  int halves = 0;  // 16-bit units in an element
  std::int64_t first = 0;
  std::int64_t count = 0;
  void* to = nullptr;

  SHARDWISE_HD void step(int /*phase*/, Place place, Shared& /*shared*/) const {
    const std::int64_t threads = std::int64_t{place.blocks} * block_threads;
    for (std::int64_t i = std::int64_t{place.block} * block_threads + place.thread; i < count * halves; i += threads) {
      static_cast<std::uint16_t*>(to)[i] =
          static_cast<const std::uint16_t*>(block)[strides.offset_of(first + i / halves) * halves + i % halves];
    }
  }
};

}  // namespace shardwise::detail::gpu
