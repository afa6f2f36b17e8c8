// One thread's part of a piece's sketch, which kernels/measure/sketch.hpp defines.
#pragma once

#include <cstdint>

#include "tile.cuh"

namespace shardwise::detail::gpu {

/// The sketch's weights in the block's shared memory. Floats hold them exactly.
struct SketchTable {
  __device__ static float* weights() {
    __shared__ float table[sketch_period];
    return table;
  }

  /// All threads of the block must call this.
  __device__ static void fill() {
#pragma unroll 1
    for (int i = thread_number(); i < sketch_period; i += block_threads) weights()[i] = sketch_weight(i);
    __syncthreads();
  }

  __device__ double operator[](int index) const { return static_cast<double>(IeeeFloat{weights()[index]}); }
};

/// Where a piece's sketch goes.
struct SketchTarget {
  Copy copy;
  bool applies_copy_factors;
  Measurement* total;
};

/// Adds `term` times the weight of its position in the period.
template <class = void>
__device__ __noinline__ void add_to_sketch(const SketchTarget& target, int position, double term) {
  const int lane = position % sketch_lanes;
  term *= SketchTable{}[position];
  target.total->sketch[lane] +=
      target.applies_copy_factors ? CopyFactors(target.copy, SketchTable{})[lane] * term : term;
}

/// A tile is a whole number of periods, so a thread's elements meet the same eight positions of the period in every
/// tile of a piece. Their sums get their positions' weights only at the end.
/// Copies need agree only to a thousandth of the norm, so the sums are floats unless the elements are doubles.
template <class T>
class ThreadSketch {
 public:
  __device__ void add(const Tile<T>& tile, std::uint32_t seed) {
    tile.index_of(0) % slots == 0 ? add<true>(tile, seed) : add<false>(tile, seed);
  }

  /// `tile` is any tile of the piece.
  __device__ __noinline__ void finish(Tile<T> tile, const SketchTarget& target) const {
#pragma unroll 1
    for (int i = 0; i < phases * slots; ++i) {
      const auto index = static_cast<unsigned>(tile.index_of(i / slots) + i % slots);
      add_to_sketch(target, static_cast<int>(index % sketch_period), static_cast<double>(sums_[i]));
    }
  }

 private:
  using Real = scalar::VectorOf<ComputeType<T>>;
  static constexpr int slots = Tile<T>::slots;
  static constexpr int packet_distance = block_threads * slots;
  /// How many of a thread's packets fall in one period.
  static constexpr int phases = sketch_period / packet_distance;

  /// Unless the piece is `Aligned`, a packet may reach into the next period, and its lanes may wrap around.
  template <bool Aligned>
  __device__ __noinline__ void add(Tile<T> tile, std::uint32_t seed) {
    const TileValues<T> values = tile.load();
    ThreadSketch sketch = *this;
    // One period is added, so that indices before the piece are not negative.
    const auto start = static_cast<std::uint64_t>(tile.index_of(0) + sketch_period);
    const auto first_period = static_cast<std::uint32_t>(start / sketch_period) - 1;
    const auto first_position = static_cast<unsigned>(start % sketch_period);
#pragma unroll
    for (int packet = 0; packet < packets_per_thread; ++packet) {
      const unsigned position = first_position + packet % phases * packet_distance;
      const std::uint32_t period = first_period + packet / phases + position / sketch_period;
      const int shifts[] = {sketch_shift(seed, period), sketch_shift(seed, period + 1)};
      const float* aligned_factors = SketchTable::weights() + shifts[0] + first_position % sketch_lanes;
#pragma unroll
      for (int slot = 0; slot < slots; ++slot) {
        const int shift = position % sketch_period + slot < sketch_period ? shifts[0] : shifts[1];
        const IeeeFloat factor{Aligned ? aligned_factors[slot]
                                       : SketchTable::weights()[shift + (first_position + slot) % sketch_lanes]};
        Real& sum = sketch.sums_[packet % phases * slots + slot];
        using scalar::multiply_add;
        sum = multiply_add(values.template value<Real>(packet * slots + slot), static_cast<Real>(factor), sum);
      }
    }
    *this = sketch;
  }

  Real sums_[phases * slots] = {};
};

}  // namespace shardwise::detail::gpu
