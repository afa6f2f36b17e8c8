// What the CUDA tests share. The same objects run on a GPU and on the emulator.
#pragma once

#include <chrono>
#include <shardwise/cuda.cuh>
#include <thread>

#include "gpu_ranks.hpp"

/// A buffer in device memory, whose writes are only enqueued.
template <class T>
class OnDevice {
 public:
  OnDevice(const std::vector<T>& values, cudaStream_t stream)
      : count_(values.size()), stream_(stream), memory_(sw::detail::allocate_on_gpu<T>(count_ + 1)) {
    write(values);
  }

  void write(const std::vector<T>& values) {
    T* staged = staged_.emplace_back(sw::detail::allocate_pinned<T>(count_ + 1)).get();
    std::copy(values.begin(), values.end(), staged);
    sw::detail::copy_async(memory_.get(), staged, count_ * sizeof(T), stream_);
  }

  [[nodiscard]] std::vector<T> read() const { return download(memory_.get(), count_, stream_); }
  [[nodiscard]] T* data() const { return memory_.get(); }
  [[nodiscard]] sw::CudaSpan<T> span(std::size_t from = 0) const {
    return sw::cuda_span(data() + from, count_ - from, stream_);
  }

  static std::vector<T> download(const T* from, std::size_t count, cudaStream_t stream) {
    std::vector<T> values(count);
    sw::detail::copy_async(values.data(), from, count * sizeof(T), stream);
    SHARDWISE_CUDA(cudaStreamSynchronize, stream);
    return values;
  }

 private:
  std::size_t count_;
  cudaStream_t stream_;
  sw::detail::DeviceMemory<T> memory_;
  std::vector<sw::detail::PinnedMemory<T>> staged_;
};

/// Captures what `enqueue` puts on a stream, to replay it there.
class Graph {
 public:
  Graph(cudaStream_t stream, sw::FunctionRef<void()> enqueue) : stream_(stream) {
    SHARDWISE_CUDA(cudaStreamBeginCapture, stream, cudaStreamCaptureModeGlobal);
    enqueue();
    SHARDWISE_CUDA(cudaStreamEndCapture, stream, &graph_);
    SHARDWISE_CUDA(cudaGraphInstantiate, &runnable_, graph_, 0);
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  ~Graph() {
    cudaGraphExecDestroy(runnable_);
    cudaGraphDestroy(graph_);
  }

  void replay(cudaStream_t other = nullptr) const {
    SHARDWISE_CUDA(cudaGraphLaunch, runnable_, other != nullptr ? other : stream_);
  }

 private:
  cudaStream_t stream_;
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t runnable_ = nullptr;
};

/// Defined in a file that nvcc does not compile.
sw::ClipResult clip_in_host_code(const GpuLine& mesh, float max_norm, sw::GradSet<GpuLine>& grads);
