// Loads, stores and conversions of integers and bools, and moves between vectors of 32-bit and of 64-bit lanes.
// In a mask, a true lane has all its bits set.

typedef std::int32_t HalfInts __attribute__((vector_size(vector_bytes / 2)));
typedef std::uint8_t QuarterBytes __attribute__((vector_size(vector_bytes / 4)));

/// The lane of a vector of floats at which its second vector of doubles starts.
inline constexpr int second_half = double_lanes;

/// Loads one `T` for each lane of `V`, and extends it. `T` is `bool` or `std::int32_t`.
template <class V, class T>
SHARDWISE_KERNEL V load_extended(const T* from) {
  constexpr std::size_t lanes = std::is_same_v<V, Ints> ? float_lanes : double_lanes;
  V wide{};
  if constexpr (vector_bytes == 16) {
    SHARDWISE_UNROLL
    for (std::size_t lane = 0; lane < lanes; ++lane)
      wide[lane] = load<std::conditional_t<sizeof(T) == 1, std::uint8_t, std::int32_t>>(from + lane);
  } else {
#if defined(__x86_64__)
    // Compilers would extend in several steps, or lane by lane.
    if constexpr (sizeof(T) == 4) {
      asm("vpmovsxdq {%1, %0|%0, %1}" : "=x"(wide) : "x"(load<HalfInts>(from)));
    } else if constexpr (lanes == 16) {
      asm("vpmovzxbd {%1, %0|%0, %1}" : "=x"(wide) : "x"(load<TwoLongs>(from)));
    } else if constexpr (lanes == float_lanes) {
      asm("vpmovzxbd {%1, %0|%0, %1}" : "=x"(wide) : "x"(TwoLongs{load<std::int64_t>(from), 0}));
    } else {
      const std::int64_t bytes = load<std::conditional_t<lanes == 8, std::int64_t, std::uint32_t>>(from);
      asm("vpmovzxbq {%1, %0|%0, %1}" : "=x"(wide) : "x"(TwoLongs{bytes, 0}));
    }
#endif
  }
  return wide;
}

/// Loads integers as `Longs`, or bools as a mask of the type `V`. Any byte but 0 is true.
template <class V, class T>
SHARDWISE_KERNEL V load_integers(const T* from) {
  if constexpr (std::is_same_v<T, bool>) {
    return load_extended<V>(from) != 0;
  } else if constexpr (sizeof(T) == 4 && std::is_same_v<V, Longs>) {
    return load_extended<V>(from);
  } else {
    return load<V>(from);
  }
}

template <std::size_t... Lane>
SHARDWISE_KERNEL Ints even_lanes(Ints first, Ints second, std::index_sequence<Lane...> /*lanes*/) {
  return Ints{first[2 * Lane]..., second[2 * Lane]...};
}

/// The low 32 bits of each lane of two vectors.
SHARDWISE_KERNEL Ints packed(Longs first, Longs second) {
  return even_lanes(as<Ints>(first), as<Ints>(second), std::make_index_sequence<double_lanes>{});
}

/// These two widen half of a vector. `first_lane` is 0 or `second_half`.
SHARDWISE_KERNEL Longs half_of(Ints values, std::int64_t first_lane) {
  return load_extended<Longs>(reinterpret_cast<const std::int32_t*>(&values) + first_lane);
}

SHARDWISE_KERNEL Doubles half_of(Floats values, std::int64_t first_lane) {
  return load_doubles(reinterpret_cast<const float*>(&values) + first_lane);
}

/// Only AVX-512 and Arm convert between vectors of doubles and of 64-bit integers in one instruction.
SHARDWISE_KERNEL Doubles to_doubles(Longs values) {
  if constexpr (vector_bytes != 32) return __builtin_convertvector(values, Doubles);
  // Each half becomes the fraction of a double. The subtraction is exact, so only the sum rounds.
  const auto high = as<Doubles>((as<Ulongs>(values) >> 32) ^ 0x4530000080000000);
  const auto low = as<Doubles>((values & 0xffffffff) | 0x4330000000000000);
  return opaque(opaque(high - (0x1p84 + 0x1p63 + 0x1p52)) + low);
}

/// Rounds to odd what a double cannot hold, so that rounding that double to a float is as if it were the only rounding.
SHARDWISE_KERNEL Longs fitted_to_double(Longs values) {
  const Longs odd = (values | ((values & 0x7ff) + 0x7ff)) & ~0x7ff;
  return (as<Ulongs>(values) + (std::uint64_t{1} << 53)) >> 54 == 0 ? values : odd;
}

SHARDWISE_KERNEL Floats to_floats(Longs first, Longs second) {
  return narrowed<Floats>(to_doubles(fitted_to_double(first)), to_doubles(fitted_to_double(second)));
}

SHARDWISE_KERNEL Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

/// Each lane must be in the range of `Integer`.
template <class Integer>
SHARDWISE_KERNEL Longs to_longs(Doubles values) {
  if constexpr (sizeof(Integer) == 8) {
    return __builtin_convertvector(values, Longs);
  } else {
    const HalfInts narrow = __builtin_convertvector(values, HalfInts);
    return load_extended<Longs>(reinterpret_cast<const std::int32_t*>(&narrow));
  }
}

struct LaneOr {
  template <class V>
  SHARDWISE_KERNEL static V of(V a, V b) {
    return a | b;
  }
};

SHARDWISE_KERNEL bool any_lane(Longs mask) { return fold_lanes<LaneOr>(mask)[0] != 0; }

SHARDWISE_KERNEL void store_mask(bool* to, Ints mask) {
  store(to, __builtin_convertvector(upper_halves(as<Uints>(mask) & 0x10000), QuarterBytes));
}

/// Stores two vectors. A narrower type keeps the low bits.
template <class T>
SHARDWISE_KERNEL void store_longs(T* to, Longs first, Longs second) {
  if constexpr (sizeof(T) == 8) {
    store(to, first);
    store(to + double_lanes, second);
  } else {
    store(to, packed(first, second));
  }
}
