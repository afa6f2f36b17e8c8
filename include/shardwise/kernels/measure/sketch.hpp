// The signed sketch that compares copies of a tensor, defined once for host and device.
//
// Element i adds x[i] * weight[i % period] * weight[shift(i / period) + i % lanes] to lane i % lanes, so the
// distance between two copies' sketches estimates the distance between the copies. No weight is near zero,
// so a difference in a single element always shows.
#pragma once

#include <cstdint>

#include "../../core/bits.hpp"

namespace shardwise::detail {

inline constexpr int sketch_lanes = 16;
inline constexpr int sketch_period = 1024;

/// A weight is pseudo-random, of either sign, with a magnitude in [0.75, 1.25) that is a multiple of 2^-17.
SHARDWISE_HD constexpr float sketch_weight(int index) {
  const std::uint64_t random = hash_of(index);
  const auto steps = static_cast<std::uint32_t>(random & 0xffff);
  // As bits, so that a GPU needs no floating-point arithmetic for it. Floats below 1 lie twice as close.
  const std::uint32_t magnitude = steps < 0x8000 ? 0x3f400000 + (steps << 7) : 0x3f800000 + ((steps - 0x8000) << 6);
  return bit_cast<float>(magnitude | static_cast<std::uint32_t>(random >> 63 << 31));
}

/// Where in the weights the lane factors for one period of one tensor start. Cheap, as GPU threads call it often.
SHARDWISE_HD constexpr int sketch_shift(std::uint32_t seed, std::int64_t period) {
  std::uint32_t x = (seed + static_cast<std::uint32_t>(period)) * golden_ratio_32;
  x = (x ^ (x >> 15)) * golden_ratio_32;
  return static_cast<int>(((x >> 16) * (sketch_period - sketch_lanes)) >> 16);
}

/// One rank's place among the holders of a tensor's copies.
struct Copy {
  std::uint32_t seed = 0;  // the same on all of them
  int index = 0;
  int count = 1;

  bool operator==(const Copy&) const = default;
};

/// What a copy's hash is multiplied by before all hashes are added. The factors of a tensor's copies sum to zero.
/// They fill the upper half of the word, so that only the hash's own 32 bits count.
SHARDWISE_HD inline std::uint64_t hash_factor(const Copy& copy) {
  const auto of_pair = [&copy](int first) {
    return first < 0 || first + 1 >= copy.count ? 0 : (hash_of(copy.seed, first) | 1) << 32;
  };
  return of_pair(copy.index) - of_pair(copy.index - 1);
}

/// What a copy's sketch is multiplied by before all are added. The factors of a tensor's copies sum to zero,
/// so once every rank has added its own, equal copies have cancelled and differences between neighbours remain.
template <class Weights>
class CopyFactors {
 public:
  SHARDWISE_HD CopyFactors(const Copy& copy, Weights weights)
      : weights_(weights),
        before_(sketch_shift(~copy.seed, copy.index - 1)),
        after_(sketch_shift(~copy.seed, copy.index)),
        sign_before_(copy.index == 0 ? 0 : sign_of(copy)),
        sign_after_(copy.index + 1 == copy.count ? 0 : sign_of(copy)) {}

  SHARDWISE_HD double operator[](int lane) const {
    return sign_before_ * __builtin_fabs(weights_[before_ + lane]) +
           sign_after_ * __builtin_fabs(weights_[after_ + lane]);
  }

 private:
  SHARDWISE_HD static double sign_of(const Copy& copy) { return copy.index % 2 == 0 ? 1 : -1; }

  Weights weights_;
  int before_;
  int after_;
  double sign_before_;
  double sign_after_;
};

}  // namespace shardwise::detail
