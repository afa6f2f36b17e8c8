// log2 and exp2 to about 1e-16, written once for scalars and vectors, so that results depend on no math library.
// The including namespace defines SHARDWISE_KERNEL, `Doubles`, `Longs`, `splat`, `pinned`, `as_longs`, `as_doubles`.

/// A logarithm in two parts, so that differences of large ones lose nothing.
struct Log2 {
  Doubles whole;
  Doubles fraction;
};

/// For finite x > 0, subnormal too.
[[gnu::always_inline]] SHARDWISE_KERNEL Log2 split_log2(Doubles x) {
  constexpr std::int64_t sqrt_half = 0x3fe6a09e667f3bcd;
  const auto subnormal = x < splat(0x1p-1000);
  const Longs bits = as_longs(subnormal ? x * 0x1p100 : x) + (0x3ff0000000000000 - sqrt_half);
  const Doubles biased = as_doubles((bits >> 52) | 0x4330000000000000);
  const Doubles whole = pinned(biased - (subnormal ? splat(0x1p52 + 1123) : splat(0x1p52 + 1023)));
  const Doubles mantissa = as_doubles((bits & 0x000fffffffffffff) + sqrt_half);
  // ln m = 2 atanh z, and |z| < 0.172 for m in [sqrt(1/2), sqrt(2)).
  const Doubles z = pinned(pinned(mantissa - 1.0) / (mantissa + 1.0));
  const Doubles w = z * z;
  const Doubles w2 = w * w;
  const Doubles even = 1.0 / 3 + w2 * (1.0 / 7 + w2 * (1.0 / 11 + w2 * (1.0 / 15 + w2 * (1.0 / 19))));
  const Doubles odd = 1.0 / 5 + w2 * (1.0 / 9 + w2 * (1.0 / 13 + w2 * (1.0 / 17 + w2 * (1.0 / 21))));
  return {whole, pinned((z + z * w * (even + w * odd)) * 2.8853900817779268)};
}

/// log2(x / y), from their logarithms.
SHARDWISE_KERNEL Doubles log2_ratio(const Log2& x, const Log2& y) {
  return pinned(pinned(x.whole - y.whole) + pinned(x.fraction - y.fraction));
}

/// 2^t, with t held within 1000 of zero.
[[gnu::always_inline]] SHARDWISE_KERNEL Doubles bounded_exp2(Doubles t) {
  t = t < splat(-1000) ? splat(-1000) : t;
  t = t > splat(1000) ? splat(1000) : t;
  const Doubles shifted = pinned(t + (0x1p52 + 1023));
  const Doubles y = pinned(t - pinned(shifted - (0x1p52 + 1023))) * 0.6931471805599453;
  const Doubles y2 = y * y;
  const Doubles even =
      1.0 / 2 + y2 * (1.0 / 24 + y2 * (1.0 / 720 + y2 * (1.0 / 40320 + y2 * (1.0 / 3628800 + y2 * (1.0 / 479001600)))));
  const Doubles odd =
      1.0 / 6 +
      y2 * (1.0 / 120 + y2 * (1.0 / 5040 + y2 * (1.0 / 362880 + y2 * (1.0 / 39916800 + y2 * (1.0 / 6227020800)))));
  return pinned(1.0 + pinned(y + y2 * (even + y * odd))) * as_doubles((as_longs(shifted) & 0x7ff) << 52);
}
