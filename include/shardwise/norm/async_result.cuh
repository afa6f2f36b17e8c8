// Where an asynchronous call's result goes, and how the host waits for it.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "clip_decision.cuh"
#include "grad_table.hpp"

namespace shardwise {
namespace detail {

SHARDWISE_COLD inline std::string explain(Fault fault, int culprit) {
  if (fault == Fault::bad_input) return text({"rank ", culprit, " had bad input"});
  if (fault == Fault::calls_differ) {
    return text({"rank ", culprit, " made another call, or passed other options, than rank 0"});
  }
  return text({fault == Fault::lists_differ
                   ? "ranks that share tensors listed different ones, gave them different options, or hold unequal "
                     "copies of a parameter or its state"
                   : "replicated tensors differ between ranks",
               " (a blocking call says which)"});
}

/// What to wait for: the norm and the decision, or the whole call and its stream.
enum class Awaited : std::uint8_t { norm, call };

class AsyncResult {
 public:
  AsyncResult() { *on_host_ = {}; }

  /// The table of calls with neither a mesh nor a set.
  [[nodiscard]] GradTable& spare_table() { return spare_; }

  [[nodiscard]] gpu::ResultSlots slots() const { return {on_device_.get(), on_host_.get()}; }

  /// Each call starts with this. `mesh` may be null.
  void begin(const char* operation, std::shared_ptr<MeshState> mesh, int gpu, cudaStream_t stream, bool capturing) {
    // There is nowhere to leave a status, so the other ranks cannot be told.
    if (gpu != gpu_) fail<MeshFailure>({"the result was made on GPU ", gpu_, ", but this rank works on GPU ", gpu});
    operation_ = operation;
    mesh_ = std::move(mesh);
    stream_ = stream;
    capturing_ = capturing;
    in_graph_ |= capturing;
  }

  /// Keeps this rank's reasons for an error until the host has seen it.
  void note(const Problems& found) {
    Problems& kept = capturing_ ? problems_of_graph_ : problems_;
    if (!found.empty() && kept.empty()) kept = found;
  }

  /// Call the first after the kernel that writes the result, and the second after the last kernel.
  void mark_decided() const { record_each_run(decided_, stream_, capturing_); }
  void mark_finished() const {
    if (capturing_) record_each_run(replayed_, stream_, true);
  }

  [[nodiscard]] bool is_decided() const {
    require_call();
    const BesideCapture allowed;
    return is_ready(cudaEventQuery(decided_.get()), "cudaEventQuery") && on_host_->written;
  }

  /// Makes the next wait cover a stream.
  void follow(CudaStream stream) {
    const OnGpu on(gpu_);
    if (channel() != nullptr) order_streams(stream, channel()->stream(), make_event());
    if (channel() == nullptr) stream_ = stream;
  }

  void wait(Awaited awaited) const {
    require_call();
    const auto wait = [&] {
      const OnGpu on(gpu_);
      if (is_capturing(stream_)) refuse_blocking_under_capture();
      if (awaited == Awaited::norm || (channel() != nullptr && channel()->size() > 1)) wait_for_decision();
      if (awaited == Awaited::norm) return;
      if (in_graph_) wait_for(replayed_, channel());
      if (channel() != nullptr) return channel()->wait();
      SHARDWISE_CUDA(cudaStreamSynchronize, stream_);
    };
    mesh_ ? mesh_->run(operation_, wait) : wait();
    if (!on_host_->written) fail({operation_, " was captured in a graph, which has not been launched yet"});
  }

  /// Valid only after a wait.
  [[nodiscard]] bool has_failed() const { return on_host_->first_fault != Fault::none; }

  /// After a wait. Throws the first error since the last time, with any `more` reasons that this rank knows.
  const gpu::ResultOnHost& checked(const Problems& more = {}) {
    const Fault fault = on_host_->first_fault;
    const int culprit = on_host_->first_culprit;
    if (fault == Fault::none) return *on_host_;
    on_host_->first_fault = Fault::none;
    std::string message = text({operation_, ": nothing was changed, since ", explain(fault, culprit)});
    append_indented(message, "here: ", std::exchange(problems_, {}).lines() + more.lines());
    append_indented(message, "here, in a graph: ", problems_of_graph_.lines());
    throw Error(message);
  }

 private:
  [[nodiscard]] CudaChannel* channel() const { return mesh_ ? mesh_->cuda.get() : nullptr; }

  void wait_for_decision() const {
    try {
      wait_for(decided_, channel());
    } catch (const MeshFailure&) {
      if (!on_host_->sends_differ) throw;
    }
    if (!on_host_->sends_differ) return;
    std::string message =
        "the ranks' replicated gradients differ in number or size, or in check_replicas, so their transfers cannot "
        "finish; no parameter was changed";
    append_indented(message, "here: ", problems_.lines() + problems_of_graph_.lines());
    throw MeshFailure(message);
  }

  void require_call() const {
    if (operation_ == nullptr) fail({"this result has not been passed to a call yet"});
  }

  std::shared_ptr<MeshState> mesh_;
  DeviceMemory<gpu::ResultOnDevice> on_device_ = allocate_on_gpu<gpu::ResultOnDevice>();
  PinnedMemory<gpu::ResultOnHost> on_host_ = allocate_pinned<gpu::ResultOnHost>();
  int gpu_ = current_gpu();
  Event decided_ = make_event();
  Event replayed_ = make_event();
  const char* operation_ = nullptr;
  cudaStream_t stream_ = nullptr;
  bool capturing_ = false;  // during the latest call
  bool in_graph_ = false;   // during any call
  Problems problems_;
  Problems problems_of_graph_;  // these stay, since each replay fails alike
  GradTable spare_;
};

/// What the results of asynchronous clips and steps have in common.
class DeviceResult {
 public:
  /// In device memory, for kernels that follow the call in stream order.
  [[nodiscard]] const DeviceClip* device_data() const { return &state_->slots().device->clip; }

  /// The scale as a float in device memory, for the trainer's own optimizer kernels. It is 0 if the step is skipped.
  [[nodiscard]] const float* device_scale() const { return &state_->slots().device->scale; }

  /// In device memory: whether the step is skipped, because a norm is not finite or too large, or after an error.
  [[nodiscard]] const bool* device_skipped() const { return &state_->slots().device->skipped; }

  /// Whether the latest call or replay has got as far as its norm. It does not wait.
  [[nodiscard]] bool norm_ready() const { return state_->is_decided(); }

 protected:
  std::unique_ptr<AsyncResult> state_ = std::make_unique<AsyncResult>();
};

}  // namespace detail
}  // namespace shardwise
