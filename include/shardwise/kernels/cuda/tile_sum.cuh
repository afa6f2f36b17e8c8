// The passes over one thread's elements of a tile: sums of squares or magnitudes, the peak, and the count of zeros.
//
// Each pass loads the tile itself, and any after the first finds it in the cache. If they shared one load, the compiler
// would unpack the whole tile for all of them at once, and run out of registers.
#pragma once

#include "tile.cuh"

namespace shardwise::detail::gpu {

template <bool Squared, class T>
__device__ __noinline__ double sum_in_double(Tile<T> tile) {
  const TileValues<T> values = tile.load();
  double sum[2] = {};  // two chains, to halve the wait for each result
#pragma unroll
  for (int slot = 0; slot < Tile<T>::per_thread; ++slot) {
    const double x = values.template value<double>(slot);
    sum[slot % 2] += Squared ? x * x : __builtin_fabs(x);
  }
  return sum[0] + sum[1];
}

/// `total` plus x squared, or plus the magnitude of x, rounded once.
template <bool Squared>
__device__ IeeeFloat plus_term(IeeeFloat total, IeeeFloat x) {
  return Squared ? multiply_add(x, x, total) : scalar::magnitude(x) + total;
}

/// The same sum with two FP64 operations for every 16 elements, since many GPUs have little FP64 throughput. If the
/// result passes `is_ordinary_sum`, its relative error is under 2^-39.
///
/// Each group of 16 terms is added onto a float that starts just above their sum S. So the float never doubles, the
/// difference between two successive values is exact, and `term + (before - after)` is what one addition lost.
///
/// With u = 2^-24, each loss is at most L = 2.003 u S. Rounding the 16 losses errs by 16 u L. Adding them in two chains
/// errs by 2 (2 + ... + 8) u L = 70 u L, joining the chains by 16 u L, and joining up to four groups by 48 u L, which
/// comes to 301 u^2 < 2^-39.7 of the whole sum. Losses of magnitudes are exact, which leaves 269 u^2 < 2^-39.9. A loss
/// that underflows errs by 2^-150, which is under 2^-60 of an ordinary sum. Overflow gives infinity or NaN.
template <bool Squared, class T>
__device__ __noinline__ double sum_in_floats(Tile<T> tile) {
  const TileValues<T> values = tile.load();
  constexpr int group = 16;
  static_assert(Tile<T>::per_thread <= 4 * group);
  double sum = 0;
  IeeeFloat lost;
#pragma unroll
  for (int first = 0; first < Tile<T>::per_thread; first += group) {
    IeeeFloat x[group];
    IeeeFloat rough;
#pragma unroll
    for (int i = 0; i < group; ++i) {
      x[i] = values.template value<IeeeFloat>(first + i);
      rough = plus_term<Squared>(rough, x[i]);
    }
    const IeeeFloat start = rough * IeeeFloat{1.001F};
    IeeeFloat running = start;
    IeeeFloat losses[2];
#pragma unroll
    for (int i = 0; i < group; ++i) {
      const IeeeFloat next = plus_term<Squared>(running, x[i]);
      const IeeeFloat loss = plus_term<Squared>(running - next, x[i]);
      losses[i % 2] = i < 2 ? loss : losses[i % 2] + loss;
      running = next;
    }
    sum = first == 0 ? static_cast<double>(running - start) : sum + static_cast<double>(running - start);
    lost += losses[0] + losses[1];
  }
  return sum + static_cast<double>(lost);
}

template <bool Squared, class T>
__device__ double sum_of(const Tile<T>& tile, const MeasureTask& task) {
  if constexpr (sizeof(T) < 8) {
    if (task.allows_float_sums) return sum_in_floats<Squared>(tile);
  }
  return sum_in_double<Squared>(tile);
}

/// Whether a thread's sum over a tile is far from overflow and underflow in the type that the tile is computed in.
template <class T>
__device__ bool is_ordinary_sum(double sum) {
  if constexpr (sizeof(T) == 8) return is_safe_sum(sum);
  return bits_of(sum) - bits_of(0x1p-80) <= bits_of(0x1p120) - bits_of(0x1p-80);
}

template <class T>
struct PeakAndZeros {
  BitsOf<T> peak = 0;
  int zeros = 0;  // this includes the slots that have no element
};

template <class T>
__device__ __noinline__ PeakAndZeros<T> peak_and_zeros_of(Tile<T> tile) {
  const TileValues<T> values = tile.load();
  PeakAndZeros<T> found;
#pragma unroll
  for (int slot = 0; slot < Tile<T>::per_thread; ++slot) {
    const BitsOf<T> size = scalar::without_sign<T>(values.bits(slot));
    found.peak = larger(found.peak, size);
    found.zeros += size == 0 ? 1 : 0;
  }
  return found;
}

}  // namespace shardwise::detail::gpu
