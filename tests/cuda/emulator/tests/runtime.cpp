// The fake runtime's rules for streams, events, graphs and pools, and cuBLAS's rule for its workspace.
#include <cublas_v2.h>

#include "support.hpp"

namespace {

void increment(void* counter) { ++*static_cast<int*>(counter); }

cudaEvent_t new_event() {
  cudaEvent_t event = nullptr;
  ok(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  return event;
}

}  // namespace

TEST_CASE("a query is no wait, and nothing runs beyond an event") {
  cudaStream_t stream = new_stream();
  cudaEvent_t event = new_event();
  int done = 0;
  for (int i = 0; i < 4; ++i) {
    if (i == 3) ok(cudaEventRecord(event, stream));
    ok(cudaLaunchHostFunc(stream, increment, &done));
  }
  emulator::counts() = {};
  for (int i = 0; i < 3; ++i) {
    CHECK(done == i);
    CHECK(cudaEventQuery(event) == cudaErrorNotReady);
  }
  ok(cudaEventQuery(event));
  CHECK(emulator::counts().event_queries == 4);
  CHECK(emulator::counts().waits == 0);
  ok(cudaEventSynchronize(event));
  CHECK(done == 3);
  // Freeing waits for the GPU's streams, whichever thread made them.
  std::thread([] { const Buffer<int> freed(1); }).join();
  CHECK(done == 4);
  ok(cudaEventDestroy(event));
}

TEST_CASE("a host function must not call CUDA") {
  check_fault([] { ok(cudaLaunchHostFunc(nullptr, [](void* /*data*/) { cudaGetLastError(); }, nullptr)); },
              {"host function"});
}

TEST_CASE("buffers are checked when the work runs") {
  cudaStream_t stream = new_stream();
  const Buffer<int> kept(1);
  cudaGraphExec_t graph = nullptr;
  {
    const Buffer<int> scratch(1);
    graph = capture(stream, [&] { ok(cudaMemcpyAsync(kept.data(), scratch.data(), 4, cudaMemcpyDefault, stream)); });
    ok(cudaGraphLaunch(graph, stream));
  }
  check_fault([&] { ok(cudaGraphLaunch(graph, stream)); }, {"a copy", "freed"});
  check_fault([&] { ok(cudaMemsetAsync(kept.data(), 0, 5, stream)); }, {"a memset", "out of bounds"});
  ok(cudaGraphExecDestroy(graph));
}

TEST_CASE("pageable memory is read at the call, or by a graph at each replay") {
  cudaStream_t stream = new_stream();
  const Buffer<int> device(1);
  int value = 1;
  const auto copy = [&] { ok(cudaMemcpyAsync(device.data(), &value, sizeof value, cudaMemcpyDefault, stream)); };
  cudaGraphExec_t graph = capture(stream, copy);
  copy();
  value = 2;
  ok(cudaStreamSynchronize(stream));
  CHECK(device.read()[0] == 1);
  ok(cudaGraphLaunch(graph, stream));
  ok(cudaStreamSynchronize(stream));
  CHECK(device.read()[0] == 2);
  ok(cudaGraphExecDestroy(graph));
}

TEST_CASE("a pool gives its memory back at each synchronise, unless its threshold is raised") {
  cudaStream_t stream = new_stream();
  const auto reservations = [&](cudaMemPool_t pool) {
    emulator::counts() = {};
    for (int i = 0; i < 6; ++i) {
      void* memory = nullptr;
      ok(pool != nullptr ? cudaMallocFromPoolAsync(&memory, 100, pool, stream) : cudaMallocAsync(&memory, 100, stream));
      ok(cudaFreeAsync(memory, stream));
      if (i % 2 == 1) ok(cudaStreamSynchronize(stream));
    }
    return emulator::counts().pool_reservations;
  };
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  cudaMemPool_t pool = nullptr;
  ok(cudaMemPoolCreate(&pool, &properties));
  CHECK(reservations(nullptr) == 3);
  CHECK(reservations(pool) == 3);
  std::uint64_t threshold = UINT64_MAX;
  ok(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
  CHECK(reservations(pool) == 1);
  ok(cudaMemPoolDestroy(pool));
}

TEST_CASE("memory that is allocated under capture belongs to the graph") {
  cudaStream_t stream = new_stream();
  void* memory = nullptr;
  cudaGraphExec_t graph = capture(stream, [&] {
    ok(cudaMallocAsync(&memory, 8, stream));
    ok(cudaMemsetAsync(memory, 0, 8, stream));
    ok(cudaFreeAsync(memory, stream));
  });
  for (int i = 0; i < 2; ++i) ok(cudaGraphLaunch(graph, stream));
  ok(cudaStreamSynchronize(stream));
  check_fault([&] { ok(cudaMemsetAsync(memory, 0, 8, stream)); }, {"freed"});
  ok(cudaGraphExecDestroy(graph));
}

TEST_CASE("external events are recorded and waited for at each launch") {
  cudaStream_t stream = new_stream();
  cudaStream_t other = new_stream();
  cudaEvent_t before = new_event();
  cudaEvent_t after = new_event();
  CHECK(cudaEventRecordWithFlags(after, stream, cudaEventRecordExternal) != cudaSuccess);
  CHECK(cudaStreamWaitEvent(stream, before, cudaEventWaitExternal) != cudaSuccess);
  int produced = 0;
  int later = 0;
  cudaGraphExec_t graph = capture(stream, [&] {
    ok(cudaStreamWaitEvent(stream, before, cudaEventWaitExternal));
    ok(cudaEventRecordWithFlags(after, stream, cudaEventRecordExternal));
    ok(cudaLaunchHostFunc(stream, increment, &later));
  });
  ok(cudaEventQuery(after));
  for (int launch = 1; launch <= 2; ++launch) {
    ok(cudaLaunchHostFunc(other, increment, &produced));
    ok(cudaEventRecord(before, other));
    ok(cudaGraphLaunch(graph, stream));
    ok(cudaEventSynchronize(after));
    CHECK(produced == launch);
    CHECK(later == launch - 1);
  }
  ok(cudaDeviceSynchronize());
  ok(cudaGraphExecDestroy(graph));
  for (cudaEvent_t event : {before, after}) ok(cudaEventDestroy(event));
}

TEST_CASE("a user object lasts as long as an executable graph and its launches") {
  cudaStream_t stream = new_stream();
  int destroyed = 0;
  cudaGraphExec_t executable = capture(stream, [&] {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    cudaGraph_t graph = nullptr;
    cudaUserObject_t object = nullptr;
    ok(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph));
    ok(cudaUserObjectCreate(&object, &destroyed, increment, 1, cudaUserObjectNoDestructorSync));
    ok(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove));
  });
  ok(cudaGraphLaunch(executable, stream));
  ok(cudaGraphExecDestroy(executable));
  CHECK(destroyed == 0);
  ok(cudaStreamSynchronize(stream));
  CHECK(destroyed == 1);
}

TEST_CASE("during a capture, other streams work, but waiting needs the relaxed mode") {
  cudaStream_t stream = new_stream();
  cudaStream_t other = new_stream();
  int done = 0;
  ok(cudaGraphExecDestroy(capture(stream, [&] {
    ok(cudaLaunchHostFunc(other, increment, &done));
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    ok(cudaThreadExchangeStreamCaptureMode(&mode));
    ok(cudaStreamSynchronize(other));
    ok(cudaThreadExchangeStreamCaptureMode(&mode));
  })));
  CHECK(done == 1);
  cudaGraph_t graph = nullptr;
  void* memory = nullptr;
  ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  CHECK(cudaStreamSynchronize(other) == cudaErrorStreamCaptureUnsupported);
  CHECK(cudaMalloc(&memory, 1) == cudaErrorStreamCaptureUnsupported);
  CHECK(cudaStreamEndCapture(stream, &graph) == cudaErrorStreamCaptureInvalidated);
}

TEST_CASE("a stream that joins a capture must be waited for") {
  cudaStream_t stream = new_stream();
  cudaStream_t other = new_stream();
  cudaEvent_t event = new_event();
  for (const bool waited : {true, false}) {
    ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    ok(cudaEventRecord(event, stream));
    ok(cudaStreamWaitEvent(other, event, 0));
    ok(cudaLaunchHostFunc(other, increment, nullptr));
    ok(cudaEventRecord(event, other));
    if (waited) ok(cudaStreamWaitEvent(stream, event, 0));
    cudaGraph_t graph = nullptr;
    CHECK(cudaStreamEndCapture(stream, &graph) == (waited ? cudaSuccess : cudaErrorStreamCaptureUnjoined));
    if (waited) ok(cudaGraphDestroy(graph));
  }
  ok(cudaEventDestroy(event));
}

TEST_CASE("setting cuBLAS's stream drops its workspace") {
  const Buffer<char> workspace(256);
  cublasHandle_t handle = nullptr;
  cublasCreate(&handle);
  cublasSetWorkspace(handle, workspace.data(), 256);
  CHECK(emulator::workspace_of(handle) == static_cast<void*>(workspace.data()));
  cublasSetStream(handle, nullptr);
  CHECK(emulator::workspace_of(handle) == nullptr);
  cublasDestroy(handle);
}
