// The kernel that scales, clamps or zeroes all pieces of one element type.
#pragma once

#include <cstdint>

#include "tile.cuh"

namespace shardwise::detail::gpu {

struct EditArguments {
  PieceList list;
  TileRange tiles;
  Edit edit;
  /// If not null, the scale is read from here, on the device.
  const double* scale = nullptr;
};

/// Each clip ends here, so the whole tile is in flight at once.
template <class T>
__device__ void scale_tile(const Tile<T>& tile, scalar::VectorOf<ComputeType<T>> factor) {
  const TileValues<T> values = tile.load();
  tile.store(
      TileValues<T>::of_values([&](int slot) { return values.template value<decltype(factor)>(slot) * factor; }));
}

template <class T>
__device__ Chunk<T> edited(const Chunk<T>& chunk, const Edit& edit, BitsOf<T> limit) {
  if (edit.kind == Edit::Kind::scale)
    return Chunk<T>::of_values([&](int slot) { return chunk.template value<double>(slot) * edit.value; });
  return Chunk<T>::of_bits([&](int slot) {
    const BitsOf<T> bits = chunk.bits(slot);
    const BitsOf<T> size = scalar::without_sign<T>(bits);
    return static_cast<BitsOf<T>>(size > limit && size <= narrow_bits<T>(infinity_bits) ? (bits ^ size) | limit : bits);
  });
}

template <class T>
__device__ void edit_tile(const Tile<T>& tile, const Edit& edit, BitsOf<T> limit) {
  const bool zeroes = edit.kind == Edit::Kind::zero;
#pragma unroll 1
  for (int packet = 0; packet < packets_per_thread; packet += 2) {
    Chunk<T> pair[2];
    if (!zeroes) {
      const Chunk<T> loaded[] = {tile.load(packet), tile.load(packet + 1)};
      pair[0] = edited(loaded[0], edit, limit);
      pair[1] = edited(loaded[1], edit, limit);
    }
    tile.store(packet, pair[0]);
    tile.store(packet + 1, pair[1]);
  }
}

template <class T>
__global__ void __launch_bounds__(block_threads, 4) edit_kernel(const __grid_constant__ EditArguments job) {
  const Edit edit = job.scale != nullptr ? Edit{Edit::Kind::scale, *job.scale} : job.edit;
  if (edit.changes_nothing()) return;
  const bool is_product = edit.kind == Edit::Kind::scale && (sizeof(T) == 8 || edit.scales_in_float());
  const auto factor = scalar::splat_variable<scalar::VectorOf<ComputeType<T>>>(edit.value);
  const BitsOf<T> limit = scalar::without_sign<T>(scalar::from_double<T>(edit.value));
  for_each_piece(job.list.pieces, job.list.count, share_of_block(job.tiles), [&](const Piece& piece, TileRange tiles) {
#pragma unroll 1
    for (std::int64_t number = tiles.first; number < tiles.last; ++number) {
      const Tile<T> tile(piece, job.list.strides, number);
      is_product ? scale_tile(tile, factor) : edit_tile(tile, edit, limit);
    }
  });
}

}  // namespace shardwise::detail::gpu
