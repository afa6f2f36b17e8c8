// Evaluates a formula in registers, and combines ranks' values. Written once for scalars and vectors.

template <class C>
using VectorOf = std::conditional_t<std::is_integral_v<C>, Longs, std::conditional_t<sizeof(C) == 4, Floats, Doubles>>;

// In all that follows, the formula's inputs start at `inputs[First]`, and `i` is an index into each. `inputs` is an
// array of pointers, or on a GPU the registers that a thread has loaded.

template <class V, int First, class Formula, class Source>
[[gnu::always_inline]] SHARDWISE_KERNEL V evaluate(const Formula& formula, const Source& inputs, std::int64_t i);

// `node_value` computes one node in a `V` that suits its kind. For a node of bools, that is a vector of truth values.

template <class V, int First, class Op, std::size_t... I, class... A, class Source>
[[gnu::always_inline]] SHARDWISE_KERNEL V node_value(const Applied<Op, std::index_sequence<I...>, A...>& node,
                                                     const Source& inputs, std::int64_t i);

template <class V, int First, class T, class Source>
[[gnu::always_inline]] SHARDWISE_KERNEL V node_value(Input<T> /*input*/, const Source& inputs, std::int64_t i) {
  if constexpr (std::is_class_v<Source>) {
    return inputs.template input<First>().chunk.template value<V>(static_cast<int>(i));
  } else {
    const T* at = static_cast<const T*>(inputs[First]) + i;
    prefetch_ahead<1>(at, 1024);
    if constexpr (Element<T>) {
      return load_as<V>(at);
    } else {
      return load_integers<V>(at);
    }
  }
}

template <class V, int First, class Source>
[[gnu::always_inline]] SHARDWISE_KERNEL V node_value(const Constant& constant, const Source& /*inputs*/,
                                                     std::int64_t /*i*/) {
  return splat_variable<V>(constant.value);
}

template <class V, int First, class T, class Source>
[[gnu::always_inline]] SHARDWISE_KERNEL V node_value(const ExactConstant<T>& constant, const Source& /*inputs*/,
                                                     std::int64_t /*i*/) {
  if constexpr (std::is_same_v<T, bool>) {
    return V{} + static_cast<std::int32_t>(constant.value) != 0;
  } else {
    return V{} + constant.value;
  }
}

template <class V, int First, class Source>
[[gnu::always_inline]] SHARDWISE_KERNEL V node_value(const Random& random, const Source& inputs, std::int64_t i) {
  V value = draw<V>(random, static_cast<const std::uint64_t*>(inputs[First]) + i) * splat_variable<V>(random.spread) +
            splat_variable<V>(random.offset);
  if (random.normal) return value;
  value = value < splat_variable<V>(random.lowest) ? splat_variable<V>(random.lowest) : value;
  return value > splat_variable<V>(random.highest) ? splat_variable<V>(random.highest) : value;
}

/// Evaluates an argument of a node, as truth values of the width of `V` if `AsMask`.
template <class V, int First, bool AsMask, std::size_t I, class A, class Source>
[[gnu::always_inline]] SHARDWISE_KERNEL auto argument_value(const Argument<I, A>& argument, const Source& inputs,
                                                            std::int64_t i) {
  if constexpr (AsMask) {
    using Mask = std::conditional_t<std::is_same_v<V, Floats> || std::is_same_v<V, Doubles>, IntsLike<V>, V>;
    return node_value<Mask, First>(argument.formula, inputs, i);
  } else {
    return evaluate<V, First>(argument.formula, inputs, i);
  }
}

template <class V, int First, class Op, std::size_t... I, class... A, class Source>
[[gnu::always_inline]] SHARDWISE_KERNEL V node_value(const Applied<Op, std::index_sequence<I...>, A...>& node,
                                                     const Source& inputs, std::int64_t i) {
  // A comparison or a truncation computes its operands in their own precision. Its result thus does not depend on
  // whether it is stored or summed.
  using Own = VectorOf<TypeOfKind<common_kind<A...>>>;
  constexpr bool own_is_narrow = std::is_same_v<Own, Floats>;
  if constexpr (is_comparison<Op> && own_is_narrow == std::is_same_v<V, IntsLike<Floats>>) {
    return compare(node.op, argument_value<Own, First + inputs_before<I, A...>, false, I>(node, inputs, i)...);
  } else if constexpr (is_comparison<Op> && own_is_narrow) {
    return half_of(node_value<IntsLike<Floats>, First>(node, inputs, i & ~std::int64_t{second_half}), i & second_half);
  } else if constexpr (is_comparison<Op>) {
    return packed(node_value<Longs, First>(node, inputs, i), node_value<Longs, First>(node, inputs, i + second_half));
  } else if constexpr (is_truncation<Op> && own_is_narrow) {
    const Floats both = argument_value<Floats, First, false, 0>(node, inputs, i & ~std::int64_t{second_half});
    return compute(node.op, half_of(both, i & second_half));
  } else if constexpr (is_truncation<Op>) {
    return compute(node.op, argument_value<Doubles, First, false, 0>(node, inputs, i));
  } else {
    constexpr std::size_t masks =
        result_kind<Op>(common_kind<A...>) == ValueKind::boolean ? sizeof...(A) : std::is_same_v<Op, op::Where>;
    return compute(node.op, argument_value<V, First + inputs_before<I, A...>, (I < masks), I>(node, inputs, i)...);
  }
}

/// Returns a formula's value as `Floats`, `Doubles` or `Longs`. Bools and integers are computed as such, and converted.
template <class V, int First, class Formula, class Source>
[[gnu::always_inline]] SHARDWISE_KERNEL V evaluate(const Formula& formula, const Source& inputs, std::int64_t i) {
  if constexpr (kind_of<Formula> == ValueKind::boolean && std::is_same_v<V, Longs>) {
    return node_value<Longs, First>(formula, inputs, i) & 1;
  } else if constexpr (kind_of<Formula> == ValueKind::boolean) {
    return compute(op::Where{}, node_value<IntsLike<V>, First>(formula, inputs, i), splat<V>(1), V{});
  } else if constexpr (kind_of<Formula> == ValueKind::integer && std::is_same_v<V, Doubles>) {
    return to_doubles(node_value<Longs, First>(formula, inputs, i));
  } else if constexpr (std::is_same_v<Formula, Input<std::int32_t>> && std::is_same_v<V, Floats>) {
    return to_floats(node_value<IntsLike<V>, First>(formula, inputs, i));
  } else if constexpr (kind_of<Formula> == ValueKind::integer && std::is_same_v<V, Floats>) {
    return to_floats(node_value<Longs, First>(formula, inputs, i),
                     node_value<Longs, First>(formula, inputs, i + second_half));
  } else {
    return node_value<V, First>(formula, inputs, i);
  }
}

template <class V>
SHARDWISE_KERNEL V identity_of(op::Add /*op*/) {
  return V{};
}
template <class V>
SHARDWISE_KERNEL V identity_of(op::Maximum /*op*/) {
  return as<V>(opaque(IntsLike<V>{} + (FloatTraits<V>::infinity | ~FloatTraits<V>::no_sign)));
}
template <class V>
SHARDWISE_KERNEL V identity_of(op::Minimum /*op*/) {
  return infinite<V>();
}

/// The total so far, with one more rank's value.
[[gnu::always_inline]] SHARDWISE_KERNEL Doubles combined(Reduction reduction, Doubles total, Doubles next) {
  if (reduction == Reduction::max) return compute(op::Maximum{}, total, next);
  if (reduction == Reduction::min) return compute(op::Minimum{}, total, next);
  return opaque(total + next);
}

[[gnu::always_inline]] SHARDWISE_KERNEL Doubles averaged(Doubles total, int ranks) {
  return total / opaque(splat(ranks));
}

/// Combines the ranks' elements at index `i`, in double and in rank order.
template <class T>
[[gnu::always_inline]] SHARDWISE_KERNEL Doubles combine_at(const Combination& job, std::int64_t i) {
  auto total = load_as<Doubles>(job.input<T>(0) + i);
  for (int rank = 1; rank < job.ranks; ++rank)
    total = combined(job.op, total, load_as<Doubles>(job.input<T>(rank) + i));
  return job.op == Reduction::avg ? averaged(total, job.terms) : total;
}
