// The kernel that sums squares or magnitudes in integers.
#pragma once

#include "../exact_sum.hpp"
#include "reduce.hpp"
#include "tile.hpp"

namespace shardwise::detail::gpu {

struct ExactKernel {
  using Shared = Slots<ExactSum>;
  static constexpr int phases = 1 + GridSum<ExactSum>::phases;

  PieceList list;
  bool squared = true;
  GridSum<ExactSum> sum;
  ExactSum* total = nullptr;
  /// If not null, the kernel exits at once unless this is set.
  const bool* needed = nullptr;

  [[nodiscard]] SHARDWISE_HD bool idle() const { return needed != nullptr && !*needed; }

  SHARDWISE_HD void step(int phase, Place place, Shared& slots) const {
    if (phase == 0) {
      ExactSum& mine = slots[place.thread] = {};
      for_own_tiles(list, place, [&](const Piece& piece, const auto& tile) {
        if (piece.counted()) add(tile, mine);
      });
    } else if (sum.step(phase - 1, place, slots, [](ExactSum& a, const ExactSum& b) { a.add(b); })) {
      *total = slots[0];
    }
  }

 private:
  template <class T>
  SHARDWISE_HD void add(const Tile<T>& tile, ExactSum& mine) const {
    if constexpr (sizeof(T) < 8) {
      tile.template each<2>([&](BitsOf<T> bits) {
        const double x = to_double<T>(bits);
        // A term that is not finite comes only from gradients that changed under the call.
        if (is_finite(x)) mine.add(Dyadic::of(squared ? x * x : x));
      });
    }
  }
};

}  // namespace shardwise::detail::gpu
