// A stand-in for the one cuBLAS product that the library calls: column-major, and late like all stream work.
#pragma once

#include <cuda_runtime.h>

#include <shardwise/core/element.hpp>

// NOLINTBEGIN(readability-identifier-naming, performance-enum-size): cuBLAS's own names
enum cublasStatus_t { CUBLAS_STATUS_SUCCESS, CUBLAS_STATUS_INVALID_VALUE };
enum cublasOperation_t { CUBLAS_OP_N, CUBLAS_OP_T };
enum cublasPointerMode_t { CUBLAS_POINTER_MODE_HOST };
enum cublasMath_t { CUBLAS_DEFAULT_MATH, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16 };
enum cublasComputeType_t { CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F };
enum cublasGemmAlgo_t { CUBLAS_GEMM_DEFAULT };
enum cudaDataType { CUDA_R_32F, CUDA_R_16BF, CUDA_R_16F, CUDA_R_64F };

struct cublasContext {
  cudaStream_t stream = nullptr;
  cublasPointerMode_t pointers = CUBLAS_POINTER_MODE_HOST;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
};
using cublasHandle_t = cublasContext*;

template <class T>
cublasStatus_t standin_set(T& to, T from) {
  to = from;
  return CUBLAS_STATUS_SUCCESS;
}

inline cublasStatus_t cublasCreate(cublasHandle_t* handle) { return standin_set(*handle, new cublasContext); }
inline void cublasDestroy(cublasHandle_t handle) { delete handle; }
inline const char* cublasGetStatusString(cublasStatus_t /*status*/) { return "invalid value"; }
inline cublasStatus_t cublasGetStream(cublasHandle_t h, cudaStream_t* stream) {
  return standin_set(*stream, h->stream);
}
inline cublasStatus_t cublasSetStream(cublasHandle_t h, cudaStream_t stream) { return standin_set(h->stream, stream); }
inline cublasStatus_t cublasGetPointerMode(cublasHandle_t h, cublasPointerMode_t* mode) {
  return standin_set(*mode, h->pointers);
}
inline cublasStatus_t cublasSetPointerMode(cublasHandle_t h, cublasPointerMode_t mode) {
  return standin_set(h->pointers, mode);
}
inline cublasStatus_t cublasGetMathMode(cublasHandle_t h, cublasMath_t* mode) { return standin_set(*mode, h->math); }
inline cublasStatus_t cublasSetMathMode(cublasHandle_t h, cublasMath_t mode) { return standin_set(h->math, mode); }

inline cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t way_a,
                                                 cublasOperation_t way_b, int m, int n, int k, const void* alpha,
                                                 const void* a, cudaDataType type, int lda, long long stride_a,
                                                 const void* b, cudaDataType /*type_b*/, int ldb, long long stride_b,
                                                 const void* beta, void* c, cudaDataType /*type_c*/, int ldc,
                                                 long long stride_c, int batch, cublasComputeType_t compute,
                                                 cublasGemmAlgo_t /*algorithm*/) {
  if (lda < (way_a == CUBLAS_OP_N ? m : k) || ldb < (way_b == CUBLAS_OP_N ? k : n) || ldc < m)
    return CUBLAS_STATUS_INVALID_VALUE;
  const auto scalar = [&](const void* at) {
    return compute == CUBLAS_COMPUTE_64F ? *static_cast<const double*>(at) : *static_cast<const float*>(at);
  };
  standin::enqueue(handle->stream, [=, times = scalar(alpha), kept = scalar(beta)] {
    shardwise::detail::with_number(static_cast<shardwise::DType>(type), [&]<class T>(T /*number*/) {
      for (long long at = 0; at < 1LL * batch * m * n; ++at) {
        const long long i = at % m, j = at / m % n, matrix = at / m / n;
        double sum = 0;
        for (long long l = 0; l < k; ++l) {
          sum += static_cast<double>(
                     static_cast<const T*>(a)[matrix * stride_a + (way_a == CUBLAS_OP_N ? i + l * lda : l + i * lda)]) *
                 static_cast<const T*>(b)[matrix * stride_b + (way_b == CUBLAS_OP_N ? l + j * ldb : j + l * ldb)];
        }
        T& out = static_cast<T*>(c)[matrix * stride_c + i + j * ldc];
        out = static_cast<T>(times * sum + (kept != 0 ? kept * out : 0));
      }
    });
    return true;
  });
  return CUBLAS_STATUS_SUCCESS;
}
// NOLINTEND(readability-identifier-naming, performance-enum-size)
