// The steps of an asynchronous clip. They are only enqueued, and every decision is taken on the device.
#pragma once

#include <memory>
#include <string>

#include "../../kernels/cuda/passes.cuh"
#include "../../kernels/cuda/verdict.hpp"
#include "offload_async.hpp"
#include "protocol.hpp"

namespace shardwise::detail {

/// Where a call's result goes, and what is needed to wait for it.
struct AsyncResult {
  std::shared_ptr<MeshState> mesh;
  DeviceMemory<DeviceClip> clip = allocate_on_gpu<DeviceClip>();
  PinnedMemory<gpu::Outcome> outcome = allocate_pinned<gpu::Outcome>();
  int gpu = current_gpu();
  const char* operation = nullptr;
  cudaStream_t stream = nullptr;
  Problems problems;  // this rank's, until the host has seen the error
  GradTable spare;    // for calls with neither a mesh nor a set
};

struct AsyncScratch final : gpu::Passes::Extra {
  /// The last slot of each array is this rank's own, before the gather.
  explicit AsyncScratch(int rank_count)
      : ranks(rank_count),
        records(allocate_on_gpu<Record>(ranks + 1)),
        exact_sums(allocate_on_gpu<ExactSum>(ranks + 1)) {}

  int ranks;
  DeviceMemory<Record> records;
  DeviceMemory<ExactSum> exact_sums;
  DeviceMemory<gpu::Verdict> verdict = allocate_on_gpu<gpu::Verdict>();
  PinnedMemory<HostMailbox> mailbox = allocate_pinned<HostMailbox>();
  std::unique_ptr<HostSide> host;
};

class AsyncClip {
 public:
  AsyncClip(const Call& call, GradTable& table, MeshState* mesh, AsyncResult& result)
      : call_(call),
        table_(table),
        mesh_(mesh),
        channel_(mesh != nullptr ? mesh->cuda.get() : nullptr),
        result_(result),
        passes_(passes_of(table, channel_)),
        on_gpu_(passes_.gpu()),
        task_(call.task(table.has_copies)),
        scratch_(scratch_of(passes_, channel_ != nullptr ? channel_->size() : 1)) {}

  void enqueue() {
    const ProfilerRange range(&passes_, call_.operation);
    if (!table_.problems.empty() || !table_.uses_cuda()) passes_.load({}, {}, table_.streams);
    const bool capturing = passes_.streams.capturing();
    Problems problems;
    if (capturing && !table_.on_host.pieces.empty()) refuse_host_tensors(problems);
    if (call_.options.statistics != nullptr) problems.add({"statistics need a blocking call"});
    if (result_.gpu != passes_.gpu()) {
      // There is nowhere to leave a status, so the other ranks cannot be told.
      fail<MeshFailure>({"the result was made on GPU ", result_.gpu, ", but this rank works on GPU ", passes_.gpu()});
    }
    const Agreement agreement = propose(call_, table_, problems);
    if (problems.empty() && !table_.on_host.pieces.empty()) board_host_work();
    if (!problems.empty() && result_.problems.empty()) result_.problems = problems;
    result_.operation = call_.operation;
    result_.stream = passes_.streams.work();

    passes_.begin(capturing);
    measure_and_decide(agreement);
    settle_and_publish();
    with_host(HostFlight::finish, [&] {
      if (call_.writes) passes_.enqueue_edit({}, &result_.clip->scale);
    });
    passes_.streams.release(capturing);
  }

 private:
  static gpu::Passes& passes_of(GradTable& table, CudaChannel* channel) {
    if (!table.device) table.device = gpu::Passes::make(channel);
    return static_cast<gpu::Passes&>(*table.device);
  }

  static AsyncScratch& scratch_of(gpu::Passes& passes, int ranks) {
    if (!passes.extra) passes.extra = std::make_unique<AsyncScratch>(ranks);
    return static_cast<AsyncScratch&>(*passes.extra);
  }

  void refuse_host_tensors(Problems& problems) const {
    for (const Entry& entry : table_.list.entries) {
      if (entry.memory.on_cuda || entry.count() == 0) continue;
      problems.add({entry.label(), " is on the host, which a CUDA graph cannot hold; pin it and pass a sw::cuda_span"});
    }
  }

  void board_host_work() {
    if (channel_ != nullptr) mesh_->follow_offloads();
    if (!scratch_.host) scratch_.host = std::make_unique<HostSide>();
    flight_ = &scratch_.host->next_flight(table_, table_.cores_on(mesh_));
    flight_->task = task_;
    flight_->scales = call_.writes;
    flight_->mailbox = scratch_.mailbox.get();
  }

  template <class Enqueue>
  void with_host(cudaHostFn_t function, Enqueue enqueue) {
    if (flight_ == nullptr) return enqueue();
    scratch_.host->beside(passes_.streams.work(), function, *flight_, enqueue);
  }

  void merge_host(Record* record, ExactSum* exact) {
    if (flight_ == nullptr) return;
    HostMailbox* mailbox = scratch_.mailbox.get();
    launch(gpu::MergeKernel{
        {}, record, exact, scratch_.verdict.get(), &mailbox->measurement, &mailbox->exact, task_.measure.p});
  }

  /// Returns where all ranks' values are.
  template <class T>
  T* gather(T* all) {
    T* mine = all + scratch_.ranks;
    if (scratch_.ranks == 1) return mine;
    channel_->all_gather(mine, all, sizeof(T));
    return all;
  }

  template <class Kernel>
  void launch(const Kernel& kernel) {
    gpu::launch(kernel, 1, passes_.streams.work());
  }

  void measure_and_decide(const Agreement& agreement) {
    Record* mine = scratch_.records.get() + scratch_.ranks;
    with_host(HostFlight::measure, [&] { passes_.enqueue_measure(task_.measure, agreement, mine); });
    merge_host(mine, nullptr);
    launch(gpu::DecideKernel{gather(scratch_.records.get()), scratch_.ranks, task_, scratch_.verdict.get(),
                             &scratch_.mailbox->decision});
  }

  void settle_and_publish() {
    ExactSum* mine = scratch_.exact_sums.get() + scratch_.ranks;
    with_host(HostFlight::sum_exactly, [&] {
      passes_.enqueue_exact_sum(task_.measure.order == Order::two, mine, &scratch_.verdict->decision.needs_exact_sum);
    });
    merge_host(nullptr, mine);
    launch(gpu::PublishKernel{{},
                              scratch_.verdict.get(),
                              gather(scratch_.exact_sums.get()),
                              scratch_.ranks,
                              task_,
                              result_.clip.get(),
                              result_.outcome.get(),
                              &scratch_.mailbox->decision});
  }

  const Call& call_;
  GradTable& table_;
  MeshState* mesh_;
  CudaChannel* channel_;
  AsyncResult& result_;
  gpu::Passes& passes_;
  OnGpu on_gpu_;
  NormTask task_;
  AsyncScratch& scratch_;
  HostFlight* flight_ = nullptr;
};

SHARDWISE_COLD inline std::string explain(const gpu::Outcome& outcome) {
  if (outcome.status == gpu::Status::bad_input) return text({"rank ", outcome.culprit, " had bad input"});
  if (outcome.status == gpu::Status::calls_differ) {
    return text({"rank ", outcome.culprit, " made another call, or passed other options, than rank 0"});
  }
  return text({outcome.status == gpu::Status::lists_differ ? "ranks that share tensors listed different ones"
                                                           : "replicated tensors differ between ranks",
               " (a blocking grad_norm on the same gradients names them)"});
}

}  // namespace shardwise::detail
