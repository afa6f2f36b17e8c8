// The library with matrix products on CUDA. Link cuBLAS, and compile with nvcc.
#pragma once

#include "core/prologue.inl"
#if defined(SHARDWISE_HAS_CXX20)

#include <cublas_v2.h>

#include <memory>
#include <span>
#include <type_traits>

#include "cuda.cuh"
#include "math/matmul.hpp"
#include "nn/grouped_matmul.hpp"
#include "nn/linear_cross_entropy.hpp"

namespace shardwise {

/// Lets `matmul` multiply tensors on CUDA, with cuBLAS. Each product runs on its target's stream. Its inherited member
/// `scratch_limit` bounds the memory that oddly strided operands are copied to, at 64 MiB by default.
class Cublas : public detail::BlasScratch<Cuda> {
 public:
  /// Borrows the trainer's handle, and leaves its settings as they were after each product. Throws `Error` if it is
  /// null.
  explicit Cublas(cublasHandle_t handle) : handle_(handle) {
    if (handle == nullptr) detail::fail({"sw::Cublas needs a handle, but got a null one"});
  }

  /// Returns the trainer's handle.
  [[nodiscard]] cublasHandle_t handle() const { return handle_; }

 private:
  template <class, class, class>
  friend class detail::Multiplication;
  friend detail::MatrixProducts;

  template <class T>
  static constexpr bool takes = true;

  template <class T, class Out = T>
  void gemm(const detail::Gemm& args, CudaStream stream) {
    constexpr cudaDataType types[] = {CUDA_R_32F, CUDA_R_16BF, CUDA_R_16F, CUDA_R_64F};
    constexpr cudaDataType type = types[static_cast<int>(dtype_of<T>)];
    constexpr cudaDataType out_type = types[static_cast<int>(dtype_of<Out>)];
    const auto times = static_cast<detail::ComputeType<T>>(args.times);
    const auto kept = static_cast<detail::ComputeType<T>>(args.accumulate ? args.kept : 0);
    const auto way = [](const detail::Matrix& matrix) { return matrix.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
    const Settings trainers = Settings::of(handle_);
    cublasHandle_t handle = handle_on(stream);
    // Without this flag, cuBLAS may add partial sums in the 16-bit type.
    Settings{CUBLAS_POINTER_MODE_HOST,
             static_cast<cublasMath_t>((args.keeps_precision ? CUBLAS_DEFAULT_MATH : trainers.math) |
                                       CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)}
        .apply(handle);
    // cuBLAS is column-major, so it is asked for the transposed product.
    const cublasStatus_t status = cublasGemmStridedBatchedEx(
        handle, way(args.b), way(args.a), args.n, args.m, args.k, &times, args.b.data, type, args.b.lead,
        args.b.batch_stride, args.a.data, type, args.a.lead, args.a.batch_stride, &kept, args.c.data, out_type,
        args.c.lead, args.c.batch_stride, args.batch,
        std::is_same_v<T, double> ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    trainers.apply(handle);
    check(status);
  }

  template <class T, class Out>
  void gemm_each(std::span<const detail::Gemm> products, CudaStream stream) {
    for (const detail::Gemm& product : products) gemm<T, Out>(product, stream);
  }

  static void check(cublasStatus_t status) {
    if (status != CUBLAS_STATUS_SUCCESS) detail::fail({"cuBLAS failed: ", cublasGetStatusString(status)});
  }

  struct Settings {
    cublasPointerMode_t pointers = CUBLAS_POINTER_MODE_HOST;
    cublasMath_t math = CUBLAS_DEFAULT_MATH;

    static Settings of(cublasHandle_t handle) {
      Settings settings;
      check(cublasGetPointerMode(handle, &settings.pointers));
      check(cublasGetMathMode(handle, &settings.math));
      return settings;
    }

    void apply(cublasHandle_t handle) const {
      check(cublasSetPointerMode(handle, pointers));
      check(cublasSetMathMode(handle, math));
    }
  };

  /// Setting a handle's stream drops the workspace that the trainer gave it, so other streams get a handle of ours.
  cublasHandle_t handle_on(CudaStream stream) {
    cudaStream_t trainers = nullptr;
    check(cublasGetStream(handle_, &trainers));
    if (stream == trainers) return handle_;
    if (!own_) {
      const detail::BesideCapture allowed;
      cublasHandle_t made = nullptr;
      check(cublasCreate(&made));
      own_.reset(made);
    }
    check(cublasSetStream(own_.get(), stream));
    return own_.get();
  }

  cublasHandle_t handle_;
  std::unique_ptr<cublasContext, detail::ReleaseWith<cublasDestroy>> own_;
};

}  // namespace shardwise

#endif
#include "core/epilogue.inl"
