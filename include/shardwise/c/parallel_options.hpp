// The options and results of the data-parallel step, between their C and C++ forms.
#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "../train/data_parallel.hpp"
#include "grads.hpp"

namespace shardwise::detail::c {

template <class Options>
Options rule_from(const shardwise_group_options& o) {
  constexpr bool is_sgd = std::is_same_v<Options, SgdOptions>;
  if (number_of(o.rule) != (is_sgd ? SHARDWISE_SGD : SHARDWISE_ADAMW))
    fail({"these options have no rule, or not the optimizer's; start from shardwise_", Options::name, "_defaults()"});
  if constexpr (is_sgd) {
    if (o.beta1 != 0 || o.beta2 != 0 || o.eps != 0) fail({"SGD has no beta1, beta2 or eps; leave them at 0"});
    return {o.lr, o.momentum, o.dampening, o.weight_decay, o.nesterov, o.stochastic_rounding, o.rounding_seed};
  } else {
    if (o.momentum != 0 || o.dampening != 0 || o.nesterov)
      fail({"AdamW has no momentum, dampening or nesterov; leave them at 0"});
    return {o.lr, o.beta1, o.beta2, o.eps, o.weight_decay, o.stochastic_rounding, o.rounding_seed};
  }
}

inline DataParallelOptions from_c(const shardwise_parallel_options& options) {
  DataParallelOptions chosen{.offload = options.offload, .master_weights = !options.no_master_weights};
  if (options.bucket_bytes != 0) chosen.bucket_bytes = options.bucket_bytes;
  if (options.native_reductions) chosen.reductions = Reductions::native;
  return chosen;
}

/// Returns a shard for each named axis, and adds those axes to `mask`.
inline std::vector<PlacementInfo> shards_along(const shardwise_mesh& mesh, std::span<const char* const> names,
                                               const char* member, AxisMask& mask) {
  std::vector<AnyPlacement> given;
  for (const char* name : names) given.push_back({AnyPlacement::shard, std::string(text_or_empty(name))});
  std::string problem;
  std::vector<PlacementInfo> shards = resolve(given, mesh.axes, mesh.grid.stage_axis, 1, problem);
  if (!problem.empty()) fail({"`", member, "` ", problem});
  for (const PlacementInfo& shard : shards) mask |= 1U << shard.axis;
  return shards;
}

inline ParallelAxes axes_from(const shardwise_mesh& mesh, const shardwise_parallel_options& options) {
  if (options.axes == nullptr || options.axis_count == 0)
    fail({"set `axes` and `axis_count` to the axes that the gradients are summed along"});
  if ((options.state_axes == nullptr) != (options.state_axis_count == 0))
    fail({"set both `state_axes` and `state_axis_count`, or neither"});
  ParallelAxes axes{.op = options.averages ? Reduction::avg : Reduction::sum, .shards{}};
  axes.shards = shards_along(mesh, {options.axes, options.axis_count}, "axes", axes.reduced);
  if (options.state_axes == nullptr) return axes;
  AxisMask of_state = 0;
  axes.shards = shards_along(mesh, {options.state_axes, options.state_axis_count}, "state_axes", of_state);
  if ((of_state & ~axes.reduced) != 0) fail({"each of `state_axes` must also be in `axes`"});
  return axes;
}

inline StepOptions from_c(const shardwise_step_options* options) {
  if (options == nullptr) return {};
  StepOptions chosen{.norm = from_c(&options->norm)};
  chosen.max_norm = limit_from(options->max_norm);
  chosen.skip_above = limit_from(options->skip_above);
  return chosen;
}

inline shardwise_step_result to_c(const StepResult& result) {
  return {to_c(static_cast<const ClipResult&>(result)), result.skipped, result.saturated};
}

}  // namespace shardwise::detail::c

shardwise_group_options shardwise_adamw_defaults() {
  const shardwise::AdamWOptions o;
  return {SHARDWISE_ADAMW,       o.lr,           o.weight_decay, o.beta1, o.beta2, o.eps, 0, 0, false,
          o.stochastic_rounding, o.rounding_seed};
}

shardwise_group_options shardwise_sgd_defaults() {
  const shardwise::SgdOptions o;
  return {SHARDWISE_SGD,         o.lr,           o.weight_decay, 0, 0, 0, o.momentum, o.dampening, o.nesterov,
          o.stochastic_rounding, o.rounding_seed};
}
