// The kernel that scales or clamps a list of pieces.
#pragma once

#include <cstdint>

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
    if (change.kind == Edit::Kind::zero) return tile.template each<1, true>([](Bits /*bits*/) { return Bits{0}; });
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
            [factor](Bits bits) { return scalar::rounded_bits<T>(IeeeFloat{to_float<T>(bits)} * IeeeFloat{factor}); });
      }
    }
    tile.template each<sizeof(T) == 8 ? vectors_per_thread : 1, true>(
        [&](Bits bits) { return narrow_bits<T>(bits_of(to_double<T>(bits) * change.value)); });
  }
};

}  // namespace shardwise::detail::gpu
