// A running sum of p-th powers that loses nothing to its length and cannot overflow, for host and device.
#pragma once

#include <cstdint>

#include "../arithmetic/scalar.hpp"

namespace shardwise::detail {

/// Kernels add at most this many non-negative terms in a row before a `PowerSum` takes over, lane
/// reductions included. Each addition errs by 2^-53 at most, which bounds the whole sum's relative error.
inline constexpr int max_plain_additions = 256;

/// Whether a plain sum of powers is far enough from overflow and underflow to stand as it is.
SHARDWISE_HD inline bool is_safe_sum(const double& sum) {
  constexpr auto lowest = bit_cast<std::uint64_t>(0x1p-500);
  constexpr auto highest = bit_cast<std::uint64_t>(0x1p500);
  return bits_of(sum) - lowest <= highest - lowest;
}

/// Whether a plain sum of p-th powers must be taken again, relative to its largest element.
/// A sum of zero needs that only if its terms may have underflowed.
SHARDWISE_HD inline bool needs_rescaling(const double& sum, bool from_f64, double p) {
  return !is_safe_sum(sum) && (!is_zero(sum) || from_f64 || p > 2);
}

/// The value is unit^p * (high + low). Sums of f32 squares never leave unit 1, so only the compensated additions round.
struct PowerSum {
  double unit = 1;
  double high = 0;
  double low = 0;

  /// Adds term_unit^p * term, where the term is a safe sum with unit 1, or at least about 1.
  SHARDWISE_HD void add(double term, double term_unit, double p) {
    if (term_unit == unit) {
      accumulate(term);
    } else {
      add_rescaled(term, term_unit, p);
    }
  }

  [[gnu::noinline]] SHARDWISE_HD void add(const PowerSum& other, double p) {
    if (other.unit == unit) low = opaque(low + other.low);
    add(other.high, other.unit, p);
  }

 private:
  // Knuth's two-sum, then renormalised so that `low` stays below an ulp of `high` however long the sum runs.
  SHARDWISE_HD void accumulate(double term) {
    const double sum = opaque(high + term);
    const double term_part = opaque(sum - high);
    const double lost = opaque(opaque(high - opaque(sum - term_part)) + opaque(term - term_part));
    const double rest = opaque(low + lost);
    high = opaque(sum + rest);
    low = opaque(rest - opaque(high - sum));
  }

  // The unit changes only for a far larger one, so that rescaling errors cannot pile up.
  SHARDWISE_COLD SHARDWISE_HD void add_rescaled(double term, double term_unit, double p) {
    if (term == 0) return;
    const double shift = p * scalar::log2_ratio(scalar::split_log2(term_unit), scalar::split_log2(unit));
    if (high != 0 && shift <= 64) return accumulate(opaque(term * scalar::bounded_exp2(shift)));
    const double mine = opaque(high * scalar::bounded_exp2(-shift));
    *this = {term_unit, term, 0};
    accumulate(mine);
  }
};

}  // namespace shardwise::detail
