// Pointwise arithmetic and functions. They build expressions, which run fused in one pass. None communicates.
#pragma once

#include <utility>

#include "expression.hpp"

namespace shardwise {
namespace detail {

/// An operand may be exactly the target, since each element is read before it is written. Any other overlap throws.
[[gnu::noinline]] inline void require_no_overlap(const ViewData& target, const Operand& written, const ViewData& source,
                                                 const Operand& read) {
  bool in_step = written.data == read.data && written.size == read.size;
  for (int dim = 0; dim < target.local.dims; ++dim)
    in_step &= target.local.extent[dim] == 1 || written.stride[dim] == read.stride[dim];
  if (!in_step && overlap(target, source)) {
    fail({"the target ", label_of(target), " overlaps the operand ", label_of(source),
          "; evaluate into a new tensor with sw::eval"});
  }
}

template <class Out, class Device, class E>
void write_expression(const ViewData& target, const Binding<E>& bound, bool may_overlap) {
  auto space = bound.space_over(target);
  space.operand[0] = align(target, shifted(0), target);
  for (std::size_t i = 0; may_overlap && i != bound.operands.size(); ++i) {
    require_no_overlap(target, space.operand[0], *bound.operands[i], space.operand[i + 1]);
  }
  target.note_write();
  in_stream_order<Device>(bound.operands, target.memory.stream, [&] {
    using C = std::conditional_t<Element<Out>, ComputeType<Out, typename E::element_type>, std::int64_t>;
    Local<Device>::template map<C, Number<dtype_of<Out>>>(fitted_to_target<Out>(bound.expression.formula), space,
                                                          {target.grid.cores, target.memory.stream});
  });
}

template <class Target, class E>
constexpr bool fits_target() {
  const LayoutSpec target = LayoutSpec::of<typename Target::layout>();
  const LayoutSpec value = LayoutSpec::of<typename E::layout>().remapped(shifted(Target::dims - E::dims));
  const LayoutSpec merged = target.merged_with(value);
  return E::dims <= Target::dims && !merged.conflict && merged.count == target.count && target.pends_like(value);
}

}  // namespace detail

/// A view of writable memory, or a named tensor that is not const.
template <class X>
concept WritableTensor = AnyTensor<X> && !std::is_const_v<std::remove_pointer_t<decltype(std::declval<X&>().data())>> &&
                         (std::is_lvalue_reference_v<X> || !detail::is_owning<std::remove_cvref_t<X>>);

/// Each rank can write its block of the target from its own part of the value.
template <class Target, class Value>
concept AssignableFrom = (detail::fits_target<std::remove_cvref_t<Target>, detail::ExpressionOf<Value>>());

namespace detail {

template <class X>
constexpr bool require_writable() {
  static_assert(
      WritableTensor<X>,
      "shardwise: this cannot be written to; pass a view of writable memory, or a named tensor that is not const.");
  return WritableTensor<X>;
}

}  // namespace detail

/// Returns a new dense tensor with the values of `x`, as elements of type `T`, and with its placements. A float becomes
/// an integer by rounding towards zero, held within the type's range; NaN gives 0. It does not communicate. Throws
/// `Error` if the shapes in an expression do not broadcast.
template <class T, TensorLike X>
[[nodiscard]] auto cast(X&& x) {
  const auto expression = detail::as_expression(x);
  using E = std::remove_const_t<decltype(expression)>;
  using L = detail::LayoutFrom<typename E::layout::axes, detail::Broadcast<E>>;
  if constexpr (detail::require_any_element<T>() && detail::require_kernels<typename E::device>()) {
    const detail::Binding bound{expression};
    detail::ResultShape result_shape;
    bound.include_in(result_shape);
    auto result = detail::allocate<Tensor<T, E::dims, typename E::device, L>>(
        result_shape.frame<L>(E::dims, dtype_of<T>), result_shape.context().stream);
    detail::write_expression<T, typename E::device>(data_of(result), bound, false);
    return result;
  }
}

/// Returns a new dense tensor with the values, placements and element type of `x`. Given a view, it returns a dense
/// copy. It does not communicate. Throws `Error` if the shapes in an expression do not broadcast.
template <TensorLike X>
[[nodiscard]] auto eval(X&& x) {
  return cast<typename detail::ExpressionOf<X>::element_type>(std::forward<X>(x));
}

/// Writes `value` to `target`, broadcast to its shape and converted to its type. It neither allocates nor communicates.
/// Throws `Error` if the shapes do not fit, or if an operand overlaps the target without being it.
template <class Target, PointwiseOperand Value>
auto assign(Target&& target, Value&& value) {
  if constexpr (detail::require_writable<Target>() && detail::require_together<Target&, Value&>()) {
    using Bare = std::remove_cvref_t<Target>;
    static_assert(AssignableFrom<Target, Value&>,
                  "shardwise: the value's placements do not fit the target's; call sw::redistribute on it, or "
                  "sw::redistribute_into.");
    detail::require_kernels<typename Bare::device>();
    const auto expression = detail::as_expression(value);
    const detail::Binding bound{expression};
    const detail::ViewData& data = data_of(target);
    if (detail::is_elsewhere(data)) return;
    detail::ResultShape result_shape;
    result_shape.include(data, detail::shifted(0));
    bound.include_in(result_shape, Bare::dims);
    for (int dim = 0; dim < Bare::dims; ++dim) {
      if (result_shape.shape[dim] != data.shape[dim])
        detail::fail({"the value is larger than the target ", detail::label_of(data), " in dimension ", dim});
    }
    detail::write_expression<typename Bare::element_type, typename Bare::device>(data, bound, true);
  }
}

/// Sets this rank's elements of `target` to zero, whatever the placements. It does not communicate.
template <class Target>
auto zero(Target&& target) {
  if constexpr (detail::require_writable<Target>()) {
    using Bare = std::remove_cvref_t<Target>;
    if (detail::is_elsewhere(data_of(target))) return;
    detail::require_sound(data_of(target));
    const auto nothing = detail::as_expression(0);
    detail::write_expression<typename Bare::element_type, typename Bare::device>(data_of(target),
                                                                                 detail::Binding{nothing}, false);
  }
}

/// Returns an expression that computes `function(a, b, ...)` for each element of the broadcast `operands`. The function
/// takes and gives floats, or doubles if any operand is f64. It must be pure, and on CUDA a device function.
template <class Function, PointwiseOperand... X>
[[nodiscard]] auto map(Function function, X&&... operands) {
  return detail::make_expression(detail::op::User<Function>{function}, std::forward<X>(operands)...);
}

namespace detail {

template <class Op, class Target, class Value>
void update_in_place(Op op, Target&& target, Value&& value) {
  const auto result = combine(op, target, value);
  using T = typename std::remove_cvref_t<Target>::element_type;
  static_assert(Element<T> || kind_of<decltype(result.formula)> <= kind_of_element<T>,
                "shardwise: the target's type cannot hold this result; to convert it, call sw::assign.");
  assign(std::forward<Target>(target), result);
}

}  // namespace detail

#define SHARDWISE_BINARY(name, Op)                                                            \
  template <class A, class B>                                                                 \
    requires OperandPair<A, B>                                                                \
  [[nodiscard]] auto name(A&& a, B&& b) {                                                     \
    return detail::make_expression(detail::op::Op{}, std::forward<A>(a), std::forward<B>(b)); \
  }

#define SHARDWISE_IN_PLACE(name, Op)                                                \
  template <AnyTensor Target, PointwiseOperand Value>                               \
  void name(Target&& target, Value&& value) {                                       \
    detail::update_in_place(detail::op::Op{}, std::forward<Target>(target), value); \
  }

#define SHARDWISE_UNARY(name, Op)                                         \
  template <TensorLike X>                                                 \
  [[nodiscard]] auto name(X&& x) {                                        \
    return detail::make_expression(detail::op::Op{}, std::forward<X>(x)); \
  }

/// Returns an `Expression` for the elementwise sum of `a` and `b`.
SHARDWISE_BINARY(operator+, Add)
/// Returns an `Expression` for the elementwise difference of `a` and `b`.
SHARDWISE_BINARY(operator-, Subtract)
/// Returns an `Expression` for the elementwise product of `a` and `b`.
SHARDWISE_BINARY(operator*, Multiply)
/// Returns an `Expression` for the elementwise quotient of `a` and `b`. Integers are divided as floats.
SHARDWISE_BINARY(operator/, Divide)
/// Returns an `Expression` for each element of `a` to the power `b`. It has the special cases of C's `pow`: a negative
/// base needs a whole exponent.
SHARDWISE_BINARY(pow, Pow)
/// Returns an `Expression` for the larger of `a` and `b` at each element, or NaN if either is NaN.
SHARDWISE_BINARY(maximum, Maximum)
/// Returns an `Expression` for the smaller of `a` and `b` at each element, or NaN if either is NaN.
SHARDWISE_BINARY(minimum, Minimum)

/// Returns an `Expression` of bools for `a < b` at each element. In all comparisons, a number is first rounded to the
/// type of a floating-point tensor that it is compared with.
SHARDWISE_BINARY(operator<, Less)
/// Returns an `Expression` of bools for `a <= b` at each element.
SHARDWISE_BINARY(operator<=, LessEqual)
/// Returns an `Expression` of bools for `a > b` at each element.
SHARDWISE_BINARY(operator>, Greater)
/// Returns an `Expression` of bools for `a >= b` at each element.
SHARDWISE_BINARY(operator>=, GreaterEqual)
/// Returns an `Expression` of bools for `a == b` at each element.
SHARDWISE_BINARY(operator==, Equal)
/// Returns an `Expression` of bools for `a != b` at each element.
SHARDWISE_BINARY(operator!=, NotEqual)

/// Returns an `Expression` that is true where the bools `a` and `b` both are.
SHARDWISE_BINARY(operator&, And)
/// Returns an `Expression` that is true where at least one of the bools `a` and `b` is.
SHARDWISE_BINARY(operator|, Or)
/// Returns an `Expression` that is true where the bools `x` are false.
SHARDWISE_UNARY(operator!, Not)

/// Adds `value` to `target` in place, as `assign(target, target + value)` does.
SHARDWISE_IN_PLACE(operator+=, Add)
/// Subtracts `value` from `target` in place, as `assign(target, target - value)` does.
SHARDWISE_IN_PLACE(operator-=, Subtract)
/// Multiplies `target` by `value` in place, as `assign(target, target * value)` does.
SHARDWISE_IN_PLACE(operator*=, Multiply)
/// Divides `target` by `value` in place, as `assign(target, target / value)` does.
SHARDWISE_IN_PLACE(operator/=, Divide)

/// Returns an `Expression` for the negative of each element.
SHARDWISE_UNARY(operator-, Negate)
/// Returns an `Expression` for the absolute value of each element.
SHARDWISE_UNARY(abs, Abs)
/// Returns an `Expression` for the square of each element.
SHARDWISE_UNARY(square, Square)
/// Returns an `Expression` for the square root of each element.
SHARDWISE_UNARY(sqrt, Sqrt)
/// Returns an `Expression` for 1 / sqrt(x) of each element.
SHARDWISE_UNARY(rsqrt, Rsqrt)
/// Returns an `Expression` for e to the power of each element.
SHARDWISE_UNARY(exp, Exp)
/// Returns an `Expression` for the natural logarithm of each element.
SHARDWISE_UNARY(log, Log)
/// Returns an `Expression` for the hyperbolic tangent of each element.
SHARDWISE_UNARY(tanh, Tanh)
/// Returns an `Expression` for the sine of each element, which is in radians.
SHARDWISE_UNARY(sin, Sin)
/// Returns an `Expression` for the cosine of each element, which is in radians.
SHARDWISE_UNARY(cos, Cos)
/// Returns an `Expression` for the error function of each element.
SHARDWISE_UNARY(erf, Erf)
/// Returns an `Expression` for 1 / (1 + exp(-x)) of each element.
SHARDWISE_UNARY(sigmoid, Sigmoid)
/// Returns an `Expression` for x * sigmoid(x) of each element.
SHARDWISE_UNARY(silu, Silu)
/// Returns an `Expression` for the GELU of each element, in its tanh approximation.
SHARDWISE_UNARY(gelu, Gelu)

#undef SHARDWISE_BINARY
#undef SHARDWISE_IN_PLACE
#undef SHARDWISE_UNARY

/// Returns an expression that is `a` where `condition`, a tensor or an expression of bools, is true, and `b` elsewhere.
/// All three broadcast. The value that is not chosen has no effect, even if it is NaN.
template <TensorLike Condition, PointwiseOperand A, PointwiseOperand B>
[[nodiscard]] auto where(Condition&& condition, A&& a, B&& b) {
  if constexpr (detail::require_bools<Condition>()) {
    return detail::make_expression(detail::op::Where{}, std::forward<Condition>(condition), std::forward<A>(a),
                                   std::forward<B>(b));
  }
}

/// Returns the expression `maximum(x, 0)`.
template <TensorLike X>
[[nodiscard]] auto relu(X&& x) {
  return maximum(std::forward<X>(x), 0);
}

}  // namespace shardwise
