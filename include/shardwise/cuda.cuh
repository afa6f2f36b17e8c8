// The library with its CUDA kernels. Include it in files that nvcc compiles, all for the same architectures.
#pragma once

#include "core/prologue.inl"
#if defined(SHARDWISE_HAS_CXX20)

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/cuda/local.cuh"
#include "kernels/cuda/top_k.cuh"
#include "norm/clip_async.cuh"
#include "shardwise.hpp"

namespace shardwise {

template <>
struct element_traits<__half> {
  static constexpr DType dtype = DType::f16;
};

template <>
struct element_traits<__nv_bfloat16> {
  static constexpr DType dtype = DType::bf16;
};

template <>
struct detail::PassesFor<Cuda> {
  static constexpr DevicePassesFactory make = gpu::Passes::make;

  template <class T>
  static const DeviceKernels* kernels() {
    return DeviceKernels::of<T>();
  }
};

}  // namespace shardwise

#endif
#include "core/epilogue.inl"
