// A dynamic loss scale, for host and device.
#pragma once

#include <array>
#include <cstdint>

#include "../norm/options.hpp"

namespace shardwise {

/// A loss scale that adapts, to keep f16 gradients in range. Multiply the loss by `scale`. Then either give this struct
/// to `Optimizer::set_loss_scale`, or pass `scale` as `NormOptions::loss_scale` and call `update` with each step's
/// result. All ranks get the same results, so their scales stay equal with no communication. To save one of your own,
/// add it to a `StateDict`.
struct LossScaler {
  double scale = 65536;        ///< What to multiply the next loss by.
  double growth = 2;           ///< The factor by which the scale grows.
  double backoff = 0.5;        ///< The factor by which it shrinks.
  int growth_interval = 2000;  ///< It grows after this many finite results in a row.
  int finite_steps = 0;        ///< The finite results since it last grew or shrank.

  /// Multiplies `scale` by `backoff` if `result` is not finite, and by `growth` after `growth_interval` finite results
  /// in a row. It stays within [2^-24, 2^64].
  SHARDWISE_HD void update(const ClipResult& result) {
    if (result.finite && ++finite_steps < growth_interval) return;
    finite_steps = 0;
    scale = detail::larger(0x1p-24, detail::smaller(scale * (result.finite ? growth : backoff), 0x1p64));
  }
};

namespace detail {

/// What an optimizer's steps change, apart from its tensors.
struct StepProgress {
  double steps = 0;  // a double, so that it can be an entry of the state
  LossScaler scaler{.scale = 1};
  bool adapts_scale = false;

  /// After each step that did not fail.
  SHARDWISE_HD void advance(bool finite, bool skipped) {
    if (!skipped) ++steps;
    if (adapts_scale) scaler.update({.finite = finite});
  }

  [[nodiscard]] SHARDWISE_HD std::uint64_t hash() const {
    const std::uint64_t of_scaler =
        hash_of(bits_of(scaler.growth), bits_of(scaler.backoff), scaler.growth_interval, scaler.finite_steps);
    return hash_of(bits_of(steps), bits_of(scaler.scale), adapts_scale ? of_scaler : 0);
  }
};

inline void check_scaler(Problems& problems, const LossScaler& scaler) {
  if (!is_finite(scaler.growth) || scaler.growth < 1)
    problems.add({"the loss scaler's growth must be finite and 1 or more, but is ", scaler.growth});
  if (!is_finite(scaler.backoff) || scaler.backoff <= 0 || scaler.backoff > 1)
    problems.add({"the loss scaler's backoff must be in (0, 1], but is ", scaler.backoff});
}

/// A scaler as state dicts hold it: its members, in order.
using ScalerNumbers = std::array<double, 5>;

inline ScalerNumbers numbers_of(const LossScaler& scaler) {
  return {scaler.scale, scaler.growth, scaler.backoff, static_cast<double>(scaler.growth_interval),
          static_cast<double>(scaler.finite_steps)};
}

inline LossScaler scaler_from(const double* numbers) {
  return {numbers[0], numbers[1], numbers[2], static_cast<int>(numbers[3]), static_cast<int>(numbers[4])};
}

inline bool is_whole_number(const double& value, double least, double most) {
  return is_finite(value) && value >= least && value <= most &&
         value == static_cast<double>(static_cast<std::int64_t>(value));
}

inline bool are_numbers_of_scaler(const double* numbers) {
  if (!is_whole_number(numbers[3], INT32_MIN, INT32_MAX) || !is_whole_number(numbers[4], 0, INT32_MAX - 1))
    return false;
  Problems problems;
  check_scaler(problems, scaler_from(numbers));
  return problems.empty() && is_finite(numbers[0]) && numbers[0] > 0;
}

}  // namespace detail
}  // namespace shardwise
