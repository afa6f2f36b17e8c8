// The kernels that do on the device what a blocking call decides on the host.
#pragma once

#include <cstdint>

#include "../decision.hpp"
#include "../record.hpp"
#include "reduce.hpp"

namespace shardwise {

/// What an asynchronous clip leaves in device memory, for the trainer's own kernels.
struct DeviceClip {
  /// What the gradients were, or are to be, multiplied by.
  double scale = 1;
  float norm = 0;
  /// False if any element is NaN or infinite, and after an error: either way, skip the step.
  bool finite = true;
};

namespace detail::gpu {

enum class Status : std::uint8_t { fine, bad_input, calls_differ, lists_differ, false_replicas };

/// The host's copy of a result. An error stays until the host has seen it.
struct Outcome {
  Decision decision;
  Status status = Status::fine;
  int culprit = 0;
};

/// What one kernel of an asynchronous call leaves for the next.
struct Verdict {
  Record all;
  Decision decision;
  Status status = Status::fine;
  int culprit = 0;
};

/// With no host to look closer, the pooled sketch itself must exceed both tolerances.
SHARDWISE_HD inline bool pool_is_false(const Measurement& all) {
  return sketch_exceeds(all.sketch, larger(two_norm(all.later_copies.squares) * Wide::of(own_tolerance),
                                           two_norm(all.counted.squares) * Wide::of(global_tolerance)));
}

/// One block folds the ranks' records and decides.
struct DecideKernel {
  using Shared = Slots<Record>;
  static constexpr int phases = tree_levels + 3;

  Record* records = nullptr;
  int ranks = 1;
  NormTask task;
  Verdict* verdict = nullptr;
  Decision* for_host = nullptr;

  [[nodiscard]] SHARDWISE_HD static bool idle() { return false; }

  SHARDWISE_HD void step(int phase, Place place, Shared& slots) const {
    const auto add = [this](Record& a, const Record& b) { a.add(b, task.measure.p); };
    if (phase == 0) {
      slots.gather(records, ranks, place.thread, add);
    } else if (phase <= tree_levels) {
      slots.add_level(phase - 1, place.thread, ranks < block_threads ? ranks : block_threads, add);
    } else if (phase == tree_levels + 1) {
      if (place.thread == 0) conclude(slots[0]);
    } else {
      // If NCCL is aborted, the next gather ends without its data, and these records must not pass for it.
      for (int rank = place.thread; rank < ranks; rank += block_threads)
        records[rank].agreement = {.flags = Agreement::calls_differ};
    }
  }

 private:
  SHARDWISE_HD void conclude(const Record& all) const {
    const Agreement& agreement = all.agreement;
    Decision decision = decide(all.measurement, agreement.has(Agreement::counts_f64), task, nullptr);
    Status status = Status::fine;
    if (decision.finite && ranks > 1 && pool_is_false(all.measurement)) status = Status::false_replicas;
    if (agreement.lists != 0) status = Status::lists_differ;
    if (agreement.has(Agreement::local_problem)) status = Status::bad_input;
    if (agreement.has(Agreement::calls_differ)) status = Status::calls_differ;
    int culprit = 0;
    while (culprit + 1 < ranks && status == Status::bad_input &&
           !records[culprit].agreement.has(Agreement::local_problem))
      ++culprit;
    while (culprit + 1 < ranks && status == Status::calls_differ && records[culprit].agreement.call == agreement.call)
      ++culprit;
    if (status != Status::fine) decision = {.finite = false};
    verdict->all = all;
    verdict->decision = *for_host = decision;
    verdict->status = status;
    verdict->culprit = culprit;
  }
};

/// Settles a doubtful rounding from the ranks' exact sums, and publishes the result.
struct PublishKernel : SimpleKernel {
  const Verdict* verdict = nullptr;
  const ExactSum* exact_sums = nullptr;
  int ranks = 1;
  NormTask task;
  DeviceClip* clip = nullptr;
  Outcome* outcome = nullptr;
  Decision* for_host = nullptr;

  SHARDWISE_HD void step(int /*phase*/, Place place, Shared& /*shared*/) const {
    if (place.thread != 0) return;
    Decision decision = verdict->decision;
    if (decision.needs_exact_sum) {
      ExactSum total;
      for (int rank = 0; rank < ranks; ++rank) total.add(exact_sums[rank]);
      decision = decide(verdict->all.measurement, false, task, &total);
    }
    *clip = {decision.scale, bit_cast<float>(decision.float_norm_bits), decision.finite};
    outcome->decision = *for_host = decision;
    if (verdict->status != Status::fine && outcome->status == Status::fine) {
      outcome->status = verdict->status;
      outcome->culprit = verdict->culprit;
    }
  }
};

/// Adds what the host found in offloaded gradients to what the GPU found.
struct MergeKernel : SimpleKernel {
  Record* record = nullptr;
  ExactSum* exact = nullptr;  // null after the ordinary pass
  const Verdict* verdict = nullptr;
  const Measurement* host_measurement = nullptr;
  const ExactSum* host_exact = nullptr;
  double p = 2;

  SHARDWISE_HD void step(int /*phase*/, Place place, Shared& /*shared*/) const {
    if (place.thread != 0) return;
    if (exact == nullptr) {
      record->measurement.add(*host_measurement, p);
    } else if (verdict->decision.needs_exact_sum) {
      exact->add(*host_exact);
    }
  }
};

}  // namespace detail::gpu
}  // namespace shardwise
