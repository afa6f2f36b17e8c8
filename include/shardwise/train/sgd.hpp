// The update rule of torch.optim.SGD.
#pragma once

#include <cstdint>
#include <optional>

#include "update_rule.hpp"

namespace shardwise {

/// The update rule of `torch.optim.SGD`, with its options and their defaults.
struct SgdOptions {
  /// The learning rate.
  double lr = 1e-3;
  /// How much of the momentum buffer each step keeps. A parameter gets that buffer only if this is above 0 in its group
  /// when it is added.
  double momentum = 0;
  /// After the first step, the buffer gains 1 - dampening times the gradient.
  double dampening = 0;
  /// This times the weight is added to the gradient.
  double weight_decay = 0;
  /// Use Nesterov momentum, which needs a `momentum` and no `dampening`.
  bool nesterov = false;
  /// Round 16-bit weights and state stochastically, as `AdamWOptions::stochastic_rounding` does.
  bool stochastic_rounding = true;
  /// The seed of stochastic rounding.
  std::uint64_t rounding_seed = 0;

  /// Returns whether all options are equal.
  bool operator==(const SgdOptions&) const = default;

  /// The rule's name.
  static constexpr const char* name = "sgd";
  /// The name of each parameter's state in a state dict.
  static constexpr const char* state[] = {"momentum_buffer"};
  /// A step is skipped if the clipped norm is above this.
  static constexpr double largest_gradient = 0x1p120;

  /// Returns whether a parameter that is added now gets a momentum buffer.
  [[nodiscard]] bool needs_state() const { return momentum != 0; }

  /// Reports each option that is out of range to `checks`.
  void check(OptionChecks& checks) const {
    checks.not_negative("lr", lr);
    checks.not_negative("momentum", momentum);
    checks.not_negative("dampening", dampening);
    checks.not_negative("weight_decay", weight_decay);
    checks.require(!nesterov || (momentum != 0 && dampening == 0), "nesterov needs momentum and no dampening");
  }

  /// The rule at one step, as `at_step` returns it.
  struct AtStep {
    StepConstant rate,  ///< The learning rate.
        decay,          ///< The weight decay.
        kept,           ///< The share of the buffer that is kept: the momentum.
        added;          ///< The factor of the gradient that is added to the buffer.
    /// Whether to use Nesterov momentum.
    bool nesterov;

    /// Updates a `weight` that has no momentum buffer.
    SHARDWISE_RULE void update(auto& weight, const auto& gradient) const {
      weight -= rate * (gradient + decay * weight);
    }

    /// Updates the momentum `buffer`, and then `weight`.
    SHARDWISE_RULE void update(auto& weight, auto gradient, auto& buffer) const {
      gradient += decay * weight;
      buffer = kept * buffer + added * gradient;
      weight -= rate * (nesterov ? gradient + kept * buffer : buffer);
    }
  };

  /// Returns the rule at `step`, which counts from 1. The first step has no dampening.
  [[nodiscard]] SHARDWISE_HD AtStep at_step(double step) const {
    return {lr, weight_decay, momentum, step == 1 || momentum == 0 ? 1 : 1 - dampening, nesterov};
  }
};

/// The `SgdOptions` that a new parameter group changes. Those that are not set are taken from group 0.
template <>
struct GroupOptions<SgdOptions> {
  /// @{
  /// If set, it replaces the option of this name.
  std::optional<double> lr{}, momentum{}, dampening{}, weight_decay{};
  std::optional<bool> nesterov{}, stochastic_rounding{};
  std::optional<std::uint64_t> rounding_seed{};
  /// @}

  /// Returns `o` with the options that are set here replaced.
  [[nodiscard]] SgdOptions over(const SgdOptions& o) const {
    return {lr.value_or(o.lr),
            momentum.value_or(o.momentum),
            dampening.value_or(o.dampening),
            weight_decay.value_or(o.weight_decay),
            nesterov.value_or(o.nesterov),
            stochastic_rounding.value_or(o.stochastic_rounding),
            rounding_seed.value_or(o.rounding_seed)};
  }
};

}  // namespace shardwise
