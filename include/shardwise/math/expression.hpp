// Pointwise expressions: how they are put together, and the rules for their placements.
#pragma once

#include <array>
#include <type_traits>
#include <utility>

#include "../comm/report.hpp"
#include "leaves.hpp"
#include "operands.hpp"
#include "promotion.hpp"

namespace shardwise {

/// A pointwise computation that has not been run, such as `a + b`. It holds views of its named operands, and owns its
/// temporary ones. Operands broadcast as in NumPy. `eval`, `assign` and the reductions run it in one pass, and throw
/// `Error` if the shapes do not broadcast. Making one does not communicate.
template <class Formula, class T, int Dims, class Device, class L, class... Leaves>
struct Expression {
  /// The operations, as a type.
  using formula_type = Formula;
  /// The result's element type, or void for a lone number.
  using element_type = T;
  /// The operands' device, or void for a lone number.
  using device = Device;
  /// The result's placements.
  using layout = L;
  static constexpr int dims = Dims;  ///< The result's number of dimensions.

  Formula formula;                     ///< The operations, and the numbers among their operands.
  detail::LeavesOf<Leaves...> leaves;  ///< The operands that are tensors.
};

namespace detail {

template <class X>
inline constexpr bool is_expression = false;
template <class F, class T, int Dims, class Device, class L, class... Leaves>
inline constexpr bool is_expression<Expression<F, T, Dims, Device, L, Leaves...>> = true;

template <class E>
auto operands_of(const E& expression) {
  return data_of_each(expression.leaves);
}

template <class T, int Dims, class Device, class L, class Formula, class Indices, class... Leaves>
auto expression_from(const Formula& formula, LeafList<Indices, Leaves...>&& leaves) {
  return Expression<Formula, T, Dims, Device, L, Leaves...>{formula, std::move(leaves)};
}

/// Its types are deduced, since nvcc walks an alias such as `E::layout` through all of `E`, once for each use.
template <class Formula, class T, int Dims, class Device, class L, class... Old, class List>
auto with_leaves(const Expression<Formula, T, Dims, Device, L, Old...>& expression, List&& leaves) {
  return expression_from<T, Dims, Device, L>(expression.formula, std::forward<List>(leaves));
}

template <class X>
concept Scalar = std::is_arithmetic_v<std::remove_cvref_t<X>> || occurrences<std::remove_cvref_t<X>, bf16, f16> == 1;

}  // namespace detail

/// A view, an owning tensor or an expression.
template <class X>
concept TensorLike = AnyTensor<X> || detail::is_expression<std::remove_cvref_t<X>>;

/// A `TensorLike`, a number or a plain buffer. Numbers and plain buffers count as replicated.
template <class X>
concept PointwiseOperand = TensorLike<X> || detail::Scalar<X> || PlainBuffer<X>;

/// Two operands of a binary operator, at least one of which is a tensor or an expression.
template <class A, class B>
concept OperandPair = (TensorLike<A> || TensorLike<B>) && PointwiseOperand<A> && PointwiseOperand<B>;

namespace detail {

template <class X>
auto as_expression(X&& x) {
  using Bare = std::remove_cvref_t<X>;
  if constexpr (std::is_integral_v<Bare>) {
    using Exact = ExactConstant<std::conditional_t<std::is_same_v<Bare, bool>, bool, std::int64_t>>;
    return Expression<Exact, void, 0, void, Layout<Axes<>>>{{static_cast<std::int64_t>(x), static_cast<double>(x)}, {}};
  } else if constexpr (Scalar<X>) {
    return Expression<Constant, void, 0, void, Layout<Axes<>>>{{static_cast<double>(x)}, {}};
  } else if constexpr (is_expression<Bare> && !std::is_lvalue_reference_v<X>) {
    return Bare(std::forward<X>(x));
  } else if constexpr (is_expression<Bare>) {
    return with_leaves(x, borrowed(x.leaves));
  } else if constexpr (AnyTensor<X>) {
    using T = std::remove_const_t<typename Bare::element_type>;
    using Leaf = std::conditional_t<std::is_lvalue_reference_v<X>, const ViewData*, Bare>;
    using Result =
        Expression<Input<Number<dtype_of<T>>>, T, Bare::dims, typename Bare::device, typename Bare::layout, Leaf>;
    if constexpr (std::is_lvalue_reference_v<X>) {
      return Result{{}, {{&data_of(x)}}};
    } else {
      return Result{{}, {{std::forward<X>(x)}}};
    }
  } else {
    return as_expression(view(Factory::make<Topology<Axes<>>>(Grid{}), std::forward<X>(x)));
  }
}

template <class X>
using ExpressionOf = decltype(as_expression(std::declval<X>()));

/// Dimensions line up from the last, as in NumPy.
template <class... E>
struct Broadcast {
  static constexpr int dims = [] {
    int most = 0;
    ((most = larger(most, E::dims)), ...);
    return most;
  }();
  static constexpr LayoutSpec spec = [] {
    LayoutSpec merged;
    ((merged = merged.merged_with(LayoutSpec::of<typename E::layout>().remapped(shifted(dims - E::dims)))), ...);
    return merged;
  }();
};

template <class Op>
constexpr bool is_linear(const LayoutSpec& first, const LayoutSpec& second, int partial_operands) {
  if (partial_operands == 0) return true;
  if (!first.pends_linearly() || !second.pends_linearly()) return false;
  if (std::is_same_v<Op, op::Add> || std::is_same_v<Op, op::Subtract>) return first.pends_like(second);
  if (std::is_same_v<Op, op::Divide>) return second.partial_axes() == 0;
  // A product is linear in each factor, so they may be pending along different axes.
  const bool apart = (first.partial_axes() & second.partial_axes()) == 0 && first.pending_op() == second.pending_op();
  return std::is_same_v<Op, op::Negate> || (std::is_same_v<Op, op::Multiply> && (partial_operands == 1 || apart));
}

template <class Op, class... E>
constexpr bool keeps_partial() {
  constexpr LayoutSpec specs[] = {LayoutSpec::of<typename E::layout>()..., LayoutSpec{}};
  return is_linear<Op>(specs[0], specs[1],
                       (0 + ... + (LayoutSpec::of<typename E::layout>().partial_axes() != 0 ? 1 : 0)));
}

}  // namespace detail

/// The operands, apart from numbers, are all on the host or all on CUDA.
template <class... X>
concept OnOneDevice = detail::known_are_one<typename detail::ExpressionOf<X>::device...>;

/// The operands that are on a mesh have the same axes.
template <class... X>
concept OnOneMesh = detail::CommonAxes<typename detail::ExpressionOf<X>::layout::axes...>::exists;

/// Each rank holds, or can slice from what it holds, the matching elements of all operands `X`.
template <class... X>
concept LineUp = (!detail::Broadcast<detail::ExpressionOf<X>...>::spec.conflict);

/// The operation `Op` gives the same result before the pending reductions of the operands `X` as after them. That holds
/// if none is `Partial`.
template <class Op, class... X>
concept LinearInPartials = (detail::keeps_partial<Op, detail::ExpressionOf<X>...>());

namespace detail {

template <class... X>
constexpr bool require_together() {
  static_assert(OnOneDevice<X...>,
                "shardwise: these tensors are on different devices; move one with sw::to_cuda or sw::to_host.");
  static_assert(OnOneMesh<X...>, "shardwise: these tensors are on different meshes; make their views on the same one.");
  return OnOneDevice<X...> && OnOneMesh<X...>;
}

template <bool Aligned>
constexpr bool require_aligned() {
  static_assert(Aligned,
                "shardwise: these placements conflict, so the operation would need hidden communication; call "
                "sw::redistribute on one operand.");
  return Aligned;
}

template <bool Linear>
constexpr bool require_linear() {
  static_assert(Linear,
                "shardwise: a Partial value passes only through what is linear in it; "
                "first call sw::redistribute<sw::Replicate<axis>>(mesh, x), or sw::all_reduce.");
  return Linear;
}

template <class... X>
constexpr bool require_bools() {
  constexpr bool all_bools = common_kind<typename ExpressionOf<X>::formula_type...> == ValueKind::boolean;
  static_assert(all_bools, "shardwise: a condition, and each operand of &, | and !, must hold bools; write x != 0.");
  return all_bools;
}

template <class Op, class... E>
auto join_expressions(Op op, E... parts) {
  using L = LayoutFrom<typename CommonAxes<typename E::layout::axes...>::type, Broadcast<E...>>;
  constexpr ValueKind kind = common_kind<typename E::formula_type...>;
  using Real = Number<dtype_of<Promoted<ValueKind::single, typename E::element_type...>>>;
  using T = Promoted<result_kind<Op>(kind), typename E::element_type...>;
  const auto formula = applied(op, fitted_argument<Op, kind, Real>(parts.formula)...);
  return expression_from<T, Broadcast<E...>::dims, FirstKnown<typename E::device...>, L>(
      formula, concatenated(std::move(parts.leaves)...));
}

template <class Op, class... X>
auto combine(Op op, X&&... operands) {
  if constexpr (is_logical<Op>) require_bools<X...>();
  if constexpr (require_together<X...>() && require_linear<LinearInPartials<Op, X...>>() &&
                require_aligned<LineUp<X...>>()) {
    return join_expressions(op, as_expression(std::forward<X>(operands))...);
  }
}

/// Like `combine`, but with its own views of named operands, since the user may keep the expression.
template <class Op, class... X>
auto make_expression(Op op, X&&... operands) {
  if constexpr (!std::is_void_v<decltype(combine(op, std::forward<X>(operands)...))>) {
    auto joined = combine(op, std::forward<X>(operands)...);
    return with_leaves(joined, lasting(joined.leaves));
  }
}

template <class T>
std::uint64_t hash_of_formula(Input<T> /*input*/) {
  return 0;
}

inline std::uint64_t hash_of_formula(const Constant& constant) { return bits_of(constant.value); }

template <class T>
std::uint64_t hash_of_formula(const ExactConstant<T>& constant) {
  return static_cast<std::uint64_t>(constant.value);
}

/// Compilers spell the type of a user's function differently, so it is left out.
template <class Op, std::size_t... I, class... A>
std::uint64_t hash_of_formula(const Applied<Op, std::index_sequence<I...>, A...>& node) {
  constexpr std::uint64_t of_op = requires(Op op) { op.function; } ? 0 : hash_of_text(short_name<Op>());
  return hash_of(of_op, hash_of_formula(static_cast<const Argument<I, A>&>(node).formula)...);
}

/// An expression with the views of its operands, ready to be lined up with this rank's block of a result.
template <class E>
struct Binding {
  using Formula = typename E::formula_type;

  const E& expression;
  std::array<const ViewData*, Formula::inputs> operands = operands_of(expression);

  void include_in(ResultShape& result_shape, int dims = E::dims) const {
    for (const ViewData* view : operands) result_shape.include(*view, shifted(dims - view->local.dims));
  }

  [[nodiscard]] Space<Formula::inputs + 1> space_over(const ViewData& frame) const {
    Space<Formula::inputs + 1> space;
    space.dims = frame.local.dims;
    for (int dim = 0; dim < space.dims; ++dim) space.extent[dim] = frame.local.extent[dim];
    for (std::size_t i = 0; i != operands.size(); ++i) {
      space.operand[i + 1] = align(*operands[i], shifted(space.dims - operands[i]->local.dims), frame);
    }
    return space;
  }
};

template <class E>
Binding(const E&) -> Binding<E>;

}  // namespace detail
}  // namespace shardwise
