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
  /// The norm before clipping, with the loss scale divided out.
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
  // The second resolves a near tie from the ranks' exact sums, and writes the result, if it has slots.
  const ExactSum* exact_sums = nullptr;
  ResultSlots result{};
  /// False for an optimizer's step, which checks them later, against the norms of all its clip groups.
  bool checks_copies = true;
};

/// A kernel cannot compare copies tensor by tensor, so the sketch of all of them together must exceed both tolerances.
__device__ inline bool pooled_copies_differ(const Measurement& all, Wide global_norm) {
  return sketch_exceeds(all.sketch, larger(two_norm(all.later_copies.squares) * Wide::of(own_tolerance),
                                           global_norm * Wide::of(global_tolerance)));
}

__device__ inline Decision decision_for(const DecideArguments& args, const ExactSum* exact) {
  NormTask task = args.task;
  if (args.live != nullptr) task.loss_scale = args.live->loss_scale;
  return decide(*args.total, task, exact);
}

__device__ inline Decision first_decision(const DecideArguments& args) {
  const Agreement& agreement = args.total->agreement;
  if (const Fault fault = agreement.fault(); fault != Fault::none) {
    const auto is_innocent = [&](const Agreement& of_rank) {
      return fault == Fault::calls_differ ? of_rank.call == agreement.call : !of_rank.has(Agreement::local_problem);
    };
    int culprit = 0;
    while (culprit + 1 < args.ranks && is_innocent(args.records[culprit].agreement)) ++culprit;
    return {.finite = false, .fault = fault, .culprit = culprit};
  }
  const Decision decision = decision_for(args, nullptr);
  const Measurement& all = args.total->measurement;
  if (args.checks_copies && decision.finite && args.ranks > 1 &&
      pooled_copies_differ(all, two_norm(all.counted.squares)))
    return {.finite = false, .fault = Fault::false_replicas};
  return decision;
}

/// All threads of the block must call this.
__device__ inline void fold_records(const DecideArguments& args) {
  const StridedSpan<Record> records{args.records, sizeof(Record), args.ranks};
  if (args.ranks == 1) {
    if (thread_number() == 0) *args.total = records[0];
    return;
  }
  add_up(records.member(records[0].measurement), args.task.measure, true, args.total->measurement);
  const Agreement agreement = block_total(records.member(records[0].agreement), {.call = records[0].agreement.call},
                                          [](Agreement& total, const Agreement& next) { total.add(next); });
  if (thread_number() == 0) args.total->agreement = agreement;
}

/// One block runs it, before the exact pass and again after. As one kernel, the decision is compiled only once.
template <class = void>
__global__ void __launch_bounds__(block_threads) decide_kernel(const __grid_constant__ DecideArguments args) {
  if (args.records != nullptr) {
    fold_records(args);
    if (thread_number() == 0) {
      *args.decision = first_decision(args);
      *args.own_exact_sum = {};
    }
    __syncthreads();
    // If NCCL is aborted, the next gather ends without its data, and these records must not pass for it.
    for (int rank = thread_number(); rank < args.ranks; rank += block_threads)
      args.records[rank].agreement = {.flags = Agreement::calls_differ};
  } else if (thread_number() == 0 && args.decision->needs_exact_sum) {
    ExactSum exact;
#pragma unroll 1
    for (int rank = 0; rank < args.ranks; ++rank) exact.add(args.exact_sums[rank]);
    *args.decision = decision_for(args, &exact);
  }
  if (thread_number() != 0) return;
  if (args.for_host_functions != nullptr) *args.for_host_functions = *args.decision;
  if (args.result.device != nullptr) args.result.write(*args.decision, !args.decision->finite);
}

struct MergeArguments {
  // After the ordinary pass.
  Record* record = nullptr;
  Proposal proposal{};
  bool gpu_measured = false;
  const Measurement* more = nullptr;  // may be null
  double p = 2;
  // After the exact pass.
  ExactSum* exact = nullptr;
  const ExactSum* host_exact = nullptr;
  const Decision* decision = nullptr;
};

/// Adds the sums of offloaded or premeasured gradients to what the GPU's pass found, if it had anything to measure.
template <class = void>
__global__ void merge_kernel(const __grid_constant__ MergeArguments args) {
  if (thread_number() != 0) return;
  if (args.record != nullptr) {
    if (!args.gpu_measured) *args.record = {args.proposal.now(), {}};
    if (args.more != nullptr) args.record->measurement.add(*args.more, args.p);
  } else if (args.decision->needs_exact_sum) {
    args.exact->add(*args.host_exact);
  }
}

}  // namespace detail::gpu
}  // namespace shardwise
