// The library with matrix products on the host. Link a CBLAS.
#pragma once

#include "core/prologue.inl"
#if defined(SHARDWISE_HAS_CXX20)

#include <cblas.h>

#include <cstdint>
#include <span>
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
  /// Splits large products, and groups of small ones, over this many of the OpenMP threads that other passes use. Set
  /// the CBLAS itself to one thread then. This is for a CBLAS with threads of its own, which would spin against
  /// OpenMP's between calls.
  int threads = 1;

 private:
  template <class, class, class>
  friend class detail::Multiplication;
  friend detail::MatrixProducts;

  template <class T>
  static constexpr bool takes = std::is_floating_point_v<T>;

  template <class T, class Out = T>
  void gemm(const detail::Gemm& product, CudaStream stream) const {
    gemm_each<T>({&product, 1}, stream);
  }

  /// Gives each thread an equal share of the products' work, so small ones stay whole and large ones are cut.
  template <class T, class Out = T>
  void gemm_each(std::span<const detail::Gemm> products, CudaStream /*stream*/) const {
    // Waking a thread costs about as much as this many multiplications.
    constexpr std::int64_t least_work = 1 << 19;
    std::int64_t work = 0;
    for (const detail::Gemm& product : products) work += product.work();
    const auto workers = static_cast<int>(detail::smaller<std::int64_t>(threads, work / least_work));
    if (workers < 2) {
      for (const detail::Gemm& product : products) multiply<T>(product);
      return;
    }
    detail::run_workers(workers, [&](int worker) {
      std::int64_t begin = work / workers * worker;
      std::int64_t end = worker + 1 == workers ? work : begin + work / workers;
      for (const detail::Gemm& product : products) {
        if (end > 0 && begin < product.work()) multiply<T>(part_of<T>(product, begin, end, workers));
        begin -= product.work();
        end -= product.work();
      }
    });
  }

  /// Returns the slices of a product that start within [begin, end) of its work. It slices the batch if that comes out
  /// even, and otherwise the target's longer side, since each part packs the whole of one operand.
  template <class T>
  static detail::Gemm part_of(detail::Gemm part, std::int64_t begin, std::int64_t end, int workers) {
    const std::int64_t work = part.work();
    const auto cut = [&](int& extent) {
      const std::int64_t first = detail::ceil_div(detail::larger<std::int64_t>(begin, 0), work / extent);
      extent = static_cast<int>(detail::ceil_div(detail::smaller(end, work), work / extent) - first);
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
    for (std::int64_t i = 0; i < args.batch && args.m > 0 && args.n > 0; ++i) {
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
