// The library with matrix products on the host. Link a CBLAS.
#pragma once

#include <cblas.h>

#include <cstdint>
#include <type_traits>

#include "math/matmul.hpp"
#include "shardwise.hpp"

namespace shardwise {

/// Pass one to `matmul` for tensors on the host. Keep it between calls to reuse the scratch that 16-bit and oddly
/// strided operands are copied to. The CBLAS library chooses its own threads.
struct Cblas : detail::BlasScratch<Cpu> {
 private:
  template <class, class, class>
  friend class detail::Multiplication;
  friend detail::MatrixProducts;

  template <class T>
  static constexpr bool takes = std::is_floating_point_v<T>;

  template <class T, class Out = T>
  static void gemm(const detail::Gemm& args, CudaStream /*stream*/) {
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
