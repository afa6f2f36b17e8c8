// The fake cuBLAS: a handle's settings, and the one product that the library calls. It runs late, like all stream work.
#include <cublas_v2.h>

#include <cstring>

#include "ptx/floats.hpp"
#include "runtime.hpp"

struct cublasContext {  // NOLINT(readability-identifier-naming)
  cudaStream_t stream = nullptr;
  cublasPointerMode_t pointers = CUBLAS_POINTER_MODE_HOST;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
};

using namespace emulator;

namespace {

template <class T>
cublasStatus_t assign(T& to, T from) {
  to = from;
  return CUBLAS_STATUS_SUCCESS;
}

/// A batch of column-major matrices. Its rows and columns are those after any transposition.
struct Matrices {
  const void* data;
  cudaDataType element;
  bool transposed;
  long long rows, columns, lead, stride;

  [[nodiscard]] ptx::Type type() const {
    if (element == CUDA_R_16F || element == CUDA_R_16BF)
      return element == CUDA_R_16F ? ptx::Type::f16 : ptx::Type::bf16;
    return element == CUDA_R_32F ? ptx::Type::f32 : ptx::Type::f64;
  }

  [[nodiscard]] std::size_t element_bytes() const { return element == CUDA_R_64F ? 8 : element == CUDA_R_32F ? 4 : 2; }
  [[nodiscard]] bool is_valid() const { return lead >= std::max(1LL, transposed ? columns : rows); }

  [[nodiscard]] char* at(long long matrix, long long row, long long column) const {
    const long long index = matrix * stride + (transposed ? column + row * lead : row + column * lead);
    return static_cast<char*>(const_cast<void*>(data)) + index * element_bytes();
  }

  [[nodiscard]] double get(long long matrix, long long row, long long column) const {
    std::uint64_t bits = 0;
    std::memcpy(&bits, at(matrix, row, column), element_bytes());
    return ptx::to_double(bits, type());
  }

  [[nodiscard]] bool check(int gpu, int batch) const {
    if (batch == 0 || rows == 0 || columns == 0) return true;
    return check_access(gpu, data, at(batch - 1, rows - 1, columns - 1) - at(0, 0, 0) + element_bytes(), "cuBLAS");
  }
};

void multiply(const Matrices& a, const Matrices& b, const Matrices& c, int batch, double alpha, double beta) {
  for (long long index = 0; index < batch * c.rows * c.columns; ++index) {
    const long long row = index % c.rows, column = index / c.rows % c.columns, matrix = index / c.rows / c.columns;
    double sum = 0;
    for (long long i = 0; i < a.columns; ++i) sum += a.get(matrix, row, i) * b.get(matrix, i, column);
    const double result = alpha * sum + (beta != 0 ? beta * c.get(matrix, row, column) : 0);
    const std::uint64_t bits = ptx::round_to(ptx::format_of(c.type()), ptx::Rounding::nearest, result);
    std::memcpy(c.at(matrix, row, column), &bits, c.element_bytes());
  }
}

}  // namespace

void* emulator::workspace_of(cublasHandle_t handle) { return handle->workspace; }

cublasStatus_t cublasCreate(cublasHandle_t* handle) { return assign(*handle, new cublasContext); }

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

const char* cublasGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_INVALID_VALUE ? "invalid value" : "another cuBLAS status";
}

cublasStatus_t cublasGetStream(cublasHandle_t handle, cudaStream_t* stream) { return assign(*stream, handle->stream); }
cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t* mode) { return assign(*mode, handle->math); }
cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) { return assign(handle->math, mode); }

cublasStatus_t cublasGetPointerMode(cublasHandle_t handle, cublasPointerMode_t* mode) {
  return assign(*mode, handle->pointers);
}

cublasStatus_t cublasSetPointerMode(cublasHandle_t handle, cublasPointerMode_t mode) {
  return assign(handle->pointers, mode);
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, std::size_t bytes) {
  if (reinterpret_cast<std::uintptr_t>(workspace) % 256 != 0) return CUBLAS_STATUS_INVALID_VALUE;
  handle->workspace_bytes = bytes;
  return assign(handle->workspace, workspace);
}

// As the real one does, it drops the workspace even if the stream is the same.
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return cublasSetWorkspace(handle, nullptr, 0);
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t way_a, cublasOperation_t way_b,
                                          int m, int n, int k, const void* alpha, const void* data_a,
                                          cudaDataType type_a, int lead_a, long long stride_a, const void* data_b,
                                          cudaDataType type_b, int lead_b, long long stride_b, const void* beta,
                                          void* data_c, cudaDataType type_c, int lead_c, long long stride_c, int batch,
                                          cublasComputeType_t compute, cublasGemmAlgo_t /*algorithm*/) {
  const Matrices a{data_a, type_a, way_a != CUBLAS_OP_N, m, k, lead_a, stride_a};
  const Matrices b{data_b, type_b, way_b != CUBLAS_OP_N, k, n, lead_b, stride_b};
  const Matrices c{data_c, type_c, false, m, n, lead_c, stride_c};
  if (!a.is_valid() || !b.is_valid() || !c.is_valid()) return CUBLAS_STATUS_INVALID_VALUE;
  if (handle->pointers != CUBLAS_POINTER_MODE_HOST) return CUBLAS_STATUS_NOT_SUPPORTED;
  const auto scalar = [&](const void* at) {
    return compute == CUBLAS_COMPUTE_64F ? *static_cast<const double*>(at) : *static_cast<const float*>(at);
  };
  const cudaError_t error = call([&] {
    Stream& stream = resolve(handle->stream);
    return enqueue(stream, [=, gpu = stream.gpu, settings = *handle, times = scalar(alpha), kept = scalar(beta)] {
      if (a.check(gpu, batch) && b.check(gpu, batch) && c.check(gpu, batch) &&
          check_access(gpu, settings.workspace, settings.workspace_bytes, "the workspace of cuBLAS"))
        multiply(a, b, c, batch, times, kept);
      return true;
    });
  });
  return error == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
