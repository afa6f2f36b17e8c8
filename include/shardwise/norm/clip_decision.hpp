// From all ranks' measurements to the rounded norm and the scale, for host and device.
#pragma once

#include <cstdint>

#include "../kernels/measure/exact_sum.hpp"
#include "../kernels/measure/record.hpp"

namespace shardwise::detail {

/// mantissa * 2^exponent, where the mantissa is 0 or in [1, 2). It cannot overflow, and is never subnormal.
struct Wide {
  double mantissa = 0;
  int exponent = 0;

  [[gnu::noinline]] SHARDWISE_HD static Wide of(Dyadic value) {
    if (value.significand == 0) return {};
    const int top = top_bit(value.significand);
    const std::uint64_t fraction = (value.significand << (52 - top)) & fraction_bits;
    return {bit_cast<double>(fraction | bit_cast<std::uint64_t>(1.0)), value.exponent + top};
  }

  [[gnu::noinline]] SHARDWISE_HD static Wide of(double value, int exponent = 0) {
    const Dyadic parts = Dyadic::of(value);
    return of(Dyadic{parts.significand, parts.exponent + exponent});
  }

  [[nodiscard]] SHARDWISE_HD bool is_zero() const { return mantissa == 0; }

  SHARDWISE_HD friend Wide operator*(Wide a, Wide b) { return of(a.mantissa * b.mantissa, a.exponent + b.exponent); }

  SHARDWISE_HD friend Wide operator/(Wide a, Wide b) {
    return of(opaque(a.mantissa) / opaque(b.mantissa), a.exponent - b.exponent);
  }

  SHARDWISE_HD friend bool operator<(Wide a, Wide b) {
    if (a.is_zero() || b.is_zero() || a.exponent == b.exponent) return a.mantissa < b.mantissa;
    return a.exponent < b.exponent;
  }

  SHARDWISE_HD friend Wide operator+(Wide a, Wide b) {
    const Wide big = larger(a, b);
    const Wide small = b < a ? b : a;
    if (small.is_zero() || big.exponent - small.exponent > 60) return big;
    return of(big.mantissa + small.mantissa * power_of_two(small.exponent - big.exponent), big.exponent);
  }
};

/// A value cut to `bits` of precision, with no bit below 2^lowest.
class Rounding {
 public:
  [[gnu::noinline]] SHARDWISE_HD Rounding(Wide value, int bits, int lowest = INT32_MIN / 2) {
    const int dropped = larger(53 - bits, lowest - value.exponent + 52);
    if (value.is_zero() || dropped > 55) return;
    const std::uint64_t significand = Dyadic::of(value.mantissa).significand;
    down_ = {significand >> dropped, value.exponent - 52 + dropped};
    if (dropped == 0) return;
    const auto half = std::int64_t{1} << (dropped - 1);
    past_midpoint_ = static_cast<std::int64_t>(significand) % (2 * half) - half;
  }

  /// Whether the true value might lie on the other side of the midpoint. Plain sums err by under
  /// `max_plain_additions` units in the last place, and the steps after them by a few more. A GPU's sums of floats err
  /// by under 2^-39, which is at most 2^14 more.
  [[nodiscard]] SHARDWISE_HD bool is_near_midpoint(bool has_float_sums) const {
    const int bound = max_plain_additions + 16 + (has_float_sums ? 1 << 14 : 0);
    return past_midpoint_ >= -bound && past_midpoint_ <= bound;
  }

  [[nodiscard]] SHARDWISE_HD Dyadic midpoint() const { return {2 * down_.significand + 1, down_.exponent - 1}; }

  /// Takes the sign of the true value minus the midpoint.
  SHARDWISE_HD void set_side(int side) { past_midpoint_ = side; }

  [[nodiscard]] SHARDWISE_HD Dyadic nearest() const {
    const bool up = past_midpoint_ > 0 || (past_midpoint_ == 0 && down_.significand % 2 == 1);
    return {down_.significand + (up ? 1 : 0), down_.exponent};
  }

 private:
  Dyadic down_{0, 0};
  std::int64_t past_midpoint_ = INT64_MIN;
};

/// The bits of the nearest double.
[[gnu::noinline]] SHARDWISE_HD inline std::uint64_t double_bits(Wide value) {
  if (value.is_zero()) return 0;
  if (value.exponent > 1023) return infinity_bits;
  if (value.exponent < -1022) return Rounding(value, 53, -1074).nearest().significand;
  return (bits_of(value.mantissa) & fraction_bits) | bit_cast<std::uint64_t>(power_of_two(value.exponent));
}

/// The norm for a sum of p-th powers.
[[gnu::noinline]] SHARDWISE_HD inline Wide root_of(const PowerSum& sum, Order order, double p) {
  if (sum.high == 0) return {};
  const Wide unit = Wide::of(sum.unit);
  if (order == Order::one) return unit * Wide::of(sum.high);
  if (order == Order::two) return unit * Wide::of(__builtin_sqrt(opaque(sum.high)));
  const scalar::Log2<double> log = scalar::split_log2(sum.high);
  const double far_past_double = 1e5;
  const double exponent = larger(-far_past_double, smaller(opaque(log.whole + log.fraction) / p, far_past_double));
  const int whole = static_cast<int>(exponent);
  return unit * Wide::of(scalar::bounded_exp2(opaque(exponent - whole)), whole);
}

SHARDWISE_HD inline Wide two_norm(const PowerSum& squares) { return root_of(squares, Order::two, 2); }

/// Copies count as unequal only if they differ by more than both of these fractions: of their own norm, and of the
/// global one.
inline constexpr double own_tolerance = 0.05;
inline constexpr double global_tolerance = 0.001;

/// Whether a difference of sketches is longer than `limit`. A difference that overflowed counts as longer.
[[gnu::noinline]] SHARDWISE_HD inline bool sketch_exceeds(const double* lanes, Wide limit) {
  Wide squares;
  for (int lane = 0; lane < sketch_lanes; ++lane) {
    if (!is_finite(lanes[lane])) return true;
    const Wide size = Wide::of(lanes[lane]);
    squares = squares + size * size;
  }
  return limit * limit < squares;
}

/// A sketch may understate a difference, so copies get a closer look from a third of the tolerance on.
SHARDWISE_HD inline Wide suspicion_limit(const PowerSum& global_squares) {
  return two_norm(global_squares) * Wide::of(global_tolerance / 3);
}

/// A call's options, in the form that host and device code both take.
struct NormTask {
  MeasureTask measure;
  std::uint64_t max_norm_bits = infinity_bits;  // as bits, since fast-math assumes that doubles are finite
  double eps = 0;
  double loss_scale = 1;
  bool rounds_to_float = true;
};

struct Decision {
  std::uint64_t double_norm_bits = 0;
  std::uint32_t float_norm_bits = 0;
  double scale = 1;
  bool finite = true;
  /// Two floats remain possible, and the other members are provisional.
  bool needs_exact_sum = false;
  /// Some rank has elements that are not f64.
  bool has_narrow_elements = false;
  /// Only a decision on the device has these: why the call failed, and on which rank. The host throws instead.
  Fault fault = Fault::none;
  int culprit = 0;
};

/// PyTorch's formula, with the loss scale folded in and the result rounded to 24 bits.
SHARDWISE_HD inline double scale_for(Wide norm, const NormTask& task) {
  const Wide padded = norm + Wide::of(task.eps);
  const Wide limit = Wide::of(bit_cast<double>(smaller(task.max_norm_bits, infinity_bits - 1)));
  const Wide clip = task.max_norm_bits < infinity_bits && limit < padded ? limit / padded : Wide::of(1.0);
  return bit_cast<double>(double_bits(Wide::of(Rounding(clip / Wide::of(task.loss_scale), 24).nearest())));
}

/// The clip's decision: whether the gradients are finite, their rounded norm, and the scale. `record` is folded over
/// all ranks, so they all decide the same. `exact` is null unless an earlier decision asked for an exact sum.
[[gnu::noinline]] SHARDWISE_HD inline Decision decide(const Record& record, const NormTask& task,
                                                      const ExactSum* exact) {
  const Measurement& all = record.measurement;
  if (const std::uint64_t peak = larger(all.counted.peak, all.later_copies.peak); peak >= infinity_bits) {
    const std::uint64_t norm = peak == infinity_bits ? peak : infinity_bits | (std::uint64_t{1} << 51);
    return {.double_norm_bits = norm, .float_norm_bits = FloatFormat::narrow(norm), .finite = false};
  }
  const Order order = task.measure.order;
  const auto peak = bit_cast<double>(all.counted.peak);
  const PowerSum& sum = order == Order::two ? all.counted.squares : all.counted.powers;
  const Wide scaled = order == Order::infinity ? Wide::of(peak) : root_of(sum, order, task.measure.p);
  const Wide norm = scaled / Wide::of(task.loss_scale);

  // The formula's norm has an unbounded exponent; the reported one may be subnormal.
  Rounding roundings[2] = {Rounding(norm, 24), Rounding(norm, 24, -149)};
  Decision decision{.double_norm_bits = double_bits(norm),
                    .has_narrow_elements = record.agreement.has(Agreement::has_narrow_elements)};
  const bool promised_exact =
      task.rounds_to_float && order != Order::other && !record.agreement.has(Agreement::counts_f64);
  for (Rounding& rounding : roundings) {
    if (!promised_exact || !rounding.is_near_midpoint(record.agreement.has(Agreement::has_float_sums))) continue;
    ExactSum known = exact != nullptr ? *exact : ExactSum{};
    if (order == Order::infinity) {
      known.add(peak);
    } else if (exact == nullptr) {
      decision.needs_exact_sum = true;
      continue;
    }
    rounding.set_side(
        known.compare_with_power(rounding.midpoint(), Dyadic::of(task.loss_scale), order == Order::two ? 2 : 1));
  }
  decision.float_norm_bits = FloatFormat::narrow(double_bits(Wide::of(roundings[1].nearest())));
  decision.scale = scale_for(Wide::of(roundings[0].nearest()), task);
  return decision;
}

}  // namespace shardwise::detail
