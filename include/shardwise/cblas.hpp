// The library with matrix products on the host. Link a CBLAS.
#pragma once

#include "core/prologue.inl"
#if defined(SHARDWISE_HAS_CXX20)

#include <cblas.h>

#include <cstdint>
#include <type_traits>

#include "math/matmul.hpp"
#include "nn/grouped_matmul.hpp"
#include "nn/linear_cross_entropy.hpp"
#include "shardwise.hpp"

namespace shardwise {

/// Lets `matmul` multiply tensors on the host, with a CBLAS library. Keep it between calls to reuse the scratch memory
/// that 16-bit and oddly strided operands are copied to. Its inherited member `scratch_limit` bounds that memory, at 64
/// MiB by default. The CBLAS library chooses its own threads.
struct Cblas : detail::BlasScratch<Cpu> {
  /// Splits large products over this many of the OpenMP threads that other passes use. Set the CBLAS itself to one
  /// thread then. This is for a CBLAS with threads of its own, which would spin against OpenMP's between calls.
  int threads = 1;

 private:
  template <class, class, class>
  friend class detail::Multiplication;
  friend detail::MatrixProducts;

  template <class T>
  static constexpr bool takes = std::is_floating_point_v<T>;

  template <class T, class Out = T>
  void gemm(const detail::Gemm& args, CudaStream /*stream*/) const {
    // Waking a thread costs about as much as this many multiplications.
    constexpr double least_work = 1 << 19;
    const double work = static_cast<double>(args.batch) * args.m * args.n * args.k;
    const int workers = static_cast<int>(detail::smaller<double>(threads, work / least_work));
    if (workers < 2) return multiply<T>(args);
    detail::run_workers(workers, [&](int worker) { multiply<T>(part_of<T>(args, worker, workers)); });
  }

  /// Divides the batch if that comes out even, and otherwise the target's longer side, since each part packs the whole
  /// of one operand.
  template <class T>
  static detail::Gemm part_of(detail::Gemm part, int worker, int workers) {
    const auto cut = [&](int& extent) {
      const std::int64_t first = std::int64_t{extent} * worker / workers;
      extent = static_cast<int>(std::int64_t{extent} * (worker + 1) / workers - first);
      return first;
    };
    const auto skip = [](detail::Matrix& matrix, std::int64_t count) {
      matrix.data = static_cast<T*>(matrix.data) + count;
    };
    if (part.batch % workers == 0) {
      const std::int64_t first = cut(part.batch);
      for (detail::Matrix* matrix : {&part.a, &part.b, &part.c}) skip(*matrix, first * matrix->batch_stride);
    } else if (part.m > part.n) {
      const std::int64_t first = cut(part.m);
      skip(part.a, part.a.transposed ? first : first * part.a.lead);
      skip(part.c, first * part.c.lead);
    } else {
      const std::int64_t first = cut(part.n);
      skip(part.b, part.b.transposed ? first * part.b.lead : first);
      skip(part.c, first);
    }
    return part;
  }

  template <class T>
  static void multiply(const detail::Gemm& args) {
    const auto way = [](const detail::Matrix& matrix) { return matrix.transposed ? CblasTrans : CblasNoTrans; };
    for (std::int64_t i = 0; i < args.batch; ++i) {
      const auto call = [&](auto function) {
        const auto at = [i](const detail::Matrix& matrix) {
          return static_cast<T*>(matrix.data) + i * matrix.batch_stride;
        };
        function(CblasRowMajor, way(args.a), way(args.b), args.m, args.n, args.k, static_cast<T>(args.times),
                 at(args.a), args.a.lead, at(args.b), args.b.lead, static_cast<T>(args.accumulate ? args.kept : 0),
                 at(args.c), args.c.lead);
      };
      if constexpr (std::is_same_v<T, float>) call(cblas_sgemm);
      if constexpr (std::is_same_v<T, double>) call(cblas_dgemm);
    }
  }
};

template <class Any>
struct detail::DefaultBlas<Cpu, Any> {
  using type = Cblas;
};

/// Returns `matmul(Cblas{}, a, b)`. Any scratch is allocated anew each time.
template <class Out = void, AnyTensor A, AnyTensor B>
[[nodiscard]] auto matmul(const A& a, const B& b) {
  return matmul<Out>(Cblas{}, a, b);
}

}  // namespace shardwise

#endif
#include "core/epilogue.inl"
