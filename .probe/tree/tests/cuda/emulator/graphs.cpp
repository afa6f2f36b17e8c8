// Stream capture, graphs and the user objects that they keep. A graph runs its nodes in the order of their capture.
#include <algorithm>
#include <utility>

#include "runtime.hpp"

namespace emulator {
namespace {

using Captures = std::vector<std::shared_ptr<Capture>>;

/// Its address also identifies the thread.
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

struct Executable {
  Graph graph;
  Mark last_launch;
};

/// Each reference is a copy of one pointer, whose deleter calls the user's function.
struct UserObject {
  std::vector<std::shared_ptr<void>> callers_references;
  std::weak_ptr<void> reference;
};

Graph& graph_of(cudaGraph_t handle) { return *reinterpret_cast<Graph*>(handle); }
UserObject& object_of(cudaUserObject_t handle) { return *reinterpret_cast<UserObject*>(handle); }

cudaError_t drop_references(UserObject& object, unsigned count) {
  if (count > object.callers_references.size()) return cudaErrorInvalidValue;
  const std::shared_ptr<void> keeps_object = object.reference.lock();
  object.callers_references.resize(object.callers_references.size() - count);
  return cudaSuccess;
}

cudaError_t describe_capture(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long* id,
                             cudaGraph_t* graph) {
  return call([&] {
    const Stream& stream = resolve(handle);
    if (&stream == gpu_at(stream.gpu).null_stream && is_capturing_on(stream.gpu, true))
      return cudaErrorStreamCaptureImplicit;
    *status = cudaStreamCaptureStatusNone;
    if (!stream.capture) return cudaSuccess;
    *status = stream.capture->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    if (id != nullptr) *id = stream.capture->id;
    if (graph != nullptr) *graph = reinterpret_cast<cudaGraph_t>(stream.capture->graph.get());
    return cudaSuccess;
  });
}

}  // namespace

// A global capture binds all threads of a process. Ranks are threads here, so it binds those on its GPU instead.
bool forbidden_by_capture() {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  for (const auto& capture : lasting<Captures>()) {
    const bool own = capture->thread == &thread_mode && capture->mode != cudaStreamCaptureModeRelaxed;
    const bool global = capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
    if (own || (global && capture->streams[0]->gpu == current_gpu())) return capture->invalidated = true;
  }
  return false;
}

bool is_capturing_on(int gpu, bool only_blocking_streams) {
  for (const auto& capture : lasting<Captures>()) {
    for (const Stream* stream : capture->streams) {
      if (stream->gpu == gpu && (stream->blocking || !only_blocking_streams)) return true;
    }
  }
  return false;
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return describe_capture(stream, status, nullptr, nullptr);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** dependencies,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData** /*edges*/,
#endif
                                     std::size_t* dependency_count) {
  if (dependencies != nullptr || dependency_count != nullptr) return cudaErrorNotSupported;
  return describe_capture(stream, status, id, graph);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  return call([&] {
    static unsigned long long last_id = 0;
    Stream& stream = resolve(handle);
    if (&stream == gpu_at(stream.gpu).null_stream) return cudaErrorStreamCaptureUnsupported;
    if (stream.capture) return cudaErrorIllegalState;
    stream.capture = lasting<Captures>().emplace_back(std::make_shared<Capture>());
    stream.capture->id = ++last_id;
    stream.capture->mode = mode;
    stream.capture->thread = &thread_mode;
    stream.capture->streams = {&stream};
    return cudaSuccess;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* result) {
  return release_call([&] {
    Stream& origin = resolve(handle);
    const std::shared_ptr<Capture> capture = origin.capture;
    *result = nullptr;
    if (!capture) return cudaErrorIllegalState;
    if (capture->streams[0] != &origin) return cudaErrorStreamCaptureUnmatched;
    const bool joined = std::ranges::all_of(
        capture->streams, [&](Stream* member) { return origin.captured[member] == member->captured[member]; });
    for (Stream* member : std::exchange(capture->streams, {})) {
      member->capture = nullptr;
      member->captured.clear();
    }
    std::erase(lasting<Captures>(), capture);
    std::unique_ptr<Graph> graph = std::move(capture->graph);
    if (capture->invalidated) return cudaErrorStreamCaptureInvalidated;
    if (!joined) return cudaErrorStreamCaptureUnjoined;
    *result = reinterpret_cast<cudaGraph_t>(graph.release());
    return cudaSuccess;
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  return call([&] {
    if (graph == nullptr) return cudaErrorInvalidValue;
    if (flags != 0) return cudaErrorNotSupported;
    *executable = reinterpret_cast<cudaGraphExec_t>(new Executable{graph_of(graph), {}});
    return cudaSuccess;
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t handle, cudaStream_t stream_handle) {
  return call([&] {
    ++counts().graph_launches;
    Executable& executable = *reinterpret_cast<Executable*>(handle);
    if (resolve(stream_handle).capture) return cudaErrorStreamCaptureUnsupported;
    return submit(resolve(stream_handle), [&](Stream& stream) {
      order_after(stream, executable.last_launch);
      for (const Node& node : executable.graph.nodes) node(stream);
      // What the graph keeps also lasts until this launch has run.
      if (!executable.graph.retained.empty())
        stream.pending.emplace_back([retained = executable.graph.retained] { return true; });
      executable.last_launch = stream.end();
      if (executable.graph.communicates) stream.last_communication = stream.end().position;
    });
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return release_call([&] { delete reinterpret_cast<Graph*>(graph); });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return release_call([&] { delete reinterpret_cast<Executable*>(executable); });
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* handle, void* data, cudaHostFn_t destroy, unsigned references,
                                 unsigned flags) {
  return call([&] {
    if (references == 0 || flags != cudaUserObjectNoDestructorSync) return cudaErrorInvalidValue;
    auto* object = new UserObject;
    const std::shared_ptr<void> reference(object, [=](UserObject* unused) {
      defer_host_function(destroy, data);
      delete unused;
    });
    object->callers_references.assign(references, reference);
    object->reference = reference;
    *handle = reinterpret_cast<cudaUserObject_t>(object);
    return cudaSuccess;
  });
}

cudaError_t cudaUserObjectRetain(cudaUserObject_t handle, unsigned count) {
  return call([&] {
    UserObject& object = object_of(handle);
    object.callers_references.insert(object.callers_references.end(), count, object.reference.lock());
  });
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned count) {
  return release_call([&] { return drop_references(object_of(object), count); });
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count, unsigned flags) {
  return call([&] {
    graph_of(graph).retained.push_back(object_of(object).reference.lock());
    return flags == cudaGraphUserObjectMove ? drop_references(object_of(object), count) : cudaSuccess;
  });
}
