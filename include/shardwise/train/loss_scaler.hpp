// A dynamic loss scale, for host and device.
#pragma once

#include "../norm/options.hpp"

namespace shardwise {

/// Multiply the loss by `scale`. Then either give this struct to `Optimizer::set_loss_scale`, or pass `scale` as
/// `NormOptions::loss_scale` and call `update` with each step's result. All ranks get the same results, so their scales
/// stay equal with no communication. Save it as a plain struct.
struct LossScaler {
  double scale = 65536;
  double growth = 2;
  double backoff = 0.5;
  int growth_interval = 2000;
  int finite_steps = 0;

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

}  // namespace detail
}  // namespace shardwise
