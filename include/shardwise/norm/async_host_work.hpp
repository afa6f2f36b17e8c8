// The host's part in an asynchronous call: passes over offloaded gradients, as host functions on a side stream.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "../core/cuda_runtime.hpp"
#include "clip_decision.hpp"
#include "grad_table.hpp"

namespace shardwise::detail {

/// Pinned memory through which host functions and kernels hand each other results, in stream order.
struct HostMailbox {
  Measurement measurement;
  ExactSum exact;
  Decision decision;
};

/// One call's host work. It has its own copy of the list, since later calls may change the table before it runs.
struct HostWork {
  Pieces pieces;
  HostPasses passes;
  NormTask task;
  bool scales = false;
  HostMailbox* mailbox = nullptr;
  std::atomic<bool> pending = false;

  static void measure(void* self) {
    auto& work = *static_cast<HostWork*>(self);
    work.mailbox->measurement = work.passes.measure(work.pieces.list(), work.task.measure);
  }

  static void sum_exactly(void* self) {
    auto& work = *static_cast<HostWork*>(self);
    if (!work.mailbox->decision.needs_exact_sum) return;
    work.mailbox->exact = work.passes.sum_exactly(work.pieces.list(), work.task.measure.order == Order::two);
  }

  static void finish(void* self) {
    auto& work = *static_cast<HostWork*>(self);
    const Edit change{Edit::Kind::scale, work.mailbox->decision.scale};
    if (work.scales && !change.changes_nothing()) work.passes.edit(work.pieces.list(), change);
    work.pending = false;
  }
};

class HostWorkQueue {
 public:
  /// Allocates only while more calls are pending than ever were before.
  HostWork& next_work(const GradTable& table, const Cores& cores) {
    HostWork* work = nullptr;
    for (const auto& candidate : pool_) work = candidate->pending ? work : candidate.get();
    if (work == nullptr) work = pool_.emplace_back(std::make_unique<HostWork>()).get();
    work->pieces.clear();
    for (const Piece& piece : table.on_host.pieces) work->pieces.pieces.push_back(piece);
    for (const Strides& strides : table.on_host.strides) work->pieces.strides.push_back(strides);
    work->pieces.length = table.on_host.length;
    work->passes.enable(table.list.kernels);
    work->passes.prepare(work->pieces.list(), cores);
    work->pending = true;
    return *work;
  }

  /// Runs a host function while what `enqueue` puts on `stream` runs. Later work waits for both.
  template <class Enqueue>
  void beside(cudaStream_t stream, cudaHostFn_t function, HostWork& work, Enqueue enqueue) {
    order_streams(stream, side_.get(), event_);
    SHARDWISE_CUDA(cudaLaunchHostFunc, side_.get(), function, &work);
    enqueue();
    order_streams(side_.get(), stream, event_);
  }

 private:
  OwnedStream side_ = make_stream();
  Event event_ = make_event();
  std::vector<std::unique_ptr<HostWork>> pool_;
};

}  // namespace shardwise::detail
