// What a step does for the gradients of a `ShardedParams`: it finds the parameters that got none, and clears the
// others.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "../agreement/collective_call.hpp"
#include "parameter_list.hpp"

namespace shardwise::detail {

class ManagedGradients {
 public:
  explicit ManagedGradients(ParameterList& parameters) : parameters_(parameters) {}

  void add(TrainedParameter& parameter) { managed_.push_back(&parameter); }

  /// A parameter sits out if no `reduce_grad` reached it and its gradient is zero on all ranks. Collective over the
  /// ranks of one stage, if there is any that none reached.
  void find_unused(MeshState& mesh, const Grid& grid) {
    unreached_.clear();
    std::uint64_t which = 0;
    for (int i = 0; i < managed_.size(); ++i) {
      if (managed_[i]->managed->reduced || managed_[i]->frozen) {
        parameters_.set(*managed_[i], &TrainedParameter::unused, false);
      } else {
        unreached_.push_back(managed_[i]);
        which = mix(which, i);
      }
    }
    if (unreached_.empty()) return;
    const int count = unreached_.size();
    mesh.await_cuda();
    CollectiveCall call(mesh, grid, "step");
    call.agree({{"parameters that no reduce_grad reached", count}, {"hash of those", which}}, [&] {
      is_zero_.clear();
      for (const TrainedParameter* parameter : unreached_) is_zero_.push_back(parameter->managed->is_zero_here());
    });
    const auto both = [count](void* total, const std::byte* next) {
      for (int i = 0; i < count; ++i) static_cast<std::byte*>(total)[i] &= next[i];
    };
    fold_bytes(call.channel(), is_zero_.data(), count, both);
    for (int i = 0; i < count; ++i) parameters_.set(*unreached_[i], &TrainedParameter::unused, is_zero_[i]);
  }

  /// Clears the gradients that the update did not.
  void end_step() {
    for (TrainedParameter* parameter : managed_) {
      if (parameter->is_left_to_another_optimizer()) continue;
      const bool reduced = std::exchange(parameter->managed->reduced, false);
      if (reduced && !parameter->batched) parameter->managed->clear();
    }
  }

  void assume_all_used() {
    for (TrainedParameter* parameter : managed_) parameters_.set(*parameter, &TrainedParameter::unused, false);
  }

  /// An asynchronous step cannot look at a gradient first.
  void begin_async_step(Problems& problems) {
    assume_all_used();
    for (TrainedParameter* parameter : managed_) {
      if (parameter->is_left_to_another_optimizer()) continue;
      if (!std::exchange(parameter->managed->reduced, false) && !parameter->frozen)
        problems.add(
            {"step_async needs a reduce_grad for each parameter of a ShardedParams that is not frozen; use step"});
    }
  }

 private:
  ParameterList& parameters_;
  Array<TrainedParameter*> managed_;
  Array<TrainedParameter*> unreached_;
  Array<bool> is_zero_;
};

}  // namespace shardwise::detail
