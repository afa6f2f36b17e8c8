// Events: between streams, within a capture, and as nodes of a graph.
#include <algorithm>

#include "runtime.hpp"

using namespace emulator;

namespace {

struct Event {
  int gpu = current_gpu();
  std::shared_ptr<Mark> latest = std::make_shared<Mark>();  // shared with the graphs that record it or wait for it
  std::shared_ptr<Capture> capture;                         // set while its last record was a captured one
  CapturedWork captured;
};

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

cudaError_t check_waitable(const Event& event) {
  if (forbidden_by_capture()) return cudaErrorStreamCaptureUnsupported;
  if (!event.capture) return cudaSuccess;
  event.capture->invalidated = true;
  return cudaErrorCapturedEvent;
}

cudaError_t join_capture(Stream& stream, const Event& event) {
  if (event.capture->streams.empty()) return cudaErrorCapturedEvent;  // that capture has ended
  if (&stream == gpu_at(stream.gpu).null_stream) return cudaErrorStreamCaptureImplicit;
  if (stream.capture && stream.capture != event.capture) return cudaErrorStreamCaptureMerge;
  if (!stream.capture) event.capture->streams.push_back(&stream);
  stream.capture = event.capture;
  for (const auto& [other, count] : event.captured) stream.captured[other] = std::max(stream.captured[other], count);
  return cudaSuccess;
}

}  // namespace

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return call([&] { *event = reinterpret_cast<cudaEvent_t>(new Event); });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, cudaEventDefault); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return release_call([&] { delete &event_of(event); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t stream_handle, unsigned flags) {
  return call([&] {
    Event& event = event_of(handle);
    Stream& stream = resolve(stream_handle);
    const bool external = flags == cudaEventRecordExternal;
    if (event.gpu != stream.gpu) return cudaErrorInvalidResourceHandle;
    if (external && !stream.capture) return cudaErrorIllegalState;
    event.capture = external ? nullptr : stream.capture;
    event.captured = stream.captured;
    if (event.capture) return cudaSuccess;
    return submit(stream, [latest = event.latest](Stream& target) { *latest = target.end(); });
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, cudaEventRecordDefault);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream_handle, cudaEvent_t handle, unsigned flags) {
  return call([&] {
    const Event& event = event_of(handle);
    Stream& stream = resolve(stream_handle);
    const bool external = flags == cudaEventWaitExternal;
    if (external && !stream.capture) return cudaErrorIllegalState;
    if (!external && event.capture) return join_capture(stream, event);
    if (!external && stream.capture) {
      stream.capture->invalidated = true;
      return cudaErrorStreamCaptureIsolation;
    }
    return submit(stream, [latest = event.latest](Stream& target) { order_after(target, *latest); });
  });
}

// It answers before it runs anything, so a polling loop ends, but one query that stands in for a wait fails.
cudaError_t cudaEventQuery(cudaEvent_t handle) {
  return call([&] {
    ++counts().event_queries;
    const Event& event = event_of(handle);
    if (const cudaError_t error = check_waitable(event); error != cudaSuccess) return error;
    if (reached(*event.latest)) return gpu_at(event.gpu).fault;
    poll(event.gpu, [mark = *event.latest] { return advance(mark); });
    return cudaErrorNotReady;
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  return call([&] {
    ++counts().waits;
    const Event& event = event_of(handle);
    if (const cudaError_t error = check_waitable(event); error != cudaSuccess) return error;
    const int gpu = event.gpu;
    block_until(gpu, [mark = *event.latest] { return advance(mark); });
    trim_pools(gpu);
    return gpu_at(gpu).fault;
  });
}
