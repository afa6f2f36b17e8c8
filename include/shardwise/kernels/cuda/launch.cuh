// The one `__global__` function, and how it is launched.
//
// A kernel is a struct of arguments with a `Shared` type, a number of `phases` that barriers separate, and a
// host-and-device `step(phase, place, shared)`. So all of a kernel's logic can also run on a host, thread by thread.
#pragma once

#include <nvtx3/nvToolsExt.h>

#include "../../core/cuda_runtime.hpp"
#include "place.hpp"

namespace shardwise::detail::gpu {

template <class Kernel>
__global__ void __launch_bounds__(block_threads, blocks_per_multiprocessor)
    run_phases(const __grid_constant__ Kernel kernel) {
  // As bytes, because shared variables cannot have initialisers.
  alignas(16) __shared__ unsigned char shared[sizeof(typename Kernel::Shared)];
  const Place place{static_cast<int>(threadIdx.x), static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x)};
  if (kernel.idle()) return;
  SHARDWISE_DEVICE_ROLLED
  for (int phase = 0; phase < Kernel::phases; ++phase) {
    if (phase > 0) __syncthreads();
    kernel.step(phase, place, *reinterpret_cast<typename Kernel::Shared*>(shared));
  }
}

template <class Kernel>
void launch(const Kernel& kernel, int blocks, cudaStream_t stream) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(block_threads);
  config.stream = stream;
  SHARDWISE_CUDA(cudaLaunchKernelEx, &config, run_phases<Kernel>, kernel);
}

// NVTX_DISABLE compiles these away.
inline void begin_range([[maybe_unused]] const char* name) {
#if !defined(NVTX_DISABLE)
  nvtxRangePushA(name);
#endif
}

inline void end_range() {
#if !defined(NVTX_DISABLE)
  nvtxRangePop();
#endif
}

/// As many blocks as the GPU runs at once.
inline int resident_blocks(int gpu) {
  int multiprocessors = 0;
  SHARDWISE_CUDA(cudaDeviceGetAttribute, &multiprocessors, cudaDevAttrMultiProcessorCount, gpu);
  return smaller(multiprocessors * blocks_per_multiprocessor, max_blocks);
}

}  // namespace shardwise::detail::gpu
