// Orders the library's work among the streams on which the trainer uses its tensors.
#pragma once

#include <span>

#include "../../core/array.hpp"
#include "../../core/cuda_runtime.hpp"

namespace shardwise::detail::gpu {

/// Work goes on the mesh's stream, or without one, on the first tensor's.
class Streams {
 public:
  explicit Streams(WorkStream* mesh) : mesh_(mesh), work_(mesh != nullptr ? mesh->stream() : nullptr) {}

  void set(std::span<const CudaStream> trainers) {
    trainers_.clear();
    for (CudaStream stream : trainers) trainers_.push_back(stream);
    if (mesh_ == nullptr && !trainers.empty()) work_ = trainers[0];
  }

  [[nodiscard]] cudaStream_t work() const { return work_; }

  /// Whether any of the streams is being captured in a graph.
  [[nodiscard]] bool capturing() const {
    bool any = is_capturing(work_);
    for (CudaStream stream : trainers_) any = any || (stream != work_ && is_capturing(stream));
    return any;
  }

  /// The work stream waits for the trainer's. A graph cannot wait for streams outside it.
  void join(bool capturing) {
    joined_.clear();
    for (CudaStream stream : trainers_) {
      if (stream != work_ && (!capturing || is_capturing(stream)))
        order_streams(joined_.push_back(stream), work_, event_);
    }
    // Scratch memory passes from one call to the next, which may be on another stream.
    if (!capturing && unfinished_ && unfinished_on_ != work_)
      SHARDWISE_CUDA(cudaStreamWaitEvent, work_, finished_.get(), 0);
  }

  /// Ends an asynchronous call: the trainer's streams wait for the work stream.
  void release(bool capturing) {
    for (CudaStream stream : joined_) order_streams(work_, stream, event_);
    if (capturing) return;
    SHARDWISE_CUDA(cudaEventRecord, finished_.get(), work_);
    unfinished_ = true;
    unfinished_on_ = work_;
  }

  void wait() {
    if (mesh_ != nullptr) {
      mesh_->wait();
    } else {
      SHARDWISE_CUDA(cudaStreamSynchronize, work_);
    }
    unfinished_ = false;
  }

  /// Waits for asynchronous calls, without touching an idle stream, which may be gone.
  void drain() {
    const BesideCapture allowed;
    if (!unfinished_ || is_ready(cudaEventQuery(finished_.get()), "cudaEventQuery")) return;
    if (mesh_ != nullptr) return mesh_->wait();
    SHARDWISE_CUDA(cudaEventSynchronize, finished_.get());
  }

 private:
  WorkStream* mesh_;
  cudaStream_t work_;
  Array<CudaStream> trainers_;
  Array<CudaStream> joined_;
  Event event_ = make_event();
  Event finished_ = make_event();
  bool unfinished_ = false;
  cudaStream_t unfinished_on_ = nullptr;
};

}  // namespace shardwise::detail::gpu
