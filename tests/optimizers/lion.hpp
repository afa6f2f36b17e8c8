// Update rules that the library knows nothing of.
#pragma once

#include <shardwise/train.hpp>

#include "../support/ranks.hpp"

// [lion]
struct Lion {
  double lr = 1e-4;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double weight_decay = 0;

  static constexpr const char* name = "lion";
  static constexpr const char* state[] = {"exp_avg"};

  SHARDWISE_RULE void update(auto& weight, const auto& gradient, auto& average) const {
    weight -= lr * (sign(beta1 * average + (1 - beta1) * gradient) + weight_decay * weight);
    average = beta2 * average + (1 - beta2) * gradient;
  }

  void check(sw::OptionChecks& checks) const {
    checks.not_negative("lr", lr);
    checks.fraction("beta1", beta1);
    checks.fraction("beta2", beta2);
  }
};
// [/lion]

/// It uses every operation and all four states, has padding between its options, and has no check.
struct EveryOperation {
  bool flips = true;
  float bound = 0.5F;
  double rate = 0.125;
  double largest_gradient = 1e18;

  static constexpr const char* name = "every";
  static constexpr const char* state[] = {"a", "b", "c", "d"};

  struct AtStep {
    sw::StepConstant rate;
    float bound;
    bool flips;

    SHARDWISE_RULE static auto clamped(const auto& x, double limit) { return max(min(x, limit), -limit); }

    SHARDWISE_RULE void update(auto& weight, const auto& gradient, auto& a, auto& b, auto& c, auto& d) const {
      a += clamped(gradient, bound);
      b = where(gradient > a, abs(gradient), 2);
      c = sqrt(b + 1);
      d -= flips ? -gradient : gradient;
      d /= c;
      weight *= where(a < 0, 1, 0.5);
      weight += rate * d;
    }
  };

  [[nodiscard]] SHARDWISE_HD AtStep at_step(double step) const { return {rate / step, bound, flips}; }
};
