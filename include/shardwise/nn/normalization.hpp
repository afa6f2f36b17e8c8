// RMSNorm and LayerNorm over the rows of a matrix, and their gradients.
//
// Each call has two forms. With the mesh, the columns may be sharded: it is collective over the ranks of one stage, one
// or two numbers for each row cross between them, and bad input throws `Error` on all of them. Without the mesh, the
// columns must be whole, and it throws on this rank only.
#pragma once

#include <initializer_list>
#include <type_traits>
#include <utility>

#include "normalize_rows.hpp"

namespace shardwise {

/// These are the options of `rms_norm` and `layer_norm`.
struct NormalizationOptions {
  /// This is added to each row's mean square, or variance, before the root is taken.
  double eps = 1e-5;
};

/// This is what `rms_norm` returns. Keep it for `rms_norm_backward`.
template <class Out, class Rows>
struct RmsNorm {
  /// The normalized rows have the shape, element type and placements of the input.
  Out out;
  /// This holds 1 / sqrt(mean square + eps) for each row.
  Rows inverse_spread;
  /// The backward call compares its `x` with this sample.
  detail::InputSample input;
  /// The backward call compares its gain with this sample.
  detail::InputSample gain;
};

/// This is what `layer_norm` returns. Keep it for `layer_norm_backward`.
template <class Out, class Rows>
struct LayerNorm {
  /// The normalized rows have the shape, element type and placements of the input.
  Out out;
  /// This holds 1 / sqrt(variance + eps) for each row.
  Rows inverse_spread;
  /// This holds the mean of each row.
  Rows mean;
  /// The backward call compares its `x` with this sample.
  detail::InputSample input;
  /// The backward call compares its gain with this sample.
  detail::InputSample gain;
};

/// This is what `rms_norm_backward` returns.
template <class Matrix, class Vector>
struct RmsNormGradients {
  /// The gradient of the input has the element type and placements of `d_out`.
  Matrix d_x;
  /// The gradient of the gain is float (double for f64), and is `Partial` along the axes that shard the rows.
  Vector d_gain;
};

/// This is what `layer_norm_backward` returns.
template <class Matrix, class Vector>
struct LayerNormGradients {
  /// The gradient of the input has the element type and placements of `d_out`.
  Matrix d_x;
  /// The gradient of the gain is float (double for f64), and is `Partial` along the axes that shard the rows.
  Vector d_gain;
  /// The gradient of the bias is float (double for f64), and is `Partial` along the axes that shard the rows.
  Vector d_bias;
};

namespace detail {

template <class M, class X, class... Vectors>
constexpr bool require_normalizable() {
  static_assert(((ExpressionOf<const Vectors&>::dims == 1) && ...),
                "shardwise: a gain or a bias has one dimension; join theirs with sw::flatten.");
  if constexpr (require_matrices<X>() && require_floating<ExpressionOf<const Vectors&>...>() &&
                require_together<const X&, const Vectors&...>()) {
    return require_linear<Reduced<const X&>>() && require_aligned<(AssignableFrom<X, const Vectors&> && ...)>() &&
           require_whole<AnyMesh<M> || WholeAlong<X, 1>>();
  }
  return false;
}

/// Runs `body` once the operands have passed their checks, on all ranks if there is a mesh. `other` is a second matrix
/// or a second vector, or null.
template <class M, class Body>
auto checked_normalization(const M& mesh, const char* operation, const double& eps, const ViewData& x,
                           const ViewData& gain, const ViewData* other, FunctionRef<void()> check_more, Body body) {
  const auto check = [&] {
    if (!is_finite(eps) || is_negative(eps)) fail({"eps must be finite and 0 or more, but is ", eps});
    ResultShape result_shape;
    result_shape.include(x, shifted(0));
    for (const ViewData* operand : {&gain, other}) {
      if (operand == nullptr) continue;
      require_sound(*operand);
      if (operand->local.dims == 2) require_same_shape(x, *operand);
      if (operand->local.dims == 1 && operand->shape[0] != x.shape[1])
        fail({label_of(*operand), " should have an element for each column of ", label_of(x)});
      result_shape.include(*operand, shifted(2 - operand->local.dims));
      align(*operand, shifted(2 - operand->local.dims), x);
    }
    if (check_more) check_more();
  };
  if constexpr (AnyMesh<M>) {
    return collectively(mesh, operation, [&](CollectiveCall& call) {
      agree_on_operands(call, {{"eps", eps}}, {&x, &gain, other}, check);
      return body();
    });
  } else {
    check();
    return body();
  }
}

/// `gain` is an expression of one vector.
template <class X, class G, class Forward>
void require_inputs_of(const Forward& forward, const X& x, const G& gain) {
  require_aligned<std::is_same_v<decltype(forward.inverse_spread), RowValues<X>>>();
  if (!forward.input.matches(InputSample(x))) fail({"this forward result is not that of ", label_of(data_of(x))});
  ResultShape result_shape;
  result_shape.include(data_of(x), shifted(0));
  result_shape.include(data_of(forward.inverse_spread), shifted(0));
  if (!forward.gain.matches(InputSample(gain, data_of(x))))
    fail({"this forward result was not computed with the gain ", label_of(*operands_of(gain)[0])});
}

template <class M, class X, class G>
auto normalize_rms(const M& mesh, const X& x, const G& gain, const double& eps) {
  if constexpr (require_normalizable<M, X, G>()) {
    const auto gains = as_expression(gain);
    return checked_normalization(mesh, "rms_norm", eps, data_of(x), *operands_of(gains)[0], nullptr, {}, [&] {
      auto rows = normalize_rows(mesh, x, gains, nullptr, eps);
      return RmsNorm<TensorLikeOf<X>, RowValues<X>>{std::move(rows.out), std::move(rows.inverse_spread), InputSample(x),
                                                    InputSample(gains, data_of(x))};
    });
  }
}

template <class M, class X, class G, class B>
auto normalize_layer(const M& mesh, const X& x, const G& gain, const B& bias, const double& eps) {
  if constexpr (require_normalizable<M, X, G, B>()) {
    const auto gains = as_expression(gain);
    const auto biases = as_expression(bias);
    return checked_normalization(
        mesh, "layer_norm", eps, data_of(x), *operands_of(gains)[0], operands_of(biases)[0], {}, [&] {
          auto rows = normalize_rows(mesh, x, gains, biases, eps);
          return LayerNorm<TensorLikeOf<X>, RowValues<X>>{std::move(rows.out), std::move(rows.inverse_spread),
                                                          std::move(rows.mean).value(), InputSample(x),
                                                          InputSample(gains, data_of(x))};
        });
  }
}

template <class M, class X, class G, class Forward, class D>
auto normalization_backward(const M& mesh, const char* operation, const X& x, const G& gain, const Forward& forward,
                            const D& d_out) {
  if constexpr (require_normalizable<M, X, G>() && require_normalizable<M, D>() &&
                require_aligned<LayoutSpec::of<typename X::layout>().has_placements_of(
                    LayoutSpec::of<typename D::layout>())>()) {
    const auto gains = as_expression(gain);
    const auto check_inputs = [&] { require_inputs_of(forward, x, gains); };
    return checked_normalization(
        mesh, operation, 0, data_of(x), *operands_of(gains)[0], &data_of(d_out), check_inputs, [&] {
          using Vector = typename NormalizationGradients<X, D>::Vector;
          if constexpr (requires { forward.mean; }) {
            auto of = normalize_rows_backward(mesh, x, gains, forward.inverse_spread, forward.mean, d_out);
            return LayerNormGradients<TensorLikeOf<D>, Vector>{std::move(of.d_x), std::move(of.d_gain),
                                                               std::move(of.d_bias).value()};
          } else {
            auto of = normalize_rows_backward(mesh, x, gains, forward.inverse_spread, nullptr, d_out);
            return RmsNormGradients<TensorLikeOf<D>, Vector>{std::move(of.d_x), std::move(of.d_gain)};
          }
        });
  }
}

}  // namespace detail

/// Divides each row of `x` by the root of its mean square, and multiplies it by `gain`, which has an element for each
/// column. Returns an `RmsNorm`. The columns may be sharded. It is collective over the ranks of one stage, and throws
/// `Error` on all of them if the shapes do not fit, or if `eps` is negative or not finite.
template <AnyMesh M, AnyTensor X, TensorOrBuffer G>
[[nodiscard]] auto rms_norm(const M& mesh, const X& x, const G& gain, const NormalizationOptions& options = {}) {
  return detail::normalize_rms(mesh, x, gain, options.eps);
}

/// Divides each row of `x` by the root of its mean square, and multiplies it by `gain`, which has an element for each
/// column. Returns an `RmsNorm`. The columns must not be sharded. It does not communicate, and throws `Error` on this
/// rank if the shapes do not fit, or if `eps` is negative or not finite.
template <AnyTensor X, TensorOrBuffer G>
[[nodiscard]] auto rms_norm(const X& x, const G& gain, const NormalizationOptions& options = {}) {
  return detail::normalize_rms(nullptr, x, gain, options.eps);
}

/// Returns the gradients of `x` and `gain`, as `RmsNormGradients`. `forward` is what `rms_norm` returned for this `x`
/// and `gain`, and `d_out` is the gradient of its `out`. The columns may be sharded. It is collective over the ranks of
/// one stage, and throws `Error` on all of them if the shapes do not fit. On the host it also throws if a sample of `x`
/// or of `gain` has changed since the forward call.
template <AnyMesh M, AnyTensor X, TensorOrBuffer G, class Out, class Rows, AnyTensor D>
[[nodiscard]] auto rms_norm_backward(const M& mesh, const X& x, const G& gain, const RmsNorm<Out, Rows>& forward,
                                     const D& d_out) {
  return detail::normalization_backward(mesh, "rms_norm_backward", x, gain, forward, d_out);
}

/// Returns the gradients of `x` and `gain`, as `RmsNormGradients`. `forward` is what `rms_norm` returned for this `x`
/// and `gain`, and `d_out` is the gradient of its `out`. The columns must not be sharded. It does not communicate, and
/// throws `Error` on this rank if the shapes do not fit. On the host it also throws if a sample of `x` or of `gain` has
/// changed since the forward call.
template <AnyTensor X, TensorOrBuffer G, class Out, class Rows, AnyTensor D>
[[nodiscard]] auto rms_norm_backward(const X& x, const G& gain, const RmsNorm<Out, Rows>& forward, const D& d_out) {
  return detail::normalization_backward(nullptr, "rms_norm_backward", x, gain, forward, d_out);
}

/// Subtracts each row's mean from `x`, divides by the row's standard deviation, multiplies by `gain` and adds `bias`.
/// The last two have an element for each column. Returns a `LayerNorm`. The columns may be sharded. It is collective
/// over the ranks of one stage, and throws `Error` on all of them if the shapes do not fit, or if `eps` is negative or
/// not finite.
template <AnyMesh M, AnyTensor X, TensorOrBuffer G, TensorOrBuffer B>
[[nodiscard]] auto layer_norm(const M& mesh, const X& x, const G& gain, const B& bias,
                              const NormalizationOptions& options = {}) {
  return detail::normalize_layer(mesh, x, gain, bias, options.eps);
}

/// Subtracts each row's mean from `x`, divides by the row's standard deviation, multiplies by `gain` and adds `bias`.
/// The last two have an element for each column. Returns a `LayerNorm`. The columns must not be sharded. It does not
/// communicate, and throws `Error` on this rank if the shapes do not fit, or if `eps` is negative or not finite.
template <AnyTensor X, TensorOrBuffer G, TensorOrBuffer B>
[[nodiscard]] auto layer_norm(const X& x, const G& gain, const B& bias, const NormalizationOptions& options = {}) {
  return detail::normalize_layer(nullptr, x, gain, bias, options.eps);
}

/// Returns the gradients of `x`, `gain` and the bias, as `LayerNormGradients`. `forward` is what `layer_norm` returned
/// for this `x` and `gain`, and `d_out` is the gradient of its `out`. The columns may be sharded. It is collective over
/// the ranks of one stage, and throws `Error` on all of them if the shapes do not fit. On the host it also throws if a
/// sample of `x` or of `gain` has changed since the forward call.
template <AnyMesh M, AnyTensor X, TensorOrBuffer G, class Out, class Rows, AnyTensor D>
[[nodiscard]] auto layer_norm_backward(const M& mesh, const X& x, const G& gain, const LayerNorm<Out, Rows>& forward,
                                       const D& d_out) {
  return detail::normalization_backward(mesh, "layer_norm_backward", x, gain, forward, d_out);
}

/// Returns the gradients of `x`, `gain` and the bias, as `LayerNormGradients`. `forward` is what `layer_norm` returned
/// for this `x` and `gain`, and `d_out` is the gradient of its `out`. The columns must not be sharded. It does not
/// communicate, and throws `Error` on this rank if the shapes do not fit. On the host it also throws if a sample of `x`
/// or of `gain` has changed since the forward call.
template <AnyTensor X, TensorOrBuffer G, class Out, class Rows, AnyTensor D>
[[nodiscard]] auto layer_norm_backward(const X& x, const G& gain, const LayerNorm<Out, Rows>& forward, const D& d_out) {
  return detail::normalization_backward(nullptr, "layer_norm_backward", x, gain, forward, d_out);
}

}  // namespace shardwise
