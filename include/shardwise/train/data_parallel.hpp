// The data-parallel step over the trainer's own buffers: reduce-scatter, norm, clip, sharded update and all-gather.
#pragma once

#include <algorithm>
#include <memory>
#include <string_view>
#include <type_traits>
#include <utility>

#include "data_parallel_core.hpp"
#include "optimizer.hpp"

namespace shardwise {

/// Names the data-parallel axes that the optimizer's state is split along. It is replicated along the others.
template <class... Axis>
struct ShardStateOver {};

/// Names one parameter of a `DataParallel`.
class ParameterHandle {
 public:
  ParameterHandle() = default;

 private:
  template <class, class, class...>
  friend class DataParallel;

  ParameterHandle(std::uint64_t owner, int index) : owner_(owner), index_(index) {}

  std::uint64_t owner_ = 0;
  int index_ = -1;
};

namespace detail {

/// Gives the optimizer this rank's shard of a parameter, with the sums as its gradient.
template <class Device, class Weight, class Grad, class Options>
int add_parallel_parameter(DataParallelCore& parallel, const std::shared_ptr<CoreWithOptions<Options>>& core,
                           NewParameter added, const ViewData& weights, const ViewData& gradient) {
  const ParallelDevice& device = parallel_device<Device>;
  parallel.require_open_for(device);
  const auto parameter = std::make_shared<ParallelParameter>(added.name, weights, gradient, core->grid, parallel.axes,
                                                             ParameterKernels::of<Device, Weight, Grad>());
  const auto shard = view_of_elements<Weight, Device>(parameter->shard);
  parameter->sums = data_of(allocate_state<ComputeType<Grad>>(*core, added, StateMemory::sums, shard));
  parameter->sums.owner = {};  // only the optimizer uses them, so no step need check that they still exist
  const auto sums = view_of_elements<ComputeType<Grad>, Device>(parameter->sums);
  const AxisMask distinct = parameter->shard.sharded | parameter->shard.ragged | core->mesh->outer_axes;
  parameter->is_measured = sizeof(Grad) < 8 && added.options.clip_group == 0 &&
                           RankGroup(core->grid, distinct, parameter->shard.stages).size() == 1;
  const auto gather = [parameter, mesh = core->mesh] {
    gather_weights(*mesh, *parameter, MoveKernels::of<Device, Weight>());
  };
  added.shard_of = {&parameter->weights, &parameter->gradient, parameter->is_measured};
  added.after_copy = gather;
  if (std::is_same_v<Device, Cuda> && parallel.options.offload) {
    added.allocate_state = device.allocate_pinned;
    added.state_is_pinned = true;
  }
  if constexpr (sizeof(Weight) == 2) {
    if (parallel.options.master_weights) {
      const auto master = allocate_state<float>(*core, added, StateMemory::master, shard);
      const auto for_each_element = [parameter, masters = master.data()](bool writes_copy) {
        match_master_and_copy<Device, Weight>(masters, parameter->shard, writes_copy);
      };
      // The masters start as zeros, and so take the weights as if the trainer had just written them.
      added.before_use = [=] { for_each_element(false); };
      added.after_copy = [=] { for_each_element(true), gather(); };
      parameter->trained = &add_checked_parameter(core, added, master, sums, shard);
    }
  }
  if (parameter->trained == nullptr) parameter->trained = &add_checked_parameter(core, added, shard, sums);
  return parallel.add(parameter, device);
}

template <class Options>
void enqueue_parallel_step(DataParallelCore& parallel, CoreWithOptions<Options>& optimizer, DeviceStepResult& out,
                           const StepOptions& options) {
  parallel.run(DataParallelCore::Call::step_async, options,
               [&](const WrappedStep& wrapped) { AsyncSteps<Options>::of(optimizer).enqueue(out, options, &wrapped); });
}

/// Whether a gradient has its weights' placements, apart from its `Partial`s.
constexpr bool is_placed_like(std::span<const PlacementInfo> weights, std::span<const PlacementInfo> gradient) {
  std::size_t next = 0;
  bool same = true;
  for (const PlacementInfo& p : gradient) {
    if (p.kind == PlacementKind::partial) continue;
    if (next == weights.size()) return false;
    const PlacementInfo& q = weights[next++];
    same &= p.kind == q.kind && p.dim == q.dim && p.axis == q.axis;
  }
  return same && next == weights.size();
}

/// Whether a gradient's own `Partial`s are sums or averages, and are the same as `op` along `axes`.
constexpr bool has_fitting_partials(std::span<const PlacementInfo> gradient, AxisMask axes, Reduction op) {
  bool fit = true;
  for (const PlacementInfo& p : gradient) {
    if (p.kind == PlacementKind::partial)
      fit &= ((axes >> p.axis) & 1) != 0 ? p.op == op : p.op == Reduction::sum || p.op == Reduction::avg;
  }
  return fit;
}

}  // namespace detail

/// Reduces the ranks' gradients, clips them, updates the weights and refreshes them on all ranks. That is all that a
/// data-parallel trainer does between its backward pass and its next forward one. The trainer keeps whole weights and
/// gradients, which this borrows, and each rank keeps one shard of the optimizer's state. `Partials` say what the
/// gradient buffers hold, such as `Partial<dp>`. A step has one or more rounds, each of which is one backward pass on
/// each rank.
template <class M, class Options, class... Partials>
class DataParallel {
  using MeshAxes = typename M::axes;
  using Gradients = LayoutOn<M, 1, Partials...>;
  static constexpr detail::AxisMask axes = detail::split_axes_of<Gradients>;
  static constexpr detail::Reduction op = Gradients::placements[0].op;
  static_assert(
      op == detail::Reduction::sum || op == detail::Reduction::avg,
      "shardwise: gradients are summed or averaged; pass sw::Partial<axis>{} or sw::Partial<axis, sw::Avg>{}.");

 public:
  /// Wraps `optimizer`, whose own `step` is refused from then on. It does not communicate. Throws `Error` if the
  /// optimizer has been wrapped before.
  DataParallel(Optimizer<M, Options>& optimizer, Partials... partials, const DataParallelOptions& options = {})
      : DataParallel(optimizer, partials..., ShardStateOver<typename detail::PlacementTraits<Partials>::axis...>{},
                     options) {}

  /// Wraps `optimizer` as the other constructor does, but splits its state along only the axes `Axis`.
  template <class... Axis>
  DataParallel(Optimizer<M, Options>& optimizer, Partials... /*partials*/, ShardStateOver<Axis...> /*axes*/,
               const DataParallelOptions& options = {})
      : optimizer_(optimizer.core_.get()),
        core_(std::make_unique<detail::DataParallelCore>(optimizer_, parallel_axes<Axis...>(), options)) {}

  DataParallel(DataParallel&&) noexcept = default;
  DataParallel& operator=(DataParallel&&) noexcept = default;

  /// Adds a parameter, and returns its handle. Both tensors are whole along the data-parallel axes, and `name` is the
  /// key in `state()`. Add parameters in the order of the forward pass, since buckets start from the last. It does not
  /// communicate: the end of the next round reports bad input on all ranks.
  template <TensorOrBuffer W, TensorOrBuffer G>
  auto add(std::string_view name, W&& weights, G&& gradient, const ParamOptions& options = {}) {
    int index = -1;
    if constexpr (accepts<W, G>()) {
      using Device = typename detail::ViewOf<W>::device;
      index = core_->try_to_add(name, [&] {
        detail::refuse_empty_containers(weights, gradient);
        return detail::add_parallel_parameter<Device, detail::NumberOf<detail::ViewOf<W>>,
                                              detail::NumberOf<detail::ViewOf<G>>>(
            *core_, optimizer_, {name, options}, data_of(detail::as_view(weights)), data_of(detail::as_view(gradient)));
      });
    }
    return ParameterHandle(core_->identity.local_number, index);
  }

  /// Says that nothing more will be added to this gradient in this round, so that its bucket may start. It changes only
  /// timing, and neither waits nor throws: the end of the round reports misuse. Any thread may call it.
  void ready(ParameterHandle parameter) { core_->ready(parameter.owner_, parameter.index_); }

  /// Says that this rank has no gradient for the parameter in this round. It sits the step out, as with PyTorch's
  /// `grad = None`, only if all ranks that share it say so in every round.
  void sit_out(ParameterHandle parameter) { core_->sit_out(parameter.owner_, parameter.index_); }

  /// Ends a round that is not the step's last: it adds the ranks' gradients to the sums, and zeroes the buffers.
  /// Collective over the ranks of one stage, which all throw `Error` if they disagree.
  void accumulate() { core_->run_blocking(Call::accumulate, {}); }

  /// Drops the gradients of this step's rounds and zeroes the buffers, as a trainer may want to after an `Error`.
  /// Collective over the ranks of one stage.
  void discard() { core_->run_blocking(Call::discard, {}); }

  /// Ends the last round, clips, updates, and refreshes the weights on all ranks. Collective. All ranks skip together,
  /// or throw `Error` together with the weights and the state unchanged and the gradients kept for the next call.
  StepResult step(const StepOptions& options = {}) { return core_->run_blocking(Call::step, options); }

  /// Enqueues `step` for parameters on the GPU, with the same bits, and leaves the result in `out`. Only the first step
  /// waits, and later ones can be captured in a CUDA graph. Collective. An error suppresses the step on all ranks and
  /// drops its gradients, and is thrown by `out.get()`.
  void step_async(DeviceStepResult& out, const StepOptions& options = {}) {
    detail::require_async_steps<M, Options>();
    detail::enqueue_parallel_step(*core_, *optimizer_, out, options);
  }

  /// Returns the optimizer's state dict. Its entries are this rank's shards of whole, named tensors, so it loads under
  /// any layout. Loading into it refreshes the trainer's weights.
  [[nodiscard]] const StateDict& state() const { return core_->optimizer->state; }

 private:
  friend detail::JointStep;
  using Call = detail::DataParallelCore::Call;

  template <class... Axis>
  static detail::ParallelAxes parallel_axes() {
    using Shards = LayoutOn<M, 1, Shard<0, Axis>...>;
    static_assert((detail::split_axes_of<Shards> & ~axes) == 0,
                  "shardwise: the state is split only along data-parallel axes; name those that are Partial.");
    detail::require_spanned<(axes & M::outer_axes) == 0>();
    return {axes, op, {Shards::placements.begin(), Shards::placements.end()}};
  }

  template <class W, class G>
  static constexpr bool accepts() {
    if constexpr (detail::require_gradients<detail::Use::write, W, G>() && detail::require_reduced<W>()) {
      using Weights = detail::ViewOf<W>;
      using Gradient = detail::ViewOf<G>;
      using Device = typename Weights::device;
      constexpr bool on_mesh = (detail::occurrences<typename Weights::layout::axes, MeshAxes, Axes<>> > 0) &&
                               (detail::occurrences<typename Gradient::layout::axes, MeshAxes, Axes<>> > 0);
      constexpr bool is_whole = (detail::split_axes_of<typename Weights::layout> & axes) == 0;
      static_assert(on_mesh, "shardwise: this view has other axes than the optimizer's mesh; make it on that mesh.");
      static_assert(is_whole,
                    "shardwise: these weights are split along a data-parallel axis; pass them whole, or give them to "
                    "the optimizer's own add.");
      static_assert(detail::has_fitting_partials(Gradient::layout::placements, axes, op),
                    "shardwise: this gradient is Partial with another operation than the DataParallel's; use one.");
      detail::require_spanned<!detail::any_is<W, G>(M::outer_axes << detail::split_axes_shift)>();
      if constexpr (!std::is_same_v<typename M::host_backend, Solo>) detail::bulk_backend<M, Device>();
      if constexpr (std::is_same_v<Device, Cuda>) detail::require_cuda_subgroups<M>();
      constexpr bool are_placed_alike =
          std::is_same_v<Device, typename Gradient::device> &&
          detail::is_placed_like(Weights::layout::placements, Gradient::layout::placements);
      return on_mesh && is_whole &&
             detail::UpdateMethod<typename detail::PlainRule<Options>::type>::template accepts_dims<Weights::dims>() &&
             detail::require_pair<W, G, !is_whole || are_placed_alike>();
    }
    return false;
  }

  std::shared_ptr<detail::CoreWithOptions<Options>> optimizer_;
  detail::Unmoved<std::unique_ptr<detail::DataParallelCore>> core_;
};

template <class M, class Options, class A, class Op>
DataParallel(Optimizer<M, Options>&, Partial<A, Op>, const DataParallelOptions& = {})
    -> DataParallel<M, Options, Partial<A, Op>>;

template <class M, class Options, class A, class Op, class... Axis>
DataParallel(Optimizer<M, Options>&, Partial<A, Op>, ShardStateOver<Axis...>, const DataParallelOptions& = {})
    -> DataParallel<M, Options, Partial<A, Op>>;

template <class M, class Options, class A, class OpA, class B, class OpB>
DataParallel(Optimizer<M, Options>&, Partial<A, OpA>, Partial<B, OpB>, const DataParallelOptions& = {})
    -> DataParallel<M, Options, Partial<A, OpA>, Partial<B, OpB>>;

template <class M, class Options, class A, class OpA, class B, class OpB, class... Axis>
DataParallel(Optimizer<M, Options>&, Partial<A, OpA>, Partial<B, OpB>, ShardStateOver<Axis...>,
             const DataParallelOptions& = {}) -> DataParallel<M, Options, Partial<A, OpA>, Partial<B, OpB>>;

}  // namespace shardwise
