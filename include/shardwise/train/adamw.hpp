// The update rule of torch.optim.AdamW.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>

#include "bias_correction.hpp"
#include "update_rule.hpp"

namespace shardwise {

/// The update rule of `torch.optim.AdamW`, with its options and their defaults.
struct AdamWOptions {
  double lr = 1e-3;            ///< The learning rate.
  double beta1 = 0.9;          ///< How much of the gradients' running mean each step keeps.
  double beta2 = 0.999;        ///< How much of the running mean of their squares each step keeps.
  double eps = 1e-8;           ///< Added to the square root in the denominator.
  double weight_decay = 1e-2;  ///< Each step multiplies the weights by 1 - lr * weight_decay.
  /// Round stochastically, and not to nearest, in 16-bit parameters with no master weights and in 16-bit state. The
  /// random bits depend only on the seed, the step, the parameter's name and the element's index in the whole tensor.
  bool stochastic_rounding = true;
  /// The seed of stochastic rounding.
  std::uint64_t rounding_seed = 0;

  /// Returns whether all options are equal.
  bool operator==(const AdamWOptions&) const = default;

  /// The rule's name.
  static constexpr const char* name = "adamw";
  /// The names of each parameter's state in a state dict.
  static constexpr const char* state[] = {"exp_avg", "exp_avg_sq"};

  /// Reports each option that is out of range to `checks`.
  void check(OptionChecks& checks) const {
    checks.not_negative("lr", lr);
    checks.fraction("beta1", beta1);
    checks.fraction("beta2", beta2);
    checks.not_negative("eps", eps);
    checks.not_negative("weight_decay", weight_decay);
  }

  /// The rule at one step, as `at_step` returns it.
  struct AtStep {
    StepConstant rate,      ///< lr / (1 - beta1^step).
        weight_kept,        ///< 1 - lr * weight_decay.
        first_kept,         ///< beta1.
        first_added,        ///< 1 - beta1.
        second_kept,        ///< beta2.
        second_added,       ///< 1 - beta2.
        second_correction,  ///< 1 / sqrt(1 - beta2^step).
        eps;                ///< eps, but at least 2^-126.

    /// Says that the update is split into `begin_update` and `end_update`. In one part, the square root and the
    /// quotient would make too long a chain for a CPU to overlap with the next element's.
    static constexpr bool updates_in_two_parts = true;

    /// Updates the moments `first` and `second`, and sets `direction` and `root` for `end_update`.
    SHARDWISE_RULE void begin_update(auto& direction, auto& root, const auto& gradient, auto& first,
                                     auto& second) const {
      first = first_kept * first + first_added * gradient;
      second = second_kept * second + second_added * gradient * gradient;
      direction = first;
      root = sqrt(second);
    }

    /// Decays `weight`, and moves it by the results of `begin_update`.
    SHARDWISE_RULE void end_update(auto& weight, const auto& direction, const auto& root) const {
      weight = weight_kept * weight - rate * direction / (root * second_correction + eps);
    }
  };

  /// Returns the rule with the bias corrections of `step`, which counts from 1.
  [[nodiscard]] SHARDWISE_HD AtStep at_step(double step) const {
    return {.rate = lr / bias_correction(beta1, step),
            .weight_kept = 1 - detail::rounded_product(lr, weight_decay),
            .first_kept = beta1,
            .first_added = 1 - beta1,
            .second_kept = beta2,
            .second_added = 1 - beta2,
            .second_correction = 1 / detail::opaque(std::sqrt(bias_correction(beta2, step))),
            .eps = detail::larger(eps, 0x1p-126)};  // or a zero gradient would give 0 / 0
  }
};

/// The `AdamWOptions` that a new parameter group changes. Those that are not set are taken from group 0.
template <>
struct GroupOptions<AdamWOptions> {
  /// @{
  /// If set, it replaces the option of this name.
  std::optional<double> lr{}, beta1{}, beta2{}, eps{}, weight_decay{};
  std::optional<bool> stochastic_rounding{};
  std::optional<std::uint64_t> rounding_seed{};
  /// @}

  /// Returns `o` with the options that are set here replaced.
  [[nodiscard]] AdamWOptions over(const AdamWOptions& o) const {
    return {lr.value_or(o.lr),
            beta1.value_or(o.beta1),
            beta2.value_or(o.beta2),
            eps.value_or(o.eps),
            weight_decay.value_or(o.weight_decay),
            stochastic_rounding.value_or(o.stochastic_rounding),
            rounding_seed.value_or(o.rounding_seed)};
  }
};

}  // namespace shardwise
