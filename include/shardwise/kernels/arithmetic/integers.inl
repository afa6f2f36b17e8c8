// Integer arithmetic, comparisons and logic, written once for scalars and vectors.
// A truth value is an integer with the width of the lanes that it is about, and is 0 where it is false.

// Sums and products are taken unsigned, where they wrap.

SHARDWISE_KERNEL Longs compute(op::Add /*op*/, Longs a, Longs b) { return as<Longs>(as<Ulongs>(a) + as<Ulongs>(b)); }
SHARDWISE_KERNEL Longs compute(op::Subtract /*op*/, Longs a, Longs b) {
  return as<Longs>(as<Ulongs>(a) - as<Ulongs>(b));
}
SHARDWISE_KERNEL Longs compute(op::Multiply /*op*/, Longs a, Longs b) {
  return as<Longs>(as<Ulongs>(a) * as<Ulongs>(b));
}
SHARDWISE_KERNEL Longs compute(op::Negate /*op*/, Longs x) { return compute(op::Subtract{}, Longs{}, x); }
SHARDWISE_KERNEL Longs compute(op::Square /*op*/, Longs x) { return compute(op::Multiply{}, x, x); }
SHARDWISE_KERNEL Longs compute(op::Abs /*op*/, Longs x) { return x < 0 ? compute(op::Negate{}, x) : x; }
SHARDWISE_KERNEL Longs compute(op::Maximum /*op*/, Longs a, Longs b) { return a < b ? b : a; }
SHARDWISE_KERNEL Longs compute(op::Minimum /*op*/, Longs a, Longs b) { return b < a ? b : a; }

template <class Integer>
SHARDWISE_KERNEL Longs compute(op::Truncate<Integer> /*op*/, Doubles x) {
  constexpr std::int64_t most = sizeof(Integer) == 4 ? INT32_MAX : INT64_MAX;
  const Longs size = abs_bits(x);
  const auto fits = size < bit_cast<std::int64_t>(sizeof(Integer) == 4 ? 0x1p31 : 0x1p63);
  const Longs limit = as<Longs>(x) < 0 ? Longs{} + (-most - 1) : Longs{} + most;
  const Longs beyond = size > FloatTraits<Doubles>::infinity ? Longs{} : limit;
  const Longs whole = to_longs<Integer>(opaque(fits ? x : Doubles{}));
  return fits ? whole : beyond;
}

/// Whether neither is NaN. Under fast-math, a comparison with NaN may give either answer.
template <class V>
SHARDWISE_KERNEL IntsLike<V> ordered(V a, V b) {
  return (abs_bits(a) <= FloatTraits<V>::infinity) & (abs_bits(b) <= FloatTraits<V>::infinity);
}

template <class Op, class V>
[[gnu::always_inline]] SHARDWISE_KERNEL IntsLike<V> compare(Op /*op*/, V a, V b) {
  IntsLike<V> result{};
  if constexpr (std::is_same_v<Op, op::NotEqual>) {
    return compare(op::Equal{}, a, b) == 0;
  } else if constexpr (std::is_same_v<Op, op::Greater>) {
    return compare(op::Less{}, b, a);
  } else if constexpr (std::is_same_v<Op, op::GreaterEqual>) {
    return compare(op::LessEqual{}, b, a);
  } else if constexpr (std::is_same_v<Op, op::Less>) {
    result = a < b;
  } else if constexpr (std::is_same_v<Op, op::LessEqual>) {
    result = (b < a) == 0;
  } else {
    result = as<IntsLike<V>>(a) == as<IntsLike<V>>(b);
    if constexpr (!std::is_same_v<V, Longs>) result |= (abs_bits(a) | abs_bits(b)) == 0;  // zeros of either sign
  }
  if constexpr (!std::is_same_v<V, Longs>) result &= ordered(a, b);
  return result;
}

/// Integers that sort as the lanes do, with the two zeros equal, and with every NaN equal and last.
template <class V>
SHARDWISE_KERNEL IntsLike<V> sort_keys(V x) {
  const IntsLike<V> size = abs_bits(x);
  const IntsLike<V> with_sign = opaque(as<IntsLike<V>>(x)) < 0 ? -size : size;
  return size > FloatTraits<V>::infinity ? IntsLike<V>{} + FloatTraits<V>::no_sign : with_sign;
}

template <class Mask>
SHARDWISE_KERNEL Mask compute(op::And /*op*/, Mask a, Mask b) {
  return a & b;
}
template <class Mask>
SHARDWISE_KERNEL Mask compute(op::Or /*op*/, Mask a, Mask b) {
  return a | b;
}
template <class Mask>
SHARDWISE_KERNEL Mask compute(op::Not /*op*/, Mask x) {
  return x == 0;
}

/// It selects bits, so that fast-math cannot assume anything of the branch that is not taken.
template <class Mask, class V>
SHARDWISE_KERNEL V compute(op::Where /*op*/, Mask condition, V a, V b) {
  return as<V>(condition != 0 ? as<Mask>(a) : as<Mask>(b));
}
