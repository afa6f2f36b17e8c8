// The options and the result of an optimizer's step.
#pragma once

#include <span>
#include <type_traits>

#include "../ops/norm/call.hpp"

namespace shardwise {

struct StepOptions {
  /// For clip group 0. Infinity does not clip.
  double max_norm = inf;
  /// With a `NormStream`, an option may be set here or there. Two different values are an error.
  NormOptions norm{};
  /// Skip the step if any clip group's norm is above this.
  double skip_above = inf;
  /// Zero the gradients in the same pass. A skipped step zeroes them too, or its NaN would stay.
  bool zero_grads = false;
};

struct StepResult : ClipResult {
  /// No parameter and no optimizer state was changed.
  bool skipped = false;
  /// Each clip group's result, the first being this one's own. It lasts until the next step.
  std::span<const ClipResult> clip_groups;
};

namespace detail {

/// Each option of the norm may be set on the step or on its stream.
inline NormOptions merged_options(const NormOptions& of_step, const NormOptions& of_stream, Problems& problems) {
  const auto pick = [&]<class T>(const char* name, T NormOptions::* member) {
    const auto same = [&](const NormOptions& a, const NormOptions& b) {
      if constexpr (std::is_same_v<T, double>) return bits_of(a.*member) == bits_of(b.*member);
      return a.*member == b.*member;
    };
    if (!same(of_step, {}) && !same(of_stream, {}) && !same(of_step, of_stream))
      problems.add({"the step and its NormStream have different values of ", name, "; set it on one of them"});
    return same(of_step, {}) ? of_stream.*member : of_step.*member;
  };
  return {pick("p", &NormOptions::p), pick("eps", &NormOptions::eps), pick("loss_scale", &NormOptions::loss_scale),
          pick("check_replicas", &NormOptions::check_replicas), pick("statistics", &NormOptions::statistics)};
}

}  // namespace detail
}  // namespace shardwise
