// The device memory of temporaries and owning tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>

#include "cuda_runtime.hpp"
#include "storage.hpp"

namespace shardwise::detail {

/// The default pool returns its free memory to the system at every synchronise, and its settings are the trainer's. So
/// the library has a pool of its own on each GPU, which keeps what is freed for as long as the process runs.
inline cudaMemPool_t memory_pool_of(int gpu) {
  static std::mutex mutex;
  static auto& pools = *new std::map<int, cudaMemPool_t>;  // static objects' destructors may still allocate
  const std::lock_guard lock(mutex);
  cudaMemPool_t& pool = pools[gpu];
  if (pool != nullptr) return pool;
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = gpu;
  SHARDWISE_CUDA(cudaMemPoolCreate, &pool, &properties);
  std::uint64_t keep_all = UINT64_MAX;
  SHARDWISE_CUDA(cudaMemPoolSetAttribute, pool, cudaMemPoolAttrReleaseThreshold, &keep_all);
  return pool;
}

/// On the stream's GPU. It is freed in stream order. While the stream is being captured, it belongs to the graph.
inline Storage allocate_from_pool(std::size_t bytes, cudaStream_t stream) {
  void* memory = nullptr;
  if (bytes > 0 && is_capturing(stream)) {
    SHARDWISE_CUDA(cudaMallocAsync, &memory, bytes, stream);
  } else if (bytes > 0) {
    const BesideCapture allowed;
    int gpu = 0;
    SHARDWISE_CUDA(cudaStreamGetDevice, stream, &gpu);
    SHARDWISE_CUDA(cudaMallocFromPoolAsync, &memory, bytes, memory_pool_of(gpu), stream);
  }
  return {memory, {[](void* data, const Release& self) { cudaFreeAsync(data, self.stream); }, stream}};
}

}  // namespace shardwise::detail
