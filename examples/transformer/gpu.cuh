// One rank's mesh, BLAS and memory on a GPU. cpu.hpp has the same for the CPU.
#pragma once

#include <memory>
#include <shardwise/cublas.hpp>
#include <shardwise/nccl.hpp>
#include <stdexcept>
#include <string>

#include "axes.hpp"

namespace llama {

/// Selects a GPU, and owns a stream and a cuBLAS handle on it.
class Gpu {
 public:
  explicit Gpu(int rank) {
    int gpus = 0;
    check(cudaGetDeviceCount(&gpus));
    check(cudaSetDevice(rank % gpus));
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    stream_.reset(stream);
    cublasHandle_t handle = nullptr;
    check(cublasCreate(&handle));
    handle_.reset(handle);
    check(cublasSetStream(handle, stream));
  }

  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }
  [[nodiscard]] cublasHandle_t handle() const { return handle_.get(); }

 private:
  static void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(std::string("no usable GPU: ") + cudaGetErrorString(status));
  }

  static void check(cublasStatus_t status) {
    if (status != CUBLAS_STATUS_SUCCESS)
      throw std::runtime_error(std::string("cuBLAS did not start: ") + cublasGetStatusString(status));
  }

  struct Destroy {
    void operator()(cudaStream_t stream) const { cudaStreamDestroy(stream); }
    void operator()(cublasHandle_t handle) const { cublasDestroy(handle); }
  };

  std::unique_ptr<CUstream_st, Destroy> stream_;
  std::unique_ptr<cublasContext, Destroy> handle_;
};

struct Rank {
  using Device = sw::Cuda;
  using Mesh = sw::Mesh<sw::Axes<dp, tp>, sw::AnyHostBackend, sw::Nccl>;

  Rank(const sw::AnyHostBackend& backend, int dp_size, int tp_size)
      : gpu(backend.rank()),
        mesh(sw::make_mesh<dp, tp>({dp_size, tp_size}, backend, sw::Nccl::through(backend, gpu.stream()))) {}

  template <class T, class... P, std::size_t Dims>
  [[nodiscard]] auto zeros(const sw::Shape<Dims>& shape) const {
    return sw::cuda_zeros<T, P...>(mesh, shape, gpu.stream());
  }

  template <class X>
  [[nodiscard]] auto to_device(X&& tensor) const {
    return sw::to_cuda(tensor, gpu.stream());
  }

  Gpu gpu;
  Mesh mesh;
  sw::Cublas blas{gpu.handle()};
};

}  // namespace llama
