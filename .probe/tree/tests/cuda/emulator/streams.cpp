// Streams that run as late as they may, and the ways of waiting for them.
#include <chrono>

#include "runtime.hpp"

namespace emulator {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// A sleeping thread is woken by whatever it usually waits for. This bounds the sleep in all other cases.
constexpr auto longest_sleep = 20ms;

std::uint64_t operations_run = 0;
Clock::time_point last_progress;

Stream& add_stream(bool blocking) {
  return gpu_at(current_gpu()).streams.emplace_back(Stream{.gpu = current_gpu(), .blocking = blocking});
}

/// A rank may enqueue a message and then block on the host, where a real GPU would send it anyway.
/// So once nothing else has run for a while, every stream runs as far as its last communication.
void run_communication_if_stalled() {
  if (Clock::now() - last_progress < longest_sleep) return;
  last_progress = Clock::now();
  for (int gpu = 0; gpu < gpu_count; ++gpu) {
    for (Stream& stream : gpu_at(gpu).streams) {
      for (std::uint64_t before = ~operations_run; before != operations_run;) {
        before = operations_run;
        advance({&stream, stream.last_communication});
      }
    }
  }
}

void sleep(int gpu) {
  if (gpu_at(gpu).changed.wait_for(mutex(), longest_sleep) == std::cv_status::timeout) run_communication_if_stalled();
}

/// The null stream and the blocking streams wait for each other.
void order_implicitly(Stream& stream) {
  Gpu& gpu = gpu_at(stream.gpu);
  if (stream.blocking && gpu.null_stream != nullptr) order_after(stream, gpu.null_stream->end());
  if (&stream != gpu.null_stream) return;
  for (Stream& other : gpu.streams) {
    if (other.blocking) order_after(stream, other.end());
  }
}

cudaError_t check_waitable(Stream& stream) {
  ++counts().waits;
  if (stream.capture) stream.capture->invalidated = true;
  if (stream.capture || forbidden_by_capture()) return cudaErrorStreamCaptureUnsupported;
  return submit(stream, [](Stream& /*stream*/) {});
}

}  // namespace

Stream& resolve(cudaStream_t stream) {
  if (stream == nullptr || stream == cudaStreamLegacy) {
    Gpu& gpu = gpu_at(current_gpu());
    if (gpu.null_stream == nullptr) gpu.null_stream = &add_stream(false);
    return *gpu.null_stream;
  }
  if (stream == cudaStreamPerThread) {
    thread_local std::map<int, Stream*> own;
    if (!own.contains(current_gpu())) own[current_gpu()] = &add_stream(true);
    return *own[current_gpu()];
  }
  Stream& found = *reinterpret_cast<Stream*>(stream);
  if (found.destroyed) report_fault(found.gpu, cudaErrorInvalidResourceHandle, "a destroyed stream was used");
  return found;
}

cudaError_t submit(Stream& stream, const Node& node) {
  if (stream.capture) {
    if (stream.capture->invalidated) return cudaErrorStreamCaptureInvalidated;
    stream.capture->graph->nodes.push_back(node);
    ++stream.captured[&stream];
    return cudaSuccess;
  }
  if (&stream == gpu_at(stream.gpu).null_stream && is_capturing_on(stream.gpu, true))
    return cudaErrorStreamCaptureImplicit;
  order_implicitly(stream);
  node(stream);
  return cudaSuccess;
}

cudaError_t enqueue(Stream& stream, const Operation& operation) {
  return submit(stream, [operation](Stream& target) { target.pending.push_back(operation); });
}

void order_after(Stream& stream, Mark mark) {
  if (!reached(mark) && mark.stream != &stream) stream.pending.emplace_back([mark] { return advance(mark); });
}

bool reached(Mark mark) { return mark.stream == nullptr || mark.stream->done >= mark.position; }

bool advance(Mark mark) {
  if (reached(mark)) return true;
  Stream& stream = *mark.stream;
  // Another thread is in one of this stream's host functions.
  if (stream.running) return false;
  stream.running = true;
  const bool finished = gpu_at(stream.gpu).fault != cudaSuccess || stream.pending.front()();
  stream.running = false;
  if (!finished) return false;
  stream.pending.pop_front();
  ++stream.done;
  ++operations_run;
  last_progress = Clock::now();
  gpu_at(stream.gpu).changed.notify_all();
  return reached(mark);
}

bool advance_all(const std::vector<Mark>& marks) {
  bool all = true;
  // It works on a copy, as other threads may change the list while a host function runs.
  for (const Mark mark : std::vector(marks)) all &= advance(mark);
  return all;
}

void block_until(int gpu, const std::function<bool()>& attempt) {
  for (std::uint64_t before = operations_run; !attempt(); before = operations_run) {
    if (operations_run == before) sleep(gpu);
  }
}

bool poll(int gpu, const std::function<bool()>& attempt) {
  thread_local int vain_polls = 0;
  const std::uint64_t before = operations_run;
  const bool ready = attempt();
  vain_polls = ready || operations_run != before ? 0 : vain_polls + 1;
  if (vain_polls > 3) sleep(gpu);
  return ready;
}

void wait_for_gpu(int gpu) {
  std::vector<Mark> ends;
  for (Stream& stream : gpu_at(gpu).streams) {
    if (!stream.pending.empty()) ends.push_back(stream.end());
  }
  block_until(gpu, [&] { return advance_all(ends); });
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return call([&] { *stream = reinterpret_cast<cudaStream_t>(&add_stream(flags != cudaStreamNonBlocking)); });
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, cudaStreamDefault); }

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return release_call([&] {
    if (stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread)
      return cudaErrorInvalidResourceHandle;
    resolve(stream).destroyed = true;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamGetDevice(cudaStream_t stream, int* gpu) {
  return call([&] { *gpu = resolve(stream).gpu; });
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  return call([&] {
    Stream& stream = resolve(handle);
    if (const cudaError_t error = check_waitable(stream); error != cudaSuccess) return error;
    return poll(stream.gpu, [&] { return advance(stream.end()); }) ? gpu_at(stream.gpu).fault : cudaErrorNotReady;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return call([&] {
    Stream& stream = resolve(handle);
    if (const cudaError_t error = check_waitable(stream); error != cudaSuccess) return error;
    block_until(stream.gpu, [end = stream.end()] { return advance(end); });
    trim_pools(stream.gpu);
    return gpu_at(stream.gpu).fault;
  });
}

cudaError_t cudaDeviceSynchronize() {
  return call([&] {
    ++counts().waits;
    if (forbidden_by_capture() || is_capturing_on(current_gpu(), false)) return cudaErrorStreamCaptureUnsupported;
    wait_for_gpu(current_gpu());
    trim_pools(current_gpu());
    return gpu_at(current_gpu()).fault;
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return call([&] {
    return enqueue(resolve(stream), [=] {
      run_host_function(function, data);
      return true;
    });
  });
}
