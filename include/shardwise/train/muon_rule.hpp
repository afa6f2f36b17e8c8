// Muon's options, and the two elementwise passes on either side of its orthogonalisation.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

#include "update_rule.hpp"

namespace shardwise {

/// How an orthogonalised update is scaled for its matrix's shape.
enum class MuonScale : std::uint8_t {
  /// sqrt(max(1, outputs / inputs)).
  original,
  /// 0.2 sqrt(max(outputs, inputs)), which is about the size of AdamW's update, so that its `lr` carries over.
  match_adamw,
};

/// The update rule of `torch.optim.Muon`, with its options and their defaults.
struct MuonOptions {
  double lr = 1e-3;           ///< The learning rate.
  double weight_decay = 0.1;  ///< Each step multiplies the weights by 1 - lr * weight_decay.
  double momentum = 0.95;     ///< How much of the gradients' running mean each step keeps.
  bool nesterov = true;       ///< Use Nesterov momentum.
  double eps = 1e-7;          ///< The least norm that a matrix is divided by. At least 1e-15.
  int ns_steps = 5;           ///< The number of Newton-Schulz steps, from 1 to 99.
  double ns_coefficients[3] = {3.4445, -4.775, 2.0315};  ///< The coefficients of each Newton-Schulz step.
  MuonScale scale = MuonScale::original;                 ///< How the update is scaled for the matrix's shape.
  /// Round 16-bit weights and state stochastically, as `AdamWOptions::stochastic_rounding` does.
  bool stochastic_rounding = true;
  /// The seed of stochastic rounding.
  std::uint64_t rounding_seed = 0;

  /// The rule's name.
  static constexpr const char* name = "muon";
  /// The name of each parameter's state in a state dict.
  static constexpr const char* state[] = {"momentum_buffer"};
  /// A step is skipped if the clipped norm is above this. The sum of a matrix's squares must fit a float, even if the
  /// norm bounds only each of 2^40 elements.
  static constexpr double largest_gradient = 0x1p40;

  /// Reports each option that is out of range to `checks`.
  void check(OptionChecks& checks) const {
    checks.not_negative("lr", lr);
    checks.not_negative("weight_decay", weight_decay);
    checks.fraction("momentum", momentum);
    // Below this, the squares that make up a norm may underflow.
    checks.require(detail::is_finite(eps) && eps >= 1e-15, "eps must be finite and at least 1e-15");
    checks.require(ns_steps >= 1 && ns_steps < 100, "ns_steps must be from 1 to 99");
    checks.require(std::ranges::all_of(ns_coefficients, detail::is_finite), "ns_coefficients must be finite");
    checks.require(scale <= MuonScale::match_adamw, "scale is not a MuonScale");
  }

  /// The numbers that both passes of a step use.
  struct Constants {
    StepConstant kept,  ///< The share of the buffer that is kept: the momentum.
        added,          ///< The factor of the gradient that is added to the buffer.
        rate,           ///< The learning rate.
        weight_kept;    ///< 1 - lr * weight_decay.
    /// Whether to use Nesterov momentum.
    bool nesterov;
  };

  /// The first pass updates the momentum, and writes the matrix to be orthogonalised to scratch memory.
  struct Momentum : Constants {
    /// Adds `gradient` to the running mean `buffer`, and sets `direction`.
    SHARDWISE_RULE void update(auto& direction, const auto& gradient, auto& buffer) const {
      buffer = kept * buffer + added * gradient;
      direction = nesterov ? added * gradient + kept * buffer : buffer;
    }
  };

  /// The second pass moves the weights along the orthogonalised matrix. It has the same constants as the first.
  struct Descent : Constants {
    /// Decays `weight`, and moves it against `direction`.
    SHARDWISE_RULE void update(auto& weight, const auto& direction) const {
      weight = weight_kept * weight - rate * direction;
    }
  };

  /// Returns the first pass, which is the same at every step.
  [[nodiscard]] SHARDWISE_HD Momentum at_step(double /*step*/) const {
    return {{momentum, 1 - momentum, lr, 1 - detail::scalar::rounded_product(lr, weight_decay), nesterov}};
  }

  /// Returns the factor that `scale` gives the update of a matrix with these numbers of outputs and inputs.
  [[nodiscard]] double scale_for(std::int64_t outputs, std::int64_t inputs) const {
    const auto rows = static_cast<double>(outputs);
    const auto columns = static_cast<double>(inputs);
    return scale == MuonScale::original ? std::sqrt(std::max(1.0, rows / columns))
                                        : 0.2 * std::sqrt(std::max(rows, columns));
  }
};

/// The `MuonOptions` that a new parameter group changes. Those that are not set are taken from group 0.
template <>
struct GroupOptions<MuonOptions> {
  /// @{
  /// If set, it replaces the option of this name.
  std::optional<double> lr{}, weight_decay{}, momentum{};
  std::optional<bool> nesterov{};
  std::optional<double> eps{};
  std::optional<int> ns_steps{};
  std::optional<MuonScale> scale{};
  std::optional<bool> stochastic_rounding{};
  std::optional<std::uint64_t> rounding_seed{};
  /// @}

  /// Returns `o` with the options that are set here replaced.
  [[nodiscard]] MuonOptions over(MuonOptions o) const {
    o.lr = lr.value_or(o.lr);
    o.weight_decay = weight_decay.value_or(o.weight_decay);
    o.momentum = momentum.value_or(o.momentum);
    o.nesterov = nesterov.value_or(o.nesterov);
    o.eps = eps.value_or(o.eps);
    o.ns_steps = ns_steps.value_or(o.ns_steps);
    o.scale = scale.value_or(o.scale);
    o.stochastic_rounding = stochastic_rounding.value_or(o.stochastic_rounding);
    o.rounding_seed = rounding_seed.value_or(o.rounding_seed);
    return o;
  }
};

}  // namespace shardwise
