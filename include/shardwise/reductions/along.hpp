// Reductions along one dimension. Each returns a new tensor without the dimension `Dim`, on the operand's device.
// None communicates: over a sharded dimension the result is `Partial`. Each throws `Error` on this rank if a view is
// invalid, or if an expression's shapes do not broadcast. Integers and bools give an f64 result.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "../math/views.hpp"
#include "whole.hpp"

namespace shardwise {
namespace detail {

template <class L, int Dim, Reduction Op>
struct ReducedAlong {
  static constexpr LayoutSpec spec = LayoutSpec::of<L>().reduced(Dim, Op);
};

/// Turns a sum into a mean, a variance or a norm.
struct ScaleAndRoot {
  double factor = 1;
  double root = 1;

  SHARDWISE_HD double operator()(double total) const {
    total *= factor;
    return root == 1 ? total : root_of(total);
  }

  [[nodiscard]] SHARDWISE_HD double root_of(double total) const {
    if (root == 2) return scalar::square_root(total);
    return scalar::compute(op::Exp{}, scalar::compute(op::Log{}, total) / root);
  }
};

/// A tensor that is `Partial<Avg>` cannot be summed over a sharded dimension, since a layout has one pending operation.
template <class Op, class L, int Dim>
constexpr bool reduces_along() {
  const LayoutSpec spec = LayoutSpec::of<L>();
  return commutes_with_pending<Op, L>() && (spec.pending_op() != Reduction::avg || spec.nest(Dim) == 0);
}

/// `Out` and `C` are void for the defaults. With `correction` not negative, totals are divided by n - correction.
template <int Dim, class Op, class Out = void, class C = void, class X>
auto reduce_along(X&& x, int correction = -1, double root = 1) {
  const auto expression = as_expression(std::forward<X>(x));
  using E = std::remove_const_t<decltype(expression)>;
  using Device = typename E::device;
  if constexpr (require_dim<HasDim<E, Dim>>() && require_linear<reduces_along<Op, typename E::layout, Dim>()>() &&
                require_kernels<Device>()) {
    using T = TotalType<FirstKnown<Out, typename E::element_type>>;
    using Whole = LayoutFrom<typename E::layout::axes, Broadcast<E>>;
    using L = LayoutFrom<typename E::layout::axes, ReducedAlong<Whole, Dim, reduction_for<Op>>>;
    const Binding bound{expression};
    ResultShape result_shape;
    bound.include_in(result_shape);
    auto space = bound.space_over(result_shape.frame<Whole>(E::dims, dtype_of<T>));
    space.move_dim(Dim, E::dims - 1);
    const std::int64_t length = result_shape.shape[Dim];
    for (int dim = Dim; dim + 1 < E::dims; ++dim) result_shape.shape[dim] = result_shape.shape[dim + 1];
    const ExecContext context = result_shape.context();
    auto result =
        allocate<Tensor<T, E::dims - 1, Device, L>>(result_shape.frame<L>(E::dims - 1, dtype_of<T>), context.stream);
    const ScaleAndRoot finish{
        correction < 0 ? 1 : 1 / static_cast<double>(larger<std::int64_t>(0, length - correction)), root};
    in_stream_order<Device>(bound.operands, context.stream, [&] {
      Local<Device>::template reduce_last<FirstKnown<C, AccumulatorOf<Op, E>>, Op>(
          expression.formula, space, finish, reinterpret_cast<Number<dtype_of<T>>*>(result.data()), context);
    });
    return result;
  }
}

/// Counts evaluate an expression first, because in a sum's doubles it might not overflow or vanish as it does in
/// `eval`.
template <class X>
decltype(auto) evaluated(X& x) {
  if constexpr (AnyTensor<X>) {
    return (x);
  } else {
    return eval(x);
  }
}

}  // namespace detail

/// Returns a new tensor of the sums of `x` along `Dim`, which is dropped. If `Dim` is sharded, the result is `Partial`.
/// Integers and bools give an f64 result. It does not communicate. Throws `Error` on this rank if a view is invalid, or
/// if an expression's shapes do not broadcast.
template <int Dim, TensorLike X>
[[nodiscard]] auto sum(X&& x) {
  return detail::reduce_along<Dim, detail::op::Add>(x);
}

/// Returns the means of `x` along `Dim`, which is dropped. If that is sharded, each rank's sum is divided by the whole
/// extent, so the result is a `Partial` sum. It does not communicate, and throws as `sum<Dim>` does.
template <int Dim, TensorLike X>
[[nodiscard]] auto mean(X&& x) {
  return detail::reduce_along<Dim, detail::op::Add>(x, 0);
}

/// Returns the largest elements along `Dim`, which is dropped. If that is sharded, the result is `Partial` with `Max`.
/// Where there are no elements, as in an empty shard, it is minus infinity. It does not communicate, and throws as
/// `sum<Dim>` does.
template <int Dim, TensorLike X>
[[nodiscard]] auto max(X&& x) {
  return detail::reduce_along<Dim, detail::op::Maximum>(x);
}

/// Returns the smallest elements along `Dim`, which is dropped. If that is sharded, the result is `Partial` with `Min`.
/// Where there are no elements, it is infinity. It does not communicate, and throws as `sum<Dim>` does.
template <int Dim, TensorLike X>
[[nodiscard]] auto min(X&& x) {
  return detail::reduce_along<Dim, detail::op::Minimum>(x);
}

/// Returns `sum<Dim>(a * b)`. One of the two may be a number or a plain buffer. It does not communicate.
template <int Dim, class A, class B>
  requires OperandPair<A, B>
[[nodiscard]] auto dot(A&& a, B&& b) {
  return sum<Dim>(a * b);
}

/// Returns how many elements along `Dim` are zero, as an f64 tensor that is placed as `sum<Dim>` would be. It does not
/// communicate.
template <int Dim, TensorLike X>
[[nodiscard]] auto count_zeros(X&& x) {
  const auto& value = detail::evaluated(x);
  return detail::reduce_along<Dim, detail::op::Add, double>(detail::mark_zeros(value));
}

/// Returns how many elements along `Dim` are infinite or NaN, as an f64 tensor that is placed as `sum<Dim>` would be.
/// It does not communicate.
template <int Dim, TensorLike X>
[[nodiscard]] auto count_non_finite(X&& x) {
  const auto& value = detail::evaluated(x);
  return detail::reduce_along<Dim, detail::op::Add, double>(detail::mark_non_finite(value));
}

/// Returns the sums of squared deviations from the mean along `Dim`, divided by its extent minus `correction`. That is
/// not linear, so `Dim` must not be sharded. It does not communicate. It throws as `sum<Dim>` does, and for a negative
/// `correction`.
template <int Dim, TensorLike X>
[[nodiscard]] auto variance(X&& x, int correction = 1) {
  if constexpr (detail::require_dim<HasDim<X, Dim>>() && detail::require_whole<WholeAlong<X, Dim>>()) {
    if (correction < 0) detail::fail({"variance: the correction must be 0 or more, but is ", correction});
    const auto means = detail::reduce_along<Dim, detail::op::Add, double>(x, 0);
    return detail::reduce_along<Dim, detail::op::Add, typename detail::ExpressionOf<X&>::element_type>(
        square(x - unsqueeze<Dim>(means)), correction);
  }
}

/// Returns the p-norms along `Dim`, which must not be sharded. p may be `inf`. It does not communicate. It throws as
/// `sum<Dim>` does, and unless p > 0.
template <int Dim, TensorLike X>
[[nodiscard]] auto norm(X&& x, const double& p = 2) {
  using T = typename detail::ExpressionOf<X&>::element_type;
  if constexpr (detail::require_dim<HasDim<X, Dim>>() && detail::require_whole<WholeAlong<X, Dim>>() &&
                detail::require_elements<Element<T>>()) {
    if (detail::is_nan(p) || detail::is_negative(p) || detail::is_zero(p))
      detail::fail({"norm: p must be above 0, but is ", p});
    if (!detail::is_finite(p)) return eval(relu(max<Dim>(abs(x))));
    if (p == 1) return sum<Dim>(abs(x));
    if (p == 2 && sizeof(T) < 8) return detail::reduce_along<Dim, detail::op::Add>(square(x), -1, 2);
    // Relative to the largest element, powers neither overflow nor vanish.
    const auto peaks =
        eval(minimum(maximum(detail::reduce_along<Dim, detail::op::Maximum, double>(abs(x)), 0x1p-1022), 0x1p1023));
    return cast<T>(peaks *
                   detail::reduce_along<Dim, detail::op::Add>(exp(log(abs(x) / unsqueeze<Dim>(peaks)) * p), -1, p));
  }
}

}  // namespace shardwise
