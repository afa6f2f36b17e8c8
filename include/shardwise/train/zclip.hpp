// ZClip: a clip, or a skip, by the z-score of the global norm against its running mean and variance.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "../norm/norm_call.hpp"
#include "running_norm.hpp"

namespace shardwise {

/// The options of `ZClip`.
struct ZClipOptions {
  /// How much of the running mean and variance each step keeps.
  double alpha = 0.97;
  /// A norm is a spike if it is more than this many standard deviations above the mean.
  double z_threshold = 2.5;
  /// Added to the standard deviation in the z-score.
  double eps = 1e-6;
  /// This many first norms only give the mean and the variance, and are never spikes.
  int warmup_steps = 25;
  /// Skip the step on a spike, and do not only clip it.
  bool skips = false;
  /// Under `skips`, at most this many spikes in a row are skipped. Later ones are clipped, so that training goes on.
  int most_skips_in_a_row = 3;
  /// After this many spikes in a row, the next one is taken for a lasting shift, and starts a new warm-up.
  int most_spikes_in_a_row = 25;
};

namespace detail {

struct ZClipState {
  double count = 0;  // of the norms since the warm-up began
  double mean = 0;
  double variance = 0;
  double spikes_in_a_row = 0;

  [[nodiscard]] std::string to_bytes() const { return bytes_of(this, 1); }

  static std::optional<ZClipState> from_bytes(std::string_view bytes) {
    ZClipState state;
    if (bytes.size() != sizeof state) return std::nullopt;
    fill_from(bytes, &state);
    // Rounding may take an average a little past the norms that it came from.
    constexpr double most = 2 * most_running_norm;
    const bool has_norms =
        is_whole_number(state.count, 1, 0x1p53) && is_between(state.mean, least_running_norm / 2, most) &&
        is_between(state.variance, 0, most * most) && is_whole_number(state.spikes_in_a_row, 0, INT32_MAX);
    if (has_norms || bytes == ZClipState{}.to_bytes()) return state;
    return std::nullopt;
  }

  /// Welford's update of the mean and the population variance.
  void add_in_warmup(double norm) {
    const double before = opaque(norm - mean);
    count += 1;
    mean = opaque(mean + rounded_quotient(before, count));
    const double square = opaque(before * opaque(norm - mean));
    variance = opaque(variance + rounded_quotient(square - variance, count));
  }

  void add(double norm, double alpha) {
    count += 1;
    mean = moving_average(mean, norm, alpha);
    const double distance = opaque(norm - mean);
    variance = moving_average(variance, distance * distance, alpha);
  }
};

}  // namespace detail

/// Clips a norm that lies far above those of earlier steps (arXiv 2504.02507). Each rank has its own object, and passes
/// its address as `NormOptions::adaptive` to `clip_grad_norm`, `clip_scale` or a blocking step. It takes no further
/// pass or collective. Those calls check the options, and throw `Error` on all ranks unless all have the same options
/// and state.
class ZClip final : public AdaptiveClip {
 public:
  ZClip() = default;
  /// Makes a clip with these options, at the start of its warm-up.
  explicit ZClip(const ZClipOptions& chosen) : options(chosen) {}

  /// The options, which may change between calls.
  ZClipOptions options;

  /// Returns whether the latest call found a spike that should be skipped. A step skips it by itself. `clip_grad_norm`
  /// has clipped the gradients all the same, and leaves the skip to its caller.
  [[nodiscard]] bool asks_to_skip() const { return asks_to_skip_; }
  /// Returns the latest call's z-score. It is 0 in a warm-up, and for a norm that is zero or not finite.
  [[nodiscard]] double z_score() const { return z_score_; }
  /// Returns the running mean of the norms.
  [[nodiscard]] double mean() const { return state_->mean; }
  /// Returns the running variance of the norms.
  [[nodiscard]] double variance() const { return state_->variance; }

  /// Returns a dict with one small value named "zclip", to save and to load into.
  [[nodiscard]] StateDict state() { return detail::dict_of_clip("zclip", "F64", state_); }

 private:
  void check_options(detail::Problems& problems) const override {
    if (!detail::is_decay(options.alpha))
      problems.add({"ZClip's alpha must be 0 or more and below 1, but is ", options.alpha});
    if (!detail::is_between(options.z_threshold, 1e-6, 1e6))
      problems.add({"ZClip's z_threshold must be from 1e-6 to 1e6, but is ", options.z_threshold});
    if (!detail::is_between(options.eps, 1e-100, 1e100))
      problems.add({"ZClip's eps must be from 1e-100 to 1e100, but is ", options.eps});
    const auto require = [&](const char* name, int value, int least) {
      if (value < least) problems.add({"ZClip's ", name, " must be ", least, " or more, but is ", value});
    };
    require("warmup_steps", options.warmup_steps, 2);
    require("most_skips_in_a_row", options.most_skips_in_a_row, 1);
    require("most_spikes_in_a_row", options.most_spikes_in_a_row, 1);
  }

  void add_to(detail::Signature& signature) const override {
    using detail::bits_of;
    signature.add(
        {"hash of the ZClip's options", detail::hash_of(bits_of(options.alpha), bits_of(options.z_threshold),
                                                        bits_of(options.eps), options.warmup_steps, options.skips,
                                                        options.most_skips_in_a_row, options.most_spikes_in_a_row)});
    signature.add({"hash of its state", detail::hash_of(bits_of(state_->count), bits_of(state_->mean),
                                                        bits_of(state_->variance), bits_of(state_->spikes_in_a_row))});
  }

  std::uint64_t prepare(const detail::NormContext& /*context*/, detail::Problems& /*problems*/) override {
    asks_to_skip_ = false;
    z_score_ = 0;
    return 0;
  }

  double adapt(const detail::NormContext& /*context*/, const detail::Agreement& /*agreement*/,
               const detail::NormTask& task, const detail::Decision& decision) override {
    next_ = *state_;
    const detail::Wide norm = detail::rounded_norm(decision);
    if (norm.is_zero()) return decision.scale;
    const std::optional<double> limit = observe(detail::as_running_norm(norm));
    if (!limit) return decision.scale;
    detail::NormTask tighter = task;
    tighter.max_norm_bits = detail::smaller(task.max_norm_bits, detail::bits_of(*limit));
    return detail::scale_for(norm, tighter);
  }

  /// Works out the next state, and returns the limit if the norm is a spike.
  std::optional<double> observe(double norm) {
    using detail::opaque, detail::rounded_quotient;
    if (next_.count < options.warmup_steps) {
      next_.add_in_warmup(norm);
      return std::nullopt;
    }
    const double deviation = opaque(__builtin_sqrt(opaque(next_.variance)));
    z_score_ = rounded_quotient(norm - next_.mean, deviation + options.eps);
    if (z_score_ <= options.z_threshold) {
      next_.spikes_in_a_row = 0;
      next_.add(norm, options.alpha);
      return std::nullopt;
    }
    // A large spike is clipped to about the mean, so the state alone would never follow a large shift.
    if (next_.spikes_in_a_row >= options.most_spikes_in_a_row) {
      next_ = {};
      next_.add_in_warmup(norm);
      return std::nullopt;
    }
    const double squared_threshold = opaque(options.z_threshold * options.z_threshold);
    const double limit = opaque(next_.mean + rounded_quotient(squared_threshold * deviation, z_score_));
    asks_to_skip_ = options.skips && next_.spikes_in_a_row < options.most_skips_in_a_row;
    next_.spikes_in_a_row += 1;
    if (!asks_to_skip_) next_.add(limit, options.alpha);
    return limit;
  }

  void commit() override { *state_ = next_; }
  [[nodiscard]] bool skips_step() const override { return asks_to_skip_; }

  std::shared_ptr<detail::ZClipState> state_ = std::make_shared<detail::ZClipState>();
  detail::ZClipState next_;
  bool asks_to_skip_ = false;
  double z_score_ = 0;
};

}  // namespace shardwise
