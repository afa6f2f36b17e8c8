// The CUDA runtime's calls, checked, and its resources, owned. It needs the toolkit's headers but not nvcc.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <memory>
#include <tuple>
#include <type_traits>

#include "device.hpp"
#include "error.hpp"

namespace shardwise::detail {

/// A missing driver or a lack of memory is an `Error`. Anything else is a fault, which ends a mesh.
inline void check_cuda(cudaError_t code, const char* call) {
  if (code == cudaSuccess) return;
  cudaGetLastError();  // so that the trainer's next check does not find it
  if (code == cudaErrorInsufficientDriver || code == cudaErrorNoDevice || code == cudaErrorStubLibrary) {
    fail({"this call needs a GPU, but there is no usable CUDA driver or device (", cudaGetErrorString(code), ")"});
  }
  if (code == cudaErrorMemoryAllocation) fail({call, " failed: ", cudaGetErrorString(code)});
  fail<MeshFailure>({call, " failed: ", cudaGetErrorString(code)});
}

#define SHARDWISE_CUDA(function, ...) ::shardwise::detail::check_cuda(function(__VA_ARGS__), #function)

inline int current_gpu() {
  int gpu = 0;
  SHARDWISE_CUDA(cudaGetDevice, &gpu);
  return gpu;
}

/// Selects a GPU for a scope.
class OnGpu {
 public:
  explicit OnGpu(int gpu) : previous_(current_gpu()), changed_(gpu != previous_) {
    if (changed_) SHARDWISE_CUDA(cudaSetDevice, gpu);
  }
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu() {
    if (changed_) cudaSetDevice(previous_);
  }

 private:
  int previous_;
  bool changed_;
};

/// Lets this thread allocate and query for a scope, though a graph is being captured.
class BesideCapture {
 public:
  BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  BesideCapture(const BesideCapture&) = delete;
  BesideCapture& operator=(const BesideCapture&) = delete;
  ~BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

inline MemoryLocation locate_memory(const void* pointer) {
  cudaPointerAttributes attributes{};
  SHARDWISE_CUDA(cudaPointerGetAttributes, &attributes, pointer);
  using Kind = MemoryLocation::Kind;
  if (attributes.type == cudaMemoryTypeDevice) return {Kind::device, attributes.device};
  if (attributes.type == cudaMemoryTypeManaged) return {Kind::managed, attributes.device};
  return {attributes.type == cudaMemoryTypeHost ? Kind::pinned : Kind::pageable, 0};
}

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaError_t code = cudaStreamIsCapturing(stream, &status);
  if (code != cudaErrorStreamCaptureImplicit) check_cuda(code, "cudaStreamIsCapturing");
  // That code is what the default stream gives while another is being captured.
  if (code != cudaSuccess) cudaGetLastError();
  return code == cudaSuccess && status != cudaStreamCaptureStatusNone;
}

/// A number that no other capture has, or 0 if the stream is not being captured.
inline unsigned long long capture_id_of(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  if (is_capturing(stream)) SHARDWISE_CUDA(cudaStreamGetCaptureInfo, stream, &status, &id);
  return id;
}

[[noreturn]] inline void refuse_blocking_under_capture() {
  fail(
      {"a call that waits cannot be captured in a CUDA graph; use clip_grad_norm_async or step_async, and get() "
       "after the launch"});
}

/// Whether the work is done. Not being so is no error.
inline bool is_ready(cudaError_t code, const char* call) {
  if (code != cudaErrorNotReady) check_cuda(code, call);
  return code == cudaSuccess;
}

template <auto Release>
struct ReleaseWith {
  template <class Handle>
  void operator()(Handle* handle) const {
    const BesideCapture allowed;
    Release(handle);
  }
};

template <class T>
using DeviceMemory = std::unique_ptr<T, ReleaseWith<cudaFree>>;
template <class T>
using PinnedMemory = std::unique_ptr<T, ReleaseWith<cudaFreeHost>>;
using Event = std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, ReleaseWith<cudaEventDestroy>>;
using OwnedStream = std::unique_ptr<CUstream_st, ReleaseWith<cudaStreamDestroy>>;

/// Not initialised.
template <class T>
DeviceMemory<T> allocate_on_gpu(std::size_t count = 1) {
  const BesideCapture allowed;
  void* memory = nullptr;
  SHARDWISE_CUDA(cudaMalloc, &memory, count * sizeof(T));
  return DeviceMemory<T>(static_cast<T*>(memory));
}

/// Not initialised. With unified addressing, kernels reach it through the same pointer.
template <class T>
PinnedMemory<T> allocate_pinned(std::size_t count = 1) {
  const BesideCapture allowed;
  void* memory = nullptr;
  SHARDWISE_CUDA(cudaMallocHost, &memory, count * sizeof(T));
  return PinnedMemory<T>(static_cast<T*>(memory));
}

inline Event make_event() {
  cudaEvent_t event = nullptr;
  SHARDWISE_CUDA(cudaEventCreateWithFlags, &event, cudaEventDisableTiming);
  return Event(event);
}

inline OwnedStream make_stream() {
  cudaStream_t stream = nullptr;
  SHARDWISE_CUDA(cudaStreamCreateWithFlags, &stream, cudaStreamNonBlocking);
  return OwnedStream(stream);
}

/// Makes later work on `follower` wait for what `leader` holds now.
inline void order_streams(cudaStream_t leader, cudaStream_t follower, const Event& event) {
  if (leader == follower) return;
  SHARDWISE_CUDA(cudaEventRecord, event.get(), leader);
  SHARDWISE_CUDA(cudaStreamWaitEvent, follower, event.get(), 0);
}

/// Records an event now, or if the stream is being captured, at each replay of the graph.
inline void record_each_run(const Event& event, cudaStream_t stream, bool capturing) {
  SHARDWISE_CUDA(cudaEventRecordWithFlags, event.get(), stream,
                 capturing ? cudaEventRecordExternal : cudaEventRecordDefault);
}

/// Makes the graph that is capturing a stream hold a copy of `object` for as long as the graph or an instance of it
/// lives.
inline void keep_with_graph(cudaStream_t stream, const std::shared_ptr<void>& object) {
  cudaStreamCaptureStatus status{};
  cudaGraph_t graph = nullptr;
  SHARDWISE_CUDA(cudaStreamGetCaptureInfo, stream, &status, nullptr, &graph);
  cudaUserObject_t holder = nullptr;
  auto copy = std::make_unique<std::shared_ptr<void>>(object);
  const cudaHostFn_t release = [](void* kept) { delete static_cast<std::shared_ptr<void>*>(kept); };
  SHARDWISE_CUDA(cudaUserObjectCreate, &holder, copy.get(), release, 1, cudaUserObjectNoDestructorSync);
  std::ignore = copy.release();
  SHARDWISE_CUDA(cudaGraphRetainUserObject, graph, holder, 1, cudaGraphUserObjectMove);
}

/// Waits for an event, within the mesh's time-out unless that is null.
inline void wait_for(const Event& event, WorkStream* mesh) {
  const BesideCapture allowed;
  if (is_ready(cudaEventQuery(event.get()), "cudaEventQuery")) return;
  if (mesh != nullptr) mesh->wait_for(event.get());
  SHARDWISE_CUDA(cudaEventSynchronize, event.get());
}

inline void copy_async(void* to, const void* from, std::size_t bytes, cudaStream_t stream) {
  if (bytes > 0) SHARDWISE_CUDA(cudaMemcpyAsync, to, from, bytes, cudaMemcpyDefault, stream);
}

}  // namespace shardwise::detail
