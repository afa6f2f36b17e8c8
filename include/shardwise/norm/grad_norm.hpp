// The global gradient norm.
#pragma once

#include "run_call.hpp"

namespace shardwise {
namespace detail {

template <class Real>
NormCall norm_call(const NormOptions& options) {
  return {.operation = "grad_norm",
          .options = options,
          .rounds_to_float = std::is_same_v<Real, float>,
          .returns_double = std::is_same_v<Real, double>};
}

}  // namespace detail

/// Returns the norm of all `gradients` on all ranks as a `Real`, with each element counted once. Each argument is a
/// `Gradient`, and `options.p` is the order. For f32, bf16 and f16 and p = 1, 2 or `inf`, a float result is the true
/// norm rounded once. It is NaN or infinite if any element is.
/// Collective over the mesh. Throws `Error` on all ranks for bad input or unequal replicas.
template <class Real = float, class MeshAxes, class... B, class... G>
[[nodiscard]] auto grad_norm(const Mesh<MeshAxes, B...>& mesh, NormOptions options, G&&... gradients) {
  const detail::NormCall call = detail::norm_call<Real>(options);
  return detail::run_norm<Real, detail::Use::read>(mesh, call, std::forward<G>(gradients)...).norm;
}

/// Calls `grad_norm` over `mesh` with the default `NormOptions`, and so returns the 2-norm. Collective.
template <class Real = float, class MeshAxes, class... B, class... G>
[[nodiscard]] auto grad_norm(const Mesh<MeshAxes, B...>& mesh, G&&... gradients) {
  return grad_norm<Real>(mesh, NormOptions{}, std::forward<G>(gradients)...);
}

/// Returns the norm of plain `gradients` as `grad_norm` over a mesh does, but in this process alone. It does not
/// communicate. Throws `Error` for bad input.
template <class Real = float, class... G>
[[nodiscard]] auto grad_norm(NormOptions options, G&&... gradients) {
  const detail::NormCall call = detail::norm_call<Real>(options);
  return detail::run_norm<Real, detail::Use::read>(nullptr, call, std::forward<G>(gradients)...).norm;
}

/// Calls `grad_norm` in this process alone, with the default `NormOptions`. It does not communicate.
template <class Real = float, class... G>
  requires(!(AnyMesh<G> || ...))
[[nodiscard]] auto grad_norm(G&&... gradients) {
  return grad_norm<Real>(NormOptions{}, std::forward<G>(gradients)...);
}

}  // namespace shardwise
