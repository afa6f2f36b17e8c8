// A stand-in for the CUDA runtime, so that the real host code and the kernels' logic run on a CPU.
// Its streams run as late as they may, so a missing wait reads stale memory. It says nothing about a real GPU.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <functional>
#include <memory>

#define SHARDWISE_CUDA_STANDIN
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming, performance-enum-size): CUDA's own names
#define __global__
#define __host__
#define __device__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)

struct dim3 {
  dim3(unsigned count = 1) : x(count) {}
  unsigned x;
};
inline const dim3 threadIdx, blockIdx, gridDim;
inline void __syncthreads() {}

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorInsufficientDriver,
  cudaErrorStubLibrary,
  cudaErrorNoDevice,
  cudaErrorNotReady,
  cudaErrorIllegalAddress,
  cudaErrorStreamCaptureImplicit,
  cudaErrorStreamCaptureUnsupported,
  cudaErrorStreamCaptureIsolation,
  cudaErrorStreamCaptureUnjoined,
};
enum cudaMemoryType { cudaMemoryTypeUnregistered, cudaMemoryTypeHost, cudaMemoryTypeDevice, cudaMemoryTypeManaged };
enum cudaMemcpyKind { cudaMemcpyDefault };
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
inline constexpr unsigned cudaEventDisableTiming = 2;
inline constexpr unsigned cudaStreamNonBlocking = 1;

using cudaStream_t = struct CUstream_st*;
inline CUstream_st* const cudaStreamPerThread = reinterpret_cast<cudaStream_t>(2);  // NOLINT
using cudaEvent_t = struct CUevent_st*;
using cudaGraph_t = struct CUgraph_st*;
using cudaGraphExec_t = cudaGraph_t;
using cudaHostFn_t = void (*)(void*);

struct cudaPointerAttributes {
  cudaMemoryType type;
  int device;
};

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  cudaStream_t stream;
};

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetLastError();
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* gpu);
cudaError_t cudaSetDevice(int gpu);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int gpu);
cudaError_t cudaMalloc(void** memory, std::size_t bytes);
cudaError_t cudaMallocHost(void** memory, std::size_t bytes);
cudaError_t cudaMallocManaged(void** memory, std::size_t bytes);
cudaError_t cudaMallocAsync(void** memory, std::size_t bytes, cudaStream_t stream);
cudaError_t cudaFreeAsync(void* memory, cudaStream_t stream);
cudaError_t cudaFree(void* memory);
cudaError_t cudaFreeHost(void* memory);
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer);
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind, cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamQuery(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventQuery(cudaEvent_t event);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status);
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph);
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph, unsigned long long flags);
cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable);
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming, performance-enum-size)

namespace standin {

/// What this thread has asked of the runtime.
struct Counts {
  int calls = 0;
  int launches = 0;
  int waits = 0;
  int allocations = 0;
  int nccl_calls = 0;
  int open_ranges = 0;
  int ranges = 0;
  std::size_t device_bytes = 0;
  std::size_t copied_bytes = 0;
};
Counts& counts();

/// This thread's later calls fail with this, until it is set back to success.
void break_runtime(cudaError_t error);
void set_multiprocessors(int count);

/// `attempt` is retried until it returns true. It runs under the stand-in's one lock.
cudaError_t enqueue(cudaStream_t stream, std::function<bool()> attempt);

}  // namespace standin

/// Runs a kernel's phases block by block and thread by thread. Both go backwards, and shared memory starts
/// as garbage, so that a missing barrier or initialisation shows.
template <class Kernel>
// NOLINTNEXTLINE(readability-identifier-naming)
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (* /*shell*/)(Kernel), const Kernel& kernel) {
  static_assert(sizeof(Kernel) <= 32764 && sizeof(typename Kernel::Shared) <= std::size_t{48} * 1024);
  const auto blocks = static_cast<int>(config->gridDim.x);
  const auto threads = static_cast<int>(config->blockDim.x);
  if (blocks < 1) return cudaErrorInvalidValue;
  ++standin::counts().launches;
  return standin::enqueue(config->stream, [=] {
    const auto shared = std::make_unique<typename Kernel::Shared>();
    for (int block = blocks - 1; block >= 0 && !kernel.idle(); --block) {
      std::memset(static_cast<void*>(shared.get()), 0xff, sizeof *shared);
      for (int phase = 0; phase < Kernel::phases; ++phase) {
        for (int thread = threads - 1; thread >= 0; --thread) kernel.step(phase, {thread, block, blocks}, *shared);
      }
    }
    return true;
  });
}
