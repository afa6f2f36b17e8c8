// The kernels that do on the device what a blocking call decides on the host.
#pragma once

#include <cstdint>

#include "../kernels/cuda/block_total.cuh"
#include "../kernels/measure/record.hpp"
#include "clip_decision.hpp"

namespace shardwise {

/// What an asynchronous call leaves in device memory, for the trainer's own kernels.
struct DeviceClip {
  /// What the gradients were, or are to be, multiplied by.
  double scale = 1;
  float norm = 0;
  /// False if any element is NaN or infinite, and after an error: either way, skip the step.
  bool finite = true;
};

namespace detail::gpu {

/// A result as the trainer's kernels see it.
struct ResultOnDevice {
  DeviceClip clip;
  float scale;  // 0 if the step is skipped
  bool skipped;
};

/// A result as the host sees it. An error stays until the host has seen it.
struct ResultOnHost {
  Decision decision;
  Fault first_fault = Fault::none;
  int first_culprit = 0;
  bool skipped = false;
  bool written = false;
  bool sends_differ = false;  // so the stream may never finish
};

struct ResultSlots {
  ResultOnDevice* device = nullptr;
  ResultOnHost* host = nullptr;

  __device__ void write(const Decision& decision, bool skipped) const {
    *device = {{decision.scale, bit_cast<float>(decision.float_norm_bits), decision.finite},
               bit_cast<float>(skipped ? 0 : scalar::from_double<float>(decision.scale)),
               skipped};
    host->decision = decision;
    host->skipped = skipped;
    host->written = true;
    if (decision.fault == Fault::sends_differ) host->sends_differ = true;
    if (decision.fault == Fault::none || host->first_fault != Fault::none) return;
    host->first_fault = decision.fault;
    host->first_culprit = decision.culprit;
  }
};

struct DecideArguments {
  NormTask task;
  const LiveOptions* live = nullptr;
  int ranks = 1;
  Record* total = nullptr;
  Decision* decision = nullptr;
  Decision* for_host_functions = nullptr;  // may be null
  // The first launch folds the ranks' records, and clears this rank's exact sum.
  Record* records = nullptr;
  ExactSum* own_exact_sum = nullptr;
  // The second settles a doubtful rounding from the ranks' exact sums, and writes the result, if it has slots.
  const ExactSum* exact_sums = nullptr;
  ResultSlots result{};
  /// A step does so later, beside the norms of all its clip groups.
  bool judges_copies = true;
};

/// With no host to look closer, the pooled sketch itself must exceed both tolerances.
__device__ inline bool pool_is_false(const Measurement& all, Wide global_norm) {
  return sketch_exceeds(all.sketch, larger(two_norm(all.later_copies.squares) * Wide::of(own_tolerance),
                                           global_norm * Wide::of(global_tolerance)));
}

__device__ inline Decision decision_for(const DecideArguments& job, const ExactSum* exact) {
  NormTask task = job.task;
  if (job.live != nullptr) task.loss_scale = job.live->loss_scale;
  return decide(*job.total, task, exact);
}

__device__ inline Decision first_decision(const DecideArguments& job) {
  const Agreement& agreement = job.total->agreement;
  if (const Fault fault = agreement.fault(); fault != Fault::none) {
    const auto is_innocent = [&](const Agreement& of_rank) {
      return fault == Fault::calls_differ ? of_rank.call == agreement.call : !of_rank.has(Agreement::local_problem);
    };
    int culprit = 0;
    while (culprit + 1 < job.ranks && is_innocent(job.records[culprit].agreement)) ++culprit;
    return {.finite = false, .fault = fault, .culprit = culprit};
  }
  const Decision decision = decision_for(job, nullptr);
  const Measurement& all = job.total->measurement;
  if (job.judges_copies && decision.finite && job.ranks > 1 && pool_is_false(all, two_norm(all.counted.squares)))
    return {.finite = false, .fault = Fault::false_replicas};
  return decision;
}

/// All threads of the block must call this.
__device__ inline void fold_records(const DecideArguments& job) {
  const Spaced<Record> records{job.records, sizeof(Record), job.ranks};
  if (job.ranks == 1) {
    if (thread_number() == 0) *job.total = records[0];
    return;
  }
  add_up(records.member(records[0].measurement), job.task.measure, true, job.total->measurement);
  const Agreement agreement = block_total(records.member(records[0].agreement), {.call = records[0].agreement.call},
                                          [](Agreement& total, const Agreement& next) { total.add(next); });
  if (thread_number() == 0) job.total->agreement = agreement;
}

/// One block runs it, before the exact pass and again after. As one kernel, the decision is compiled only once.
template <class = void>
__global__ void __launch_bounds__(block_threads) decide_kernel(const __grid_constant__ DecideArguments job) {
  if (job.records != nullptr) {
    fold_records(job);
    if (thread_number() == 0) {
      *job.decision = first_decision(job);
      *job.own_exact_sum = {};
    }
    __syncthreads();
    // If NCCL is aborted, the next gather ends without its data, and these records must not pass for it.
    for (int rank = thread_number(); rank < job.ranks; rank += block_threads)
      job.records[rank].agreement = {.flags = Agreement::calls_differ};
  } else if (thread_number() == 0 && job.decision->needs_exact_sum) {
    ExactSum exact;
#pragma unroll 1
    for (int rank = 0; rank < job.ranks; ++rank) exact.add(job.exact_sums[rank]);
    *job.decision = decision_for(job, &exact);
  }
  if (thread_number() != 0) return;
  if (job.for_host_functions != nullptr) *job.for_host_functions = *job.decision;
  if (job.result.device != nullptr) job.result.write(*job.decision, !job.decision->finite);
}

struct MergeArguments {
  // After the ordinary pass.
  Record* record = nullptr;
  Proposal proposal{};
  bool gpu_measured = false;
  const Measurement* host_measurement = nullptr;  // may be null
  double p = 2;
  // After the exact pass.
  ExactSum* exact = nullptr;
  const ExactSum* host_exact = nullptr;
  const Decision* decision = nullptr;
};

/// Adds what the host found in offloaded gradients to what the GPU found, if it had anything to measure.
template <class = void>
__global__ void merge_kernel(const __grid_constant__ MergeArguments job) {
  if (thread_number() != 0) return;
  if (job.record != nullptr) {
    if (!job.gpu_measured) *job.record = {job.proposal.now(), {}};
    if (job.host_measurement != nullptr) job.record->measurement.add(*job.host_measurement, job.p);
  } else if (job.decision->needs_exact_sum) {
    job.exact->add(*job.host_exact);
  }
}

}  // namespace detail::gpu
}  // namespace shardwise
