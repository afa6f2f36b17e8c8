// An optimizer's parameter groups, and adding a parameter to one: its checks, its update rule and its state.
#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "../math/pointwise.hpp"
#include "blocking_step.hpp"
#include "update_rule.hpp"

namespace shardwise {

/// The groups that a parameter joins, and how `Muon` reads it as matrices.
struct ParamOptions {
  /// An index from `Optimizer::add_group`. Group 0 has the constructor's options.
  int group = 0;
  /// An index from `Optimizer::add_clip_group`. Clip group 0 is clipped to the step's `max_norm`.
  int clip_group = 0;
  /// For Muon: its columns are the outputs, and not its rows.
  bool transposed = false;
  /// For Muon: it is several matrices with these numbers of outputs, as fused query, key and value weights are.
  Int64List split{};
  /// For Muon: it has three dimensions, and the first counts matrices, such as those of experts.
  bool stacked = false;
};

namespace detail {

/// How a rule's parameters are updated. Muon specialises it.
template <class Rule>
struct UpdateMethod {
  static constexpr bool is_custom = false;

  template <class Device, class Kind>
  static UpdateKernels kernels() {
    return UpdateKernels::of<Device, Kind>();
  }

  template <int Dims>
  static constexpr bool accepts_dims() {
    return true;
  }
};

template <class Rule>
concept MayBeStateless = requires(Rule rule) { rule.needs_state(); } || requires { &Rule::needs_state; };

/// An `OptimizerCore` with the options of its parameter groups.
template <class Options>
class CoreWithOptions final : public OptimizerCore {
 public:
  CoreWithOptions(std::shared_ptr<MeshState> mesh_state, const Grid& ranks, const Options& options)
      : OptimizerCore(std::move(mesh_state), ranks, Options::name, state_names_of<Options>()), groups{options} {}

  std::deque<Options> groups;
  /// The groups whose `needs_state` was false when one of their parameters was added.
  Array<int> stateless_groups;

  int add_group(const Options& options) {
    groups.push_back(options);
    return static_cast<int>(groups.size()) - 1;
  }

  Options& group(int index) {
    if (std::cmp_greater_equal(static_cast<unsigned>(index), groups.size()))
      fail({"the optimizer has no group ", index});
    return groups[index];
  }

  void check_groups(Problems& found) const override {
    for (const UpdateBatch& batch : parameters.batches) check_options(found, groups[batch.key.group], batch.key.group);
    if constexpr (MayBeStateless<Options>) {
      for (const int group : stateless_groups) {
        if (Options(groups[group]).needs_state())
          found.add(
              {"group ", group, " has no state for ", Options::state[0], "; set its options before adding parameters"});
      }
    }
  }

  [[nodiscard]] double largest_gradient() const override {
    double least = largest_gradient_of(groups[0]);
    for (const Options& options : groups) least = smaller(least, largest_gradient_of(options));
    return least;
  }

  void hash_groups(Array<std::uint64_t>& hashes) const override {
    hashes.clear();
    for (const Options& options : groups) hashes.push_back(hash_of_options(options));
  }

  [[nodiscard]] UpdateSettings settings_of(int group, double step) const override {
    return settings_for(groups[group], step);
  }

  /// Adds its group's `rounding_seed` to the state dict, under a parameter's name.
  void add_seed_of(std::string_view name, const ViewData& parameter, int group) {
    std::array<double, 2>& halves = seed_halves_[group];
    auto& seed = groups[group].rounding_seed;
    const auto split = [&] {
      halves = {static_cast<double>(static_cast<std::uint32_t>(seed)),
                static_cast<double>(static_cast<std::uint64_t>(seed) >> 32)};
    };
    const auto join = [&] {
      seed = static_cast<decltype(Options::rounding_seed)>(static_cast<std::uint64_t>(halves[1]) << 32 |
                                                           static_cast<std::uint64_t>(halves[0]));
    };
    counters.add_seed_of(name, parameter, {halves, split, join});
  }

 private:
  std::map<int, std::array<double, 2>> seed_halves_;  // by group
};

/// A view whose placements are known only at run time, for code that reads no more of its type than this.
template <class T, class Device>
auto view_of_elements(const ViewData& data) {
  return Factory::make<View<T, 1, Device, Layout<Axes<>>>>(data);
}

/// All that an optimizer is told of a parameter, apart from its tensors.
struct NewParameter {
  std::string_view name;
  ParamOptions options;
  Storage (*allocate_state)(std::size_t, CudaStream) = nullptr;  // null for the device's own allocator
  std::shared_ptr<ManagedGradient> managed{};                    // null unless a `ShardedParams` owns the gradient

  // Only a `DataParallel` sets the rest.

  /// The trainer's whole tensors, of which the optimizer is given a shard and the sums.
  struct {
    const ViewData* weights = nullptr;
    const ViewData* gradient = nullptr;
    bool is_premeasured = false;
  } shard_of{};
  /// The GPU reads and writes the state in host memory, which is where the state dict shows it.
  bool state_is_pinned = false;
  /// For the parameter's entry in the state dict.
  std::function<void()> before_use{};
  std::function<void()> after_copy{};
};

inline void check_new_parameter(const OptimizerCore& core, std::size_t groups, const ParamOptions& options,
                                bool lacks_copy) {
  core.require_no_device_part("it was added");
  if (lacks_copy)
    fail({"its 16-bit copy in a ShardedParams would go stale; call params.attach(optimizer), or pass .working too"});
  if (static_cast<unsigned>(options.group) >= groups) fail({"there is no group ", options.group});
  if (static_cast<unsigned>(options.clip_group) >= core.clip_groups.size())
    fail({"there is no clip group ", options.clip_group});
}

/// Returns a view of new zeros of type `State`, placed like the parameter. The optimizer owns them.
template <class State, class P>
auto allocate_state(OptimizerCore& core, const NewParameter& added, StateMemory::Kind kind, const P& parameter) {
  using Device = typename P::device;
  ViewData state = data_of(parameter);
  state.make_dense();
  state.retype(dtype_of<State>);
  core.memory.allocate(state, kind, added.allocate_state != nullptr ? added.allocate_state : Local<Device>::allocate);
  Local<Device>::zero(state.memory.data, state.count * sizeof(State), state.memory.stream);
  return Factory::make<View<State, P::dims, Device, typename P::layout>>(std::move(state));
}

/// An entry whose load makes the optimizer compare the replicas again. `is_own` says whether the optimizer allocated
/// it.
template <class X>
StateData state_entry(const std::shared_ptr<OptimizerCore>& core, const NewParameter& added, std::string_view name,
                      const X& tensor, bool is_own, const std::function<void()>& before_use = {}) {
  using T = typename X::element_type;
  const std::weak_ptr weak(core);
  StateData entry(name, tensor);
  entry.before_use = before_use;
  if constexpr (std::is_same_v<typename X::device, Cuda>) {
    if (is_own && added.state_is_pinned) {
      ViewData on_host = data_of(tensor);
      CudaStream stream = std::exchange(on_host.memory.stream, nullptr);
      on_host.memory.on_cuda = false;
      entry = StateData(name, Factory::make<View<T, X::dims, Cpu, typename X::layout>>(on_host));
      entry.before_use = [=] {
        if (const auto alive = weak.lock()) alive->await_gpu();
        if (before_use) before_use();
        Local<typename X::device>::wait(stream);
      };
    }
  }
  entry.after_load = [weak] {
    if (const auto alive = weak.lock()) alive->replicas.note_load();
  };
  return entry;
}

template <class Rule, int States, class P, class G, class... Copy>
TrainedParameter& add_with_rule(const std::shared_ptr<CoreWithOptions<Rule>>& core, const NewParameter& added,
                                const P& parameter, const G& gradient, const Copy&... copy) {
  using Device = typename P::device;
  using Update = UpdateMethod<typename PlainRule<Rule>::type>;
  using State = typename StateTypeOf<Rule, NumberOf<P>>::type;
  using Kind = UpdateKind<StepOf<typename PlainRule<Rule>::type>, States, NumberOf<P>, NumberOf<G>,
                          FirstKnown<NumberOf<Copy>..., void>, State>;
  ParameterViews views(added.name, data_of(parameter), data_of(gradient), &data_of(copy)...);
  const bool is_shard = added.shard_of.weights != nullptr;
  const bool has_own_master = is_shard && sizeof...(Copy) > 0;

  StateData entry = state_entry(core, added, added.name, parameter, has_own_master, added.before_use);
  entry.after_copy = added.after_copy;
  entry.before_load = [weak = std::weak_ptr(core)] {
    if (const auto alive = weak.lock(); alive && alive->has_ended_round)
      fail(
          {"a DataParallel holds gradients of the weights that this load would replace; call its discard or its step "
           "first"});
  };
  core->state.add(Factory::make<StateEntry>(std::move(entry)));
  if (has_own_master) core->replicas.state.add(added.name, parameter);
  // The trainer's weights are the 16-bit copy where the optimizer has a master of its own.
  using Weights = FirstKnown<Copy..., P>;
  if (is_shard) {
    const auto whole = Factory::make<Weights>(*added.shard_of.weights);
    core->replicas.parameters.add(added.name, whole);
  } else {
    core->replicas.parameters.add(added.name, parameter);
  }

  if constexpr (States > 0) {
    for (int i = 0; i < States; ++i) {
      const auto state = allocate_state<State>(*core, added, static_cast<StateMemory::Kind>(i), parameter);
      const std::string name = text({added.name, ".", Rule::state[i]});
      core->state.add(Factory::make<StateEntry>(state_entry(core, added, name, state, true)));
      core->replicas.state.add(name, state);
      views.set(UpdateOperands::state + i, data_of(state));
    }
  }
  if constexpr (Kind::rounds_at_random && HasRoundingSeed<Rule>) {
    if (!data_of(parameter).absent) core->add_seed_of(added.name, data_of(parameter), added.options.group);
  }

  if constexpr (std::is_same_v<Device, Cuda>) core->order_streams = Local<Device>::order;
  GradSetState& gradients = *core->clip_groups[added.options.clip_group].gradients;
  gradients.add(added.name, gradient);
  gradients.fixed.entries.back().is_premeasured = added.shard_of.is_premeasured;
  const ViewData* wholes[] = {added.shard_of.weights, added.shard_of.gradient};
  const auto of_trainer = is_shard ? std::span(wholes) : views.all().first(UpdatePiece::may_be_strided);
  const int first_written = core->written.entries().size();
  core->written.add(of_trainer);
  const BatchKey key{.group = added.options.group,
                     .clip_group = added.options.clip_group,
                     .kernels = Update::template kernels<Device, Kind>(),
                     .stream = data_of(parameter).memory.stream,
                     .traits = {.clears_gradients = added.managed != nullptr,
                                .is_data_parallel = is_shard,
                                .has_custom_update = Update::is_custom}};
  TrainedParameter& trained = core->add(added.name, views.all(), key, added.managed);
  trained.first_written = first_written;
  trained.end_written = core->written.entries().size();
  if constexpr (Update::is_custom) Update::template add<Device, Kind>(*core, trained, views.all(), added.options);
  return trained;
}

/// `rest` is the gradient, and then the 16-bit copy if there is one. Throws if the parameter cannot be added.
template <class Options, class P, class... Rest>
TrainedParameter& add_checked_parameter(const std::shared_ptr<CoreWithOptions<Options>>& core,
                                        const NewParameter& added, const P& parameter, const Rest&... rest) {
  const int group = added.options.group;
  const bool lacks_copy = sizeof...(Rest) == 1 && data_of(parameter).copy_is_stale != nullptr;
  check_new_parameter(*core, core->groups.size(), added.options, lacks_copy);
  using State = typename StateTypeOf<Options, NumberOf<P>>::type;
  constexpr bool is_wide = sizeof(typename P::element_type) == sizeof(double);
  if constexpr (is_wide ? sizeof(State) == 2 : sizeof(State) == sizeof(double)) {
    fail({"it is ", name_of(dtype_of<NumberOf<P>>), ", so its state cannot be ", name_of(dtype_of<State>),
          "; choose f32"});
  } else {
    if constexpr (MayBeStateless<Options>) {
      if (!core->groups[group].needs_state()) {
        if (std::ranges::count(core->stateless_groups, group) == 0) core->stateless_groups.push_back(group);
        return add_with_rule<Options, 0>(core, added, parameter, rest...);
      }
    }
    return add_with_rule<Options, state_count_of<Options>>(core, added, parameter, rest...);
  }
}

/// What `add` throws is kept for the next step, since an error now would reach only this rank.
inline void note_problem_of(OptimizerCore& core, std::string_view name, FunctionRef<void()> add) {
  try {
    add();
  } catch (const std::exception& error) {
    core.problems.add({"the parameter \"", name, "\": ", reason_of(error)});
  }
}

template <class Options, class P, class G, class... Copy>
void add_parameter(const std::shared_ptr<CoreWithOptions<Options>>& core, NewParameter added, const P& parameter,
                   const G& gradient, const Copy&... copy) {
  // A load leaves the 16-bit copy stale.
  if constexpr (sizeof...(Copy) > 0) added.after_copy = [=] { (assign(copy, parameter), ...); };
  static_assert(((Copy::dims == P::dims) && ...),
                "shardwise: a copy has its master's dimensions; make both views with one shape.");
  const auto erased = []<class X>(const X& x) { return view_of_elements<NumberOf<X>, typename X::device>(data_of(x)); };
  note_problem_of(*core, added.name, [&] {
    for (const ViewData* view : {&data_of(parameter), &data_of(gradient), &data_of(copy)...}) {
      if (!view->divisions.empty()) fail({label_of(*view), " ", has_given_extents});
    }
    add_checked_parameter(core, added, erased(parameter), erased(gradient), erased(copy)...);
  });
}

}  // namespace detail
}  // namespace shardwise
