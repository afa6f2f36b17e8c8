// The clip that never waits for the GPU, and that a CUDA graph can capture.
#pragma once

#include <memory>
#include <type_traits>
#include <utility>

#include "../comm/threads.hpp"
#include "clip.hpp"
#include "norm/protocol_async.cuh"

namespace shardwise {

/// Receives asynchronous clips' results. Make it once, with the rank's GPU selected, and keep it for as long as
/// a call or a graph that uses it may run.
class DeviceClipResult {
 public:
  DeviceClipResult() { *state_->outcome = {}; }

  /// In device memory, for kernels that follow the call in stream order.
  [[nodiscard]] const DeviceClip* device_data() const { return state_->clip.get(); }

  /// Waits for the stream of the latest call, and returns that call's result. It does not communicate.
  /// Throws the first error of any call since the last `get`. A call that failed wrote nothing.
  [[nodiscard]] ClipResult get() {
    detail::AsyncResult& state = *state_;
    if (state.operation == nullptr) detail::fail({"this DeviceClipResult has not been passed to a call yet"});
    const auto wait = [&] {
      if (state.mesh && state.mesh->cuda) return state.mesh->cuda->wait();
      const detail::OnGpu on(state.gpu);
      if (detail::is_capturing(state.stream)) detail::refuse_blocking_under_capture();
      SHARDWISE_CUDA(cudaStreamSynchronize, state.stream);
    };
    state.mesh ? state.mesh->run(state.operation, wait) : wait();
    const detail::gpu::Outcome outcome = *state.outcome;
    if (outcome.status == detail::gpu::Status::fine) return detail::result_of<float>(outcome.decision);
    state.outcome->status = detail::gpu::Status::fine;
    std::string message = detail::text({state.operation, ": nothing was changed, since ", detail::explain(outcome)});
    detail::append_indented(message, "here: ", std::exchange(state.problems, {}).lines());
    throw Error(message);
  }

  /// The same after a graph was launched on another stream than the one that captured it.
  [[nodiscard]] ClipResult get(CudaStream launched_on) {
    const detail::OnGpu on(state_->gpu);
    const bool on_mesh = state_->mesh && state_->mesh->cuda;
    if (on_mesh) detail::order_streams(launched_on, state_->mesh->cuda->stream(), detail::make_event());
    if (!on_mesh) state_->stream = launched_on;
    return get();
  }

  friend detail::AsyncResult& state_of(DeviceClipResult& result) { return *result.state_; }

 private:
  std::unique_ptr<detail::AsyncResult> state_ = std::make_unique<detail::AsyncResult>();
};

/// Its ranks can exchange records without the host.
template <class M>
concept StaysOnDevice = Serves<M, Cuda> || std::is_same_v<typename M::host_backend, Solo>;

namespace detail {

/// `mesh` is a null pointer for this process alone.
template <Use U, class M, class... G>
auto clip_async(const M& mesh, DeviceClipResult& out, const double& max_norm, const NormOptions& options,
                G&&... gradients) {
  if constexpr (require_gradients<U, G...>() && require_borrowed<!any_is<G...>(temporary)>() &&
                require_reduced<G...>()) {
    Call call = clip_call<U>(max_norm, options);
    call.operation = U == Use::write ? "clip_grad_norm_async" : "clip_scale_async";
    call.takes_partials = false;
    AsyncResult& result = state_of(out);
    const auto enqueue = [&](GradTable& table, MeshState* state) { AsyncClip(call, table, state, result).enqueue(); };
    if constexpr (AnyMesh<M>) {
      static_assert(StaysOnDevice<M>,
                    "shardwise: an asynchronous clip exchanges its record on the GPU; add sw::Nccl in make_mesh.");
      result.mesh = state_of(mesh);
      MeshState& state = *result.mesh;
      state.run(call.operation,
                [&] { enqueue(table_of(MeshScratch::of(state).table, &grid_of(mesh), &state, gradients...), &state); });
    } else if constexpr (require_plain<G...>()) {
      result.mesh = nullptr;
      enqueue(table_of(result.spare, nullptr, nullptr, gradients...), nullptr);
    }
  }
}

}  // namespace detail

/// Enqueues `clip_grad_norm`, with the same bits. It never waits, and allocates only on first seeing a list.
/// Collective. Errors suppress the write on all ranks, and are thrown by `out.get()`.
template <class MeshAxes, class... B, class... G>
auto clip_grad_norm_async(const Mesh<MeshAxes, B...>& mesh, DeviceClipResult& out, const double& max_norm,
                          NormOptions options, G&&... gradients) {
  detail::clip_async<detail::Use::write>(mesh, out, max_norm, options, std::forward<G>(gradients)...);
}

template <class MeshAxes, class... B, class... G>
auto clip_grad_norm_async(const Mesh<MeshAxes, B...>& mesh, DeviceClipResult& out, const double& max_norm,
                          G&&... gradients) {
  detail::clip_async<detail::Use::write>(mesh, out, max_norm, {}, std::forward<G>(gradients)...);
}

/// The same for plain tensors on one GPU.
template <class... G>
auto clip_grad_norm_async(DeviceClipResult& out, const double& max_norm, NormOptions options, G&&... gradients) {
  detail::clip_async<detail::Use::write>(nullptr, out, max_norm, options, std::forward<G>(gradients)...);
}

template <class... G>
auto clip_grad_norm_async(DeviceClipResult& out, const double& max_norm, G&&... gradients) {
  detail::clip_async<detail::Use::write>(nullptr, out, max_norm, {}, std::forward<G>(gradients)...);
}

/// Enqueues `clip_scale`: the scale is left at `out.device_data()`, and no gradient is written.
template <class MeshAxes, class... B, class... G>
auto clip_scale_async(const Mesh<MeshAxes, B...>& mesh, DeviceClipResult& out, const double& max_norm,
                      NormOptions options, G&&... gradients) {
  detail::clip_async<detail::Use::read>(mesh, out, max_norm, options, std::forward<G>(gradients)...);
}

template <class MeshAxes, class... B, class... G>
auto clip_scale_async(const Mesh<MeshAxes, B...>& mesh, DeviceClipResult& out, const double& max_norm,
                      G&&... gradients) {
  detail::clip_async<detail::Use::read>(mesh, out, max_norm, {}, std::forward<G>(gradients)...);
}

template <class... G>
auto clip_scale_async(DeviceClipResult& out, const double& max_norm, NormOptions options, G&&... gradients) {
  detail::clip_async<detail::Use::read>(nullptr, out, max_norm, options, std::forward<G>(gradients)...);
}

template <class... G>
auto clip_scale_async(DeviceClipResult& out, const double& max_norm, G&&... gradients) {
  detail::clip_async<detail::Use::read>(nullptr, out, max_norm, {}, std::forward<G>(gradients)...);
}

}  // namespace shardwise
