// Runs the tensor math's laws on CUDA. Tensors use another stream than the mesh's.
#pragma once

#include <shardwise/cublas.hpp>

#include "../math/whole.hpp"
#include "gpu.cuh"

struct CudaRig {
  static constexpr int long_extent = 12;  // the emulator is slow
  sw::Mesh<sw::Axes<dp, tp>, sw::Nccl> mesh;
  cudaStream_t stream;
  sw::Cublas blas;

  static void run(int dp_size, int tp_size, sw::FunctionRef<void(CudaRig&)> body) {
    on_gpus(dp_size * tp_size, [&](GpuRank& rank) {
      const auto stream = sw::detail::make_stream();
      cublasHandle_t handle = nullptr;
      REQUIRE(cublasCreate(&handle) == CUBLAS_STATUS_SUCCESS);
      {
        CudaRig rig{sw::reshape<dp, tp>(rank.mesh, {dp_size, tp_size}), stream.get(), sw::Cublas(handle)};
        body(rig);
      }
      SHARDWISE_CUDA(cudaStreamSynchronize, stream.get());
      cublasDestroy(handle);
    });
  }

  template <class X>
  [[nodiscard]] auto to_device(const X& tensor) const {
    return sw::to_cuda(tensor, stream);
  }
};

using Rig = CudaRig;

inline sw::Cublas& blas_of(Rig& rig) { return rig.blas; }
