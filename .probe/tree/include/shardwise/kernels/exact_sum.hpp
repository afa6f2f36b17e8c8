// An integer accumulator wide enough for any sum of floats or of their squares, for host and device.
#pragma once

#include <cstdint>

#include "../core/bits.hpp"

namespace shardwise::detail {

/// A finite double as significand * 2^exponent, without its sign.
struct Dyadic {
  std::uint64_t significand;
  int exponent;

  SHARDWISE_HD static Dyadic of(const double& value) {
    const std::uint64_t bits = magnitude_bits(value);
    const int field = static_cast<int>(bits >> 52);
    if (field == 0) return {bits, -1074};
    return {(bits & fraction_bits) | (fraction_bits + 1), field - 1075};
  }
};

/// Fixed point in base 2^32. Limbs have room for 2^31 additions between carries, so adding never branches on one.
struct ExactSum {
  static constexpr int lowest_exponent = -298;  // the square of the smallest float
  static constexpr int limb_count = 22;         // up to 2^64 squares of the largest
  std::int64_t limb[limb_count] = {};

  /// Adds sign * value. Returns whether bits below the lowest were dropped.
  SHARDWISE_HD bool add(Dyadic value, std::int64_t sign = 1) {
    int position = value.exponent - lowest_exponent;
    std::uint64_t bits = value.significand;
    bool dropped = false;
    if (position < 0) {
      bits = position > -64 ? bits >> -position : 0;
      dropped = bits == 0 ? value.significand != 0 : bits << -position != value.significand;
      position = 0;
    }
    if (bits == 0) return dropped;
    const int shift = position % 32;
    std::int64_t* first = limb + position / 32;
    first[0] += sign * static_cast<std::uint32_t>(bits << shift);
    first[1] += sign * static_cast<std::uint32_t>(bits >> (32 - shift));
    first[2] += sign * static_cast<std::int64_t>((bits >> 32) >> (32 - shift));
    return dropped;
  }

  [[gnu::noinline]] SHARDWISE_HD void add(const double& value) { add(Dyadic::of(value), is_negative(value) ? -1 : 1); }

  SHARDWISE_HD void add(const ExactSum& other) {
    for (int i = 0; i < limb_count; ++i) limb[i] += other.limb[i];
    carry();
  }

  /// Leaves every limb in [0, 2^32) but the last, which takes the sign.
  SHARDWISE_HD void carry() {
    for (int i = 0; i + 1 < limb_count; ++i) {
      limb[i + 1] += limb[i] >> 32;
      limb[i] &= 0xffffffff;
    }
  }

  /// The sign of this sum minus (a * b)^power, for a power of 1 or 2 and a product within the sum's range.
  [[nodiscard]] SHARDWISE_COLD SHARDWISE_HD int compare_with_power(Dyadic a, Dyadic b, int power) const {
    constexpr int digit_count = 8;
    std::uint32_t digits[digit_count] = {1};
    for (int factor = 0; factor < 2 * power; ++factor) {
      const std::uint64_t by = (factor % 2 == 0 ? a : b).significand;
      std::uint64_t pending = 0;
      for (std::uint32_t& digit : digits) {
        const std::uint64_t low = digit * (by & 0xffffffff) + (pending & 0xffffffff);
        pending = digit * (by >> 32) + (pending >> 32) + (low >> 32);
        digit = static_cast<std::uint32_t>(low);
      }
    }
    ExactSum difference = *this;
    bool dropped = false;
    for (int i = 0; i < digit_count; ++i) {
      dropped |= difference.add(Dyadic{digits[i], power * (a.exponent + b.exponent) + 32 * i}, -1);
    }
    difference.carry();
    if (difference.limb[limb_count - 1] < 0) return -1;
    for (const std::int64_t digit : difference.limb) {
      if (digit != 0) return 1;
    }
    return dropped ? -1 : 0;
  }
};

}  // namespace shardwise::detail
