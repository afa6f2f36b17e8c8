// AdamW and SGD with the clip fused in, and a dynamic loss scale.
#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "optimizer_core.hpp"

namespace shardwise {

struct ParamOptions {
  /// From `add_group`; 0 has the constructor's options.
  int group = 0;
  /// From `add_clip_group`; 0 is clipped to the step's `max_norm`.
  int clip_group = 0;
};

namespace detail {

template <class X>
using ViewOf = decltype(as_view(std::declval<X&>()));

template <class X>
concept OneTensor = Placed<X> || PlainBuffer<X>;

}  // namespace detail

/// Each rank holds the same elements of both, on one device.
template <class A, class B>
concept PlacedAlike =
    std::is_same_v<typename detail::ViewOf<A>::device, typename detail::ViewOf<B>::device> &&
    (std::is_same_v<typename detail::ViewOf<A>::layout, typename detail::ViewOf<B>::layout> ||
     (detail::ViewOf<A>::layout::placements.empty() && detail::ViewOf<B>::layout::placements.empty()));

/// It borrows its parameters and gradients, and owns their state, which lives on each parameter's device.
template <class M, class Options>
class Optimizer {
 public:
  explicit Optimizer(const M& mesh, const Options& options = {})
      : core_(std::make_unique<detail::OptimizerCore>(state_of(mesh), grid_of(mesh))), groups_{options} {
    core_->state.add("step", std::span(&core_->steps, 1));
  }

  int add_group(const Options& options) {
    groups_.push_back(options);
    return static_cast<int>(groups_.size()) - 1;
  }

  /// Change these between steps, as a schedule does with `lr`.
  Options& group(int index = 0) { return groups_.at(index); }

  /// Its parameters are clipped by their own norm, at the cost of one more collective. All ranks add the same ones.
  int add_clip_group(const double& max_norm) { return core_->add_clip_group(max_norm); }

  /// Before the first step. It does not communicate: bad input is reported on all ranks by the next step.
  template <detail::OneTensor P, detail::OneTensor G>
  auto add(std::string_view name, P&& parameter, G&& gradient, ParamOptions options = {}) {
    if constexpr (accepts<P, G>())
      enrol(name, detail::as_view(parameter), detail::as_view(gradient), nullptr, options, nullptr);
  }

  /// With a 16-bit copy of f32 master weights, which each step and each load rewrites.
  template <detail::OneTensor P, detail::OneTensor G, detail::OneTensor Copy>
  auto add(std::string_view name, P&& master, G&& gradient, Copy&& copy, ParamOptions options = {}) {
    constexpr bool narrows = dtype_of<typename detail::ViewOf<P>::element_type> == DType::f32 &&
                             sizeof(typename detail::ViewOf<Copy>::element_type) == 2;
    static_assert(narrows,
                  "shardwise: a copy is a 16-bit one of f32 master weights; pass the master first and the copy last.");
    if constexpr (narrows && accepts<P, G>() && accepts<P, Copy>()) {
      enrol(name, detail::as_view(master), detail::as_view(gradient), detail::as_view(copy), options, nullptr);
    }
  }

  /// Reads the gradients once for their norm, and then unscales, clips and updates in one pass. The gradients are
  /// not scaled in memory. Collective. All ranks skip together, or throw `Error` together with nothing changed.
  StepResult step(const StepOptions& options = {}) { return step(options, nullptr); }

  /// The same, with the norm already streamed. The stream must have been fed exactly this optimizer's gradients.
  StepResult step(const StepOptions& options, NormStream<M>& stream) { return step(options, &state_of(stream)); }

  /// Views of each parameter under its name, of its state under `name.exp_avg` and `name.exp_avg_sq` or
  /// `name.momentum_buffer`, and of the count of steps under `step`.
  [[nodiscard]] const StateDict& state() const { return core_->state; }

  /// Lets the step use this rank's share of the host's cores, whatever OMP_NUM_THREADS says.
  void use_all_cores() { core_->uses_all_cores = true; }

 private:
  template <class, class, class>
  friend class ShardedParams;

  using Allocate = detail::Storage (*)(std::size_t, CudaStream);

  template <class P, class G>
  static constexpr bool accepts() {
    if constexpr (detail::require_gradients<detail::Use::write, P, G>() && detail::require_reduced<P, G>()) {
      static_assert(PlacedAlike<P, G>,
                    "shardwise: a parameter and its gradient differ in placement or device; "
                    "bring the gradient to the parameter's with sw::redistribute, sw::to_host or sw::to_cuda.");
      static_assert((sizeof(typename detail::ViewOf<G>::element_type) < 8) ||
                        (sizeof(typename detail::ViewOf<P>::element_type) == 8),
                    "shardwise: an f64 gradient needs an f64 parameter; convert it with sw::cast.");
      return PlacedAlike<P, G> && detail::require_kernels<typename detail::ViewOf<P>::device>();
    }
    return false;
  }

  template <class P, class G, class Copy>
  void enrol(std::string_view name, const P& parameter, const G& gradient, const Copy& copy, ParamOptions options,
             Allocate allocate) {
    using detail::UpdateRule;
    try {
      if (core_->steps > 0) detail::fail({"it was added after the first step, or after state was loaded"});
      if (std::cmp_greater_equal(static_cast<unsigned>(options.group), groups_.size()))
        detail::fail({"there is no group ", options.group});
      if (std::cmp_greater_equal(static_cast<unsigned>(options.clip_group), core_->clip_groups.size()))
        detail::fail({"there is no clip group ", options.clip_group});
      if constexpr (std::is_same_v<Options, AdamWOptions>) {
        enrol_as<UpdateRule::adamw>(name, parameter, gradient, copy, options, allocate);
      } else if (groups_[options.group].momentum != 0) {
        enrol_as<UpdateRule::sgd_with_momentum>(name, parameter, gradient, copy, options, allocate);
      } else {
        stateless_groups_.push_back(options.group);
        enrol_as<UpdateRule::sgd>(name, parameter, gradient, copy, options, allocate);
      }
    } catch (const std::exception& error) {
      core_->problems.add({"the parameter \"", name, "\": ", detail::reason_of(error)});
    }
  }

  template <class X>
  static auto number_of() {
    if constexpr (std::is_null_pointer_v<X>) {
      return std::type_identity<void>{};
    } else {
      return std::type_identity<detail::Number<dtype_of<typename X::element_type>>>{};
    }
  }

  template <detail::UpdateRule Rule, class P, class G, class Copy>
  void enrol_as(std::string_view name, const P& parameter, const G& gradient, const Copy& copy, ParamOptions options,
                Allocate allocate) {
    using Device = typename P::device;
    using Kind =
        detail::UpdateKind<Rule, typename decltype(number_of<P>())::type, typename decltype(number_of<G>())::type,
                           typename decltype(number_of<Copy>())::type>;
    std::optional<detail::ViewData> views[detail::UpdateStreams::count] = {data_of(parameter), data_of(gradient)};
    std::function<void()> refresh;
    if constexpr (!std::is_null_pointer_v<Copy>) views[detail::UpdateStreams::copy] = data_of(copy);
    const detail::ViewData* streams[detail::UpdateStreams::count] = {};
    for (int s = 0; s < detail::UpdatePiece::may_be_strided; ++s) {
      auto& given = views[s];
      if (given)
        streams[s] = &detail::match(*given, data_of(parameter),
                                    detail::text({name, s == 1   ? ".grad"
                                                        : s == 2 ? ".copy"
                                                                 : ""}));
    }
    if constexpr (!std::is_null_pointer_v<Copy>) {
      static_assert(Copy::dims == P::dims,
                    "shardwise: a copy has its master's dimensions; make both views with one shape.");
      refresh = [parameter, copy] { assign(copy, parameter); };
    }
    core_->state.add(name, parameter, refresh);
    for (int i = 0; i < Kind::states; ++i) {
      detail::ViewData& state = views[detail::UpdateStreams::first + i].emplace(data_of(parameter));
      state.make_dense();
      state.retype(dtype_of<typename Kind::State>);
      core_->storage.push_back(detail::furnish(state, allocate != nullptr ? allocate : detail::Local<Device>::allocate,
                                               state.memory.stream, state.memory.on_cuda));
      detail::Local<Device>::zero(state.memory.data, state.count * sizeof(typename Kind::State), state.memory.stream);
      core_->state.add(detail::text({name, Kind::states == 1 ? ".momentum_buffer"
                                           : i == 0          ? ".exp_avg"
                                                             : ".exp_avg_sq"}),
                       View<typename Kind::State, P::dims, Device, typename P::layout>(state));
      streams[detail::UpdateStreams::first + i] = &state;
    }
    if constexpr (std::is_same_v<Device, Cuda>) core_->order_streams = detail::Local<Device>::order;
    core_->clip_groups[options.clip_group].gradients->add(name, gradient);
    core_->add(streams, options.group, options.clip_group, detail::UpdateKernels::of<Device, Kind>());
  }

  StepResult step(const StepOptions& options, detail::StreamState* stream) {
    return core_->step(options, stream, [&](int index, double step, detail::Problems& problems) {
      detail::check_options(problems, groups_[index]);
      if constexpr (std::is_same_v<Options, SgdOptions>) {
        for (int i = 0; groups_[index].momentum != 0 && i < stateless_groups_.size(); ++i) {
          if (stateless_groups_[i] == index)
            problems.add({"group ", index, " has no state for momentum; set it before adding parameters"});
        }
      }
      return detail::settings_for(groups_[index], step);
    });
  }

  std::unique_ptr<detail::OptimizerCore> core_;
  std::deque<Options> groups_;
  detail::Array<int> stateless_groups_;
};

template <class M>
struct AdamW : Optimizer<M, AdamWOptions> {
  explicit AdamW(const M& mesh, const AdamWOptions& options = {}) : Optimizer<M, AdamWOptions>(mesh, options) {}
};

template <class M>
struct Sgd : Optimizer<M, SgdOptions> {
  explicit Sgd(const M& mesh, const SgdOptions& options = {}) : Optimizer<M, SgdOptions>(mesh, options) {}
};

/// Multiply the loss by `scale`, pass it as `NormOptions::loss_scale`, and call `update` with each step's result.
/// All ranks get the same results, so their scales stay equal with no communication. Save it as a plain struct.
struct LossScaler {
  double scale = 65536;
  double growth = 2;
  double backoff = 0.5;
  int growth_interval = 2000;
  int finite_steps = 0;

  void update(const ClipResult& result) {
    if (result.finite && ++finite_steps < growth_interval) return;
    finite_steps = 0;
    scale = detail::larger(0x1p-24, detail::smaller(scale * (result.finite ? growth : backoff), 0x1p64));
  }
};

}  // namespace shardwise
