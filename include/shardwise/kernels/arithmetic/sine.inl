// The sine and the cosine of any finite number, written once for floats and doubles, scalars and vectors.

/// An angle as a whole number of quarter turns, of which only the low two bits count, and a rest of at most pi / 4.
template <class V>
struct ReducedAngle {
  IntsLike<V> quarters;
  V rest;
};

/// 64 bits of 2 / pi. `first` counts from the bit that is 64 places before the binary point.
SHARDWISE_KERNEL std::uint64_t bits_of_two_over_pi(int first) {
  static constexpr std::uint64_t words[] = {0,
                                            0xa2f9836e4e441529,
                                            0xfc2757d1f534ddc0,
                                            0xdb6295993c439041,
                                            0xfe5163abdebbc561,
                                            0xb7246e3a424dd2e0,
                                            0x06492eea09d1921c,
                                            0xfe1deb1cb129a73e,
                                            0xe88235f52ebb4484,
                                            0xe99c7026b45f7e41,
                                            0x3991d639835339f4,
                                            0x9c845f8bbdf9283b,
                                            0x1ff897ffde05980f,
                                            0xef2f118b5a0a6d1f,
                                            0x6d367ecf27cb09b7,
                                            0x4f463f669e5fea2d,
                                            0x7527bac7ebe5f17b,
                                            0x3d0739f78a5292ea,
                                            0x6bfb5fb11f8d5d08,
                                            0x56033046fc7b6bab};
  return (words[first / 64] << (first % 64)) | (words[first / 64 + 1] >> 1 >> (63 - first % 64));
}

struct ReducedLane {
  std::int64_t quarters;
  double rest;
};

/// Payne and Hanek's reduction, for the bits of a double of at least 1. It multiplies by the 192 bits of 2 / pi
/// that matter: those before them give whole turns.
[[gnu::noinline]] SHARDWISE_KERNEL ReducedLane reduce_huge_angle(std::uint64_t bits) {
  __extension__ using Product = unsigned __int128;
  const std::uint64_t significand = (bits & fraction_bits) | (fraction_bits + 1);
  const int first = static_cast<int>((bits & ~sign_bit) >> 52) - 1075 + 62;
  const std::uint64_t middle = bits_of_two_over_pi(first + 64);
  const auto lowest = static_cast<std::uint64_t>(Product{significand} * bits_of_two_over_pi(first + 128) >> 64);
  const std::uint64_t low = significand * middle + lowest;
  const std::uint64_t high = significand * bits_of_two_over_pi(first) +
                             static_cast<std::uint64_t>(Product{significand} * middle >> 64) + (low < lowest ? 1 : 0);
  // Read with a sign, the fraction is the distance from the nearest quarter turn.
  const auto fraction = static_cast<std::int64_t>((high << 2) | (low >> 62));
  const auto quarters = static_cast<std::int64_t>((high >> 62) + (fraction < 0 ? 1 : 0));
  const double rest = detail::opaque(static_cast<double>(fraction) + static_cast<double>(low << 2 >> 11) * 0x1p-53) *
                      0x1.921fb54442d18p-64;
  return (bits & sign_bit) != 0 ? ReducedLane{-quarters, -rest} : ReducedLane{quarters, rest};
}

/// `Wide` asks for a rest that is good to a double's precision, and not only to a float's.
template <bool Wide>
[[gnu::always_inline]] SHARDWISE_KERNEL ReducedAngle<Doubles> reduce_angle(Doubles x) {
  // Below this, the number of quarter turns times a 26-bit part of pi / 2 is exact.
  constexpr auto limit = bit_cast<std::int64_t>(0x1p27);
  const Doubles shifted = opaque(x * 0.6366197723675814 + 0x1.8p52);
  const Doubles n = opaque(shifted - 0x1.8p52);
  Doubles rest = opaque(opaque(x - n * 0x1.921fb5p0) - n * 0x1.110b46p-26);
  if constexpr (Wide) rest = opaque(opaque(rest - n * 0x1.1a6263p-54) - n * 0x1.8a2e03p-81);
  rest = opaque(rest - n * (Wide ? 0x1.c1cd129024e09p-107 : 0x1.1a62633145c07p-54));
  if (!any_lane(abs_bits(x) >= limit)) [[likely]]
    return {as<Longs>(shifted), rest};
  struct Lanes {
    std::uint64_t bits[sizeof(Doubles) / 8];
  };
  const auto given = as<Lanes>(x);
  auto quarters = as<Lanes>(shifted);
  auto rests = as<Lanes>(rest);
  for (std::size_t lane = 0; lane < sizeof(Doubles) / 8; ++lane) {
    if ((given.bits[lane] & ~sign_bit) < limit) continue;
    const ReducedLane reduced = reduce_huge_angle(given.bits[lane]);
    quarters.bits[lane] = reduced.quarters;
    rests.bits[lane] = bit_cast<std::uint64_t>(reduced.rest);
  }
  return {as<Longs>(quarters), as<Doubles>(rests)};
}

/// Floats are reduced as doubles, since a float has too few bits for the parts of pi / 2.
template <class V>
[[gnu::always_inline]] SHARDWISE_KERNEL ReducedAngle<V> reduced_angle_of(V x) {
  if constexpr (FloatTraits<V>::wide) {
    return reduce_angle<true>(x);
  } else {
    const ReducedAngle<Doubles> first = reduce_angle<false>(half_of(x, 0));
    const ReducedAngle<Doubles> second = second_half > 0 ? reduce_angle<false>(half_of(x, second_half)) : first;
    return {packed(first.quarters, second.quarters), opaque(narrowed<V>(first.rest, second.rest))};
  }
}

/// The sine of x plus `Ahead` quarter turns.
template <int Ahead, class V>
[[gnu::always_inline]] SHARDWISE_KERNEL V sine_of(V x) {
  using A = FloatTraits<V>;
  const ReducedAngle<V> angle = reduced_angle_of(x);
  const IntsLike<V> quarters = (angle.quarters & 3) + Ahead;
  const V square = -(angle.rest * angle.rest);
  const V sine = angle.rest * opaque(series<InverseFactorial, 1, 2, A::wide ? 9 : 5>(square));
  const V cosine = series<InverseFactorial, 0, 2, A::wide ? 9 : 6>(square);
  const V result = (quarters & 1) != 0 ? cosine : sine;
  return nan_where(abs_bits(x) >= A::infinity, (quarters & 2) != 0 ? -result : result);
}

template <class V>
[[gnu::always_inline]] SHARDWISE_KERNEL V compute(op::Sin /*op*/, V x) {
  return sine_of<0>(x);
}

template <class V>
[[gnu::always_inline]] SHARDWISE_KERNEL V compute(op::Cos /*op*/, V x) {
  return sine_of<1>(x);
}
