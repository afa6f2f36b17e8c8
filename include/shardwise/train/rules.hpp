// The optimizers' options, as torch.optim names them, and what they come to in one step.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <type_traits>

#include "../core/error.hpp"
#include "../kernels/arguments/update.hpp"
#include "../norm/clip_decision.hpp"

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
  /// For 16-bit parameters with no master weights, and their 16-bit state. The random bits depend only on the seed, the
  /// step, the parameter's name and the element's index in the whole tensor.
  bool stochastic_rounding = true;
  std::uint64_t rounding_seed = 0;

  bool operator==(const AdamWOptions&) const = default;
};

struct SgdOptions {
  double lr = 1e-3;
  /// State is kept only for groups in which this is above 0 when their parameters are added.
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  /// As for AdamW.
  bool stochastic_rounding = true;
  std::uint64_t rounding_seed = 0;

  bool operator==(const SgdOptions&) const = default;
};

/// What a group changes of the optimizer's first group. Options that are not named are inherited.
template <class Options>
struct GroupOptions;

template <>
struct GroupOptions<AdamWOptions> {
  std::optional<double> lr{}, beta1{}, beta2{}, eps{}, weight_decay{};
  std::optional<bool> stochastic_rounding{};
  std::optional<std::uint64_t> rounding_seed{};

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

template <>
struct GroupOptions<SgdOptions> {
  std::optional<double> lr{}, momentum{}, dampening{}, weight_decay{};
  std::optional<bool> nesterov{}, stochastic_rounding{};
  std::optional<std::uint64_t> rounding_seed{};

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

inline std::uint64_t hash_of_options(const AdamWOptions& o) {
  return hash_of(bits_of(o.lr), bits_of(o.beta1), bits_of(o.beta2), bits_of(o.eps), bits_of(o.weight_decay),
                 o.stochastic_rounding, o.rounding_seed);
}

inline std::uint64_t hash_of_options(const SgdOptions& o) {
  return hash_of(bits_of(o.lr), bits_of(o.momentum), bits_of(o.dampening), bits_of(o.weight_decay), o.nesterov,
                 o.stochastic_rounding, o.rounding_seed, 0);
}

using scalar::rounded_product;

/// A number as the sum of two doubles.
struct DoubleDouble {
  double high;
  double low;

  /// Dekker's product, which splits each factor into halves whose products are exact.
  SHARDWISE_HD friend DoubleDouble operator*(DoubleDouble a, DoubleDouble b) {
    const auto upper_half = [](double x) { return bit_cast<double>((bits_of(x) + (1 << 26)) >> 27 << 27); };
    const double a_parts[] = {upper_half(a.high), opaque(a.high - upper_half(a.high))};
    const double b_parts[] = {upper_half(b.high), opaque(b.high - upper_half(b.high))};
    const double product = rounded_product(a.high, b.high);
    double rest = -product;
    for (int i = 0; i < 4; ++i) rest = opaque(rest + rounded_product(a_parts[i / 2], b_parts[i % 2]));
    rest = opaque(rest + opaque(rounded_product(a.high, b.low) + rounded_product(a.low, b.high)));
    const double high = opaque(product + rest);
    return {high, opaque(rest - opaque(high - product))};
  }
};

/// 1 - beta^step. The host's and the device's `pow` differ in their last bits, and a step must not.
SHARDWISE_HD inline double bias_correction(double beta, double step) {
  DoubleDouble power{1, 0};
  DoubleDouble square{beta, 0};
  for (auto left = static_cast<std::uint64_t>(step); left > 0; left /= 2, square = square * square) {
    if (square.high < 0x1p-60) return 1;
    if (left % 2 == 1) power = power * square;
  }
  return opaque(1 - power.high);
}

/// `step` counts from 1.
SHARDWISE_HD inline UpdateSettings settings_for(const AdamWOptions& options, double step) {
  return {.rate = options.lr / bias_correction(options.beta1, step),
          .decay = 1 - rounded_product(options.lr, options.weight_decay),
          .first_kept = options.beta1,
          .first_added = 1 - options.beta1,
          .second_kept = options.beta2,
          .second_added = 1 - options.beta2,
          .second_correction = 1 / opaque(std::sqrt(bias_correction(options.beta2, step))),
          .eps = larger(options.eps, 0x1p-126),  // or a zero gradient would give 0 / 0
          .rounds_stochastically = options.stochastic_rounding,
          .rounding_key = static_cast<std::uint32_t>(hash_of(options.rounding_seed, bits_of(step)))};
}

SHARDWISE_HD inline UpdateSettings settings_for(const SgdOptions& options, double step) {
  return {.rate = options.lr,
          .decay = options.weight_decay,
          .first_kept = options.momentum,
          .first_added = step == 1 || options.momentum == 0 ? 1 : 1 - options.dampening,
          .nesterov = options.nesterov,
          .rounds_stochastically = options.stochastic_rounding,
          .rounding_key = static_cast<std::uint32_t>(hash_of(options.rounding_seed, bits_of(step)))};
}

/// When all ranks skip a step.
struct SkipRule {
  double skip_above;
  /// The largest gradient, after the clip, that the state has room for in floats. 0 if the norm does not bound them.
  double largest_safe;

  template <class Options>
  static SkipRule of(const double& skip_above, const double& p) {
    return {skip_above, p < 1 ? 0 : (std::is_same_v<Options, AdamWOptions> ? 0x1p63 : 0x1p120)};
  }

  /// Takes one clip group's decision.
  [[nodiscard]] SHARDWISE_HD bool applies(const Decision& decision, double loss_scale) const {
    if (!decision.finite || FloatFormat::widen(decision.float_norm_bits) > magnitude_bits(skip_above)) return true;
    if (largest_safe == 0 || !decision.has_narrow_elements) return false;
    const double norm = bit_cast<double>(smaller(decision.double_norm_bits, infinity_bits - 1));
    return Wide::of(largest_safe) < Wide::of(norm) * Wide::of(decision.scale) * Wide::of(loss_scale);
  }
};

}  // namespace detail
}  // namespace shardwise
