// 1 - beta^step, with the same bits on the host and on the GPU.
#pragma once

#include <cstdint>

#include "../kernels/arithmetic/scalar.hpp"

namespace shardwise {
namespace detail {

using scalar::rounded_product;

/// A number as the sum of two doubles.
struct DoubleDouble {
  double high;
  double low;

  /// Dekker's product, which splits each factor into halves whose products are exact.
  SHARDWISE_HD friend DoubleDouble operator*(DoubleDouble a, DoubleDouble b) {
    const auto upper_half = [](double x) { return bit_cast<double>((bits_of(x) + (1 << 26)) >> 27 << 27); };
    const double a_parts[] = {upper_half(a.high), opaque(a.high - upper_half(a.high))};
    const double b_parts[] = {upper_half(b.high), opaque(b.high - upper_half(b.high))};
    const double product = rounded_product(a.high, b.high);
    double rest = -product;
    for (int i = 0; i < 4; ++i) rest = opaque(rest + rounded_product(a_parts[i / 2], b_parts[i % 2]));
    rest = opaque(rest + opaque(rounded_product(a.high, b.low) + rounded_product(a.low, b.high)));
    const double sum = opaque(product + rest);
    return {sum, opaque(rest - opaque(sum - product))};
  }
};

}  // namespace detail

/// Returns 1 - beta^step, for a rule's `at_step`. Unlike `pow`, it gives the same bits on the host and on the GPU.
SHARDWISE_HD inline double bias_correction(double beta, double step) {
  detail::DoubleDouble power{1, 0};
  detail::DoubleDouble square{beta, 0};
  for (auto left = static_cast<std::uint64_t>(step); left > 0; left /= 2, square = square * square) {
    if (square.high < 0x1p-60) return 1;
    if (left % 2 == 1) power = power * square;
  }
  return detail::opaque(1 - power.high);
}

}  // namespace shardwise
