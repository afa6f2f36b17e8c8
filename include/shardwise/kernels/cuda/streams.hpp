// Orders the library's work among the streams on which the trainer uses its tensors.
#pragma once

#include <span>

#include "../../core/array.hpp"
#include "../../core/cuda_runtime.hpp"

namespace shardwise::detail::gpu {

/// The library's work goes on the mesh's stream. If the mesh has none, it goes on the first tensor's.
class Streams {
 public:
  explicit Streams(WorkStream* mesh) : mesh_(mesh), work_(mesh != nullptr ? mesh->stream() : nullptr) {}
  Streams(const Streams&) = delete;
  Streams& operator=(const Streams&) = delete;

  /// Waits for asynchronous calls, which use their owner's memory.
  ~Streams() {
    try {
      wait_for_calls();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): after a fault, nothing is left running
    }
  }

  void set(std::span<const CudaStream> user_streams) {
    user_streams_.clear();
    for (CudaStream stream : user_streams) user_streams_.push_back(stream);
    if (mesh_ == nullptr && !user_streams.empty()) work_ = user_streams[0];
  }

  [[nodiscard]] cudaStream_t work() const { return work_; }

  /// Marks the end of the latest asynchronous call or replay.
  [[nodiscard]] const Event& finished() const { return finished_; }

  /// Whether any of the streams is being captured in a graph.
  [[nodiscard]] bool capturing() const {
    bool any = is_capturing(work_);
    for (CudaStream stream : user_streams_) any = any || (stream != work_ && is_capturing(stream));
    return any;
  }

  /// The work stream waits for the trainer's. A graph cannot wait for streams outside it.
  void join(bool capturing) {
    joined_.clear();
    for (CudaStream stream : user_streams_) {
      if (stream != work_ && (!capturing || is_capturing(stream)))
        order_streams(joined_.push_back(stream), work_, event_);
    }
    // Scratch memory passes from one call to the next, which may be on another stream.
    if (!capturing && (in_graph_ || (unfinished_ && unfinished_on_ != work_))) follow_calls(work_);
  }

  /// Ends an asynchronous call: the trainer's streams wait for the work stream.
  void release(bool capturing) {
    record_each_run(finished_, work_, capturing);
    for (CudaStream stream : joined_) order_streams(work_, stream, event_);
    in_graph_ |= capturing;
    if (capturing) return;
    unfinished_ = true;
    unfinished_on_ = work_;
  }

  /// Makes a stream that is not being captured wait for the asynchronous calls and replays so far.
  void follow_calls(cudaStream_t stream) const { SHARDWISE_CUDA(cudaStreamWaitEvent, stream, finished_.get(), 0); }

  void wait() {
    if (mesh_ != nullptr) {
      mesh_->wait();
    } else {
      SHARDWISE_CUDA(cudaStreamSynchronize, work_);
    }
    unfinished_ = false;
  }

  /// Waits for the asynchronous calls and replays so far, without touching their streams, which may be gone.
  void wait_for_calls() const {
    if (unfinished_ || in_graph_) wait_for(finished_, mesh_);
  }

 private:
  WorkStream* mesh_;
  cudaStream_t work_;
  Array<CudaStream> user_streams_;
  Array<CudaStream> joined_;
  Event event_ = make_event();
  Event finished_ = make_event();
  bool unfinished_ = false;
  bool in_graph_ = false;  // if set, a replay may be running on any stream
  cudaStream_t unfinished_on_ = nullptr;
};

}  // namespace shardwise::detail::gpu
