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

/// The options and defaults of `torch.optim.Muon`.
struct MuonOptions {
  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  double eps = 1e-7;
  int ns_steps = 5;
  double ns_coefficients[3] = {3.4445, -4.775, 2.0315};
  MuonScale scale = MuonScale::original;
  /// As for AdamW.
  bool stochastic_rounding = true;
  std::uint64_t rounding_seed = 0;

  static constexpr const char* name = "muon";
  static constexpr const char* state[] = {"momentum_buffer"};
  /// The sum of a matrix's squares must fit a float, even if the norm bounds only each of 2^40 elements.
  static constexpr double largest_gradient = 0x1p40;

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

  struct Constants {
    StepConstant kept, added, rate, weight_kept;
    bool nesterov;
  };

  /// The first pass updates the momentum, and writes the matrix to be orthogonalised to scratch memory.
  struct Momentum : Constants {
    SHARDWISE_RULE void update(auto& direction, const auto& gradient, auto& buffer) const {
      buffer = kept * buffer + added * gradient;
      direction = nesterov ? added * gradient + kept * buffer : buffer;
    }
  };

  /// The second pass moves the weights along the orthogonalised matrix. It has the same constants as the first.
  struct Descent : Constants {
    SHARDWISE_RULE void update(auto& weight, const auto& direction) const {
      weight = weight_kept * weight - rate * direction;
    }
  };

  [[nodiscard]] SHARDWISE_HD Momentum at_step(double /*step*/) const {
    return {{momentum, 1 - momentum, lr, 1 - detail::scalar::rounded_product(lr, weight_decay), nesterov}};
  }

  [[nodiscard]] double scale_for(std::int64_t outputs, std::int64_t inputs) const {
    const auto rows = static_cast<double>(outputs);
    const auto columns = static_cast<double>(inputs);
    return scale == MuonScale::original ? std::sqrt(std::max(1.0, rows / columns))
                                        : 0.2 * std::sqrt(std::max(rows, columns));
  }
};

template <>
struct GroupOptions<MuonOptions> {
  std::optional<double> lr{}, weight_decay{}, momentum{};
  std::optional<bool> nesterov{};
  std::optional<double> eps{};
  std::optional<int> ns_steps{};
  std::optional<MuonScale> scale{};
  std::optional<bool> stochastic_rounding{};
  std::optional<std::uint64_t> rounding_seed{};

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
