// The clip that never waits for the GPU, and that a CUDA graph can capture.
#pragma once

#include <memory>
#include <type_traits>
#include <utility>

#include "async_norm.cuh"
#include "async_result.cuh"
#include "clip.hpp"

namespace shardwise {

/// Receives the results of `clip_grad_norm_async` and `clip_scale_async`. Make it once, with the rank's GPU selected,
/// and keep it for as long as a call or a graph that uses it may run. It inherits these members, none of which waits:
///
/// | Member | Returns |
/// |---|---|
/// | `device_data()` | The address of a `DeviceClip` in device memory, for kernels that follow in stream order |
/// | `device_scale()` | The address of the scale as a float in device memory. It is 0 if the step is skipped. |
/// | `device_skipped()` | The address of a bool in device memory that says whether the step is skipped |
/// | `norm_ready()` | Whether the latest call or replay has got as far as its norm |
class DeviceClipResult : public detail::DeviceResult {
 public:
  /// Waits for the latest call or replay and for the call's stream, and returns its result. It does not communicate.
  /// Throws the first error of any call since the host last took a result. A call that failed wrote nothing.
  [[nodiscard]] ClipResult get() { return take(detail::Awaited::call); }

  /// Returns what `get()` does, and waits for `stream` too.
  [[nodiscard]] ClipResult get(CudaStream stream) {
    state_->follow(stream);
    return get();
  }

  /// Returns what `get()` does, but waits only for the norm: neither for the scaling nor for anything that was enqueued
  /// later.
  [[nodiscard]] ClipResult wait_for_norm() { return take(detail::Awaited::norm); }

  friend detail::AsyncResult& state_of(DeviceClipResult& result) { return *result.state_; }

 private:
  ClipResult take(detail::Awaited awaited) {
    state_->wait(awaited);
    return detail::result_of<float>(state_->checked().decision);
  }
};

namespace detail {

template <Use U>
NormCall async_clip_call(const double& max_norm, const NormOptions& options) {
  NormCall call = clip_call<U>(max_norm, options);
  call.operation = U == Use::write ? "clip_grad_norm_async" : "clip_scale_async";
  call.takes_partials = false;
  return call;
}

/// `mesh` may be null.
inline void enqueue_clip(const NormCall& call, GradTable& table, const std::shared_ptr<MeshState>& mesh,
                         AsyncKernels kernels, AsyncResult& result) {
  AsyncNorm norm(call, table, mesh.get(), kernels);
  const ProfilerRange range(&norm.passes(), call.operation);
  gpu::Streams& streams = norm.passes().streams();
  const bool capturing = streams.capturing();
  result.begin(call.operation, mesh, norm.passes().gpu(), streams.work(), capturing);
  streams.join(capturing);
  Problems problems;
  norm.enqueue_decision({.stream = streams.work(), .capturing = capturing, .result = result.slots()}, problems);
  result.note(problems);
  result.mark_decided();
  norm.enqueue_scaling();
  result.mark_finished();
  streams.release(capturing);
}

/// `mesh` is a null pointer for this process alone.
template <Use U, class M, class... G>
auto clip_async(const M& mesh, DeviceClipResult& out, const double& max_norm, const NormOptions& options,
                G&&... gradients) {
  if constexpr (require_gradients<U, G...>() && require_borrowed<!any_is<G...>(temporary)>() &&
                require_reduced<G...>()) {
    const NormCall call = async_clip_call<U>(max_norm, options);
    AsyncResult& result = state_of(out);
    const AsyncKernels kernels = AsyncKernels::of<M>();
    if constexpr (AnyMesh<M>) {
      require_device_route<M>();
      MeshState& state = *state_of(mesh);
      state.run(call.operation, [&] {
        GradTable& table = table_of(state.scratch.get<GradTable>(), &grid_of(mesh), &state, gradients...);
        enqueue_clip(call, table, state_of(mesh), kernels, result);
      });
    } else if constexpr (require_plain<G...>()) {
      enqueue_clip(call, table_of(result.spare_table(), nullptr, nullptr, gradients...), nullptr, kernels, result);
    }
  }
}

}  // namespace detail

/// Enqueues `clip_grad_norm`, with the same bits, and leaves its result in `out`. It never waits, and allocates only on
/// first seeing a list. Collective. An error suppresses the write on all ranks, and is thrown by `out.get()`.
template <class MeshAxes, class... B, class... G>
auto clip_grad_norm_async(const Mesh<MeshAxes, B...>& mesh, DeviceClipResult& out, const double& max_norm,
                          NormOptions options, G&&... gradients) {
  detail::clip_async<detail::Use::write>(mesh, out, max_norm, options, std::forward<G>(gradients)...);
}

/// Calls `clip_grad_norm_async` over `mesh` with the default `NormOptions`. Collective.
template <class MeshAxes, class... B, class... G>
auto clip_grad_norm_async(const Mesh<MeshAxes, B...>& mesh, DeviceClipResult& out, const double& max_norm,
                          G&&... gradients) {
  detail::clip_async<detail::Use::write>(mesh, out, max_norm, {}, std::forward<G>(gradients)...);
}

/// Enqueues `clip_grad_norm` for plain `gradients` on one GPU, and leaves its result in `out`. It neither waits nor
/// communicates. An error suppresses the write, and is thrown by `out.get()`.
template <class... G>
auto clip_grad_norm_async(DeviceClipResult& out, const double& max_norm, NormOptions options, G&&... gradients) {
  detail::clip_async<detail::Use::write>(nullptr, out, max_norm, options, std::forward<G>(gradients)...);
}

/// Calls `clip_grad_norm_async` on one GPU, with the default `NormOptions`. It does not communicate.
template <class... G>
auto clip_grad_norm_async(DeviceClipResult& out, const double& max_norm, G&&... gradients) {
  detail::clip_async<detail::Use::write>(nullptr, out, max_norm, {}, std::forward<G>(gradients)...);
}

/// Enqueues `clip_scale`, and leaves the scale at `out.device_scale()` and `out.device_data()`. No gradient is written.
/// Collective. An error is thrown by `out.get()`.
template <class MeshAxes, class... B, class... G>
auto clip_scale_async(const Mesh<MeshAxes, B...>& mesh, DeviceClipResult& out, const double& max_norm,
                      NormOptions options, G&&... gradients) {
  detail::clip_async<detail::Use::read>(mesh, out, max_norm, options, std::forward<G>(gradients)...);
}

/// Calls `clip_scale_async` over `mesh` with the default `NormOptions`. Collective.
template <class MeshAxes, class... B, class... G>
auto clip_scale_async(const Mesh<MeshAxes, B...>& mesh, DeviceClipResult& out, const double& max_norm,
                      G&&... gradients) {
  detail::clip_async<detail::Use::read>(mesh, out, max_norm, {}, std::forward<G>(gradients)...);
}

/// Enqueues `clip_scale` for plain `gradients` on one GPU, and leaves its result in `out`. It neither waits nor
/// communicates. An error is thrown by `out.get()`.
template <class... G>
auto clip_scale_async(DeviceClipResult& out, const double& max_norm, NormOptions options, G&&... gradients) {
  detail::clip_async<detail::Use::read>(nullptr, out, max_norm, options, std::forward<G>(gradients)...);
}

/// Calls `clip_scale_async` on one GPU, with the default `NormOptions`. It does not communicate.
template <class... G>
auto clip_scale_async(DeviceClipResult& out, const double& max_norm, G&&... gradients) {
  detail::clip_async<detail::Use::read>(nullptr, out, max_norm, {}, std::forward<G>(gradients)...);
}

}  // namespace shardwise
