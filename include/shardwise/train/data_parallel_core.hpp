// A data-parallel step without its types: how the ranks agree on each round, and what follows the last one.
#pragma once

#include <cstdint>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "gradient_buckets.hpp"
#include "idle_parameters.hpp"
#include "parameter_groups.hpp"
#include "ready_gradients.hpp"
#include "round_report.hpp"

namespace shardwise {

/// The options of `DataParallel`.
struct DataParallelOptions {
  /// A bucket is closed once its gradients have this many bytes. It affects only when `ready` starts the work.
  std::size_t bucket_bytes = std::size_t{25} << 20;
  /// Keep the optimizer's state and the masters of CUDA parameters in pinned host memory.
  bool offload = false;
  /// Give 16-bit weights f32 masters. Without them, each update is rounded as the optimizer's options say.
  bool master_weights = true;
  /// Whether the library or the back end adds up the gradients. By default it is the mesh's present setting.
  std::optional<Reductions> reductions{};
};

namespace detail {

class DataParallelCore {
 public:
  enum class Call : std::uint8_t { accumulate, discard, step, step_async };
  /// Takes the optimizer's step, blocking or not.
  using TakeStep = FunctionRef<void(const WrappedStep&)>;

  DataParallelCore(std::shared_ptr<OptimizerCore> wrapped, ParallelAxes parallel_axes,
                   const DataParallelOptions& chosen)
      : optimizer(std::move(wrapped)),
        axes(std::move(parallel_axes)),
        options(chosen),
        identity(mesh()),
        sums_natively_(options.reductions.value_or(mesh().reductions) == Reductions::native) {
    if (std::exchange(optimizer->is_wrapped, true))
      fail({"this optimizer has been given to a DataParallel already; add all its parameters to that one"});
  }

  std::shared_ptr<OptimizerCore> optimizer;
  const ParallelAxes axes;
  const DataParallelOptions options;
  ParallelIdentity identity;
  std::mutex mutex;  // a backward pass may call `ready` from several threads

  void require_open_for(const ParallelDevice& device) const {
    if (was_captured_) fail({"it was added after a round was captured in a graph, whose replays would leave it out"});
    if (device_ && device_->operations->on_cuda != device.operations->on_cuda)
      fail({"it is on another device than the earlier ones; use one optimizer and one DataParallel for each device"});
  }

  /// Returns its index. `device` is a `parallel_device`.
  int add(std::shared_ptr<ParallelParameter> parameter, const ParallelDevice& device) {
    device_ = &device;
    is_in_first_step_ = list_changed_ = true;
    idle_.add(*parameter, axes.reduced);
    ready_.add_parameter();
    parameters_.push_back(std::move(parameter));
    return static_cast<int>(parameters_.size()) - 1;
  }

  /// Returns the index that `add_it` returns. If that throws, it returns -1, and the end of the round reports why.
  int try_to_add(std::string_view name, FunctionRef<int()> add_it) {
    const std::lock_guard lock(mutex);
    int index = -1;
    note_problem_of(*optimizer, name, [&] {
      const OnMeshGpu selected(mesh().cuda.get());
      index = add_it();
    });
    return index;
  }

  void sit_out(std::uint64_t owner, int index) {
    const std::lock_guard lock(mutex);
    optimizer->require_no_device_part("a parameter cannot sit out");
    if (const ParallelParameter* found = parameter_of("sit_out", owner, index))
      optimizer->parameters.set(*found->trained, &TrainedParameter::sits_out, true);
  }

  void ready(std::uint64_t owner, int index) noexcept {
    const std::lock_guard lock(mutex);
    try {
      const ParallelParameter* parameter = parameter_of("ready", owner, index);
      if (parameter == nullptr || !ready_.note(index, *parameter) || failure_ || mesh().has_ended()) return;
      const OnMeshGpu selected(mesh().cuda.get());
      if (!is_in_first_step_) return buckets_->note_ready(index);
      if (!is_capturing()) ready_.remember(*parameter, *device_->operations);
    } catch (...) {
      failure_ = std::current_exception();
    }
  }

  /// Ends a round. For the two kinds of step, it then calls `take_step`.
  void run(Call call, const StepOptions& step_options, TakeStep take_step) {
    mesh().run(name_of(call), [&] {
      const std::lock_guard lock(mutex);
      const ProfilerRange range(optimizer->clip_groups[0].gradients->table.device.get(), name_of(call));
      if (failure_) rethrow_as_mesh_failure();
      const bool any_idle = end_round(call, step_options, take_step);
      if (call == Call::discard) discard();
      if (call == Call::step || call == Call::step_async) step(call, any_idle, take_step);
    });
  }

  StepResult run_blocking(Call call, const StepOptions& step_options) {
    StepResult result;
    run(call, step_options, [&](const WrappedStep& wrapped) {
      const StepMember alone{optimizer.get(), &wrapped};
      result = BlockingStep::take({&alone, 1}, step_options, nullptr);
    });
    return result;
  }

 private:
  /// Null, with a problem noted, unless the handle is one of this object's. Its `add` may also have failed.
  ParallelParameter* parameter_of(const char* operation, std::uint64_t owner, int index) {
    if (owner == identity.local_number && index < std::ssize(parameters_))
      return index >= 0 ? parameters_[index].get() : nullptr;
    ready_.problems.add({operation, " was given a handle that this DataParallel's add did not return"});
    return nullptr;
  }

  static constexpr const char* name_of(Call call) {
    constexpr const char* names[] = {"accumulate", "discard", "step", "step_async"};
    return names[static_cast<int>(call)];
  }

  [[nodiscard]] MeshState& mesh() const { return *optimizer->mesh; }
  [[nodiscard]] bool on_cuda() const { return device_ && device_->operations->on_cuda; }
  [[nodiscard]] RankGroup replicas() const { return RankGroup::in_own_stage(optimizer->grid, ~axes.reduced); }

  [[nodiscard]] bool is_capturing() const {
    if (!on_cuda()) return false;
    return buckets_ ? buckets_->is_capturing()
                    : device_->operations->is_capturing(parameters_[0]->gradient.memory.stream);
  }

  /// The other ranks may have started what this one could not.
  [[noreturn]] void rethrow_as_mesh_failure() const {
    try {
      std::rethrow_exception(failure_);
    } catch (const std::exception& error) {
      throw MeshFailure(reason_of(error));
    }
  }

  /// Returns whether any rank has a parameter that has sat out all rounds.
  bool end_round(Call call, const StepOptions& step_options, TakeStep take_step) {
    list_changed_ |= std::exchange(freezes_seen_, optimizer->parameters.freezes()) != optimizer->parameters.freezes();
    const bool capturing = is_capturing();
    if (capturing) check_capture(call);
    const bool may_wait = !capturing && call != Call::step_async && (call == Call::step || !is_asynchronous_);
    const bool agrees = may_wait || is_in_first_step_ || list_changed_ || !on_cuda();
    if (is_in_first_step_ && device_) ready_.check_hashes(*device_);
    // NCCL needs one order among all communicators, and the ranks may have started different numbers of buckets.
    const bool reduces_first = agrees && buckets_ && on_cuda() && !mesh().host;
    if (reduces_first) reduce();
    const RoundReport all = agrees ? agree(call, step_options, take_step) : RoundReport{};
    if (!reduces_first || all.has(RoundReport::list_changed)) reduce();
    if (buckets_) buckets_->clear_frozen(optimizer->cores());
    optimizer->has_ended_round = true;
    idle_.end_round(optimizer->parameters);
    return all.has(RoundReport::has_idle);
  }

  void check_capture(Call call) {
    if (call == Call::step) fail({"step waits, so it cannot be captured in a CUDA graph; use step_async"});
    if (is_in_first_step_ || list_changed_) {
      fail({name_of(call),
            ": the ranks agree on the parameters in the first step after add, freeze or unfreeze, so take that step "
            "outside the capture"});
    }
    was_captured_ = true;
  }

  void reduce() {
    if (buckets_ && buckets_->capture_splits_round())
      fail<MeshFailure>({"a round's calls of ready and its end must all be inside a graph's capture, or all outside"});
    if (buckets_) buckets_->finish_round(optimizer->cores(), [this](int index) { check_unwritten(index); });
    ready_.end_round();
  }

  void check_unwritten(int index) {
    if (!on_cuda()) ready_.check_zero(*parameters_[index]);
  }

  /// The round has ended, but a gradient that was written after its bucket started is still in its buffer.
  void discard() {
    reduce();
    ready_.problems.clear();
    finish_step(false, nullptr);
  }

  /// Collective over the ranks of one stage. After an error, each gradient is whole in the sums or in its buffer.
  RoundReport agree(Call call, const StepOptions& step_options, TakeStep take_step) {
    RoundReport all;
    try {
      agree_on_call(call, step_options, all);
      if (!all.has(RoundReport::list_changed)) return all;
      // The buckets that have started belong to the old list. Reducing their zeros once more changes no sum.
      if (std::exchange(all.started_buckets, 0) > 0) reduce();
      agree_on_list(call, all.local_number);
    } catch (const MeshFailure&) {
      throw;
    } catch (const Error& error) {
      recover(all, error, take_step);
      throw;
    }
    plan();
    return all;
  }

  void agree_on_call(Call kind, const StepOptions& step, RoundReport& all) {
    CollectiveCall call(mesh(), optimizer->grid, name_of(kind));
    const auto prepare = [&] {
      const RoundReport mine = report(kind);
      std::memcpy(call.payload(), &mine, sizeof mine);
      check_round(kind, step, call.problems());
    };
    try {
      call.agree({{"number of the DataParallel", identity.number()},
                  {"older unused DataParallels", identity.older_unnumbered()},
                  {"max_norm", step.max_norm},
                  {"p", step.norm.p},
                  {"eps", step.norm.eps},
                  {"loss_scale", step.norm.loss_scale},
                  {"skip_above", step.skip_above}},
                 prepare, RoundReport::add);
    } catch (const Error&) {
      all = RoundReport::in(call.payload());
      throw;
    }
    all = RoundReport::in(call.payload());
    if (all.weights != 0) optimizer->replicas.note_new_parameter();
  }

  [[nodiscard]] RoundReport report(Call call) const {
    RoundReport mine{.object = identity.hash(), .local_number = identity.local_number};
    if (buckets_) mine.started_buckets = buckets_->started();
    const bool ends_step = call == Call::step || call == Call::step_async;
    mine.set(RoundReport::list_changed, list_changed_);
    mine.set(RoundReport::ends_step, ends_step);
    mine.set(RoundReport::has_idle, optimizer->parameters.any_sits_out());
    // A write to the weights on only some ranks would be lost, or would stay on those ranks alone.
    if (ends_step && !on_cuda() && optimizer->grid.size > 1) {
      Listing sampled{replicas()};
      for (const auto& parameter : parameters_)
        sampled.hash = sampled.hash * golden_ratio + hash_of_some_elements(parameter->weights);
      mine.weights = sampled.balance();
    }
    return mine;
  }

  void check_round(Call call, const StepOptions& step, Problems& problems) {
    if (call != Call::discard) problems = ready_.problems;
    ready_.problems.clear();
    problems.add_all_of(optimizer->problems);
    optimizer->check_tensors(problems);
    if (list_changed_ && call != Call::discard) check_unfrozen(problems);
    if (call != Call::step && call != Call::step_async) return;
    if (call == Call::step_async && optimizer->parameters.any_sits_out())
      problems.add({"a parameter cannot sit out an asynchronous step; use step"});
    if (call == Call::step_async && device_ && !on_cuda())
      problems.add({"the parameters are on the host, and step_async updates only those on the GPU; use step"});
    optimizer->check_groups(problems);
    clip_call<Use::read>(step.max_norm, step.norm).check(problems);
  }

  SHARDWISE_COLD void check_unfrozen(Problems& problems) const {
    for (int i = 0; i < was_frozen_.size(); ++i) {
      const ParallelParameter& parameter = *parameters_[i];
      if (was_frozen_[i] != parameter.trained->frozen && was_captured_)
        problems.add({"\"", parameter.weights.name, "\" was frozen or unfrozen after a round was captured in a graph"});
      if (was_frozen_[i] && !parameter.trained->frozen && optimizer->has_ended_round)
        problems.add({"\"", parameter.weights.name, "\" was unfrozen between two rounds; unfreeze it between steps"});
    }
  }

  /// The buckets depend on whether it is frozen and on how it is summed, so all ranks that share it compare both.
  SHARDWISE_COLD static void list(CollectiveCall& call, const ParallelParameter& parameter) {
    if (parameter.trained->frozen) {
      ViewData weights = parameter.weights;
      append(weights.name, {" (frozen)"});
      return call.add_copy(weights, 0);
    }
    ViewData gradient = parameter.gradient;
    append(gradient.name, {" (from ", ranks_along(gradient.grid, parameter.reduced), " ranks)"});
    gradient.signature = hash_of(gradient.signature, parameter.reduced, bits_of(parameter.divisor));
    call.add(parameter.weights, 0);
    call.add_copy(gradient, 1);
  }

  SHARDWISE_COLD void agree_on_list(Call kind, std::uint64_t first_ranks_number) {
    CollectiveCall call(mesh(), optimizer->grid, name_of(kind));
    call.uses_elements = false;
    AxisMask state_axes = 0;
    for (const PlacementInfo& placement : axes.shards) state_axes |= 1U << placement.axis;
    call.agree({{"bucket_bytes", options.bucket_bytes},
                {"offload", options.offload},
                {"master_weights", options.master_weights},
                {"native sums", sums_natively_},
                {"averages", axes.op == Reduction::avg},
                {"axes of the gradients", axes.reduced},
                {"axes of the state", state_axes}},
               [&] {
                 std::uint64_t hash = 0;
                 for (const auto& parameter : parameters_) {
                   list(call, *parameter);
                   hash = hash_of(hash, parameter->gradient.signature, parameter->trained->frozen,
                                  parameter->trained->key.clip_group);
                 }
                 call.check();
                 call.share("frozen parameters, clip groups or order of parameters", hash, ~axes.reduced,
                            optimizer->grid);
               });
    identity.take_number(first_ranks_number);
    state_axes_ = state_axes;
    all_dense_ = call.all_dense();
  }

  /// The ranks have agreed, so a failure here leaves them out of step.
  SHARDWISE_COLD void plan() {
    try {
      for (int i = 0; i < static_cast<int>(parameters_.size()); ++i) {
        const TrainedParameter& trained = *parameters_[i]->trained;
        if (i == was_frozen_.size()) was_frozen_.push_back(false);
        // It may join sums that are under way, and its own are from before it was frozen.
        const Memory& sums = parameters_[i]->sums.memory;
        if (std::exchange(was_frozen_[i], trained.frozen))
          device_->operations->zero(sums.data, sums.size * size_of(sums.type), sums.stream);
      }
      if (device_ && !buckets_) buckets_ = std::make_unique<GradientBuckets>(mesh(), optimizer->grid, *device_);
      if (buckets_)
        buckets_->plan(parameters_, optimizer->written.streams, {options.bucket_bytes, sums_natively_, all_dense_},
                       {axes.reduced, state_axes_});
    } catch (const Error& error) {
      throw MeshFailure(error.reason());
    }
    list_changed_ = false;
  }

  SHARDWISE_COLD void recover(const RoundReport& all, const Error& error, TakeStep take_step) {
    if (buckets_ && all.is_together() && all.started_buckets > 0)
      buckets_->interrupt_round(all.started_buckets, optimizer->cores(), [this](int index) { check_unwritten(index); });
    if (!buckets_ || !buckets_->is_running()) {
      if (buckets_) buckets_->forget_ready();
      ready_.end_round();
    }
    if (optimizer->grid.stages == 1) return;
    if (all.has(RoundReport::in_other_call) || !all.has(RoundReport::ends_step))
      return static_cast<void>(mesh().root().stage_failed = true);
    // The other stages are waiting for this one's part of the norm.
    WrappedStep failed{.stage_has_failed = true};
    failed.problems.add({error.reason()});
    try {
      take_step(failed);
    } catch (const MeshFailure&) {
      throw;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the caller throws the first error, which has the cause
    }
  }

  void step(Call call, bool any_idle, TakeStep take_step) {
    const bool some_sit_out = any_idle && idle_.agree(*optimizer);
    const Measurement* squares = buckets_ ? buckets_->finish_sums(optimizer->cores()) : nullptr;
    const auto finish = [this](bool gathers, const bool* skipped) { finish_step(gathers, skipped); };
    take_step({std::exchange(ready_.problems, {}), some_sit_out ? nullptr : squares, finish});
    is_in_first_step_ = false;
    is_asynchronous_ = call == Call::step_async;
  }

  void finish_step(bool gathers, const bool* skipped) {
    const auto update = [this](int index, std::int64_t first, std::int64_t count) {
      optimizer->parameters.update_on_host(*parameters_[index]->trained, first, count);
    };
    if (buckets_)
      buckets_->finish_step(gathers, optimizer->cores(), skipped, on_cuda() ? decltype(Packing::before){} : update);
    optimizer->has_ended_round = false;
    idle_.end_step();
  }

  bool sums_natively_;
  AxisMask state_axes_ = 0;
  bool all_dense_ = false;  // on all ranks
  ParallelParameters parameters_;
  const ParallelDevice* device_ = nullptr;  // of the first parameter

  bool list_changed_ = true;
  int freezes_seen_ = 0;
  Array<bool> was_frozen_;  // when the buckets were planned
  bool is_in_first_step_ = true;
  bool is_asynchronous_ = false;  // the latest step was, so rounds do not wait for an agreement either
  bool was_captured_ = false;
  IdleParameters idle_;
  ReadyGradients ready_;
  std::exception_ptr failure_;                // of a call of `ready`
  std::unique_ptr<GradientBuckets> buckets_;  // last, so that its thread stops first
};

}  // namespace detail
}  // namespace shardwise
