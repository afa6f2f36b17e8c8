// The optimizer's step that never waits for the GPU, and that a CUDA graph can capture.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "../kernels/cuda/local.cuh"
#include "../norm/clip_async.cuh"
#include "optimizer.hpp"
#include "step_kernels.cuh"

namespace shardwise {

/// Receives the results of `step_async`. Make it once, with the rank's GPU selected, and keep it for as long as a step
/// or a graph that uses it may run. It also has the inherited members that `DeviceClipResult` lists, such as
/// `device_scale()`.
class DeviceStepResult : public detail::DeviceResult {
 public:
  /// Waits for the latest step or replay and for the step's stream, and returns its result. It does not communicate.
  /// Throws the first error of any step since the host last took a result; a step that failed changed nothing.
  /// It also throws if a group's options have been changed and not published.
  [[nodiscard]] StepResult get() { return take(detail::Awaited::call); }

  /// Returns what `get()` does, but waits only for the norm: neither for the update nor for anything that was enqueued
  /// later.
  [[nodiscard]] StepResult wait_for_norm() { return take(detail::Awaited::norm); }

 private:
  template <class>
  friend class detail::AsyncSteps;

  StepResult take(detail::Awaited awaited) {
    state_->wait(awaited);
    const auto steps = steps_.lock();
    const detail::gpu::ResultOnHost& found =
        state_->checked(steps ? steps->on_result_taken(state_->has_failed()) : detail::Problems{});
    StepResult result{detail::result_of<float>(found.decision), found.skipped, {}};
    if (steps) steps->complete_result(result);
    return result;
  }

  std::weak_ptr<detail::DeviceSteps> steps_;
};

namespace detail {

/// An optimizer's part on the device. Once it exists, the counts and the loss scale there are the true ones.
template <class Options>
class AsyncSteps final : public DeviceSteps {
 public:
  /// Returns the core's part on the device, and makes it on first use. From then on the optimizer takes no more
  /// parameters.
  static AsyncSteps& of(CoreWithOptions<Options>& core) {
    if (!core.on_device) {
      core.fix_list();
      core.on_device = std::make_shared<AsyncSteps>(core);
    }
    return static_cast<AsyncSteps&>(*core.on_device);
  }

  explicit AsyncSteps(CoreWithOptions<Options>& core)
      : core_(core),
        group_count_(static_cast<int>(core.groups.size())),
        clip_groups_(static_cast<int>(core.clip_groups.size())),
        batch_count_(static_cast<int>(core.parameters.batches.size())),
        streams_(core.mesh->cuda.get()) {
    for (int i = 0; i < batch_count_; ++i) {
      const UpdateBatch& batch = core.parameters.batches[i];
      staged_plans_.get()[i] = {.group = batch.key.group,
                                .clip_group = batch.key.clip_group,
                                .missed_steps = batch.key.missed_steps,
                                .traits = batch.key.traits};
      has_host_parameters_ |= batch.on_host() && batch.bytes() > 0;
    }
    streams_.set(core.written.streams);
    for (ClipGroup& group : core.clip_groups) group.broadcast.plan(group.gradients->current());
    *progress_for_host_ = core.progress;
    outside_graphs([&](cudaStream_t stream) {
      SHARDWISE_CUDA(cudaMemsetAsync, &state_->copies, 0, sizeof(Record), stream);
      copy_async(plans_.get(), staged_plans_.get(), batch_count_ * sizeof(gpu::BatchPlan), stream);
      for (UpdateBatch& batch : core.parameters.batches) batch.upload(stream);
    });
    publish(true, true);
  }

  void enqueue(DeviceStepResult& out, const StepOptions& options, const WrappedStep* wrapped = nullptr) {
    const OnGpu on(gpu_);
    const bool capturing = streams_.capturing();
    cudaStream_t stream = streams_.work();
    core_.was_captured |= capturing;
    AsyncResult& result = *out.state_;
    result.begin("step_async", core_.mesh, gpu_, stream, capturing);
    out.steps_ = core_.on_device;
    Problems problems;
    core_.check_step(options, problems);
    core_.begin_async_step(problems);
    if (wrapped != nullptr) problems.add_all_of(wrapped->problems);
    if (has_host_parameters_)
      problems.add({"some parameters are on the host, and step_async updates only those on the GPU; use step"});
    if (core_.clip_groups.size() != static_cast<std::size_t>(clip_groups_))
      problems.add({"a clip group was added after the first asynchronous step"});
    publish_changes(options, capturing, problems);
    hash_copies();

    streams_.join(capturing);
    if (capturing || published_on_side_)
      SHARDWISE_CUDA(cudaStreamWaitEvent, stream, published_.get(), capturing ? cudaEventWaitExternal : 0);
    for (int i = 0; i < clip_groups_; ++i)
      enqueue_norm(i, options, {stream, capturing}, problems, result,
                   wrapped != nullptr && i == 0 ? wrapped->premeasured : nullptr);
    gpu::launch(gpu::plan_kernel<Options>,
                {.state = state_.get(),
                 .copy_for_host = progress_for_host_.get(),
                 .groups = groups_.get(),
                 .decisions = decisions_.get(),
                 .decisions_for_host = decisions_for_host_.get(),
                 .clip_groups = clip_groups_,
                 .batches = plans_.get(),
                 .batch_count = batch_count_,
                 .skip_rule = core_.skip_rule(options.skip_above, options.norm.p),
                 .zeroes_gradients = options.zero_grads,
                 .result = result.slots(),
                 .totals = core_.grid.size > 1 ? totals_.get() : nullptr},
                1, stream);
    result.mark_decided();
    for (int i = 0; sends_copies(options) && i < clip_groups_; ++i) {
      ClipGroup& group = core_.clip_groups[i];
      group.broadcast.enqueue_on_device(*core_.mesh->cuda, *group.gradients->table.device, out.device_skipped(),
                                        problems.empty());
    }
    for (int i = 0; i < batch_count_; ++i) core_.parameters.batches[i].enqueue(&plans_.get()[i].settings, stream);
    if (wrapped != nullptr && wrapped->finish) wrapped->finish(true, out.device_skipped());
    result.mark_finished();
    streams_.release(capturing);
  }

  void publish_groups() {
    publish(false, false);
    hash_copies();
  }

  [[nodiscard]] const float* loss_scale() const { return &state_->loss_scale; }

  void push() override { publish(true, true); }

  void pull() override {
    const OnGpu on(gpu_);
    if (streams_.capturing()) refuse_blocking_under_capture();
    // After a failure the communicator is gone and its kernels have ended, so the state can still be saved.
    const bool alive = !core_.mesh->has_ended();
    WorkStream* mesh = alive ? core_.mesh->cuda.get() : nullptr;
    const auto wait = [&] {
      wait_for(streams_.finished(), mesh);
      wait_for(published_, mesh);
    };
    alive ? core_.mesh->run("step_async", wait) : wait();
    core_.progress = *progress_for_host_;
  }

  void complete_result(StepResult& result) override {
    if (const int group = first_unpublished_group(); group >= 0) {
      fail({"step_async: the options of group ", group,
            " were changed but not published, so replays still use the old "
            "ones; call publish_options() after each change"});
    }
    for (int i = 0; i < clip_groups_; ++i) core_.results[i] = result_of<float>(decisions_for_host_.get()[i]);
    result.clip_groups = ClipResults(std::span(core_.results).first(clip_groups_));
    result.saturated = core_.parameters.take_saturated();
  }

  Problems on_result_taken(bool failed) override {
    core_.replicas.device_must_hash |= failed;  // the trainer may mend them
    return options_are_invalid_ ? option_problems_ : std::exchange(option_problems_, {});
  }

 private:
  /// -1 if there is none.
  [[nodiscard]] int first_unpublished_group() const {
    for (int i = 0; i < group_count_; ++i) {
      if (hash_of_options(core_.groups[i]) != hash_of_options(published_groups_[i])) return i;
    }
    return -1;
  }

  /// Publishes the options that this call has, if the device has others.
  void publish_changes(const StepOptions& options, bool capturing, Problems& problems) {
    const bool new_scale = !core_.owns_loss_scale && bits_of(options.norm.loss_scale) != bits_of(published_loss_scale_);
    const unsigned long long capture = capturing ? capture_id() : 0;
    const bool follows_in_graph = std::exchange(latest_capture_, capture) == capture && capturing;
    if (!new_scale && first_unpublished_group() < 0) return;
    if (follows_in_graph)
      return problems.add({"options differ between two steps of one graph, whose replays have only one set of them"});
    if (new_scale) core_.progress.scaler.scale = options.norm.loss_scale;
    publish(false, new_scale);
  }

  /// If so, a rank must send even when its call is invalid, since the others will wait for it.
  [[nodiscard]] bool sends_copies(const StepOptions& options) const {
    return core_.grid.size > 1 && options.norm.check_replicas;
  }

  /// If the parameters or their state have been set from outside, it hashes their copies for all later steps to
  /// compare. During a capture it cannot follow the trainer's earlier writes, so that is left to the next call.
  void hash_copies() {
    if (core_.grid.size == 1 || !core_.replicas.device_must_hash || streams_.capturing()) return;
    core_.replicas.device_must_hash = false;
    outside_graphs([&](cudaStream_t stream) {
      SHARDWISE_CUDA(cudaMemsetAsync, &state_->copies, 0, sizeof(Record), stream);
      for (GradSetState* set : {&core_.replicas.parameters, &core_.replicas.state}) {
        GradTable& table = set->current();
        if (!table.problems.empty() || !table.has_copies || !table.uses_cuda()) continue;
        gpu::Passes& passes = passes_of(table, core_.mesh->cuda.get());
        passes.begin(stream, false);
        passes.enqueue_measure({.sketch = true, .allows_float_sums = true, .hashes = true}, {}, &state_->copies, true,
                               stream);
      }
    });
  }

  [[nodiscard]] unsigned long long capture_id() const {
    unsigned long long id = 0;
    for (CudaStream stream : core_.written.streams) id = larger(id, capture_id_of(stream));
    return larger(id, capture_id_of(streams_.work()));
  }

  void publish(bool sets_progress, bool sets_loss_scale) {
    const OnGpu on(gpu_);
    published_groups_.assign(core_.groups.begin(), core_.groups.begin() + group_count_);
    if (sets_loss_scale) published_loss_scale_ = core_.progress.scaler.scale;
    Problems problems;
    core_.check_groups(problems);
    core_.check_list_is_fixed(problems);
    NormCall{.operation = "", .options = {.loss_scale = published_loss_scale_}}.check(problems);
    check_scaler(problems, core_.progress.scaler);
    options_are_invalid_ = !problems.empty();
    if (options_are_invalid_) option_problems_ = problems;
    gpu::PublishArguments<Options> args{.state = state_.get(),
                                        .copy_for_host = progress_for_host_.get(),
                                        .progress = core_.progress,
                                        .sets_progress = sets_progress,
                                        .sets_loss_scale = sets_loss_scale,
                                        .invalid = options_are_invalid_};
    for (int i = 0; i < clip_groups_; ++i) {
      shared_options_.begin(core_.clip_groups[i].gradients->current());
      shared_options_.add(core_, i);
      args.lists += balance_of(shared_options_.values());
    }
    outside_graphs([&](cudaStream_t stream) {
      for (int first = 0; first < group_count_; first += args.most_groups) {
        args.groups = groups_.get() + first;
        args.group_count = smaller(args.most_groups, group_count_ - first);
        std::copy_n(published_groups_.begin() + first, args.group_count, args.values);
        gpu::launch(gpu::publish_kernel<Options>, args, 1, stream);
      }
    });
  }

  /// Enqueues work after all steps so far and before all later ones, but never as a part of a graph.
  template <class Enqueue>
  void outside_graphs(Enqueue enqueue) {
    const bool capturing = streams_.capturing();
    cudaStream_t stream = capturing ? side_.get() : streams_.work();
    capturing ? streams_.follow_calls(stream) : streams_.join(false);
    if (capturing || published_on_side_) SHARDWISE_CUDA(cudaStreamWaitEvent, stream, published_.get(), 0);
    enqueue(stream);
    SHARDWISE_CUDA(cudaEventRecord, published_.get(), stream);
    published_on_side_ = capturing;
    if (!capturing) streams_.release(false);
  }

  void enqueue_norm(int clip_group, const StepOptions& options, AsyncNorm::Target target, Problems problems,
                    AsyncResult& result, const Measurement* premeasured) {
    NormCall call = core_.norm_call(options, options.norm, clip_group > 0 ? &core_.clip_groups[clip_group] : nullptr,
                                    core_.clip_groups.size(), false);
    if (premeasured != nullptr) call.premeasured = {&premeasured, 1};
    call.operation = "step_async";
    call.options.loss_scale = 1;  // the live one replaces it
    target.decision = decisions_.get() + clip_group;
    target.total = totals_.get() + clip_group;
    target.live = &state_->live;
    for (int i = 0; sends_copies(options) && i < clip_groups_; ++i)
      target.sends += core_.clip_groups[i].broadcast.balance();
    AsyncNorm norm(call, core_.clip_groups[clip_group].gradients->current(), core_.mesh.get(),
                   AsyncKernels::of<Options>());
    const ProfilerRange range(&norm.passes(), call.operation);
    norm.enqueue_decision(target, problems);
    norm.enqueue_scaling();
    result.note(problems);
  }

  CoreWithOptions<Options>& core_;
  int gpu_ = current_gpu();
  int group_count_;
  int clip_groups_;
  int batch_count_;
  bool has_host_parameters_ = false;
  SharedOptions shared_options_;
  Problems option_problems_;  // of the latest options that were invalid
  bool options_are_invalid_ = false;
  std::vector<Options> published_groups_;
  double published_loss_scale_ = 1;
  unsigned long long latest_capture_ = 0;
  DeviceMemory<gpu::StepState> state_ = allocate_on_gpu<gpu::StepState>();
  DeviceMemory<Options> groups_ = allocate_on_gpu<Options>(group_count_);
  DeviceMemory<Decision> decisions_ = allocate_on_gpu<Decision>(clip_groups_);
  DeviceMemory<Record> totals_ = allocate_on_gpu<Record>(clip_groups_);
  DeviceMemory<gpu::BatchPlan> plans_ = allocate_on_gpu<gpu::BatchPlan>(batch_count_ + 1);
  PinnedMemory<gpu::BatchPlan> staged_plans_ = allocate_pinned<gpu::BatchPlan>(batch_count_ + 1);
  PinnedMemory<StepProgress> progress_for_host_ = allocate_pinned<StepProgress>();
  PinnedMemory<Decision> decisions_for_host_ = allocate_pinned<Decision>(clip_groups_);
  OwnedStream side_ = make_stream();
  Event published_ = make_event();
  bool published_on_side_ = false;
  gpu::Streams streams_;  // last, so that it waits for the GPU before any memory is freed
};

}  // namespace detail
}  // namespace shardwise
