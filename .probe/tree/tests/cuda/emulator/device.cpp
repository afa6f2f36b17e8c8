// The fake runtime's GPUs, its errors and faults, and what every call does on entry and exit.
#include <array>
#include <cstdio>
#include <utility>

#include "runtime.hpp"

namespace emulator {
namespace {

struct Faults {
  void (*handler)(const std::string&) = nullptr;
  bool expected = false;
  std::string first;
};

using HostFunctions = std::deque<std::pair<cudaHostFn_t, void*>>;

thread_local int selected_gpu = 0;
thread_local bool in_host_function = false;
thread_local cudaError_t breakage = cudaSuccess;
thread_local cudaError_t last_error = cudaSuccess;

}  // namespace

std::mutex& mutex() { return lasting<std::mutex>(); }
Gpu& gpu_at(int index) { return lasting<std::array<Gpu, gpu_count>>().at(index); }
int current_gpu() { return selected_gpu; }
void break_runtime(cudaError_t error) { breakage = error; }

Counts& counts() {
  thread_local Counts counts;
  return counts;
}

Limits& limits() {
  thread_local Limits limits;
  return limits;
}

void report_fault(int gpu, cudaError_t error, const std::string& message) {
  if (gpu_at(gpu).fault == cudaSuccess) gpu_at(gpu).fault = error;
  gpu_at(gpu).changed.notify_all();
  Faults& faults = lasting<Faults>();
  if (faults.first.empty()) faults.first = message;
  if (faults.expected) return;
  std::fprintf(stderr, "Fault on emulated GPU %d: %s\n", gpu, message.c_str());
  if (faults.handler != nullptr) faults.handler(message);
}

void set_fault_handler(void (*handler)(const std::string&)) {
  const std::lock_guard lock(mutex());
  lasting<Faults>().handler = handler;
}

void clear_faults() {
  const ApiCall scope;
  for (int gpu = 0; gpu < gpu_count; ++gpu) {
    // A GPU that has faulted drops its work without running it.
    if (gpu_at(gpu).fault != cudaSuccess) wait_for_gpu(gpu);
    gpu_at(gpu).fault = cudaSuccess;
  }
  lasting<Faults>().first.clear();
  last_error = cudaSuccess;
}

std::string fault_of(const std::function<void()>& calls) {
  const auto expect = [](bool expected) {
    const std::lock_guard lock(mutex());
    lasting<Faults>().expected = expected;
    return std::exchange(lasting<Faults>().first, {});
  };
  expect(true);
  try {
    calls();
  } catch (const std::exception&) {
    // The library turns a fault into an exception. Any other exception is the test's own.
    if (const std::lock_guard lock(mutex()); lasting<Faults>().first.empty()) {
      lasting<Faults>().expected = false;
      throw;
    }
  }
  std::string message = expect(false);
  clear_faults();
  return message;
}

ApiCall::ApiCall() {
  ++counts().calls;
  mutex().lock();
  if (in_host_function) report_fault(selected_gpu, cudaErrorNotPermitted, "a host function called CUDA");
}

ApiCall::~ApiCall() {
  for (auto& deferred = lasting<HostFunctions>(); !deferred.empty();) {
    const auto [function, data] = deferred.front();
    deferred.pop_front();
    run_host_function(function, data);
  }
  mutex().unlock();
}

cudaError_t ApiCall::standing_error() { return breakage != cudaSuccess ? breakage : gpu_at(selected_gpu).fault; }

cudaError_t ApiCall::finish(cudaError_t result) {
  if (result != cudaSuccess && result != cudaErrorNotReady) last_error = result;
  return result;
}

void run_host_function(cudaHostFn_t function, void* data) {
  mutex().unlock();
  const bool nested = std::exchange(in_host_function, true);
  function(data);
  in_host_function = nested;
  mutex().lock();
}

void defer_host_function(cudaHostFn_t function, void* data) { lasting<HostFunctions>().emplace_back(function, data); }

}  // namespace emulator

using namespace emulator;

const char* cudaGetErrorString(cudaError_t error) {
  static constexpr std::pair<cudaError_t, const char*> texts[] = {
      {cudaSuccess, "no error"},
      {cudaErrorInvalidValue, "invalid argument"},
      {cudaErrorMemoryAllocation, "out of memory"},
      {cudaErrorInvalidConfiguration, "invalid configuration argument"},
      {cudaErrorInsufficientDriver, "CUDA driver version is insufficient for CUDA runtime version"},
      {cudaErrorInvalidDevice, "invalid device ordinal"},
      {cudaErrorInvalidResourceHandle, "invalid resource handle"},
      {cudaErrorIllegalState, "the operation cannot be performed in the present state"},
      {cudaErrorNotReady, "device not ready"},
      {cudaErrorIllegalAddress, "an illegal memory access was encountered"},
      {cudaErrorLaunchFailure, "unspecified launch failure"},
      {cudaErrorNotPermitted, "operation not permitted"},
      {cudaErrorNotSupported, "operation not supported by the emulator"},
      {cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing"},
      {cudaErrorStreamCaptureInvalidated, "operation failed due to a previous error during capture"},
      {cudaErrorStreamCaptureUnjoined, "capturing stream has unjoined work"},
      {cudaErrorStreamCaptureIsolation, "dependency created on uncaptured work in another stream"},
      {cudaErrorStreamCaptureImplicit, "operation would make the legacy stream depend on a capturing blocking stream"},
      {cudaErrorCapturedEvent, "operation not permitted on an event last recorded in a capturing stream"}};
  for (const auto& [code, text] : texts) {
    if (code == error) return text;
  }
  return "another CUDA error";
}

cudaError_t cudaPeekAtLastError() {
  const ApiCall scope;
  return gpu_at(selected_gpu).fault != cudaSuccess ? gpu_at(selected_gpu).fault : last_error;
}

cudaError_t cudaGetLastError() {
  const cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaGetDeviceCount(int* count) {
  return call([&] { *count = gpu_count; });
}

cudaError_t cudaGetDevice(int* gpu) {
  return call([&] { *gpu = selected_gpu; });
}

cudaError_t cudaSetDevice(int gpu) {
  return release_call([&] {
    if (gpu < 0 || gpu >= gpu_count) return cudaErrorInvalidDevice;
    if (breakage == cudaSuccess) selected_gpu = gpu;
    return breakage;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*gpu*/) {
  return call([&] {
    const std::map<cudaDeviceAttr, int> values{
        {cudaDevAttrMultiProcessorCount, limits().multiprocessors},
        {cudaDevAttrMaxBlocksPerMultiprocessor, limits().blocks_per_multiprocessor},
        {cudaDevAttrMaxThreadsPerMultiProcessor, limits().threads_per_multiprocessor},
        {cudaDevAttrMaxSharedMemoryPerMultiprocessor, static_cast<int>(limits().shared_bytes_per_multiprocessor)},
        {cudaDevAttrMemoryPoolsSupported, 1},
        {cudaDevAttrWarpSize, 32}};
    if (!values.contains(attribute)) return cudaErrorNotSupported;
    *value = values.at(attribute);
    return cudaSuccess;
  });
}
