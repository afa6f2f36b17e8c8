// The pointwise functions, written once for floats and doubles, scalars and vectors.

template <class V>
SHARDWISE_KERNEL IntsLike<V> abs_bits(V x) {
  return opaque(as<IntsLike<V>>(x)) & FloatTraits<V>::no_sign;
}

template <class V>
SHARDWISE_KERNEL V infinite() {
  return as<V>(IntsLike<V>{} + FloatTraits<V>::infinity);
}

template <class Mask, class V>
SHARDWISE_KERNEL V nan_where(Mask condition, V otherwise) {
  return as<V>(opaque(condition ? IntsLike<V>{} + FloatTraits<V>::no_sign : as<IntsLike<V>>(otherwise)));
}

template <class V>
SHARDWISE_KERNEL V compute(op::Add /*op*/, V a, V b) {
  return a + b;
}
template <class V>
SHARDWISE_KERNEL V compute(op::Subtract /*op*/, V a, V b) {
  return a - b;
}
template <class V>
SHARDWISE_KERNEL V compute(op::Multiply /*op*/, V a, V b) {
  return a * b;
}
template <class V>
SHARDWISE_KERNEL V compute(op::Divide /*op*/, V a, V b) {
  return a / b;
}
template <class V>
SHARDWISE_KERNEL V compute(op::Negate /*op*/, V x) {
  return -x;
}
template <class V>
SHARDWISE_KERNEL V compute(op::Abs /*op*/, V x) {
  return magnitude(x);
}
template <class V>
SHARDWISE_KERNEL V compute(op::Square /*op*/, V x) {
  return x * x;
}
template <class V>
SHARDWISE_KERNEL V compute(op::Sqrt /*op*/, V x) {
  return square_root(x);
}
template <class V>
SHARDWISE_KERNEL V compute(op::Rsqrt /*op*/, V x) {
  return rounded_quotient(opaque(splat<V>(1)), opaque(square_root(x)));
}

// NaN is recognised by its bits, which fast-math cannot assume away.

template <class V>
SHARDWISE_KERNEL V compute(op::Maximum /*op*/, V a, V b) {
  const V plain = b > a ? b : a;
  const V kept = abs_bits(a) > FloatTraits<V>::infinity ? a : plain;
  return abs_bits(b) > FloatTraits<V>::infinity ? b : kept;
}

template <class V>
SHARDWISE_KERNEL V compute(op::Minimum /*op*/, V a, V b) {
  return -compute(op::Maximum{}, -a, -b);
}

template <class V>
SHARDWISE_KERNEL V compute(op::IsZero test, V x) {
  return abs_bits(x) <= abs_bits(splat_variable<V>(test.limit)) ? splat<V>(1) : V{};
}

template <class V>
SHARDWISE_KERNEL V compute(op::IsNonFinite test, V x) {
  // Infinity is not converted, since fast-math assumes that it never occurs.
  const V limit = is_finite(test.limit) ? splat_variable<V>(test.limit) : infinite<V>();
  return abs_bits(x) >= abs_bits(limit) ? splat<V>(1) : V{};
}

/// x - n ln 2, with ln 2 in two parts, the first of which multiplies exactly.
template <class V>
SHARDWISE_KERNEL V minus_n_ln2(V x, V n) {
  constexpr double high = FloatTraits<V>::wide ? 0x1.62e42feep-1 : 0x1.62ep-1;
  constexpr double low = FloatTraits<V>::wide ? 1.9082149292705877e-10 : 3.194618494528623e-05;
  return opaque(opaque(x - n * splat<V>(high)) - n * splat<V>(low));
}

template <class V>
[[gnu::always_inline]] SHARDWISE_KERNEL V compute(op::Exp /*op*/, V x) {
  // What would vanish is set aside first, since arithmetic that underflows is slow on some processors.
  const auto vanishes = x < splat<V>(FloatTraits<V>::wide ? -746 : -104);
  const V highest = splat<V>(FloatTraits<V>::wide ? 710 : 89);
  x = vanishes ? V{} : x;
  x = x > highest ? highest : x;
  const V n = nearest_integer(x * splat<V>(1.4426950408889634));
  const V half = nearest_integer(n * splat<V>(0.5));  // in two factors, to reach subnormals and infinity
  const V result = opaque((splat<V>(1) + expm1_near_zero(minus_n_ln2(x, n))) * exp2_of_integer(half)) *
                   exp2_of_integer(opaque(n - half));
  return vanishes ? V{} : result;
}

template <class V>
[[gnu::always_inline]] SHARDWISE_KERNEL V compute(op::Log /*op*/, V x) {
  const auto special = abs_bits(x) >= FloatTraits<V>::infinity;
  const Log2<V> log = split_log2(special ? splat<V>(1) : magnitude(x));
  V result = special ? x : (log.whole + log.fraction) * splat<V>(0.6931471805599453);
  result = x < V{} ? as<V>(IntsLike<V>{} + FloatTraits<V>::no_sign) : result;
  return abs_bits(x) == 0 ? -infinite<V>() : result;
}

template <class V>
[[gnu::always_inline]] SHARDWISE_KERNEL V compute(op::Tanh /*op*/, V x) {
  const V size = magnitude(x);
  const V twice = size > splat<V>(20) ? splat<V>(40) : size + size;
  const V n = nearest_integer(twice * splat<V>(1.4426950408889634));
  const V expm1 =
      exp2_of_integer(n) * expm1_near_zero(minus_n_ln2(twice, n)) + opaque(exp2_of_integer(n) - splat<V>(1));
  const V result = expm1 / (expm1 + splat<V>(2));
  return x < V{} ? -result : result;
}

template <class V>
[[gnu::always_inline]] SHARDWISE_KERNEL V compute(op::Sigmoid /*op*/, V x) {
  const V small = compute(op::Exp{}, -magnitude(x));
  return (x < V{} ? small : splat<V>(1)) / (splat<V>(1) + small);
}

template <class V>
[[gnu::always_inline]] SHARDWISE_KERNEL V compute(op::Silu /*op*/, V x) {
  return x * compute(op::Sigmoid{}, x);
}

/// The tanh form: (1 + tanh u) / 2 is sigmoid(2 u).
template <class V>
[[gnu::always_inline]] SHARDWISE_KERNEL V compute(op::Gelu /*op*/, V x) {
  return x *
         compute(op::Sigmoid{}, x * (splat<V>(1.5957691216057308) + x * x * splat<V>(1.5957691216057308 * 0.044715)));
}

template <class V>
[[gnu::always_inline]] SHARDWISE_KERNEL V compute(op::Erf /*op*/, V x) {
  using A = FloatTraits<V>;
  const V highest = splat<V>(A::wide ? 6 : 4);  // from here on it rounds to 1
  const V size = abs_bits(x) > abs_bits(highest) ? highest : magnitude(x);
  const V square = size * size;
  const V near = size + opaque(size * series<ErfNearZero<A::wide>, 0, 1, A::wide ? 12 : 7>(square));
  const V ratio = (size - splat<V>(2)) / (size + splat<V>(2));
  const V tail = compute(op::Exp{}, -square) * series<ErfTail<A::wide>, 0, 1, A::wide ? 15 : 7>(ratio);
  const V result = size < splat<V>(1) ? near : splat<V>(1) - opaque(tail);
  return nan_where(abs_bits(x) > A::infinity, as<V>(abs_bits(result) | (as<IntsLike<V>>(x) & ~A::no_sign)));
}

template <class Function, class V, class... Others>
SHARDWISE_KERNEL V compute(const op::User<Function>& user, V first, Others... others) {
  return each_lane<V>(user.function, first, others...);
}

/// Makes a number in (0, 1) from the top `Count` bits.
template <int Count>
SHARDWISE_KERNEL Doubles unit_interval(Ulongs bits) {
  constexpr std::uint64_t one = std::uint64_t{1023} << 52;
  return as<Doubles>((bits >> (64 - Count) << (52 - Count)) | (one | std::uint64_t{1} << (51 - Count))) - 1.0;
}

/// SplitMix64's output function, for counters that are the golden ratio apart.
SHARDWISE_KERNEL Ulongs random_bits(Ulongs x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

/// Draws a uniform or normal value for each lane, from one counter each.
template <class V>
[[gnu::always_inline]] SHARDWISE_KERNEL V draw(const Random& random, const std::uint64_t* counters) {
  constexpr int lanes = sizeof(Ulongs) / 8;
  const Ulongs first = random_bits(load<Ulongs>(counters));
  const Ulongs second = sizeof(V) > lanes * sizeof(LaneOf<V>) ? random_bits(load<Ulongs>(counters + lanes)) : first;
  if (!random.normal) return opaque(narrowed<V>(unit_interval<51>(first), unit_interval<51>(second)));
  // Box and Muller's transform, with a sine over half a turn.
  const Log2<V> log = split_log2(opaque(narrowed<V>(unit_interval<40>(first), unit_interval<40>(second))));
  const V turn = opaque(narrowed<V>(unit_interval<24>(first << 40), unit_interval<24>(second << 40)));
  const V angle = (turn - splat<V>(0.5)) * splat<V>(3.141592653589793);
  return square_root((log.whole + log.fraction) * splat<V>(-1.3862943611198906)) * angle *
         series<InverseFactorial, 1, 2, FloatTraits<V>::wide ? 9 : 6>(-angle * angle);
}
