// What kind of value each node of a formula has, which decides the registers that it is evaluated in.
#pragma once

#include <cstdint>
#include <type_traits>

#include "formula.hpp"

namespace shardwise::detail {

/// Operands of several kinds are computed in the last of them. `number` is a floating-point constant, which takes the
/// precision of a floating-point tensor beside it.
enum class ValueKind : std::uint8_t { boolean, integer, number, single, wide };

template <class T>
inline constexpr ValueKind kind_of_element =
    std::is_same_v<T, bool>
        ? ValueKind::boolean
        : (IntegerElement<T> ? ValueKind::integer : (sizeof(T) == 8 ? ValueKind::wide : ValueKind::single));

template <class Formula>
inline constexpr ValueKind kind_of = ValueKind::number;
template <class T>
inline constexpr ValueKind kind_of<Input<T>> = kind_of_element<T>;
template <class T>
inline constexpr ValueKind kind_of<ExactConstant<T>> = kind_of_element<T>;

template <class... Formulas>
inline constexpr ValueKind common_kind = [] {
  ValueKind kind = ValueKind::boolean;
  ((kind = larger(kind, kind_of<Formulas>)), ...);
  return kind;
}();

template <class Op>
inline constexpr bool is_comparison = std::is_base_of_v<op::Comparison, Op>;
template <class Op>
inline constexpr bool is_logical = std::is_base_of_v<op::Logical, Op>;
template <class Op>
inline constexpr bool is_truncation = false;
template <class Integer>
inline constexpr bool is_truncation<op::Truncate<Integer>> = true;

/// The operations whose low bits depend only on the low bits of their operands.
template <class Op>
inline constexpr bool wraps = occurrences<Op, op::Add, op::Subtract, op::Multiply, op::Negate, op::Square> == 1;

template <class Op>
SHARDWISE_HD constexpr ValueKind result_kind(ValueKind operands) {
  if (is_comparison<Op> || is_logical<Op>) return ValueKind::boolean;
  if (is_truncation<Op>) return ValueKind::integer;
  if (operands <= ValueKind::integer) {
    if (std::is_same_v<Op, op::Where>) return operands;
    if (wraps<Op> || occurrences<Op, op::Abs, op::Maximum, op::Minimum> == 1) return ValueKind::integer;
  }
  return larger(operands, ValueKind::single);
}

template <class Op, class Indices, class... A>
inline constexpr ValueKind kind_of<Applied<Op, Indices, A...>> = result_kind<Op>(common_kind<A...>);

/// The type that holds values of a kind while they are computed.
template <ValueKind Kind>
using TypeOfKind = std::conditional_t<(Kind <= ValueKind::integer), std::int64_t,
                                      std::conditional_t<Kind == ValueKind::single, float, double>>;

}  // namespace shardwise::detail
