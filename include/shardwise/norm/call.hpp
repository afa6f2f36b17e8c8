// The options and results of the norm and clip, and one call's share of them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "../agreement/signature.hpp"
#include "clip_decision.hpp"

namespace shardwise {

/// Usable under fast-math, unlike `std::numeric_limits<double>::infinity()`.
inline constexpr double inf = detail::bit_cast<double>(detail::infinity_bits);

namespace detail {

struct Job;

/// Takes over a call's measuring pass.
class Observer {
 public:
  /// It must not throw an `Error`, since the other ranks would not.
  virtual Measurement measure(const Job& job, const MeasureTask& task) = 0;
  /// Collective, once the ranks have agreed.
  virtual void conclude(const Job& /*job*/) {}

 protected:
  ~Observer() = default;
};

}  // namespace detail

/// What `NormOptions::statistics` points to. Its only kind is `GradStats`, which train.hpp defines.
class GradStatsBase : public detail::Observer {
 protected:
  ~GradStatsBase() = default;
};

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
};

template <class Real>
struct BasicClipResult {
  /// Before clipping, and without the loss scale.
  Real norm = 0;
  /// What the gradients were, or are to be, multiplied by. 1 if they are not finite.
  double scale = 1;
  /// False if any element on any rank is NaN or infinite.
  bool finite = true;
};

using ClipResult = BasicClipResult<float>;

namespace detail {

struct Call {
  const char* operation;
  NormOptions options{};
  /// The call's one number, if it has one, and that number's name.
  std::uint64_t limit_bits = infinity_bits;
  const char* limit_name = "";
  bool rounds_to_float = true;
  bool writes = false;
  bool takes_partials = true;
  /// Hash replicated gradients, to find out whether their copies are bit-equal.
  bool hashes_copies = false;
  /// Has measured the gradients already.
  Observer* stream = nullptr;
  /// More that must be the same on all ranks.
  std::span<const NamedValue> more{};

  [[nodiscard]] Signature signature() const {
    Signature all(operation);
    if (*limit_name != '\0') all.add({limit_name, bit_cast<double>(limit_bits)});
    const NamedValue of_options[] = {{"p", options.p},
                                     {"eps", options.eps},
                                     {"loss_scale", options.loss_scale},
                                     {"check_replicas", options.check_replicas},
                                     {"statistics", options.statistics != nullptr},
                                     {"double result", !rounds_to_float}};
    all.add(of_options);
    all.add(more);
    return all;
  }

  void check(Problems& problems) const {
    const auto limit = bit_cast<double>(limit_bits);
    const std::uint64_t loss_scale = bits_of(options.loss_scale);
    if (is_nan(options.p) || is_negative(options.p) || is_zero(options.p)) {
      problems.add({"p must be above 0, but is ", options.p});
    }
    if (is_nan(limit) || is_negative(limit)) problems.add({limit_name, " must be 0 or more, but is ", limit});
    if (!is_finite(options.eps) || is_negative(options.eps)) {
      problems.add({"eps must be finite and 0 or more, but is ", options.eps});
    }
    if (loss_scale <= fraction_bits || loss_scale >= infinity_bits) {
      problems.add({"loss_scale must be finite and above 0, but is ", options.loss_scale});
    }
  }

  /// For valid options.
  [[nodiscard]] NormTask task(bool has_copies) const {
    // Past these, no other order would round differently, and the arithmetic stays in range.
    const double p = bit_cast<double>(larger(bits_of(1e-18), smaller(bits_of(options.p), bits_of(1e18))));
    Order order = is_finite(options.p) ? Order::other : Order::infinity;
    if (p == 1) order = Order::one;
    if (p == 2) order = Order::two;
    const MeasureTask measure{.order = order,
                              .p = p,
                              .sketch = has_copies && options.check_replicas,
                              .allows_float_sums = rounds_to_float && options.statistics == nullptr,
                              .hashes = hashes_copies};
    return {measure, limit_bits & ~sign_bit, options.eps, options.loss_scale, rounds_to_float};
  }
};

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
