// The host's part in an asynchronous call: passes over offloaded gradients, as host functions on a side stream.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "../core/cuda_runtime.hpp"
#include "clip_decision.hpp"
#include "table.hpp"

namespace shardwise::detail {

/// Pinned memory through which host functions and kernels hand each other results, in stream order.
struct HostMailbox {
  Measurement measurement;
  ExactSum exact;
  Decision decision;
};

/// One call's host work. It has its own copy of the list, since later calls may change the table before it runs.
struct HostFlight {
  Pieces pieces;
  HostPasses passes;
  NormTask task;
  bool scales = false;
  HostMailbox* mailbox = nullptr;
  std::atomic<bool> pending = false;

  static void measure(void* self) {
    auto& flight = *static_cast<HostFlight*>(self);
    flight.mailbox->measurement = flight.passes.measure(flight.pieces.list(), flight.task.measure);
  }

  static void sum_exactly(void* self) {
    auto& flight = *static_cast<HostFlight*>(self);
    if (!flight.mailbox->decision.needs_exact_sum) return;
    flight.mailbox->exact = flight.passes.sum_exactly(flight.pieces.list(), flight.task.measure.order == Order::two);
  }

  static void finish(void* self) {
    auto& flight = *static_cast<HostFlight*>(self);
    const Edit change{Edit::Kind::scale, flight.mailbox->decision.scale};
    if (flight.scales && !change.changes_nothing()) flight.passes.edit(flight.pieces.list(), change);
    flight.pending = false;
  }
};

class HostSide {
 public:
  /// Allocates only while more calls are pending than ever were before.
  HostFlight& next_flight(const GradTable& table, const Cores& cores) {
    HostFlight* flight = nullptr;
    for (const auto& candidate : flights_) flight = candidate->pending ? flight : candidate.get();
    if (flight == nullptr) flight = flights_.emplace_back(std::make_unique<HostFlight>()).get();
    flight->pieces.clear();
    for (const Piece& piece : table.on_host.pieces) flight->pieces.pieces.push_back(piece);
    for (const Strides& strides : table.on_host.strides) flight->pieces.strides.push_back(strides);
    flight->pieces.length = table.on_host.length;
    flight->passes.enable(table.list.kernels);
    flight->passes.prepare(flight->pieces.list(), cores);
    flight->pending = true;
    return *flight;
  }

  /// Runs a host function while what `enqueue` puts on `work` runs. Later work waits for both.
  template <class Enqueue>
  void beside(cudaStream_t work, cudaHostFn_t function, HostFlight& flight, Enqueue enqueue) {
    order_streams(work, side_.get(), event_);
    SHARDWISE_CUDA(cudaLaunchHostFunc, side_.get(), function, &flight);
    enqueue();
    order_streams(side_.get(), work, event_);
  }

 private:
  OwnedStream side_ = make_stream();
  Event event_ = make_event();
  std::vector<std::unique_ptr<HostFlight>> flights_;
};

}  // namespace shardwise::detail
