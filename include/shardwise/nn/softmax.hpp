// Softmax along a dimension that may be sharded, and its gradient. Only two numbers for each row cross between ranks.
#pragma once

#include <type_traits>

#include "layer_call.hpp"

namespace shardwise {
namespace detail {

/// This rank's term of each row's sum of exp(x - peak), where `peaks` holds each row's largest element.
template <int Dim, class X, class Peaks>
auto sum_exponentials(const X& x, const Peaks& peaks) {
  return reduce_along<Dim, op::Add, RealOf<X>, RealOf<X>>(exp(x - unsqueeze<Dim>(peaks)));
}

template <int Dim, class M, class X>
auto softmax_rows(const M& mesh, const X& x) {
  require_floating<X>();
  auto local_peaks = reduce_along<Dim, op::Maximum, RealOf<X>>(x);
  const auto peaks = all_reduced(mesh, local_peaks);
  auto local_sums = sum_exponentials<Dim>(x, peaks);
  const auto sums = all_reduced(mesh, local_sums);
  assign(sums, 1 / sums);
  return cast<std::remove_const_t<typename X::element_type>>(exp(x - unsqueeze<Dim>(peaks)) * unsqueeze<Dim>(sums));
}

template <int Dim, class M, class Y, class D>
auto softmax_rows_backward(const M& mesh, const Y& y, const D& d_y) {
  require_floating<Y, D>();
  auto local_dots = reduce_along<Dim, op::Add, RealOf<Y>, RealOf<Y>>(y * d_y);
  const auto dots = all_reduced(mesh, local_dots);
  return cast<std::remove_const_t<typename D::element_type>>(y * (d_y - unsqueeze<Dim>(dots)));
}

}  // namespace detail

/// Returns the softmax of `x` along `Dim`, as a new tensor of the same element type and layout. `Dim` may be sharded.
/// It is collective over the ranks of one stage, and throws `Error` on all of them if `x` is invalid or if their calls
/// differ.
template <int Dim, AnyMesh M, AnyTensor X>
[[nodiscard]] auto softmax(const M& mesh, const X& x) {
  return detail::collectively(mesh, "softmax", [&](detail::CollectiveCall& call) {
    detail::agree_on_operands(call, {{"dimension", Dim}}, {&data_of(x)});
    return detail::softmax_rows<Dim>(mesh, x);
  });
}

/// Returns the gradient of the input of a softmax along `Dim`, from its output `y` and that output's gradient `d_y`.
/// `Dim` may be sharded. It is collective over the ranks of one stage, and throws `Error` on all of them if the shapes
/// differ.
template <int Dim, AnyMesh M, AnyTensor Y, AnyTensor D>
[[nodiscard]] auto softmax_backward(const M& mesh, const Y& y, const D& d_y) {
  return detail::collectively(mesh, "softmax_backward", [&](detail::CollectiveCall& call) {
    detail::agree_on_operands(call, {{"dimension", Dim}}, {&data_of(y), &data_of(d_y)},
                              [&] { detail::require_same_shape(data_of(y), data_of(d_y)); });
    return detail::softmax_rows_backward<Dim>(mesh, y, d_y);
  });
}

/// Returns the softmax of `x` along `Dim`, as a new tensor of the same element type and layout. `Dim` must not be
/// sharded. It does not communicate, and throws `Error` on this rank if `x` is invalid.
template <int Dim, AnyTensor X>
[[nodiscard]] auto softmax(const X& x) {
  if constexpr (detail::require_whole<WholeAlong<X, Dim>>()) return detail::softmax_rows<Dim>(nullptr, x);
}

/// Returns the gradient of the input of a softmax along `Dim`, from its output `y` and that output's gradient `d_y`.
/// `Dim` must not be sharded. It does not communicate, and throws `Error` on this rank if the shapes differ.
template <int Dim, AnyTensor Y, AnyTensor D>
[[nodiscard]] auto softmax_backward(const Y& y, const D& d_y) {
  if constexpr (detail::require_whole<WholeAlong<Y, Dim> && WholeAlong<D, Dim>>() &&
                detail::require_linear<Reduced<const Y&>>()) {
    detail::require_same_shape(data_of(y), data_of(d_y));
    return detail::softmax_rows_backward<Dim>(nullptr, y, d_y);
  }
}

}  // namespace shardwise
