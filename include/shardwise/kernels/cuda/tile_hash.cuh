// One thread's part of a piece's hash, which kernels/arithmetic/copy_hash.inl defines.
#pragma once

#include <cstdint>

#include "tile.cuh"

namespace shardwise::detail::gpu {

template <class T>
__device__ __noinline__ std::uint32_t hash_of_tile(Tile<T> tile, std::uint32_t seed) {
  constexpr int words = sizeof(T) == 8 ? 2 : 1;
  const TileValues<T> values = tile.load();
  const auto first = static_cast<std::uint32_t>(tile.index_of(0)) * words + seed;
  std::uint32_t hash = 0;
#pragma unroll
  for (int slot = 0; slot < Tile<T>::per_thread; ++slot) {
    const std::uint32_t index =
        first + (slot / Tile<T>::slots * block_threads * Tile<T>::slots + slot % Tile<T>::slots) * words;
    hash += scalar::hash_term(static_cast<std::uint32_t>(values.bits(slot)), index * golden_ratio_32);
    if constexpr (words == 2)
      hash += scalar::hash_term(static_cast<std::uint32_t>(values.bits(slot) >> 32), (index + 1) * golden_ratio_32);
  }
  return hash;
}

}  // namespace shardwise::detail::gpu
