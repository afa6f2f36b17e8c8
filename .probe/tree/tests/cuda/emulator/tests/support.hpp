// What the emulator's own tests share.
#pragma once

#include <cuda_runtime.h>
#include <doctest/doctest.h>

#include <chrono>
#include <string>
#include <thread>
#include <vector>

#include "../control.hpp"

inline void ok(cudaError_t code) { CHECK_MESSAGE(code == cudaSuccess, std::string(cudaGetErrorString(code))); }

template <class T>
class Buffer {
 public:
  explicit Buffer(std::size_t count) : count_(count) { ok(cudaMalloc(&data_, count * sizeof(T))); }
  explicit Buffer(const std::vector<T>& values) : Buffer(values.size()) {
    ok(cudaMemcpy(data_, values.data(), count_ * sizeof(T), cudaMemcpyDefault));
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { cudaFree(data_); }

  [[nodiscard]] T* data() const { return data_; }

  /// It waits only for the null stream.
  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(count_);
    ok(cudaMemcpy(values.data(), data_, count_ * sizeof(T), cudaMemcpyDefault));
    return values;
  }

 private:
  std::size_t count_;
  T* data_ = nullptr;
};

inline cudaStream_t new_stream() {
  cudaStream_t stream = nullptr;
  ok(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

/// Captures what `enqueue` puts on the stream. Only the executable graph is kept.
inline cudaGraphExec_t capture(cudaStream_t stream, const std::function<void()>& enqueue) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  enqueue();
  ok(cudaStreamEndCapture(stream, &graph));
  ok(cudaGraphInstantiate(&executable, graph, 0));
  ok(cudaGraphDestroy(graph));
  return executable;
}

/// Checks that `calls`, and the work that they enqueue, cause a fault whose message has all of `parts`.
inline void check_fault(const std::function<void()>& calls, std::initializer_list<const char*> parts) {
  const std::string message = emulator::fault_of([&] {
    calls();
    CHECK(cudaDeviceSynchronize() != cudaSuccess);
  });
  for (const std::string part : parts) CHECK_MESSAGE(message.find(part) != std::string::npos, part, ": ", message);
}

inline void wait_until(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}
