// The kernels with which an asynchronous step keeps its options, counts and decision on the device.
#pragma once

#include "../norm/clip_decision.cuh"
#include "loss_scaler.hpp"
#include "rules.hpp"

namespace shardwise::detail::gpu {

/// What lasts from one step to the next, in device memory.
struct StepState {
  StepProgress progress;
  LiveOptions live;
  Record copies;
  float loss_scale;  // for the trainer's backward pass

  /// Comes after each change of `progress`. The copy is in pinned memory.
  __device__ void derive(StepProgress* copy_for_host) {
    live.loss_scale = progress.scaler.scale;
    live.hash = progress.hash();
    loss_scale = bit_cast<float>(scalar::from_double<float>(progress.scaler.scale));
    *copy_for_host = progress;
  }
};

/// The values travel as a kernel's arguments, so the host may change its own again at once.
template <class Options>
struct PublishArguments {
  static constexpr int most_groups = 32;

  StepState* state;
  StepProgress* copy_for_host;
  StepProgress progress;
  bool sets_progress;
  bool sets_loss_scale;  // from `progress`, whose other members may be out of date
  bool invalid;
  Options* groups = nullptr;
  int group_count = 0;
  Options values[most_groups]{};
  std::uint64_t lists = 0;
};

template <class Options>
__global__ void publish_kernel(const __grid_constant__ PublishArguments<Options> job) {
  if (thread_number() < job.group_count) job.groups[thread_number()] = job.values[thread_number()];
  if (thread_number() != 0) return;
  if (job.sets_progress) job.state->progress = job.progress;
  if (job.sets_loss_scale) job.state->progress.scaler.scale = job.progress.scaler.scale;
  job.state->live.lists = job.lists;
  job.state->live.copies = &job.state->copies;
  job.state->live.invalid = job.invalid;
  job.state->derive(job.copy_for_host);
}

/// One batch of parameters' place among the groups, and its settings for this step.
struct BatchPlan {
  int group;
  int clip_group;
  double missed_steps;
  bool clears_gradients;
  bool is_idle;
  UpdateSettings settings{};
};

template <class Options>
struct PlanArguments {
  StepState* state;
  StepProgress* copy_for_host;
  const Options* groups;
  const Decision* decisions;  // one for each clip group
  Decision* decisions_for_host;
  int clip_groups;
  BatchPlan* batches;
  int batch_count;
  SkipRule skip_rule;
  bool zeroes_gradients;
  ResultSlots result;
  const Record* totals;  // one for each clip group; null on one rank
};

/// Noise in a small clip group is judged beside the largest one.
__device__ inline bool has_false_replicas(const Record* totals, int clip_groups) {
  Wide largest;
  for (int i = 0; i < clip_groups; ++i) largest = larger(largest, two_norm(totals[i].measurement.counted.squares));
  bool any = false;
  for (int i = 0; i < clip_groups; ++i) any |= pool_is_false(totals[i].measurement, largest);
  return any;
}

/// One block decides whether the step is taken, and writes the settings of its updates.
template <class Options>
__global__ void __launch_bounds__(block_threads) plan_kernel(const __grid_constant__ PlanArguments<Options> job) {
  Decision decision = job.decisions[0];
  bool skipped = false;
#pragma unroll 1
  for (int i = 0; i < job.clip_groups; ++i) {
    const Decision& next = job.decisions[i];
    if (decision.fault == Fault::none && next.fault != Fault::none) decision = next;
    decision.finite &= next.finite;
    skipped |= job.skip_rule.applies(next, job.state->live.loss_scale);
    if (thread_number() == 0) job.decisions_for_host[i] = next;
  }
  if (decision.finite && job.totals != nullptr && has_false_replicas(job.totals, job.clip_groups)) {
    decision = {.finite = false, .fault = Fault::false_replicas};
    skipped = true;
  }
  const bool failed = decision.fault != Fault::none;
#pragma unroll 1
  for (int i = thread_number(); i < job.batch_count; i += block_threads) {
    BatchPlan& batch = job.batches[i];
    UpdateSettings settings = settings_for(job.groups[batch.group], job.state->progress.steps - batch.missed_steps + 1);
    settings.set_scale(job.decisions[batch.clip_group].scale);
    settings.zeroes_gradients = (job.zeroes_gradients || batch.clears_gradients) && !failed;
    settings.skips = skipped || batch.is_idle;
    batch.settings = settings;
  }
  __syncthreads();  // the count of steps is about to change
  if (thread_number() != 0) return;
  if (!failed) job.state->progress.advance(decision.finite, skipped);
  job.state->derive(job.copy_for_host);
  job.result.write(decision, skipped);
}

}  // namespace shardwise::detail::gpu
