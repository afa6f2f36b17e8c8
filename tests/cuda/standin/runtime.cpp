// The stand-in runtime: memory, late streams, events and graphs.
#include <cuda_runtime.h>

#include <cstdlib>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "lock.hpp"

using Attempt = std::function<bool()>;

// NOLINTBEGIN(readability-identifier-naming): CUDA's own names
struct CUgraph_st {
  std::vector<Attempt> nodes;
  std::vector<cudaStream_t> streams;
  std::vector<cudaStream_t> unjoined;
};

struct CUstream_st {
  std::thread::id owner = std::this_thread::get_id();
  std::deque<Attempt> pending;
  std::size_t done = 0;
  cudaGraph_t capture = nullptr;
};

struct CUevent_st {
  cudaStream_t stream = nullptr;
  std::size_t position = 0;
  cudaGraph_t capture = nullptr;
};

namespace {

struct Allocation {
  std::size_t bytes;
  cudaPointerAttributes attributes;
};

std::map<const char*, Allocation> allocations;
std::list<CUstream_st> streams;  // never freed, as work may outlive a destroyed stream
thread_local int current_gpu = 0;
thread_local int multiprocessors = 2;
thread_local int captures = 0;
thread_local cudaError_t breakage = cudaSuccess;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

template <class Body>
cudaError_t call(Body body) {
  ++standin::counts().calls;
  if (breakage != cudaSuccess) return breakage;
  const std::lock_guard lock(standin::mutex());
  if constexpr (std::is_void_v<decltype(body())>) {
    body();
    return cudaSuccess;
  } else {
    return body();
  }
}

bool forbidden_by_capture() { return captures > 0 && capture_mode != cudaStreamCaptureModeRelaxed; }

CUstream_st& resolve(cudaStream_t stream) {
  thread_local CUstream_st* const fallback = &streams.emplace_back();
  return stream != nullptr ? *stream : *fallback;
}

/// Runs at most one operation. Returns whether the stream has reached the position.
bool advance(CUstream_st& stream, std::size_t position) {
  if (stream.done < position && stream.pending.front()()) {
    stream.pending.pop_front();
    ++stream.done;
  }
  return stream.done >= position;
}

std::size_t end_of(const CUstream_st& stream) { return stream.done + stream.pending.size(); }

template <class Query>
cudaError_t block_on(Query query) {
  ++standin::counts().waits;
  cudaError_t result = cudaErrorNotReady;
  while ((result = query()) == cudaErrorNotReady) std::this_thread::yield();
  return result;
}

cudaError_t allocate(void** memory, std::size_t bytes, cudaMemoryType type) {
  return call([&] {
    if (forbidden_by_capture()) return cudaErrorStreamCaptureUnsupported;
    ++standin::counts().allocations;
    if (type == cudaMemoryTypeDevice) standin::counts().device_bytes += bytes;
    if (posix_memalign(memory, 256, bytes > 0 ? bytes : 1) != 0) return cudaErrorMemoryAllocation;
    std::memset(*memory, 0xff, bytes);
    allocations[static_cast<char*>(*memory)] = {bytes, {type, current_gpu}};
    return cudaSuccess;
  });
}

}  // namespace

standin::Counts& standin::counts() {
  thread_local Counts counts;
  return counts;
}

void standin::break_runtime(cudaError_t error) { breakage = error; }
void standin::set_multiprocessors(int count) { multiprocessors = count; }

cudaError_t standin::enqueue(cudaStream_t stream, Attempt attempt) {
  return call([&] {
    CUstream_st& target = resolve(stream);
    if (target.capture == nullptr) return target.pending.push_back(std::move(attempt));
    target.capture->nodes.push_back(std::move(attempt));
    if (&target != target.capture->streams[0]) target.capture->unjoined.push_back(&target);
  });
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorIllegalAddress ? "an illegal memory access" : "a stand-in error";
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) {
  return call([&] { *count = 8; });
}
cudaError_t cudaGetDevice(int* gpu) {
  return call([&] { *gpu = current_gpu; });
}
cudaError_t cudaSetDevice(int gpu) {
  return call([&] { current_gpu = gpu; });
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr /*attribute*/, int /*gpu*/) {
  return call([&] { *value = multiprocessors; });
}

cudaError_t cudaMalloc(void** memory, std::size_t bytes) { return allocate(memory, bytes, cudaMemoryTypeDevice); }
cudaError_t cudaMallocHost(void** memory, std::size_t bytes) { return allocate(memory, bytes, cudaMemoryTypeHost); }
cudaError_t cudaMallocManaged(void** memory, std::size_t bytes) {
  return allocate(memory, bytes, cudaMemoryTypeManaged);
}
cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }

cudaError_t cudaMallocAsync(void** memory, std::size_t bytes, cudaStream_t /*stream*/) {
  return cudaMalloc(memory, bytes);
}

cudaError_t cudaFreeAsync(void* memory, cudaStream_t stream) {
  return standin::enqueue(stream, [memory] {
    allocations.erase(static_cast<char*>(memory));
    std::free(memory);
    return true;
  });
}

// As the real one does, it waits for the device.
cudaError_t cudaFree(void* memory) {
  block_on([] {
    const std::lock_guard lock(standin::mutex());
    bool idle = true;
    for (CUstream_st& stream : streams) {
      if (stream.owner == std::this_thread::get_id()) idle &= advance(stream, end_of(stream));
    }
    return idle ? cudaSuccess : cudaErrorNotReady;
  });
  const std::lock_guard lock(standin::mutex());
  allocations.erase(static_cast<char*>(memory));
  std::free(memory);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return call([&] {
    const auto* byte = static_cast<const char*>(pointer);
    *attributes = {cudaMemoryTypeUnregistered, -1};
    auto found = allocations.upper_bound(byte);
    if (found == allocations.begin()) return;
    --found;
    if (std::less<>()(byte, found->first + found->second.bytes)) *attributes = found->second.attributes;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  standin::counts().copied_bytes += bytes;
  cudaPointerAttributes source{};
  if (cudaPointerGetAttributes(&source, from) == cudaSuccess && source.type == cudaMemoryTypeUnregistered) {
    // Pageable memory is read before the call returns.
    const std::vector<char> staged(static_cast<const char*>(from), static_cast<const char*>(from) + bytes);
    return standin::enqueue(stream, [=] { return std::memcpy(to, staged.data(), bytes) != nullptr; });
  }
  return standin::enqueue(stream, [=] { return std::memcpy(to, from, bytes) != nullptr; });
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream) {
  return standin::enqueue(stream, [=] { return std::memset(to, value, bytes) != nullptr; });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return standin::enqueue(stream, [=] {
    function(data);
    return true;
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return call([&] { *stream = &streams.emplace_back(); });
}
cudaError_t cudaStreamDestroy(cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  ++standin::counts().waits;
  return call([&] {
    CUstream_st& target = resolve(stream);
    if (target.capture != nullptr) return cudaErrorStreamCaptureUnsupported;
    return advance(target, end_of(target)) ? cudaSuccess : cudaErrorNotReady;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return block_on([&] { return cudaStreamQuery(stream); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return call([&] { *event = new CUevent_st; });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call([&] { *event = {&resolve(stream), end_of(resolve(stream)), resolve(stream).capture}; });
}

// Asking makes no progress, so a query that stands in for a wait fails.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return call([&] {
    if (forbidden_by_capture() || event->capture != nullptr) return cudaErrorStreamCaptureUnsupported;
    return event->stream == nullptr || event->stream->done >= event->position ? cudaSuccess : cudaErrorNotReady;
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return block_on([&] {
    return call([&] {
      return event->stream == nullptr || advance(*event->stream, event->position) ? cudaSuccess : cudaErrorNotReady;
    });
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return call([&] {
    CUstream_st& target = resolve(stream);
    if (event->capture != nullptr) {
      if (target.capture == nullptr) (target.capture = event->capture)->streams.push_back(&target);
      if (&target == target.capture->streams[0]) std::erase(target.capture->unjoined, event->stream);
    } else if (target.capture != nullptr) {
      return cudaErrorStreamCaptureIsolation;
    } else if (event->stream != nullptr) {
      target.pending.emplace_back([mark = *event] { return advance(*mark.stream, mark.position); });
    }
    return cudaSuccess;
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return call([&] {
    *status = resolve(stream).capture != nullptr ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  return call([&] {
    stream->capture = new CUgraph_st{{}, {stream}, {}};
    ++captures;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return call([&] {
    *graph = stream->capture;
    for (cudaStream_t member : (*graph)->streams) member->capture = nullptr;
    --captures;
    return (*graph)->unjoined.empty() ? cudaSuccess : cudaErrorStreamCaptureUnjoined;
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph, unsigned long long /*flags*/) {
  return call([&] { *runnable = new CUgraph_st(*graph); });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  return call([&] {
    for (const Attempt& node : runnable->nodes) resolve(stream).pending.push_back(node);
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) { return cudaGraphDestroy(runnable); }
// NOLINTEND(readability-identifier-naming)
