// The logarithm of a sum of exponentials, along a dimension that may be sharded.
#pragma once

#include <type_traits>
#include <utility>

#include "across_shards.hpp"
#include "along.hpp"

namespace shardwise {
namespace detail {

/// `mesh` is a null pointer if the dimension is whole.
template <int Dim, class M, class X>
auto logsumexp_rows(const M& mesh, const X& x) {
  using T = TotalType<typename ExpressionOf<const X&>::element_type>;
  auto local_peaks = reduce_along<Dim, op::Maximum, ComputeType<T>>(x);
  const auto peaks = all_reduced(mesh, local_peaks);
  // Subtracting an infinite peak would give NaN. Such a row's result is its peak, which is added at the end.
  const auto shifts = eval(where(mark_non_finite(peaks) > 0, 0, peaks));
  auto local_sums = reduce_along<Dim, op::Add, double, ComputeType<T>>(exp(x - unsqueeze<Dim>(shifts)));
  return cast<T>(log(all_reduced(mesh, local_sums)) + peaks);
}

}  // namespace detail

/// Returns log(sum(exp(x))) along `Dim`, which is dropped and must not be sharded. No step overflows. A row that is
/// empty or all minus infinity gives minus infinity. It does not communicate. Throws `Error` on this rank if a view is
/// invalid, or if an expression's shapes do not broadcast.
template <int Dim, TensorLike X>
[[nodiscard]] auto logsumexp(const X& x) {
  if constexpr (detail::require_rows<Dim, X>() && detail::require_whole<WholeAlong<X, Dim>>())
    return detail::logsumexp_rows<Dim>(nullptr, x);
}

/// Returns log(sum(exp(x))) along `Dim`, which is dropped and may be sharded. Two numbers for each row cross between
/// ranks, and the result is replicated along the axes that shard `Dim`. Collective over the ranks of one stage. Throws
/// `Error` on all of them for bad input.
template <int Dim, AnyMesh M, AnyTensor X>
[[nodiscard]] auto logsumexp(const M& mesh, const X& x) {
  if constexpr (detail::require_rows<Dim, X>() && detail::require_on_mesh<M, X>()) {
    return detail::collectively(mesh, "logsumexp", [&](detail::CollectiveCall& call) {
      detail::agree_on_operands(call, {{"dimension", Dim}}, {&data_of(x)});
      return detail::logsumexp_rows<Dim>(mesh, x);
    });
  }
}

}  // namespace shardwise
