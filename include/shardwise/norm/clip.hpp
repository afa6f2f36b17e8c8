// Clipping gradients by their global norm or by value, and scaling them.
#pragma once

#include "grad_norm.hpp"

namespace shardwise {
namespace detail {

template <Use U>
Call clip_call(const double& max_norm, const NormOptions& options) {
  return {.operation = U == Use::write ? "clip_grad_norm" : "clip_scale",
          .options = options,
          .limit_bits = bits_of(max_norm),
          .limit_name = "max_norm",
          .writes = U == Use::write};
}

/// `mesh` is a null pointer for this process alone.
template <class Real, Use U, class M, class... G>
auto clip(const M& mesh, const double& max_norm, const NormOptions& options, G&&... gradients) {
  if constexpr (!require_gradients<U, G...>() || !require_result_type<Real>()) {
    return BasicClipResult<Real>{};
  } else if constexpr (AnyMesh<M>) {
    return result_of<Real>(run_on(mesh, clip_call<U>(max_norm, options), take_norm, gradients...));
  } else {
    require_plain<G...>();
    return result_of<Real>(run_alone(clip_call<U>(max_norm, options), take_norm, gradients...));
  }
}

inline Call clamp_call(const double& limit) {
  return {.operation = "clip_grad_value",
          .limit_bits = bits_of(limit),
          .limit_name = "limit",
          .writes = true,
          .takes_partials = false};
}

}  // namespace detail

/// Multiplies every copy of every gradient by min(1, max_norm / (norm + eps)), where norm is `grad_norm`'s.
/// At scale 1, or if any element is not finite, nothing is written.
/// Collective. Throws `Error` on all ranks for bad input or false replicas, before anything is written.
template <class Real = float, class MeshAxes, class... B, class... G>
auto clip_grad_norm(const Mesh<MeshAxes, B...>& mesh, const double& max_norm, NormOptions options, G&&... gradients) {
  return detail::clip<Real, detail::Use::write>(mesh, max_norm, options, std::forward<G>(gradients)...);
}

template <class Real = float, class MeshAxes, class... B, class... G>
auto clip_grad_norm(const Mesh<MeshAxes, B...>& mesh, const double& max_norm, G&&... gradients) {
  return detail::clip<Real, detail::Use::write>(mesh, max_norm, {}, std::forward<G>(gradients)...);
}

/// The same for plain tensors in this process alone.
template <class Real = float, class... G>
auto clip_grad_norm(const double& max_norm, NormOptions options, G&&... gradients) {
  return detail::clip<Real, detail::Use::write>(nullptr, max_norm, options, std::forward<G>(gradients)...);
}

template <class Real = float, class... G>
auto clip_grad_norm(const double& max_norm, G&&... gradients) {
  return detail::clip<Real, detail::Use::write>(nullptr, max_norm, {}, std::forward<G>(gradients)...);
}

/// `clip_grad_norm`'s result, with nothing written: for optimizers that take a scale.
template <class Real = float, class MeshAxes, class... B, class... G>
[[nodiscard]] auto clip_scale(const Mesh<MeshAxes, B...>& mesh, const double& max_norm, NormOptions options,
                              G&&... gradients) {
  return detail::clip<Real, detail::Use::read>(mesh, max_norm, options, std::forward<G>(gradients)...);
}

template <class Real = float, class MeshAxes, class... B, class... G>
[[nodiscard]] auto clip_scale(const Mesh<MeshAxes, B...>& mesh, const double& max_norm, G&&... gradients) {
  return detail::clip<Real, detail::Use::read>(mesh, max_norm, {}, std::forward<G>(gradients)...);
}

template <class Real = float, class... G>
[[nodiscard]] auto clip_scale(const double& max_norm, NormOptions options, G&&... gradients) {
  return detail::clip<Real, detail::Use::read>(nullptr, max_norm, options, std::forward<G>(gradients)...);
}

template <class Real = float, class... G>
[[nodiscard]] auto clip_scale(const double& max_norm, G&&... gradients) {
  return detail::clip<Real, detail::Use::read>(nullptr, max_norm, {}, std::forward<G>(gradients)...);
}

/// Multiplies this rank's elements by `scale`, each once, as the clip does.
/// It does not communicate, so it throws `Error` for bad input on this rank only.
template <class... G>
auto scale_grads(const double& scale, G&&... gradients) {
  if constexpr (detail::require_gradients<detail::Use::write, G...>()) {
    const auto protocol = [&scale](const detail::Job& job) { detail::scale_all(job, scale); };
    detail::run_alone({.operation = "scale_grads", .writes = true}, protocol, gradients...);
  }
}

/// Holds each element within [-limit, limit], the limit being rounded to the element's type. NaN stays NaN.
/// Collective, so that ranks fail together.
template <class MeshAxes, class... B, class... G>
auto clip_grad_value(const Mesh<MeshAxes, B...>& mesh, const double& limit, G&&... gradients) {
  if constexpr (detail::require_gradients<detail::Use::write, G...>() && detail::require_reduced<G...>()) {
    detail::run_on(mesh, detail::clamp_call(limit), detail::clamp_all, gradients...);
  }
}

/// The same without communication. It takes sharded views too.
template <class... G>
auto clip_grad_value(const double& limit, G&&... gradients) {
  if constexpr (detail::require_gradients<detail::Use::write, G...>() && detail::require_reduced<G...>()) {
    detail::run_alone(detail::clamp_call(limit), detail::clamp_all, gradients...);
  }
}

}  // namespace shardwise
