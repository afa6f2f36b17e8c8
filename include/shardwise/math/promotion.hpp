// The element type of an operation's result, and how numbers and values are fitted to the types around them.
#pragma once

#include <cstdint>
#include <tuple>
#include <type_traits>

#include "../core/error.hpp"
#include "../kernels/arguments/value_kind.hpp"

namespace shardwise::detail {

/// The first of the types that is not void.
template <class... T>
using FirstKnown = std::tuple_element_t<1 + first_true({!std::is_void_v<T>...}), std::tuple<void, T...>>;

template <class... T>
inline constexpr bool known_are_one = first_true({(!std::is_void_v<T> && !std::is_same_v<T, FirstKnown<T...>>)...}) < 0;

/// `Mixed`, unless the types that are not void are all the same.
template <class Mixed, class... T>
using SameOr = std::conditional_t<known_are_one<T...>, FirstKnown<T..., Mixed>, Mixed>;

/// The element type of a value of this kind, given those of its operands, which are void for numbers. Only operands of
/// the result's own kind count, and mixed ones give the narrowest type that holds them all.
template <ValueKind Kind, class... T>
using Promoted =
    std::conditional_t<Kind == ValueKind::boolean, bool,
                       std::conditional_t<Kind == ValueKind::integer,
                                          SameOr<std::int64_t, std::conditional_t<IntegerElement<T>, T, void>...>,
                                          SameOr<ComputeType<T...>, std::conditional_t<Element<T>, T, void>...>>>;

template <class Formula>
inline constexpr bool is_exact_constant = false;
template <class T>
inline constexpr bool is_exact_constant<ExactConstant<T>> = true;

/// Returns an argument of `Op`, among operands of the kind `Kind` whose floating-point tensors promote to `Real`.
template <class Op, ValueKind Kind, class Real, class Formula>
auto fitted_argument(const Formula& formula) {
  constexpr bool is_floating = Kind > ValueKind::integer || result_kind<Op>(Kind) > ValueKind::integer;
  if constexpr (is_exact_constant<Formula> && kind_of<Formula> == ValueKind::integer && is_floating) {
    return fitted_argument<Op, Kind, Real>(Constant{formula.real});
  } else if constexpr (std::is_same_v<Formula, Constant> && is_comparison<Op> && Kind > ValueKind::number) {
    // Otherwise an element that was assigned 0.1 would not equal 0.1.
    return Constant{bit_cast<double>(widen_bits<Real>(narrow_bits<Real>(bits_of(formula.value))))};
  } else {
    if constexpr (is_exact_constant<Formula> && !wraps<Op>) {
      if (formula.value < 0 && formula.real > 0) fail({"the number ", formula.real, " is too large for an int64"});
    }
    return formula;
  }
}

/// Returns a formula whose values are of the kind that `Out` holds, or can be rounded to it.
template <class Out, class Formula>
auto fitted_to_target(const Formula& formula) {
  constexpr bool is_floating = kind_of<Formula> > ValueKind::integer;
  if constexpr (std::is_same_v<Out, bool> && kind_of<Formula> != ValueKind::boolean) {
    return applied(op::NotEqual{}, formula, std::conditional_t<is_floating, Constant, ExactConstant<std::int64_t>>{});
  } else if constexpr (IntegerElement<Out> && is_floating) {
    return applied(op::Truncate<Number<dtype_of<Out>>>{}, formula);
  } else if constexpr (Element<Out> && is_exact_constant<Formula>) {
    return Constant{formula.real};
  } else {
    return formula;
  }
}

}  // namespace shardwise::detail
