// An optimizer's parameters: which of them take part in a step, how many steps each has taken, and their batches.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "update_batch.hpp"

namespace shardwise::detail {

/// How a step treats a gradient that belongs to a `ShardedParams`.
struct ManagedGradient {
  bool reduced = false;  // since the last step
  std::function<bool()> is_zero_here;
  std::function<void()> clear;
  /// Each optimizer that has the parameter, and has not frozen it, holds a copy of this.
  std::shared_ptr<void> claim = std::make_shared<char>();
};

struct TrainedParameter {
  ParameterPiece piece;
  BatchKey key;
  int place_in_clip_group = 0;
  std::shared_ptr<ManagedGradient> managed;  // null for a gradient of the trainer's
  bool frozen = false;
  bool sits_out = false;  // in the next step
  bool unused = false;    // in this step, it is managed and has no gradient
  /// Whether it is in a batch that is updated. It has then taken all of the optimizer's steps but `key.missed_steps`.
  bool batched = false;
  int batch = -1;
  int place_in_batch = -1;
  double missed_when_batched = 0;
  /// Its count of steps while it is in no such batch, and the state dict's entry for that count.
  double steps = 0;
  std::string_view name{};
  /// Its entries among the optimizer's written tensors.
  int first_written = 0;
  int end_written = 0;
  std::uint64_t options_hash = 0;  // of what a custom update was told of it, which the ranks that share it compare
  double own_scale = 1;            // for a step that clips each tensor by itself
  std::shared_ptr<void> claim{};   // a copy of `managed->claim`, or null while the parameter is frozen

  [[nodiscard]] bool takes_part() const { return !frozen && !sits_out && !unused; }

  void update_claim() { claim = managed && !frozen ? managed->claim : nullptr; }
  [[nodiscard]] bool is_left_to_another_optimizer() const { return frozen && managed->claim.use_count() > 1; }

  void update_count(double optimizer_steps) {
    if (batched) steps = optimizer_steps - key.missed_steps;
  }
};

class ParameterList {
 public:
  std::deque<TrainedParameter> all;
  std::vector<UpdateBatch> batches;

  TrainedParameter& add(std::string_view name, TrainedParameter parameter) {
    parameter.name = by_name_.emplace(name, all.size()).first->first;
    changed_ = true;
    parameter.update_claim();
    TrainedParameter& added = all.emplace_back(std::move(parameter));
    added.piece.own_scale = &added.own_scale;
    return added;
  }

  TrainedParameter& named(std::string_view name) {
    const auto found = by_name_.find(name);
    if (found == by_name_.end()) fail({"the optimizer has no parameter named \"", name, "\""});
    return all[found->second];
  }

  /// Sets one of a parameter's reasons not to take part.
  void set(TrainedParameter& parameter, bool TrainedParameter::* reason, bool value) {
    freezes_ += reason == &TrainedParameter::frozen && parameter.frozen != value ? 1 : 0;
    parameter.*reason = value;
    if (reason == &TrainedParameter::frozen) parameter.update_claim();
    changed_ |= parameter.batched != parameter.takes_part();
    any_sits_out_ |= parameter.sits_out;
  }

  /// After a parameter's count of steps has been loaded.
  void take_count(TrainedParameter& parameter, double optimizer_steps) {
    if (!parameter.batched || parameter.key.missed_steps == optimizer_steps - parameter.steps) return;
    parameter.key.missed_steps = optimizer_steps - parameter.steps;
    changed_ = true;
  }

  /// Whether the batches are out of date.
  [[nodiscard]] bool changed() const { return changed_; }
  [[nodiscard]] bool any_sits_out() const { return any_sits_out_; }

  /// How often a parameter has been frozen or unfrozen.
  [[nodiscard]] int freezes() const { return freezes_; }

  /// Updates some of a parameter's elements under its batch's settings, if it takes part.
  void update_on_host(const TrainedParameter& parameter, std::int64_t first, std::int64_t count) const {
    if (parameter.batched && !parameter.key.traits.has_custom_update)
      batches[parameter.batch].run_elements(parameter.place_in_batch, first, first + count);
  }

  /// Looks again, since a change may have been undone.
  SHARDWISE_COLD bool differs_from_batches() {
    changed_ = false;
    for (const TrainedParameter& parameter : all)
      changed_ |=
          parameter.batched != parameter.takes_part() || parameter.missed_when_batched != parameter.key.missed_steps;
    return changed_;
  }

  SHARDWISE_COLD void make_batches(double optimizer_steps) {
    batches.clear();
    for (TrainedParameter& parameter : all) {
      parameter.update_count(optimizer_steps);
      parameter.key.missed_steps = optimizer_steps - parameter.steps;
      parameter.batched = parameter.takes_part();
      parameter.missed_when_batched = parameter.key.missed_steps;
      if (!parameter.batched && parameter.managed) continue;
      BatchKey key = parameter.key;
      key.traits.is_idle = !parameter.batched;
      if (key.traits.is_idle) key.missed_steps = 0;
      UpdateBatch* batch = nullptr;
      for (UpdateBatch& known : batches) batch = known.key == key ? &known : batch;
      if (batch == nullptr) batch = &batches.emplace_back(key);
      parameter.batch = static_cast<int>(batch - batches.data());
      parameter.place_in_batch = batch->add(parameter.piece);
    }
    changed_ = false;
    ++version_;
  }

  /// It changes whenever the batches do.
  [[nodiscard]] int version() const { return version_; }

  bool take_saturated() {
    bool any = false;
    for (UpdateBatch& batch : batches) any |= batch.take_saturated();
    return any;
  }

  void end_step() {
    if (!std::exchange(any_sits_out_, false)) return;
    for (TrainedParameter& parameter : all) set(parameter, &TrainedParameter::sits_out, false);
  }

 private:
  std::map<std::string, std::size_t, std::less<>> by_name_;
  bool changed_ = false;
  bool any_sits_out_ = false;
  int freezes_ = 0;
  int version_ = 0;
};

}  // namespace shardwise::detail
