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

/// The same in the expression's own element type. Given a view, it returns a dense copy.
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

/// Each returns an expression over its operands, which broadcast as in NumPy. Nothing runs until that is evaluated.
SHARDWISE_BINARY(operator+, Add)
SHARDWISE_BINARY(operator-, Subtract)
SHARDWISE_BINARY(operator*, Multiply)
SHARDWISE_BINARY(operator/, Divide)
/// It has the special cases of C's `pow`: a negative base needs a whole exponent.
SHARDWISE_BINARY(pow, Pow)
/// These two give NaN if either operand is NaN.
SHARDWISE_BINARY(maximum, Maximum)
SHARDWISE_BINARY(minimum, Minimum)

/// Each gives bools. A number is first rounded to the type of a floating-point tensor that it is compared with.
SHARDWISE_BINARY(operator<, Less)
SHARDWISE_BINARY(operator<=, LessEqual)
SHARDWISE_BINARY(operator>, Greater)
SHARDWISE_BINARY(operator>=, GreaterEqual)
SHARDWISE_BINARY(operator==, Equal)
SHARDWISE_BINARY(operator!=, NotEqual)

/// These three take and give bools.
SHARDWISE_BINARY(operator&, And)
SHARDWISE_BINARY(operator|, Or)
SHARDWISE_UNARY(operator!, Not)

/// `x += y` is `assign(x, x + y)`, and so on.
SHARDWISE_IN_PLACE(operator+=, Add)
SHARDWISE_IN_PLACE(operator-=, Subtract)
SHARDWISE_IN_PLACE(operator*=, Multiply)
SHARDWISE_IN_PLACE(operator/=, Divide)

/// Each returns an expression that applies the function to each element.
SHARDWISE_UNARY(operator-, Negate)
SHARDWISE_UNARY(abs, Abs)
SHARDWISE_UNARY(square, Square)
SHARDWISE_UNARY(sqrt, Sqrt)
SHARDWISE_UNARY(rsqrt, Rsqrt)
SHARDWISE_UNARY(exp, Exp)
SHARDWISE_UNARY(log, Log)
SHARDWISE_UNARY(tanh, Tanh)
SHARDWISE_UNARY(sin, Sin)
SHARDWISE_UNARY(cos, Cos)
SHARDWISE_UNARY(erf, Erf)
SHARDWISE_UNARY(sigmoid, Sigmoid)
SHARDWISE_UNARY(silu, Silu)
/// The tanh approximation.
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
