// One NCCL communicator and stream: its calls, its errors and its time-out.
#pragma once

#include <nccl.h>

#include <algorithm>
#include <cstddef>
#include <exception>
#include <span>
#include <thread>
#include <utility>

#include "../core/cuda_runtime.hpp"
#include "backend.hpp"

namespace shardwise::detail {

class NcclLink {
 public:
  /// Borrows a communicator.
  NcclLink(ncclComm_t comm, cudaStream_t stream, Timeout timeout)
      : comm_(comm), stream_(stream), timeout_(checked_timeout(timeout)) {
    if (comm == nullptr) fail({"sw::Nccl needs a communicator, but got a null one"});
    describe();
  }

  /// Makes a communicator on the current GPU. Collective.
  NcclLink(const ncclUniqueId& id, int rank, int size, cudaStream_t stream, Timeout timeout)
      : stream_(stream), timeout_(checked_timeout(timeout)), owned_(true) {
    // A non-blocking communicator enqueues from a thread of its own.
    if (stream == cudaStreamPerThread)
      fail({"a communicator that sw::Nccl makes cannot use cudaStreamPerThread; create a stream"});
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;  // only then can setting up be given a deadline
    complete(ncclCommInitRankConfig(&comm_, size, id, rank, &config), "ncclCommInitRankConfig");
    describe();
  }

  NcclLink(const NcclLink&) = delete;
  NcclLink& operator=(const NcclLink&) = delete;

  ~NcclLink() {
    if (owned_) close();
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int gpu() const { return gpu_; }
  [[nodiscard]] cudaStream_t stream() const { return stream_; }
  [[nodiscard]] ncclComm_t communicator() const { return comm_; }

  void exchange(std::span<const Send> sends, std::span<const Receive> receives) {
    require_alive();
    const OnGpu on(gpu_);
    complete(ncclGroupStart(), "ncclGroupStart");
    // The group must be closed whatever happens inside it.
    ncclResult_t result = ncclSuccess;
    const auto note = [&result](ncclResult_t code) {
      result = code == ncclSuccess || code == ncclInProgress ? result : code;
    };
    for (const Send& send : sends) note(ncclSend(send.data, send.bytes, ncclUint8, send.peer, comm_, stream_));
    for (const Receive& receive : receives)
      note(ncclRecv(receive.data, receive.bytes, ncclUint8, receive.peer, comm_, stream_));
    const ncclResult_t closed = ncclGroupEnd();
    complete(result != ncclSuccess ? result : closed, "ncclSend or ncclRecv");
    note_work();
  }

  void all_gather(const void* mine, void* all, std::size_t bytes) {
    require_alive();
    const OnGpu on(gpu_);
    complete(ncclAllGather(mine, all, bytes, ncclUint8, comm_, stream_), "ncclAllGather");
    note_work();
  }

  void wait() {
    const OnGpu on(gpu_);
    if (comm_ != nullptr && is_capturing(stream_)) refuse_blocking_under_capture();
    poll([&] { return cudaStreamQuery(stream_); });
  }

  void wait_for(cudaEvent_t event) {
    const OnGpu on(gpu_);
    poll([&] { return cudaEventQuery(event); });
  }

  /// Waits, within the time-out, only if something is pending: the trainer may have destroyed its idle handles.
  void drain() noexcept {
    try {
      const BesideCapture allowed;
      if (comm_ != nullptr && finished_ && !is_ready(cudaEventQuery(finished_.get()), "cudaEventQuery")) wait();
    } catch (const std::exception&) {
      abort();
    }
  }

  /// Stops pending operations and frees the communicator, even a borrowed one.
  void abort() noexcept { let_go(ncclCommAbort); }

 private:
  // Aborting could drop a message that a peer has yet to get, so a healthy communicator first gets a while to finish.
  void close() noexcept {
    drain();
    if (comm_ == nullptr || std::uncaught_exceptions() > 0) return abort();
    if (captured_) return let_go(ncclCommDestroy);
    const Deadline deadline(std::min<Timeout>(timeout_, std::chrono::seconds(10)));
    ncclResult_t code = ncclCommFinalize(comm_);
    for (; code == ncclInProgress && !deadline.passed(); code = state()) std::this_thread::yield();
    let_go(code == ncclSuccess ? ncclCommDestroy : ncclCommAbort);
  }

  /// Synchronising would wait for ever on a dead peer.
  template <class Query>
  void poll(Query query) {
    require_alive();
    const Deadline deadline(timeout_);
    while (!is_ready(query(), "waiting for the GPU")) keep_waiting(state(), deadline, "an NCCL operation");
    // After an error, NCCL may let its kernels end without their results.
    if (const ncclResult_t code = state(); code != ncclSuccess) complete(code, "an NCCL operation");
  }

  void describe() {
    complete(ncclCommUserRank(comm_, &rank_), "ncclCommUserRank");
    complete(ncclCommCount(comm_, &size_), "ncclCommCount");
    complete(ncclCommCuDevice(comm_, &gpu_), "ncclCommCuDevice");
  }

  void require_alive() const {
    if (comm_ == nullptr) fail<MeshFailure>({"an earlier failure aborted this NCCL communicator"});
  }

  void note_work() {
    if (is_capturing(stream_)) return static_cast<void>(captured_ = true);
    if (!finished_) finished_ = make_event();
    SHARDWISE_CUDA(cudaEventRecord, finished_.get(), stream_);
  }

  /// Once a graph has captured the communicator, NCCL's release waits until that graph is destroyed.
  void let_go(ncclResult_t (*release)(ncclComm_t)) noexcept {
    ncclComm_t comm = std::exchange(comm_, nullptr);
    if (comm != nullptr && !captured_) release(comm);
    if (comm != nullptr && captured_) std::thread(release, comm).detach();
  }

  ncclResult_t state() {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asked = ncclCommGetAsyncError(comm_, &state);
    return asked != ncclSuccess ? asked : state;
  }

  void keep_waiting(ncclResult_t code, const Deadline& deadline, const char* what) {
    if (code != ncclSuccess && code != ncclInProgress) {
      const std::string reason =
          text({what, " failed: ", ncclGetErrorString(code), " (", ncclGetLastError(comm_), ")"});
      abort();
      throw MeshFailure(reason);
    }
    if (deadline.passed()) {
      abort();
      deadline.expire(what);
    }
    std::this_thread::yield();
  }

  /// A non-blocking communicator may still be enqueueing when a call returns.
  void complete(ncclResult_t code, const char* call) {
    if (code == ncclSuccess) return;
    for (const Deadline deadline(timeout_); code != ncclSuccess; code = state()) keep_waiting(code, deadline, call);
  }

  ncclComm_t comm_ = nullptr;
  cudaStream_t stream_;
  Timeout timeout_;
  bool owned_ = false;
  bool captured_ = false;
  Event finished_;
  int rank_ = 0;
  int size_ = 1;
  int gpu_ = 0;
};

}  // namespace shardwise::detail
