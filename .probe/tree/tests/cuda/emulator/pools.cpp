// Stream-ordered allocation, from pools and in graphs. A pool only keeps accounts: it never hands out an address twice.
#include <algorithm>
#include <cstring>

#include "ptx/program.hpp"
#include "runtime.hpp"

namespace emulator {

struct Pool {
  int gpu = 0;
  bool is_default = false;
  bool destroyed = false;
  std::uint64_t threshold = 0;
  std::uint64_t reserved = 0;
  std::uint64_t used = 0;
};

namespace {

using Pools = std::multimap<int, Pool>;

Pool& default_pool(int gpu) {
  for (auto [each, end] = lasting<Pools>().equal_range(gpu); each != end; ++each) {
    if (each->second.is_default) return each->second;
  }
  return lasting<Pools>().emplace(gpu, Pool{gpu, true})->second;
}

Pool& pool_of(cudaMemPool_t handle) {
  Pool& pool = *reinterpret_cast<Pool*>(handle);
  if (pool.destroyed) report_fault(pool.gpu, cudaErrorInvalidValue, "a destroyed memory pool was used");
  return pool;
}

void trim(Pool& pool, std::uint64_t kept) { pool.reserved = std::max(pool.used, std::min(pool.reserved, kept)); }

cudaError_t allocate_in_order(void** memory, std::size_t bytes, Pool& pool, Stream& stream) {
  if (!stream.capture && forbidden_by_capture()) return cudaErrorStreamCaptureUnsupported;
  Allocation* allocation = allocate(bytes, cudaMemoryTypeDevice, pool.gpu);
  if (allocation == nullptr) return cudaErrorMemoryAllocation;
  *memory = allocation->begin;
  allocation->live = false;
  if (stream.capture) {
    allocation->owned_by_graph = true;
    // Memory that is still allocated outlives its graph.
    stream.capture->graph->retained.push_back(std::shared_ptr<Allocation>(allocation, [](Allocation* owned) {
      owned->owned_by_graph = false;
      if (!owned->live) release(*owned);
    }));
  } else {
    allocation->pool = &pool;
    pool.used += bytes;
    if (pool.used > pool.reserved) ++counts().pool_reservations;
    pool.reserved = std::max(pool.reserved, pool.used);
  }
  return enqueue(stream, [allocation] {
    if (allocation->live)
      report_fault(allocation->gpu, cudaErrorInvalidValue, "a graph was launched again before its memory was freed");
    if (allocation->owned_by_graph) std::memset(allocation->begin, ptx::garbage, allocation->bytes);
    return allocation->live = true;
  });
}

}  // namespace

void trim_pools(int gpu) {
  for (auto [each, end] = lasting<Pools>().equal_range(gpu); each != end; ++each)
    trim(each->second, each->second.threshold);
}

void return_to_pool(Allocation& allocation) {
  if (allocation.pool != nullptr) allocation.pool->used -= allocation.bytes;
  allocation.pool = nullptr;
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaMallocAsync(void** memory, std::size_t bytes, cudaStream_t stream) {
  return call([&] { return allocate_in_order(memory, bytes, default_pool(resolve(stream).gpu), resolve(stream)); });
}

cudaError_t cudaMallocFromPoolAsync(void** memory, std::size_t bytes, cudaMemPool_t pool, cudaStream_t stream) {
  return call([&] { return allocate_in_order(memory, bytes, pool_of(pool), resolve(stream)); });
}

cudaError_t cudaFreeAsync(void* memory, cudaStream_t handle) {
  return release_call([&] {
    if (memory == nullptr) return cudaSuccess;
    Stream& stream = resolve(handle);
    Allocation* allocation = find_allocation(memory);
    if (allocation == nullptr || allocation->begin != memory || (stream.capture && !allocation->owned_by_graph)) {
      report_fault(stream.gpu, cudaErrorInvalidValue,
                   "cudaFreeAsync needs the start of an allocation, and under capture one that a graph made");
      return cudaErrorInvalidValue;
    }
    // Later allocations may reuse it at once, as they come later in the stream too.
    return_to_pool(*allocation);
    return enqueue(stream, [memory, gpu = stream.gpu] {
      Allocation* found = find_allocation(memory);
      if (found != nullptr && found->live) {
        release(*found);
      } else {
        report_fault(gpu, cudaErrorInvalidValue, "cudaFreeAsync ran on memory that is not allocated");
      }
      return true;
    });
  });
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int gpu) {
  return call([&] { *pool = reinterpret_cast<cudaMemPool_t>(&default_pool(gpu)); });
}

cudaError_t cudaDeviceGetMemPool(cudaMemPool_t* pool, int gpu) { return cudaDeviceGetDefaultMemPool(pool, gpu); }

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  return call([&] {
    if (forbidden_by_capture()) return cudaErrorStreamCaptureUnsupported;
    if (properties->allocType != cudaMemAllocationTypePinned || properties->location.type != cudaMemLocationTypeDevice)
      return cudaErrorInvalidValue;
    const int gpu = properties->location.id;
    *pool = reinterpret_cast<cudaMemPool_t>(&lasting<Pools>().emplace(gpu, Pool{gpu})->second);
    return cudaSuccess;
  });
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t handle) {
  return release_call([&] {
    Pool& pool = pool_of(handle);
    pool.destroyed = !pool.is_default;
    return pool.destroyed ? cudaSuccess : cudaErrorInvalidValue;
  });
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, std::size_t kept) {
  return call([&] { trim(pool_of(pool), kept); });
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value) {
  return call([&] {
    if (attribute != cudaMemPoolAttrReleaseThreshold) return cudaErrorNotSupported;
    std::memcpy(&pool_of(pool).threshold, value, sizeof(std::uint64_t));
    return cudaSuccess;
  });
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t handle, cudaMemPoolAttr attribute, void* value) {
  return call([&] {
    const Pool& pool = pool_of(handle);
    const std::map<cudaMemPoolAttr, std::uint64_t> values{{cudaMemPoolAttrReleaseThreshold, pool.threshold},
                                                          {cudaMemPoolAttrReservedMemCurrent, pool.reserved},
                                                          {cudaMemPoolAttrUsedMemCurrent, pool.used}};
    if (!values.contains(attribute)) return cudaErrorNotSupported;
    std::memcpy(value, &values.at(attribute), sizeof(std::uint64_t));
    return cudaSuccess;
  });
}
