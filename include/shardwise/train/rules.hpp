// The optimizers' options, as torch.optim names them, and what they come to in one step.
#pragma once

#include <cmath>
#include <cstdint>

#include "../core/error.hpp"
#include "../kernels/update.hpp"

namespace shardwise {
namespace detail {

/// Adds a problem unless 0 <= value, and value < 1 for a `fraction`.
inline void check_option(Problems& problems, const char* name, const double& value, bool fraction = false) {
  if (is_finite(value) && !is_negative(value) && !(fraction && value >= 1)) return;
  problems.add({name, fraction ? " must be in [0, 1), but is " : " must be finite and 0 or more, but is ", value});
}

}  // namespace detail

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
};

struct SgdOptions {
  double lr = 1e-3;
  /// State is kept only for groups in which this is above 0 when their parameters are added.
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

namespace detail {

inline void check_options(Problems& problems, const AdamWOptions& options) {
  check_option(problems, "lr", options.lr);
  check_option(problems, "beta1", options.beta1, true);
  check_option(problems, "beta2", options.beta2, true);
  check_option(problems, "eps", options.eps);
  check_option(problems, "weight_decay", options.weight_decay);
}

inline void check_options(Problems& problems, const SgdOptions& options) {
  check_option(problems, "lr", options.lr);
  check_option(problems, "momentum", options.momentum);
  check_option(problems, "dampening", options.dampening);
  check_option(problems, "weight_decay", options.weight_decay);
  if (options.nesterov && (options.momentum == 0 || options.dampening != 0))
    problems.add({"nesterov needs momentum and no dampening"});
}

/// `step` counts from 1.
inline UpdateSettings settings_for(const AdamWOptions& options, double step) {
  return {.rate = options.lr / (1 - std::pow(options.beta1, step)),
          .decay = 1 - options.lr * options.weight_decay,
          .first_kept = options.beta1,
          .first_added = 1 - options.beta1,
          .second_kept = options.beta2,
          .second_added = 1 - options.beta2,
          .second_correction = 1 / std::sqrt(1 - std::pow(options.beta2, step)),
          .eps = options.eps};
}

inline UpdateSettings settings_for(const SgdOptions& options, double step) {
  return {.rate = options.lr,
          .decay = options.weight_decay,
          .first_kept = options.momentum,
          .first_added = step == 1 || options.momentum == 0 ? 1 : 1 - options.dampening,
          .nesterov = options.nesterov};
}

}  // namespace detail
}  // namespace shardwise
