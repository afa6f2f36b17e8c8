// Clipping gradients by their global norm.
#pragma once

#include "grad_norm.hpp"

namespace shardwise {
namespace detail {

template <Use U>
NormCall clip_call(const double& max_norm, const NormOptions& options) {
  return {.operation = U == Use::write ? "clip_grad_norm" : "clip_scale",
          .options = options,
          .limit_bits = bits_of(max_norm),
          .limit_name = "max_norm",
          .writes = U == Use::write};
}

template <class Real, Use U, class M, class... G>
auto clip(const M& mesh, const double& max_norm, const NormOptions& options, G&&... gradients) {
  NormCall call = clip_call<U>(max_norm, options);
  call.returns_double = std::is_same_v<Real, double>;
  return run_norm<Real, U>(mesh, call, std::forward<G>(gradients)...);
}

}  // namespace detail

/// Multiplies every copy of every gradient by min(1, max_norm / (norm + eps)), where norm is `grad_norm`'s, and returns
/// a `BasicClipResult<Real>` with that norm and that scale. Each of `gradients` is a `WritableGradient`. At scale 1, or
/// if any element is not finite, nothing is written.
/// Collective over the mesh. Throws `Error` on all ranks for bad input or unequal replicas, before any write.
template <class Real = float, class MeshAxes, class... B, class... G>
auto clip_grad_norm(const Mesh<MeshAxes, B...>& mesh, const double& max_norm, NormOptions options, G&&... gradients) {
  return detail::clip<Real, detail::Use::write>(mesh, max_norm, options, std::forward<G>(gradients)...);
}

/// Calls `clip_grad_norm` over `mesh` with the default `NormOptions`. Collective.
template <class Real = float, class MeshAxes, class... B, class... G>
auto clip_grad_norm(const Mesh<MeshAxes, B...>& mesh, const double& max_norm, G&&... gradients) {
  return detail::clip<Real, detail::Use::write>(mesh, max_norm, {}, std::forward<G>(gradients)...);
}

/// Clips plain `gradients` as `clip_grad_norm` over a mesh does, but in this process alone. It does not communicate.
/// Throws `Error` for bad input, before any write.
template <class Real = float, class... G>
auto clip_grad_norm(const double& max_norm, NormOptions options, G&&... gradients) {
  return detail::clip<Real, detail::Use::write>(nullptr, max_norm, options, std::forward<G>(gradients)...);
}

/// Calls `clip_grad_norm` in this process alone, with the default `NormOptions`. It does not communicate.
template <class Real = float, class... G>
auto clip_grad_norm(const double& max_norm, G&&... gradients) {
  return detail::clip<Real, detail::Use::write>(nullptr, max_norm, {}, std::forward<G>(gradients)...);
}

/// Returns the norm and the scale that `clip_grad_norm` would, but writes nothing. It is for optimizers that take a
/// scale. Collective over the mesh. Throws `Error` on all ranks for bad input or unequal replicas.
template <class Real = float, class MeshAxes, class... B, class... G>
[[nodiscard]] auto clip_scale(const Mesh<MeshAxes, B...>& mesh, const double& max_norm, NormOptions options,
                              G&&... gradients) {
  return detail::clip<Real, detail::Use::read>(mesh, max_norm, options, std::forward<G>(gradients)...);
}

/// Calls `clip_scale` over `mesh` with the default `NormOptions`. Collective.
template <class Real = float, class MeshAxes, class... B, class... G>
[[nodiscard]] auto clip_scale(const Mesh<MeshAxes, B...>& mesh, const double& max_norm, G&&... gradients) {
  return detail::clip<Real, detail::Use::read>(mesh, max_norm, {}, std::forward<G>(gradients)...);
}

/// Returns the norm and the scale that `clip_grad_norm` would for plain `gradients` in this process alone, but writes
/// nothing. It does not communicate. Throws `Error` for bad input.
template <class Real = float, class... G>
[[nodiscard]] auto clip_scale(const double& max_norm, NormOptions options, G&&... gradients) {
  return detail::clip<Real, detail::Use::read>(nullptr, max_norm, options, std::forward<G>(gradients)...);
}

/// Calls `clip_scale` in this process alone, with the default `NormOptions`. It does not communicate.
template <class Real = float, class... G>
[[nodiscard]] auto clip_scale(const double& max_norm, G&&... gradients) {
  return detail::clip<Real, detail::Use::read>(nullptr, max_norm, {}, std::forward<G>(gradients)...);
}

}  // namespace shardwise
