// AdaGC: a clip of each tensor against its own running norm.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "statistics.hpp"
#include "tensor_norms.hpp"

namespace shardwise {

/// The options of `AdaGC`.
struct AdaGCOptions {
  /// How much of a tensor's running norm each step keeps.
  double beta = 0.99;
  /// A tensor is clipped to this many times its running norm.
  double relative_limit = 1.04;
  /// Until a tensor has had this many gradients that are not zero, only `max_norm` clips it. Its running norm starts as
  /// the least of those clipped norms.
  int warmup_steps = 100;
};

namespace detail {

/// It covers the tensors of all ranks, so it does not depend on the layout.
struct AdaGCState {
  struct History {
    double count = 0;  // of the gradients that were not zero
    double running_norm = 0;

    [[nodiscard]] bool is_valid() const {
      if (bits_of(count) == 0) return bits_of(running_norm) == 0;
      return is_whole_number(count, 1, 0x1p53) && is_between(running_norm, least_running_norm, most_running_norm);
    }
  };

  SortedNames names;
  std::vector<History> histories;  // one for each name
  std::uint64_t names_hash = 0;

  void add(std::string_view name, const History& history) {
    names.emplace_back(name);
    histories.push_back(history);
    names_hash = mix(names_hash, hash_of_text(name));
  }

  [[nodiscard]] History history_of(std::string_view name) const {
    const int place = index_of_name(names, name);
    return place >= 0 ? histories[place] : History{};
  }

  [[nodiscard]] std::uint64_t hash() const {
    std::uint64_t all = names_hash;
    for (const History& history : histories) all = hash_of(all, bits_of(history.count), bits_of(history.running_norm));
    return all;
  }

  [[nodiscard]] std::string to_bytes() const {
    std::string bytes;
    for (std::size_t i = 0; i < names.size(); ++i) append_named(bytes, names[i], histories[i]);
    return bytes;
  }

  static std::optional<AdaGCState> from_bytes(std::string_view bytes) {
    AdaGCState state;
    while (!bytes.empty()) {
      std::string_view name;
      History history;
      if (!take_named(bytes, name, history) || !history.is_valid()) return std::nullopt;
      if (!state.names.empty() && name <= state.names.back()) return std::nullopt;
      state.add(name, history);
    }
    return state;
  }
};

}  // namespace detail

/// Clips each named tensor against the running average of its own clipped norms (arXiv 2502.11034). Each rank has its
/// own object, and passes its address as `NormOptions::adaptive` to `clip_grad_norm` or a blocking step. That takes one
/// more collective. Those calls check the options, and throw `Error` on all ranks unless all have the same options and
/// state. The `scale` that they return is only the factor that all tensors share.
class AdaGC final : public AdaptiveClip, detail::CustomPass {
 public:
  AdaGC() = default;
  /// Makes a clip with these options and no running norms.
  explicit AdaGC(const AdaGCOptions& chosen) : options(chosen) {}

  /// The options, which may change between calls.
  AdaGCOptions options;

  /// Returns the running norm of the tensor `name`, whichever ranks hold it. It is 0 until that tensor has had a
  /// gradient that is not zero.
  [[nodiscard]] double running_norm(std::string_view name) const { return state_->history_of(name).running_norm; }
  /// Returns how many tensors the latest call found above their own limits.
  [[nodiscard]] int clipped_tensors() const { return clipped_tensors_; }

  /// Returns a dict with one small value named "adagc", to save and to load into. A load replaces all names and their
  /// running norms.
  [[nodiscard]] StateDict state() { return detail::dict_of_clip("adagc", "U8", state_); }

 private:
  using History = detail::AdaGCState::History;
  using Wide = detail::Wide;

  void check_options(detail::Problems& problems) const override {
    if (!detail::is_decay(options.beta))
      problems.add({"AdaGC's beta must be 0 or more and below 1, but is ", options.beta});
    // At 1 or less, a running norm could never grow.
    if (!detail::is_between(options.relative_limit, 0x1.0000000000001p0, 1e6))
      problems.add({"AdaGC's relative_limit must be above 1 and at most 1e6, but is ", options.relative_limit});
    if (options.warmup_steps < 1)
      problems.add({"AdaGC's warmup_steps must be 1 or more, but is ", options.warmup_steps});
  }

  void add_to(detail::Signature& signature) const override {
    signature.add({"hash of the AdaGC's options",
                   detail::hash_of(detail::bits_of(options.beta), detail::bits_of(options.relative_limit),
                                   options.warmup_steps)});
    signature.add({"hash of its state", state_->hash()});
  }

  std::uint64_t prepare(const detail::NormContext& context, detail::Problems& problems) override {
    clipped_tensors_ = 0;
    if (!problems.empty()) return 0;
    check_call(context, problems);
    names_.check(context.table, problems);
    return !problems.empty() || names_.find(context.table, state_->names) ? 0 : detail::Agreement::has_new_names;
  }

  static void check_call(const detail::NormContext& context, detail::Problems& problems) {
    const detail::NormCall& call = context.call;
    if (detail::bits_of(call.options.p) != detail::bits_of(2.0))
      problems.add({"AdaGC takes 2-norms, but p is ", call.options.p});
    if (!call.writes && context.step_record == nullptr)
      problems.add({"AdaGC has a scale for each tensor, and this call returns one; use clip_grad_norm or a step"});
    if (call.norm_stream != nullptr)
      problems.add({"a NormStream does not keep each tensor's norm, which AdaGC needs; leave the stream out"});
    for (const detail::Entry& entry : context.table.list.entries) {
      if (entry.view != nullptr && entry.view->partial != 0)
        problems.add({entry.label(), " is Partial, which AdaGC cannot take; reduce it first, or use DataParallel"});
    }
  }

  detail::CustomPass* own_pass() override { return this; }

  detail::Measurement measure(const detail::NormContext& context, const detail::MeasureTask& task) override {
    return pieces_.measure(context.table, task);
  }

  double adapt(const detail::NormContext& context, const detail::Agreement& agreement, const detail::NormTask& task,
               const detail::Decision& decision) override {
    has_new_names_ = agreement.has(detail::Agreement::has_new_names);
    if (has_new_names_) {
      add_new_names(context);
    } else {
      next_.histories = state_->histories;
    }
    // Statistics take the pass when they are asked for, and find the same sums.
    const auto* statistics = static_cast<const GradStats*>(context.call.options.statistics);
    norms_.find(context, agreement, task, statistics != nullptr ? piece_sums_of(*statistics) : pieces_,
                (has_new_names_ ? next_ : *state_).names, names_.places);

    const Wide clipped_norm = clip_each();
    const double shared = clipped_tensors_ > 0 ? detail::scale_for(clipped_norm, task) : decision.scale;
    scales_.clear();
    for (int i = 0; clipped_tensors_ > 0 && i < names_.places.size(); ++i)
      scales_.push_back(names_.places[i] >= 0 ? scale_of(names_.places[i], shared) : shared);
    for (int place = 0; place < clipped_.size(); ++place)
      learn(next_.histories[place], clipped_[place], Wide::of(shared) * Wide::of(task.loss_scale));
    return shared;
  }

  SHARDWISE_COLD void add_new_names(const detail::NormContext& context) {
    next_ = {};
    for (const std::string& name : names_.exchange(context.table, context.channel, state_->names))
      next_.add(name, state_->history_of(name));
    names_.find(context.table, next_.names);
  }

  /// Returns the global norm after each tensor's own clip. Its sum goes by name, so it has one order on any layout.
  Wide clip_each() {
    clipped_.resize(norms_.norms.size());
    Wide squares;
    for (int place = 0; place < clipped_.size(); ++place) {
      const History& history = next_.histories[place];
      const Wide limit = Wide::of(options.relative_limit) * Wide::of(history.running_norm);
      const bool clips = history.count >= options.warmup_steps && limit < norms_.norms[place];
      clipped_tensors_ += clips ? 1 : 0;
      clipped_[place] = clips ? limit : norms_.norms[place];
      squares = squares + clipped_[place] * clipped_[place];
    }
    const int odd = squares.exponent & 1;
    return Wide::of(detail::opaque(__builtin_sqrt(detail::opaque(squares.mantissa * (1 + odd)))),
                    (squares.exponent - odd) / 2);
  }

  [[nodiscard]] double scale_of(int place, double shared) const {
    if (!(clipped_[place] < norms_.norms[place])) return shared;
    const Wide scale = clipped_[place] / norms_.norms[place] * Wide::of(shared);
    return detail::bit_cast<double>(double_bits(Wide::of(detail::Rounding(scale, 24).nearest())));
  }

  /// `fixed_clip` is the factor that `max_norm` gave. A running norm of zero would freeze its tensor for good.
  void learn(History& history, Wide clipped, Wide fixed_clip) const {
    const bool warms_up = history.count < options.warmup_steps;
    const Wide seen = warms_up ? clipped * fixed_clip : clipped;
    if (seen.is_zero()) return;
    const double norm = detail::as_running_norm(seen);
    if (warms_up) {
      history.running_norm = history.count == 0 ? norm : detail::smaller(history.running_norm, norm);
    } else {
      history.running_norm =
          detail::as_running_norm(Wide::of(detail::moving_average(history.running_norm, norm, options.beta)));
    }
    history.count += 1;
  }

  void commit() override {
    if (has_new_names_) return std::swap(*state_, next_);
    state_->histories.swap(next_.histories);
  }

  [[nodiscard]] std::span<const double> own_scales() const override { return scales_; }

  bool scale_each(detail::GradTable& table) override {
    if (scales_.empty()) return false;
    piece_scales_.resize(table.on_host.pieces.size() + table.on_cuda.pieces.size());
    double* on_host = piece_scales_.data();
    double* on_cuda = on_host + table.on_host.pieces.size();
    for (int i = 0; i < scales_.size(); ++i) {
      const detail::EntryState& entry = table.states[i];
      if (entry.piece >= 0) (entry.on_cuda ? on_cuda : on_host)[entry.piece] = scales_[i];
    }
    if (table.uses_cuda()) table.device->start_scaling_each(on_cuda);
    table.host.edit(table.on_host.list(), {}, on_host);
    if (table.uses_cuda()) table.device->finish_edit();
    return true;
  }

  std::shared_ptr<detail::AdaGCState> state_ = std::make_shared<detail::AdaGCState>();
  detail::AdaGCState next_;  // only its histories count, unless the call has new names
  bool has_new_names_ = false;
  int clipped_tensors_ = 0;
  detail::TensorNames names_;
  detail::PieceSums pieces_;
  detail::TensorNorms norms_;
  detail::Array<Wide> clipped_;   // for each name, the norm after its own clip
  detail::Array<double> scales_;  // for each entry
  detail::Array<double> piece_scales_;
};

}  // namespace shardwise
