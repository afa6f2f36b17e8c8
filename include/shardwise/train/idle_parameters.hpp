// Which parameters of a data-parallel step have sat out each of its rounds on every rank that shares them.
#pragma once

#include <cstddef>
#include <map>
#include <memory>

#include "optimizer_core.hpp"
#include "parallel_parameter.hpp"

namespace shardwise::detail {

class IdleParameters {
 public:
  void add(const ParallelParameter& parameter, AxisMask data_parallel_axes) {
    const ViewData& weights = parameter.weights;
    // Only its replicas are sure to list a Ragged tensor that has no elements.
    const bool may_be_unlisted = weights.ragged != 0 && weights.sharded == 0 && weights.count == 0;
    Sharers& sharers = sharers_[may_be_unlisted ? ~data_parallel_axes : weights.ragged];
    sharers.parameters.push_back(parameter.trained);
    sharers.is_idle.push_back(true);
  }

  /// Takes over this round's calls of `sit_out`.
  void end_round(ParameterList& list) {
    for (auto& [axes, sharers] : sharers_) {
      if (!list.any_sits_out()) sharers.is_idle.assign(sharers.is_idle.size(), false);
      for (int i = 0; list.any_sits_out() && i < sharers.is_idle.size(); ++i) {
        sharers.is_idle[i] &= sharers.parameters[i]->sits_out;
        list.set(*sharers.parameters[i], &TrainedParameter::sits_out, false);
      }
    }
  }

  /// Collective over the ranks of one stage. Tells the optimizer which sit the step out, and returns whether any does.
  SHARDWISE_COLD bool agree(OptimizerCore& optimizer) {
    bool any = false;
    for (auto& [axes, sharers] : sharers_) {
      const int count = sharers.is_idle.size();
      const auto both = [count](void* total, const std::byte* next) {
        for (int i = 0; i < count; ++i) static_cast<std::byte*>(total)[i] &= next[i];
      };
      MeshState& mesh = *optimizer.mesh;
      if (!sharers.channel)
        sharers.channel = mesh.for_host_bytes().restricted_to(mesh.ranks_in_stage(optimizer.grid, axes));
      fold_bytes(*sharers.channel, sharers.is_idle.data(), count, both);
      for (int i = 0; i < count; ++i) {
        optimizer.parameters.set(*sharers.parameters[i], &TrainedParameter::sits_out, sharers.is_idle[i]);
        any |= sharers.is_idle[i];
      }
    }
    return any;
  }

  void end_step() {
    for (auto& [axes, sharers] : sharers_) sharers.is_idle.assign(sharers.is_idle.size(), true);
  }

 private:
  /// The parameters that one group of ranks lists alike.
  struct Sharers {
    Array<TrainedParameter*> parameters;
    Array<bool> is_idle;  // in all rounds so far
    std::shared_ptr<Channel> channel;
  };

  std::map<AxisMask, Sharers> sharers_;  // by the axes along which ranks have other parameters
};

}  // namespace shardwise::detail
