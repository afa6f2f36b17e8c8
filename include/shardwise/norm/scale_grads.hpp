// Multiplying gradients by a scale that the caller already has.
#pragma once

#include "run_call.hpp"

namespace shardwise {

/// Multiplies this rank's elements of `gradients` by `scale`, each once, as the clip does. It does not communicate.
/// Throws `Error`, on this rank only, for bad input or a scale that is not finite.
template <class... G>
auto scale_grads(const double& scale, G&&... gradients) {
  if constexpr (detail::require_gradients<detail::Use::write, G...>()) {
    const auto scale_all = [&scale](const detail::NormContext& context) {
      if (!detail::is_finite(scale)) detail::fail({"scale_grads: the scale must be finite, but is ", scale});
      detail::measure_and_agree(context, nullptr);
      context.table.edit({detail::Edit::Kind::scale, scale});
    };
    detail::run_alone({.operation = "scale_grads", .writes = true}, scale_all, gradients...);
  }
}

}  // namespace shardwise
