// How kernels are launched.
//
// Each kernel is a template that takes one struct of arguments, so a file compiles only the kernels that it uses.
#pragma once

#include "../../core/cuda_runtime.hpp"
#include "tiling.hpp"

namespace shardwise::detail::gpu {

template <class Arguments>
using Kernel = void (*)(Arguments);

template <class Arguments>
void launch(Kernel<Arguments> kernel, Arguments arguments, std::int64_t blocks, cudaStream_t stream) {
  void* pointers[] = {&arguments};
  SHARDWISE_CUDA(cudaLaunchKernel, reinterpret_cast<const void*>(kernel), dim3(static_cast<unsigned>(blocks)),
                 dim3(block_threads), pointers, 0, stream);
}

/// How many blocks of a kernel the current GPU runs at once.
template <class Arguments>
int resident_blocks(Kernel<Arguments> kernel) {
  const BesideCapture allowed;  // asking may load the kernel
  int multiprocessors = 0;
  int on_each = 0;
  SHARDWISE_CUDA(cudaDeviceGetAttribute, &multiprocessors, cudaDevAttrMultiProcessorCount, current_gpu());
  SHARDWISE_CUDA(cudaOccupancyMaxActiveBlocksPerMultiprocessor, &on_each, reinterpret_cast<const void*>(kernel),
                 block_threads, 0);
  return multiprocessors * larger(1, on_each);
}

/// This thread's number in its block.
__device__ inline int thread_number() { return static_cast<int>(threadIdx.x); }

/// This thread's number in its launch.
__device__ inline std::int64_t global_thread_number() { return std::int64_t{blockIdx.x} * block_threads + threadIdx.x; }

}  // namespace shardwise::detail::gpu
