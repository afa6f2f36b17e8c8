// An optimizer's parameter groups, and adding a parameter to one: its checks, its update rule and its state.
#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "../math/pointwise.hpp"
#include "optimizer_core.hpp"

namespace shardwise {

/// The groups that a parameter joins.
struct ParamOptions {
  /// From `add_group`; 0 has the constructor's options.
  int group = 0;
  /// From `add_clip_group`; 0 is clipped to the step's `max_norm`.
  int clip_group = 0;
};

namespace detail {

/// An `OptimizerCore` with the options of its parameter groups.
template <class Options>
class CoreWithOptions final : public OptimizerCore {
 public:
  CoreWithOptions(std::shared_ptr<MeshState> mesh_state, const Grid& ranks, const Options& options)
      : OptimizerCore(std::move(mesh_state), ranks), groups{options} {}

  std::deque<Options> groups;
  /// The groups that have parameters with no state for momentum.
  Array<int> stateless_groups;

  void check_groups(Problems& found) const override {
    for (const UpdateBatch& batch : parameters.batches) check_options(found, groups[batch.key.group]);
    if constexpr (std::is_same_v<Options, SgdOptions>) {
      for (const int group : stateless_groups) {
        if (groups[group].momentum != 0)
          found.add({"group ", group, " has no state for momentum; set it before adding parameters"});
      }
    }
  }

  [[nodiscard]] SkipRule skip_rule(const double& skip_above, const double& p) const override {
    return SkipRule::of<Options>(skip_above, p);
  }

  void hash_groups(Array<std::uint64_t>& hashes) const override {
    hashes.clear();
    for (const Options& options : groups) hashes.push_back(hash_of_options(options));
  }

  [[nodiscard]] UpdateSettings settings_of(int group, double step) const override {
    return settings_for(groups[group], step);
  }
};

/// All that an optimizer is told of a parameter, apart from its tensors.
struct NewParameter {
  std::string_view name;
  ParamOptions options;
  Storage (*allocate_state)(std::size_t, CudaStream) = nullptr;  // null for the device's own allocator
  std::shared_ptr<ManagedGradient> managed{};                    // null unless a `ShardedParams` owns the gradient
};

inline void check_new_parameter(const OptimizerCore& core, std::size_t groups, ParamOptions options, bool lacks_copy) {
  core.require_no_device_part("it was added");
  if (lacks_copy)
    fail({"its 16-bit copy in a ShardedParams would go stale; call params.attach(optimizer), or pass .working too"});
  if (static_cast<unsigned>(options.group) >= groups) fail({"there is no group ", options.group});
  if (static_cast<unsigned>(options.clip_group) >= core.clip_groups.size())
    fail({"there is no clip group ", options.clip_group});
}

/// Returns a view of new zeros of type `State`, placed like the parameter. The optimizer owns them.
template <class State, class P>
auto allocate_state(OptimizerCore& core, const NewParameter& added, const P& parameter) {
  using Device = typename P::device;
  ViewData state = data_of(parameter);
  state.make_dense();
  state.retype(dtype_of<State>);
  const auto allocate = added.allocate_state != nullptr ? added.allocate_state : Local<Device>::allocate;
  core.storage.push_back(allocate_for(state, allocate, state.memory.stream, state.memory.on_cuda));
  Local<Device>::zero(state.memory.data, state.count * sizeof(State), state.memory.stream);
  return Factory::make<View<State, P::dims, Device, typename P::layout>>(std::move(state));
}

template <UpdateRule Rule, class P, class G, class... Copy>
void add_with_rule(const std::shared_ptr<OptimizerCore>& core, const NewParameter& added, const P& parameter,
                   const G& gradient, const Copy&... copy) {
  static_assert(((Copy::dims == P::dims) && ...),
                "shardwise: a copy has its master's dimensions; make both views with one shape.");
  using Device = typename P::device;
  using Kind = UpdateKind<Rule, NumberOf<P>, NumberOf<G>, FirstKnown<NumberOf<Copy>..., void>>;
  ParameterViews views(added.name, data_of(parameter), data_of(gradient), &data_of(copy)...);

  // A load may make the replicas unequal, and leaves the 16-bit copy stale.
  const auto note_load = [weak = std::weak_ptr(core)] {
    if (const auto alive = weak.lock()) alive->replicas.note_load();
  };
  core->state.add(added.name, parameter, [=] {
    note_load();
    (assign(copy, parameter), ...);
  });
  core->replicas.parameters.add(added.name, parameter);

  constexpr const char* suffixes[] = {Rule == UpdateRule::adamw ? ".exp_avg" : ".momentum_buffer", ".exp_avg_sq"};
  for (int i = 0; i < Kind::states; ++i) {
    const auto state = allocate_state<typename Kind::State>(*core, added, parameter);
    const std::string name = text({added.name, suffixes[i]});
    core->state.add(name, state, note_load);
    core->replicas.state.add(name, state);
    views.set(UpdateOperands::first + i, data_of(state));
  }

  if constexpr (std::is_same_v<Device, Cuda>) core->order_streams = Local<Device>::order;
  core->clip_groups[added.options.clip_group].gradients->add(added.name, gradient);
  const BatchKey key{.group = added.options.group,
                     .clip_group = added.options.clip_group,
                     .kernels = UpdateKernels::of<Device, Kind>(),
                     .stream = data_of(parameter).memory.stream,
                     .clears_gradients = added.managed != nullptr};
  core->add(added.name, views.all(), key, added.managed);
}

/// `rest` is the gradient, and then the 16-bit copy if there is one. What is wrong is kept for the next step, since an
/// error here would reach only this rank.
template <class Options, class P, class... Rest>
void add_parameter(const std::shared_ptr<CoreWithOptions<Options>>& core, const NewParameter& added, const P& parameter,
                   const Rest&... rest) {
  const int group = added.options.group;
  const bool lacks_copy = sizeof...(Rest) == 1 && data_of(parameter).copy_is_stale != nullptr;
  try {
    check_new_parameter(*core, core->groups.size(), added.options, lacks_copy);
    if constexpr (std::is_same_v<Options, AdamWOptions>) {
      add_with_rule<UpdateRule::adamw>(core, added, parameter, rest...);
    } else if (core->groups[group].momentum != 0) {
      add_with_rule<UpdateRule::sgd_with_momentum>(core, added, parameter, rest...);
    } else {
      if (std::ranges::count(core->stateless_groups, group) == 0) core->stateless_groups.push_back(group);
      add_with_rule<UpdateRule::sgd>(core, added, parameter, rest...);
    }
  } catch (const std::exception& error) {
    core->problems.add({"the parameter \"", added.name, "\": ", reason_of(error)});
  }
}

}  // namespace detail
}  // namespace shardwise
