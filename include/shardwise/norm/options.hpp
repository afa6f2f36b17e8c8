// The options and the result of the norm and the clip.
#pragma once

#include <cstdint>

#include "clip_decision.hpp"

namespace shardwise {

/// Infinity, as an order or a limit. It works under fast-math, unlike `std::numeric_limits<double>::infinity()`.
inline constexpr double inf = detail::bit_cast<double>(detail::infinity_bits);

namespace detail {

struct NormContext;

/// Replaces a call's pass over the gradients, to gather statistics too or to reuse what a `NormStream` has summed.
class CustomPass {
 public:
  /// It must not throw an `Error`, since the other ranks would not.
  virtual Measurement measure(const NormContext& context, const MeasureTask& task) = 0;
  /// All ranks call it, so it may communicate.
  virtual void after_agreement(const NormContext& /*context*/) {}

 protected:
  ~CustomPass() = default;
};

}  // namespace detail

/// The base of `GradStats`, which train.hpp defines. `NormOptions::statistics` points to one.
class GradStatsBase : public detail::CustomPass {
 protected:
  ~GradStatsBase() = default;
};

class AdaptiveClip;

/// The options of `grad_norm`, of the clips, and of the norm in an optimizer's step.
struct NormOptions {
  /// The norm's order: any p > 0, or `inf`.
  double p = 2;
  /// The scale is min(1, max_norm / (norm + eps)).
  double eps = 1e-6;
  /// What the loss was multiplied by. It is divided out of the norm, and folded into the scale.
  double loss_scale = 1;
  /// Throw when tensors that are passed as replicated differ between ranks. A step also evens out smaller differences.
  bool check_replicas = true;
  /// A `GradStats`, from train.hpp, to fill in the same pass.
  GradStatsBase* statistics = nullptr;
  /// A `ZClip` or an `AdaGC`, from train.hpp, that clips by the norms of earlier calls. `max_norm` applies after it.
  AdaptiveClip* adaptive = nullptr;
};

/// What a clip returns, the same on all ranks. `Real` is float or double.
template <class Real>
struct BasicClipResult {
  /// The norm before clipping, with the loss scale divided out.
  Real norm = 0;
  /// What the gradients were, or are to be, multiplied by. 1 if they are not finite.
  double scale = 1;
  /// False if any element on any rank is NaN or infinite.
  bool finite = true;
};

/// What a clip returns by default, with the norm as a float.
using ClipResult = BasicClipResult<float>;

namespace detail {

template <class Real>
BasicClipResult<Real> result_of(const Decision& decision) {
  if constexpr (sizeof(Real) == sizeof(double)) {
    return {bit_cast<double>(opaque(decision.double_norm_bits)), decision.scale, decision.finite};
  } else {
    const auto bits = static_cast<std::uint32_t>(opaque(std::uint64_t{decision.float_norm_bits}));
    return {bit_cast<float>(bits), decision.scale, decision.finite};
  }
}

}  // namespace detail
}  // namespace shardwise
