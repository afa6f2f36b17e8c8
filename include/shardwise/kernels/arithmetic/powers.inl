// log2 and exp2 to about an ulp, written once for floats and doubles, scalars and vectors, so that results depend
// on no math library. The including namespace defines SHARDWISE_KERNEL, its vector types and their plainest operations.

/// The format of V's lanes.
template <class V>
struct FloatTraits {
  using Int = std::make_signed_t<BitsOf<LaneOf<V>>>;
  static constexpr bool wide = sizeof(Int) == 8;
  static constexpr int fraction = wide ? 52 : 23;
  static constexpr Int bias = wide ? 1023 : 127;
  static constexpr Int no_sign = static_cast<Int>(static_cast<BitsOf<Int>>(-1) >> 1);
  static constexpr Int infinity = (2 * bias + 1) << fraction;
  /// Floats from here to twice this lie 1 apart, so adding it rounds to an integer and leaves that in the low bits.
  static constexpr double whole = wide ? 0x1p52 : 0x1p23;
};

template <class V>
SHARDWISE_KERNEL V magnitude(V x) {
  return as<V>(as<IntsLike<V>>(x) & FloatTraits<V>::no_sign);
}

/// The sum of x^k * Coefficient(First + k * Step) for k below Count.
template <class Coefficient, int First, int Step, int Count, class V>
[[gnu::always_inline]] SHARDWISE_KERNEL V series(V x) {
  constexpr double coefficient = Coefficient::at(First);
  if constexpr (Count == 1) {
    return splat<V>(coefficient);
  } else {
    return multiply_add(x, series<Coefficient, First + Step, Step, Count - 1>(x), splat<V>(coefficient));
  }
}

/// A logarithm in two parts, so that differences of large ones lose nothing.
template <class V>
struct Log2 {
  V whole;
  V fraction;
};

/// A number as 2^exponent times a mantissa in [sqrt(1/2), sqrt(2)).
template <class V>
struct Factored {
  V exponent;
  V mantissa;
};

/// For both of these, x must be finite and positive, and may be subnormal.
template <class V>
[[gnu::always_inline]] SHARDWISE_KERNEL Factored<V> factored(V x) {
  using A = FloatTraits<V>;
  constexpr auto sqrt_half = bit_cast<typename A::Int>(static_cast<LaneOf<V>>(0.7071067811865476));
  constexpr auto whole_bits = bit_cast<typename A::Int>(static_cast<LaneOf<V>>(A::whole));
  const auto tiny = x < splat<V>(A::wide ? 0x1p-1000 : 0x1p-100);
  const auto bits = as<IntsLike<V>>(tiny ? x * splat<V>(0x1p64) : x) + ((A::bias << A::fraction) - sqrt_half);
  const V biased = as<V>((bits >> A::fraction) | whole_bits);
  const V whole = opaque(biased - (tiny ? splat<V>(A::whole + A::bias + 64) : splat<V>(A::whole + A::bias)));
  return {whole, as<V>((bits & ((typename A::Int{1} << A::fraction) - 1)) + sqrt_half)};
}

template <class V>
[[gnu::always_inline]] SHARDWISE_KERNEL Log2<V> split_log2(V x) {
  const auto [whole, mantissa] = factored(x);
  // ln m = 2 atanh z, and |z| < 0.172 for m in [sqrt(1/2), sqrt(2)). Two short chains overlap better than one.
  const V z = opaque(opaque(mantissa - splat<V>(1)) / (mantissa + splat<V>(1)));
  const V w = z * z;
  constexpr int terms = FloatTraits<V>::wide ? 5 : 2;
  const V rest = series<Reciprocal, 3, 4, terms>(w * w) + w * series<Reciprocal, 5, 4, terms>(w * w);
  return {whole, opaque((z + z * w * rest) * splat<V>(2.8853900817779268))};
}

/// log2(x / y), from their logarithms.
template <class V>
SHARDWISE_KERNEL V log2_ratio(const Log2<V>& x, const Log2<V>& y) {
  return opaque(opaque(x.whole - y.whole) + opaque(x.fraction - y.fraction));
}

/// e^y - 1, for |y| up to ln(2) / 2.
template <class V>
[[gnu::always_inline]] SHARDWISE_KERNEL V expm1_near_zero(V y) {
  constexpr int terms = FloatTraits<V>::wide ? 6 : 3;
  const V y2 = y * y;
  return opaque(y + y2 * (series<InverseFactorial, 2, 2, terms>(y2) + y * series<InverseFactorial, 3, 2, terms>(y2)));
}

template <class V>
SHARDWISE_KERNEL V nearest_integer(V t) {
  return opaque(opaque(t + splat<V>(1.5 * FloatTraits<V>::whole)) - splat<V>(1.5 * FloatTraits<V>::whole));
}

/// 2^n must be a normal number.
template <class V>
SHARDWISE_KERNEL V exp2_of_integer(V n) {
  using A = FloatTraits<V>;
  return as<V>((as<IntsLike<V>>(opaque(n + splat<V>(A::whole + A::bias))) & (2 * A::bias + 1)) << A::fraction);
}

/// 2^t, with t held within 1000 of zero.
[[gnu::always_inline]] SHARDWISE_KERNEL Doubles bounded_exp2(Doubles t) {
  t = t < splat(-1000) ? splat(-1000) : t;
  t = t > splat(1000) ? splat(1000) : t;
  const Doubles n = nearest_integer(t);
  return opaque(1.0 + expm1_near_zero(opaque(t - n) * 0.6931471805599453)) * exp2_of_integer(n);
}
