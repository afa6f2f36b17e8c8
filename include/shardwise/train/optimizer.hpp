// An optimizer of any update rule, with the clip fused in.
#pragma once

#include <concepts>
#include <memory>
#include <string_view>
#include <type_traits>
#include <utility>

#include "adamw.hpp"
#include "parameter_groups.hpp"
#include "sgd.hpp"

namespace shardwise {

/// Defined where nvcc compiles train.hpp.
class DeviceStepResult;

namespace detail {

template <class Options>
class AsyncSteps;
class JointStep;

template <class X>
using ViewOf = decltype(as_view(std::declval<X&>()));

template <class... X>
void refuse_empty_containers(const X&... tensors) {
  if ((is_empty_container(tensors) || ...))
    fail({"an empty vector will have its elements at another address; size it first, or pass a std::span"});
}

/// The rules for a parameter and its gradient.
template <class P, class G, bool ArePlacedAlike>
constexpr bool require_pair() {
  static_assert(ArePlacedAlike,
                "shardwise: a parameter and its gradient differ in placement or device; "
                "bring the gradient to the parameter's with sw::redistribute, sw::to_host or sw::to_cuda.");
  static_assert((sizeof(typename ViewOf<G>::element_type) < 8) || (sizeof(typename ViewOf<P>::element_type) == 8),
                "shardwise: an f64 gradient needs an f64 parameter; convert it with sw::cast.");
  return ArePlacedAlike && require_kernels<typename ViewOf<P>::device>();
}

/// Its return type is deduced, so that compilers give this message before they meet the incomplete type.
template <class M, class Options>
constexpr auto require_async_steps() {
  static_assert(!UpdateMethod<typename PlainRule<Options>::type>::is_custom,
                "shardwise: Muon has no asynchronous step; call step.");
  static_assert(
      requires { sizeof(AsyncSteps<Options>); },
      "shardwise: an asynchronous step needs the CUDA kernels; compile this file with nvcc.");
  require_device_route<M>();
}

}  // namespace detail

/// Each rank holds the same elements of the tensors `A` and `B`, on one device.
template <class A, class B>
concept PlacedAlike =
    std::is_same_v<typename detail::ViewOf<A>::device, typename detail::ViewOf<B>::device> &&
    (std::is_same_v<typename detail::ViewOf<A>::layout, typename detail::ViewOf<B>::layout> ||
     (detail::ViewOf<A>::layout::placements.empty() && detail::ViewOf<B>::layout::placements.empty()));

/// An optimizer with the clip fused in. `Options` is an update rule, such as `AdamWOptions` or a struct of your own. It
/// borrows its parameters and gradients, and owns their state, which lives on each parameter's device.
template <class M, class Options>
class Optimizer {
  static_assert(detail::require_rule<Options>());
  using Plain = typename detail::PlainRule<Options>::type;

 public:
  /// Makes an optimizer with no parameters. `options` are those of group 0. It does not communicate.
  explicit Optimizer(const M& mesh, const Options& options = {})
      : core_(std::make_shared<detail::CoreWithOptions<Options>>(state_of(mesh), grid_of(mesh), options)) {}

  Optimizer(Optimizer&&) noexcept = default;
  Optimizer& operator=(Optimizer&&) noexcept = default;

  /// Adds a parameter group and returns its index. It has group 0's present options, apart from those in `changes`.
  int add_group(const GroupOptions<Plain>& changes) { return add_group(Options{changes.over(core_->groups[0])}); }

  /// Adds a parameter group with exactly these `options`, and returns its index.
  template <std::same_as<Options> Whole>
  int add_group(const Whole& options) {
    return core_->add_group(options);
  }

  /// Returns a group's options, which may be changed between steps, as a schedule does with `lr`. Throws `Error` if
  /// there is no such group.
  Options& group(int index = 0) { return core_->group(index); }

  /// Leaves a parameter out of the next step, as PyTorch does one whose gradient is `None`: its gradient does not count
  /// towards the norm, and it keeps its value, its state and its count of steps. Ranks that share it must all do so.
  void sit_out(std::string_view name) { set(name, &detail::TrainedParameter::sits_out, true); }

  /// Leaves a parameter out of all steps until `unfreeze`, as `sit_out` does for one. Ranks that share it must all do
  /// so. It does not communicate. Throws `Error` if there is no such parameter.
  void freeze(std::string_view name) { set(name, &detail::TrainedParameter::frozen, true); }
  /// Lets a frozen parameter take part in steps again. It is otherwise like `freeze`.
  void unfreeze(std::string_view name) { set(name, &detail::TrainedParameter::frozen, false); }

  /// Adds a clip group and returns its index. Its parameters are clipped to `max_norm` by their own norm, at the cost
  /// of one more collective in each step. All ranks must add the same clip groups.
  int add_clip_group(const double& max_norm) { return core_->add_clip_group(max_norm); }

  /// Adds `parameter`, to be updated from `gradient`. `name` is its key in `state()`. A parameter may join at any step,
  /// and counts its own steps from then on. It does not communicate: the next step reports bad input on all ranks.
  template <TensorOrBuffer P, TensorOrBuffer G>
  auto add(std::string_view name, P&& parameter, G&& gradient, const ParamOptions& options = {}) {
    detail::note_problem_of(*core_, name, [&] { detail::refuse_empty_containers(parameter, gradient); });
    if constexpr (accepts<P, G>())
      detail::add_parameter(core_.get(), {name, options}, detail::as_view(parameter), detail::as_view(gradient));
  }

  /// Adds f32 `master` weights, to be updated from `gradient`, with a 16-bit `copy` that each step and each load
  /// rewrites. It is otherwise like the `add` that takes no copy.
  template <TensorOrBuffer P, TensorOrBuffer G, TensorOrBuffer Copy>
  auto add(std::string_view name, P&& master, G&& gradient, Copy&& copy, const ParamOptions& options = {}) {
    constexpr bool narrows = dtype_of<typename detail::ViewOf<P>::element_type> == DType::f32 &&
                             sizeof(typename detail::ViewOf<Copy>::element_type) == 2;
    static_assert(narrows,
                  "shardwise: a copy is a 16-bit one of f32 master weights; pass the master first and the copy last.");
    detail::note_problem_of(*core_, name, [&] { detail::refuse_empty_containers(master, gradient, copy); });
    if constexpr (narrows && accepts<P, G>() && accepts<P, Copy>()) {
      detail::add_parameter(core_.get(), {name, options}, detail::as_view(master), detail::as_view(gradient),
                            detail::as_view(copy));
    }
  }

  /// Takes one step, and returns the norm, the scale and whether the step was skipped. It reads the gradients once for
  /// their norm, and then unscales, clips and updates in one pass; the gradients are not scaled in memory. Collective.
  /// All ranks skip together, or throw `Error` together with nothing changed.
  StepResult step(const StepOptions& options = {}) { return take_step(options, nullptr); }

  /// Takes one step as `step(options)` does, but with the norm that `stream` has summed. The stream must have been fed
  /// exactly this optimizer's gradients.
  StepResult step(const StepOptions& options, NormStream<M>& stream) { return take_step(options, &state_of(stream)); }

  /// Enqueues `step`, with the same bits, for parameters that are all on the GPU, and leaves the result in `out`. It
  /// never waits, allocates only the first time, and can be captured in a CUDA graph. It publishes the options as they
  /// are now. Collective. An error suppresses the step on all ranks, and is thrown by `out.get()`.
  void step_async(DeviceStepResult& out, const StepOptions& options = {}) {
    unwrapped();
    on_device("step_async", [&](auto& steps) { steps.enqueue(out, options); });
  }

  /// Enqueues a copy of the groups' options to the GPU, for the replays that are launched after it. It neither waits
  /// nor communicates. Invalid options make the next step fail on all ranks.
  void publish_options() {
    on_device("publish_options", [](auto& steps) { steps.publish_groups(); });
  }

  /// Gives all later steps and replays this loss scale, in place of `NormOptions::loss_scale`. It waits for the
  /// asynchronous steps so far, and does not communicate.
  void set_loss_scale(const double& scale) { core_->set_loss_scale({.scale = scale}, false); }

  /// Gives all later steps and replays a loss scale that each step updates, starting from a copy of `scaler`. An
  /// asynchronous step updates it on the GPU. It waits for the asynchronous steps so far, and does not communicate.
  void set_loss_scale(const LossScaler& scaler) { core_->set_loss_scale(scaler, true); }

  /// Does not compile, since the optimizer would update its own copy and not the variable. Pass a temporary
  /// `LossScaler`, and read `loss_scaler()`.
  template <std::same_as<LossScaler> Named>
  void set_loss_scale(Named& /*scaler*/) {
    static_assert(sizeof(Named) == 0,
                  "shardwise: the optimizer updates its own copy of the scaler, so yours would go stale; pass "
                  "sw::LossScaler{...}, and read optimizer.loss_scaler().");
  }

  /// Returns the scaler from `set_loss_scale`, as the steps since have left it. It waits for asynchronous steps. Throws
  /// `Error` if there has been no such call.
  [[nodiscard]] LossScaler loss_scaler() const {
    require_loss_scale("loss_scaler");
    core_->pull();
    return core_->progress.scaler;
  }

  /// Returns the address in device memory of the scale from `set_loss_scale`, for the kernel that scales the next loss.
  /// Call it after the last `add`. Throws `Error` if no loss scale has been set.
  [[nodiscard]] const float* device_loss_scale() {
    require_loss_scale("device_loss_scale");
    return on_device("device_loss_scale", [](auto& steps) { return steps.loss_scale(); });
  }

  /// Returns views of the parameters and their state, to save and to load into. Each parameter is under its name, its
  /// state under names such as `name.exp_avg`, and its count of steps under `name.step`. The optimizer's own count is
  /// `step`. A parameter that is rounded stochastically also has `name.rounding_seed`, and `set_loss_scale` adds
  /// `loss_scaler`.
  [[nodiscard]] const StateDict& state() const { return core_->state; }

  /// Lets the step use this rank's share of the host's cores, whatever OMP_NUM_THREADS says.
  void use_all_cores() { core_->uses_all_cores = true; }

 private:
  friend detail::JointStep;
  template <class, class>
  friend class Muon;
  template <class, class, class>
  friend class ShardedParams;
  template <class, class, class...>
  friend class DataParallel;

  void set(std::string_view name, bool detail::TrainedParameter::* reason, bool value) {
    core_->require_no_device_part("a parameter cannot sit out, or be frozen or unfrozen,");
    core_->parameters.set(core_->parameters.named(name), reason, value);
  }

  template <class P, class G>
  static constexpr bool accepts() {
    if constexpr (detail::require_gradients<detail::Use::write, P, G>() && detail::require_reduced<P, G>()) {
      detail::require_reachable<M, P, G>();
      return detail::UpdateMethod<Plain>::template accepts_dims<detail::ViewOf<P>::dims>() &&
             detail::require_pair<P, G, PlacedAlike<P, G>>();
    }
    return false;
  }

  detail::OptimizerCore& unwrapped() {
    if (core_->is_wrapped)
      detail::fail(
          {"step: a DataParallel has wrapped this optimizer, and its gradients are not summed yet; call that object's "
           "step"});
    return *core_;
  }

  StepResult take_step(const StepOptions& options, detail::NormStreamState* stream) {
    const detail::StepMember alone{&unwrapped()};
    return detail::BlockingStep::take({&alone, 1}, options, stream);
  }

  void require_loss_scale(const char* operation) const {
    if (!core_->owns_loss_scale)
      detail::fail({operation, ": the optimizer has no loss scale; call set_loss_scale first"});
  }

  /// Runs `use` on the optimizer's part on the device, which the first call makes.
  template <class Use>
  auto on_device(const char* operation, Use use) {
    detail::require_async_steps<M, Options>();
    return core_->mesh->run(operation, [&] { return use(detail::AsyncSteps<Options>::of(*core_)); });
  }

  detail::Unmoved<std::shared_ptr<detail::CoreWithOptions<Options>>> core_;  // a `ShardedParams` watches it
};

/// An `Optimizer` with the update rule of `torch.optim.AdamW`.
template <class M>
struct AdamW : Optimizer<M, AdamWOptions> {
  /// Makes an optimizer with no parameters. `options` are those of group 0. It does not communicate.
  explicit AdamW(const M& mesh, const AdamWOptions& options = {}) : Optimizer<M, AdamWOptions>(mesh, options) {}
};

/// An `Optimizer` with the update rule of `torch.optim.SGD`.
template <class M>
struct Sgd : Optimizer<M, SgdOptions> {
  /// Makes an optimizer with no parameters. `options` are those of group 0. It does not communicate.
  explicit Sgd(const M& mesh, const SgdOptions& options = {}) : Optimizer<M, SgdOptions>(mesh, options) {}
};

}  // namespace shardwise
