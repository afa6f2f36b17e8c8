// The fake runtime's allocations, and the copies and memsets that are checked against them when they run.
#include <sanitizer/asan_interface.h>

#include <cstdlib>
#include <cstring>

#include "ptx/program.hpp"
#include "runtime.hpp"

// It is null unless the program was built with AddressSanitizer.
#pragma weak __asan_poison_memory_region

namespace emulator {
namespace {

/// Freed memory is kept from reuse for a while, so that a stale pointer does not land in a new allocation.
constexpr std::size_t most_freed_bytes = std::size_t{128} << 20;

struct Heap {
  std::map<const void*, Allocation> allocations;
  std::deque<Allocation*> freed;
  std::size_t freed_bytes = 0;
};

cudaError_t allocate_now(void** memory, std::size_t bytes, cudaMemoryType type) {
  return call([&] {
    if (forbidden_by_capture()) return cudaErrorStreamCaptureUnsupported;
    const Allocation* allocation = allocate(bytes, type, current_gpu());
    if (allocation == nullptr) return cudaErrorMemoryAllocation;
    *memory = allocation->begin;
    return cudaSuccess;
  });
}

// As the real one does, it waits for the GPU.
cudaError_t free_now(void* memory, bool pinned) {
  return release_call([&] {
    if (memory == nullptr) return cudaSuccess;
    if (forbidden_by_capture()) return cudaErrorStreamCaptureUnsupported;
    ++counts().waits;
    Allocation* allocation = find_allocation(memory);
    if (allocation != nullptr) wait_for_gpu(allocation->gpu);
    allocation = find_allocation(memory);
    if (allocation == nullptr || allocation->begin != memory || (!allocation->live && allocation->pool == nullptr) ||
        pinned != (allocation->type == cudaMemoryTypeHost)) {
      report_fault(current_gpu(), cudaErrorInvalidValue, "this call frees no live allocation of its kind");
      return cudaErrorInvalidValue;
    }
    return_to_pool(*allocation);
    release(*allocation);
    return cudaSuccess;
  });
}

}  // namespace

Allocation* allocate(std::size_t bytes, cudaMemoryType type, int gpu) {
  void* memory = nullptr;
  if (bytes >> 36 != 0 || posix_memalign(&memory, 256, bytes > 0 ? bytes : 1) != 0) return nullptr;
  std::memset(memory, ptx::garbage, bytes);
  ++counts().allocations;
  if (type == cudaMemoryTypeDevice) counts().device_bytes += bytes;
  return &(lasting<Heap>().allocations[memory] = {static_cast<std::byte*>(memory), bytes, type, gpu});
}

void add_allocation(const Allocation& allocation) { lasting<Heap>().allocations[allocation.begin] = allocation; }

void release(Allocation& allocation) {
  allocation.live = false;
  if (allocation.owned_by_graph) return;
  std::memset(allocation.begin, ptx::garbage, allocation.bytes);
  if (&__asan_poison_memory_region != nullptr) __asan_poison_memory_region(allocation.begin, allocation.bytes);
  Heap& heap = lasting<Heap>();
  while (heap.freed_bytes > most_freed_bytes) {
    std::byte* oldest = heap.freed.front()->begin;
    heap.freed_bytes -= heap.freed.front()->bytes;
    heap.freed.pop_front();
    heap.allocations.erase(oldest);
    std::free(oldest);
  }
  heap.freed.push_back(&allocation);
  heap.freed_bytes += allocation.bytes;
}

Allocation* find_allocation(const void* pointer) {
  auto& allocations = lasting<Heap>().allocations;
  const auto after = allocations.upper_bound(pointer);
  if (after == allocations.begin()) return nullptr;
  Allocation& allocation = std::prev(after)->second;
  return pointer == allocation.begin || std::less<>()(pointer, allocation.begin + allocation.bytes) ? &allocation
                                                                                                    : nullptr;
}

std::optional<std::string> access_problem(int gpu, const void* pointer, std::size_t bytes) {
  const auto& allocations = lasting<Heap>().allocations;
  const auto after = allocations.upper_bound(pointer);
  const Allocation* below = after == allocations.begin() ? nullptr : &std::prev(after)->second;
  const std::size_t offset = below == nullptr ? 0 : static_cast<const std::byte*>(pointer) - below->begin;
  const auto access = [&] { return "an access of " + std::to_string(bytes) + " bytes"; };
  if (below == nullptr || offset > below->bytes + 64)
    return "out of bounds: " + access() + " is in no allocation, so it may be in pageable or freed memory";
  if (offset + bytes > below->bytes) {
    return "out of bounds: " + access() + " at offset " + std::to_string(offset) + " of an allocation of " +
           std::to_string(below->bytes) + " bytes";
  }
  if (!below->live) return access() + " is in memory that has been freed, or that its stream has not yet allocated";
  if (gpu != any_gpu && below->type == cudaMemoryTypeDevice && below->gpu != gpu)
    return access() + " is in the memory of GPU " + std::to_string(below->gpu);
  return std::nullopt;
}

bool check_access(int gpu, const void* pointer, std::size_t bytes, const char* what) {
  const auto problem = bytes == 0 ? std::nullopt : access_problem(gpu, pointer, bytes);
  if (problem) report_fault(gpu, cudaErrorIllegalAddress, what + (": " + *problem));
  return !problem;
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaMalloc(void** memory, std::size_t bytes) { return allocate_now(memory, bytes, cudaMemoryTypeDevice); }
cudaError_t cudaMallocHost(void** memory, std::size_t bytes) { return allocate_now(memory, bytes, cudaMemoryTypeHost); }
cudaError_t cudaHostAlloc(void** memory, std::size_t bytes, unsigned /*flags*/) {
  return cudaMallocHost(memory, bytes);
}

cudaError_t cudaMallocManaged(void** memory, std::size_t bytes, unsigned /*flags*/) {
  return allocate_now(memory, bytes, cudaMemoryTypeManaged);
}

cudaError_t cudaFree(void* memory) { return free_now(memory, false); }
cudaError_t cudaFreeHost(void* memory) { return free_now(memory, true); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return call([&] {
    *attributes = {};
    attributes->device = cudaInvalidDeviceId;
    const Allocation* found = find_allocation(pointer);
    if (found == nullptr || !(found->live || found->pool != nullptr || found->owned_by_graph)) return;
    attributes->type = found->type;
    attributes->device = found->gpu;
    attributes->devicePointer = const_cast<void*>(pointer);
    if (found->type != cudaMemoryTypeDevice) attributes->hostPointer = attributes->devicePointer;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind, cudaStream_t handle) {
  return call([&] {
    if (bytes == 0) return cudaSuccess;
    Stream& stream = resolve(handle);
    const bool to_pageable =
        find_allocation(to) == nullptr && kind != cudaMemcpyHostToDevice && kind != cudaMemcpyDeviceToDevice;
    const bool from_pageable =
        find_allocation(from) == nullptr && kind != cudaMemcpyDeviceToHost && kind != cudaMemcpyDeviceToDevice;
    counts().copied_bytes += bytes;
    if (to_pageable || from_pageable) ++counts().pageable_copies;
    // Pageable memory is read before the call returns, but a graph reads it at each replay.
    std::shared_ptr<std::string> staged;
    if (from_pageable && !stream.capture) staged = std::make_shared<std::string>(static_cast<const char*>(from), bytes);
    return enqueue(stream, [=, gpu = stream.gpu] {
      // Unlike a kernel, a copy may reach the memory of any GPU.
      auto problem = to_pageable ? std::nullopt : access_problem(any_gpu, to, bytes);
      if (!problem && !from_pageable) problem = access_problem(any_gpu, from, bytes);
      if (problem) report_fault(gpu, cudaErrorIllegalAddress, "a copy: " + *problem);
      if (!problem) std::memmove(to, staged ? staged->data() : from, bytes);
      return true;
    });
  });
}

cudaError_t cudaMemcpy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) {
  const cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return error != cudaSuccess ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t handle) {
  return call([&] {
    Stream& stream = resolve(handle);
    return enqueue(stream, [=, gpu = stream.gpu] {
      if (bytes > 0 && check_access(gpu, to, bytes, "a memset")) std::memset(to, value, bytes);
      return true;
    });
  });
}

// The real one does not wait either.
cudaError_t cudaMemset(void* to, int value, std::size_t bytes) { return cudaMemsetAsync(to, value, bytes, nullptr); }
