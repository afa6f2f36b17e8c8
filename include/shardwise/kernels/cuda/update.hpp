// The kernel that updates a list of parameters of one kind in one launch.
#pragma once

#include <cstdint>

#include "../scalar.hpp"
#include "place.hpp"

namespace shardwise::detail::gpu {

template <class Kind>
struct UpdateKernel : SimpleKernel {
  using Real = scalar::VectorOf<typename Kind::Real>;

  UpdateList list;
  UpdateSettings settings;

  SHARDWISE_HD void step(int /*phase*/, Place place, Shared& /*shared*/) const {
    const scalar::Updater<Real> updater(settings);
    std::int64_t tile = place.share_start(list.tiles, place.block);
    const std::int64_t last = place.share_start(list.tiles, place.block + 1);
    for (int index = index_at(list.pieces, list.count, tile); tile < last; ++index) {
      const UpdatePiece piece = list.pieces[index];
      const std::int64_t end = smaller(piece.count, (last - piece.start) * UpdatePiece::tile);
      update(updater, piece, (tile - piece.start) * UpdatePiece::tile + place.thread, end);
      tile = piece.start + ceil_div(piece.count, UpdatePiece::tile);
    }
  }

 private:
  /// The streams, shifted so that index `i` of each is the piece's element `i`.
  [[nodiscard]] SHARDWISE_HD UpdateStreams streams_at(const UpdatePiece& piece, std::int64_t i) const {
    using Narrow = std::conditional_t<std::is_void_v<typename Kind::Narrow>, char, typename Kind::Narrow>;
    constexpr std::int64_t sizes[] = {sizeof(typename Kind::Param), sizeof(typename Kind::Grad), sizeof(Narrow)};
    UpdateStreams streams = piece.streams;
    SHARDWISE_DEVICE_UNROLL
    for (int s = 0; s < UpdatePiece::may_be_strided; ++s) {
      if (piece.strides[s] >= 0)
        streams.at[s] =
            static_cast<char*>(streams.at[s]) + (list.strides[piece.strides[s]].offset_of(i) - i) * sizes[s];
    }
    return streams;
  }

  SHARDWISE_HD void store(const UpdateStreams& streams, std::int64_t i, const scalar::Moments<Real>& values) const {
    scalar::store_moments<Kind, Real>(streams, i, [&](auto* to, auto member) { scalar::store_as(to, values.*member); });
    if (settings.zeroes_gradients)
      scalar::store_as(static_cast<typename Kind::Grad*>(streams.at[UpdateStreams::grad]) + i, Real{0});
  }

  SHARDWISE_HD void update(const scalar::Updater<Real>& updater, const UpdatePiece& piece, std::int64_t i,
                           std::int64_t end) const {
    // Several elements are read before any is written, so that their loads overlap.
    constexpr std::int64_t batch = sizeof(Real) == 4 ? 4 : 2;
    const bool dense = piece.strides[0] < 0 && piece.strides[1] < 0 && piece.strides[2] < 0;
    for (; dense && i + (batch - 1) * block_threads < end; i += batch * block_threads) {
      scalar::Moments<Real> values[batch];
      SHARDWISE_DEVICE_UNROLL
      for (std::int64_t j = 0; j < batch; ++j)
        values[j] = updater.template next<Kind>(piece.streams, i + j * block_threads);
      SHARDWISE_DEVICE_UNROLL
      for (std::int64_t j = 0; j < batch; ++j) store(piece.streams, i + j * block_threads, values[j]);
    }
    SHARDWISE_DEVICE_ROLLED
    for (; i < end; i += block_threads) {
      const UpdateStreams streams = streams_at(piece, i);
      store(streams, i, updater.template next<Kind>(streams, i));
    }
  }
};

}  // namespace shardwise::detail::gpu
