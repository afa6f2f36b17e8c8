// The kernel that sums squares or magnitudes in integers. It seldom runs, so one launch takes all element types.
#pragma once

#include "../measure/exact_sum.hpp"
#include "block_total.cuh"
#include "tile.cuh"

namespace shardwise::detail::gpu {

struct ExactArguments {
  PieceList list;
  bool squared = true;
  /// The kernel adds to this, and does not propagate the limbs' carries.
  ExactSum* total = nullptr;
  /// If not null, the kernel exits at once unless this is set.
  const bool* needed = nullptr;
};

/// `Bits` says only how wide the elements are, so that bf16 and f16 share one copy of the loop.
template <class Bits>
__device__ void add_exactly(const Tile<Bits>& tile, DType type, bool squared, ExactSum& sum) {
  static_assert(dtype_count == 4, "shardwise: convert the new DType here, and give exact_kernel its width.");
  tile.for_each_nonzero([&](Bits bits, std::int64_t /*index*/) {
    const auto half = static_cast<std::uint16_t>(bits);
    double x = scalar::to_double<float>(sizeof(Bits) == 2 ? std::uint32_t{half} << 16 : bits);
    if (sizeof(Bits) == 2 && type == DType::f16) x = scalar::to_double<f16>(half);
    // A term that is not finite comes only from gradients that changed under the call.
    if (is_finite(x)) sum.add(Dyadic::of(squared ? x * x : x));
  });
}

template <class = void>
__global__ void __launch_bounds__(block_threads, 4) exact_kernel(const __grid_constant__ ExactArguments job) {
  if (job.needed != nullptr && !*job.needed) return;
  ExactSum mine;
  const TileRange share = share_of_block({0, job.list.length});
  for_each_piece(job.list.pieces, job.list.count, share, [&](const Piece& piece, TileRange tiles) {
    if (!piece.counted() || piece.type == DType::f64) return;
#pragma unroll 1
    for (std::int64_t number = tiles.first; number < tiles.last; ++number) {
      if (piece.type == DType::f32) {
        add_exactly<std::uint32_t>({piece, job.list.strides, number}, piece.type, job.squared, mine);
      } else {
        add_exactly<std::uint16_t>({piece, job.list.strides, number}, piece.type, job.squared, mine);
      }
    }
  });
  mine.carry();
  // Integers add up to the same in any order.
#pragma unroll 1
  for (int i = 0; i < ExactSum::limb_count; ++i) {
    const std::int64_t limb =
        warp_total(mine.limb[i], 1, warp_threads, [](std::int64_t& total, std::int64_t next) { total += next; });
    if (thread_number() % warp_threads == 0 && limb != 0)
      atomicAdd(reinterpret_cast<unsigned long long*>(&job.total->limb[i]), static_cast<unsigned long long>(limb));
  }
}

}  // namespace shardwise::detail::gpu
