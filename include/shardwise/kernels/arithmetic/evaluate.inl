// Evaluates a formula in registers, and combines ranks' values. Written once for scalars and vectors.

template <class C>
using VectorOf = std::conditional_t<sizeof(C) == 4, Floats, Doubles>;

/// The formula's inputs start at `inputs[First]`, and `i` is an index into each.
template <class V, int First, class T>
[[gnu::always_inline]] SHARDWISE_KERNEL V evaluate(Input<T> /*input*/, const void* const* inputs, std::int64_t i) {
  const T* at = static_cast<const T*>(inputs[First]) + i;
  prefetch_ahead<1>(at, 1024);
  return load_as<V>(at);
}

template <class V, int First>
[[gnu::always_inline]] SHARDWISE_KERNEL V evaluate(const Constant& constant, const void* const* /*inputs*/,
                                                   std::int64_t /*i*/) {
  return splat_variable<V>(constant.value);
}

template <class V, int First>
[[gnu::always_inline]] SHARDWISE_KERNEL V evaluate(const Random& random, const void* const* inputs, std::int64_t i) {
  V value = draw<V>(random, static_cast<const std::uint64_t*>(inputs[First]) + i) * splat_variable<V>(random.spread) +
            splat_variable<V>(random.offset);
  if (random.normal) return value;
  value = value < splat_variable<V>(random.lowest) ? splat_variable<V>(random.lowest) : value;
  return value > splat_variable<V>(random.highest) ? splat_variable<V>(random.highest) : value;
}

template <class V, int First, class Op, std::size_t... I, class... A>
[[gnu::always_inline]] SHARDWISE_KERNEL V evaluate(const Applied<Op, std::index_sequence<I...>, A...>& node,
                                                   const void* const* inputs, std::int64_t i) {
  return compute(node.op, evaluate<V, First + inputs_before<I, A...>>(static_cast<const Argument<I, A>&>(node).formula,
                                                                      inputs, i)...);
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
