// The signed sketch that compares copies of a tensor, defined once for host and device.
//
// Element i adds x[i] * weight[i % period] * weight[shift(i / period) + i % lanes] to lane i % lanes, so the
// distance between two copies' sketches estimates the distance between the copies. No weight is near zero,
// so a difference in a single element always shows.
#pragma once

#include <cstdint>

#include "../core/bits.hpp"

namespace shardwise::detail {

inline constexpr int sketch_lanes = 16;
inline constexpr int sketch_period = 1024;

/// Pseudo-random, of either sign, with a magnitude in [0.75, 1.25).
SHARDWISE_HD constexpr double sketch_weight(int index) {
  const std::uint64_t random = hash_of(index);
  const double magnitude = 0.75 + static_cast<double>(random & 0xffff) * 0x1p-17;
  return (random >> 63) != 0 ? -magnitude : magnitude;
}

/// Where in the weights the lane factors for one period of one tensor start. Cheap, as GPU threads call it often.
SHARDWISE_HD constexpr int sketch_shift(std::uint32_t seed, std::int64_t period) {
  std::uint32_t x = (seed + static_cast<std::uint32_t>(period)) * 0x9e3779b9U;
  x = (x ^ (x >> 15)) * 0x9e3779b9U;
  return static_cast<int>(((x >> 16) * (sketch_period - sketch_lanes)) >> 16);
}

/// One rank's place among the holders of a tensor's copies.
struct Copy {
  std::uint32_t seed = 0;  // the same on all of them
  int index = 0;
  int count = 1;

  /// Adds this copy's sketch to a pool, with factors that sum to zero over the copies. So once every rank has
  /// added its own, equal copies have cancelled and only differences between neighbouring copies remain.
  SHARDWISE_HD void add_to_pool(const double* weights, const double* sketch, double* pool) const {
    const double sign = index % 2 == 0 ? 1 : -1;
    for (int link = larger(index - 1, 0); link <= smaller(index, count - 2); ++link) {
      const double* factors = weights + sketch_shift(~seed, link);
      for (int lane = 0; lane < sketch_lanes; ++lane) pool[lane] += sign * __builtin_fabs(factors[lane]) * sketch[lane];
    }
  }
};

}  // namespace shardwise::detail
