// Clipping each element of the gradients by its value.
#pragma once

#include "run_call.hpp"

namespace shardwise {
namespace detail {

inline NormCall clamp_call(const double& limit) {
  return {.operation = "clip_grad_value",
          .limit_bits = bits_of(limit),
          .limit_name = "limit",
          .writes = true,
          .takes_partials = false};
}

inline void clamp_all(const NormContext& context) {
  measure_and_agree(context, nullptr);
  context.table.edit({Edit::Kind::clamp, bit_cast<double>(context.call.limit_bits)});
}

}  // namespace detail

/// Clamps each element of `gradients` to [-limit, limit], with `limit` rounded to the element's type. NaN stays NaN.
/// Collective, but only so that the ranks fail together. Throws `Error` on all of them for bad input.
template <class MeshAxes, class... B, class... G>
auto clip_grad_value(const Mesh<MeshAxes, B...>& mesh, const double& limit, G&&... gradients) {
  if constexpr (detail::require_gradients<detail::Use::write, G...>() && detail::require_reduced<G...>()) {
    detail::run_on(mesh, detail::clamp_call(limit), detail::clamp_all, gradients...);
  }
}

/// Clamps each of this rank's elements of `gradients` to [-limit, limit]. It takes sharded views too. It does not
/// communicate, so it throws `Error` for bad input on this rank only.
template <class... G>
auto clip_grad_value(const double& limit, G&&... gradients) {
  if constexpr (detail::require_gradients<detail::Use::write, G...>() && detail::require_reduced<G...>()) {
    detail::run_alone(detail::clamp_call(limit), detail::clamp_all, gradients...);
  }
}

}  // namespace shardwise
