// One number to the power of another, written once for floats and doubles, scalars and vectors.

/// The first 21 bits of each lane. The product of two such numbers is exact, with or without a fused multiply-add.
SHARDWISE_KERNEL Doubles leading_bits(Doubles x) {
  return opaque(as<Doubles>(as<Longs>(opaque(x)) & -(std::int64_t{1} << 32)));
}

/// A number as the sum of its `leading_bits` and a much smaller rest.
struct TwoParts {
  Doubles high;
  Doubles low;
};

/// log2 x to about 64 bits, since a power multiplies its error by up to 1000. x must be finite and positive.
/// With m as the mantissa and s = (m - 1) / (m + 1), ln m is 2 s (3 + s^2 + 3 s^4 / 5 + ...) / 3.
[[gnu::always_inline]] SHARDWISE_KERNEL TwoParts long_log2(Doubles x) {
  const Factored<Doubles> parts = factored(x);
  const Doubles above = opaque(parts.mantissa - 1.0);
  const Doubles below = opaque(parts.mantissa + 1.0);
  const Doubles s = rounded_quotient(above, below);
  const Doubles s_high = leading_bits(s);
  const Doubles below_high = leading_bits(below);
  const Doubles below_low = opaque(parts.mantissa - opaque(below_high - 1.0));
  const Doubles s_low = opaque(opaque(above - s_high * below_high) - s_high * below_low) / below;

  const Doubles square = opaque(s_high * s_high);
  const Doubles rest = opaque(3.0 * (s * s) * (s * s) * series<Reciprocal, 5, 2, 11>(s * s) + s_low * (s_high + s));
  const Doubles sum_high = leading_bits(3.0 + square + rest);
  const Doubles sum_low = opaque(rest - opaque(opaque(sum_high - 3.0) - square));

  const Doubles exact = opaque(s_high * sum_high);
  const Doubles small = opaque(s_low * sum_high + sum_low * s);
  const Doubles product_high = leading_bits(exact + small);
  const Doubles product_low = opaque(small - opaque(product_high - exact));

  // The factor is 2 / (3 ln 2).
  const Doubles log_high = opaque(product_high * 0x1.ec709cp-1);
  const Doubles log_low = opaque(product_high * 5.2576183124437864e-08 + product_low * 0.9617966939259756);
  const Doubles high = leading_bits(log_high + log_low + parts.exponent);
  return {high, opaque(log_low - opaque(opaque(high - parts.exponent) - log_high))};
}

/// x^y for a finite, positive x and a finite y, to a float's precision.
[[gnu::always_inline]] SHARDWISE_KERNEL Doubles short_power(Doubles x, Doubles y) {
  const Log2<Doubles> log = split_log2(x);
  return bounded_exp2(opaque(log.whole + log.fraction) * y);
}

/// The same to the precision of `V`.
template <class V>
[[gnu::always_inline]] SHARDWISE_KERNEL V positive_power(V x, V y) {
  if constexpr (FloatTraits<V>::wide) {
    const TwoParts log = long_log2(x);
    const V y_high = leading_bits(y);
    V high = opaque(y_high * log.high);
    V low = opaque(opaque(y - y_high) * log.high + y * log.low);
    const auto out_of_range = magnitude(high) > splat(1100);
    low = out_of_range ? V{} : low;
    high = out_of_range ? (high < V{} ? splat(-1100) : splat(1100)) : high;
    const V n = nearest_integer(opaque(high + low));
    const V half = nearest_integer(n * 0.5);  // in two factors, to reach subnormals and infinity
    const V mantissa = opaque(1.0 + expm1_near_zero(opaque(opaque(high - n) + low) * 0.6931471805599453));
    return opaque(mantissa * exp2_of_integer(half)) * exp2_of_integer(opaque(n - half));
  } else {
    return narrowed<V>(short_power(half_of(x, 0), half_of(y, 0)),
                       short_power(half_of(x, second_half), half_of(y, second_half)));
  }
}

/// For a `size` that is finite and not negative.
template <class V>
SHARDWISE_KERNEL IntsLike<V> is_whole_number(V size) {
  const V whole = splat<V>(FloatTraits<V>::whole);
  return (size > whole) | (abs_bits(opaque(size + whole) - whole) == abs_bits(size));
}

/// The special cases are those of C's `pow`.
template <class V>
[[gnu::always_inline]] SHARDWISE_KERNEL V compute(op::Pow /*op*/, V x, V y) {
  using A = FloatTraits<V>;
  using Bits = IntsLike<V>;
  const Bits x_bits = opaque(as<Bits>(x));
  const Bits y_bits = opaque(as<Bits>(y));
  const Bits one = as<Bits>(splat<V>(1));
  // An exponent this large is even, and takes any base but 1 out of range, as infinity does.
  const Bits huge = as<Bits>(splat<V>(0x1p70));
  const Bits y_size = abs_bits(y) > huge ? huge : abs_bits(y);
  const Bits is_zero = abs_bits(x) == 0;
  const Bits is_extreme = is_zero | (abs_bits(x) >= A::infinity);
  const V power = positive_power(as<V>(is_extreme != 0 ? one : abs_bits(x)), as<V>(y_size | (y_bits & ~A::no_sign)));
  const Bits limit = (is_zero ^ (y_bits < 0)) != 0 ? Bits{} : Bits{} + A::infinity;
  Bits result = is_extreme != 0 ? limit : opaque(as<Bits>(power));

  const Bits is_whole = is_whole_number(as<V>(y_size));
  const Bits is_odd = is_whole & (is_whole_number(opaque(as<V>(y_size) * splat<V>(0.5))) == 0);
  result = is_odd != 0 ? result | (x_bits & ~A::no_sign) : result;
  const Bits is_nan =
      ((x_bits < 0) & ((is_extreme | is_whole) == 0)) | (abs_bits(x) > A::infinity) | (abs_bits(y) > A::infinity);
  return as<V>(((y_size == 0) | (x_bits == one)) != 0 ? one : as<Bits>(nan_where(is_nan, as<V>(result))));
}
