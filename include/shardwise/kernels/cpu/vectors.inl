// Vector types and their plainest operations, for the including namespace's `vector_bytes` and SHARDWISE_KERNEL.

// They are typedefs at namespace scope, because nvcc drops the attribute from others.
typedef double Doubles __attribute__((vector_size(vector_bytes)));
typedef std::int64_t Longs __attribute__((vector_size(vector_bytes)));
typedef std::uint64_t Ulongs __attribute__((vector_size(vector_bytes)));
typedef float Floats __attribute__((vector_size(vector_bytes)));
typedef std::int32_t Ints __attribute__((vector_size(vector_bytes)));
typedef std::uint32_t Uints __attribute__((vector_size(vector_bytes)));
typedef std::int16_t Shorts __attribute__((vector_size(vector_bytes)));
typedef float HalfFloats __attribute__((vector_size(vector_bytes / 2)));
typedef std::uint16_t HalfUshorts __attribute__((vector_size(vector_bytes / 2)));
typedef std::uint32_t HalfUints __attribute__((vector_size(vector_bytes / 2)));
typedef double TwoDoubles __attribute__((vector_size(16)));
typedef std::int64_t TwoLongs __attribute__((vector_size(16)));

inline constexpr int double_lanes = vector_bytes / 8;
inline constexpr int float_lanes = vector_bytes / 4;

// These use memcpy, because the memory is unaligned and may hold another library's 16-bit type.
template <class V>
SHARDWISE_KERNEL V load(const void* from) {
  V vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class V>
SHARDWISE_KERNEL void store(void* to, V vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

template <class To, class From>
SHARDWISE_KERNEL To as(From vector) {
  return load<To>(&vector);
}

template <class V>
using LaneOf = std::conditional_t<std::is_same_v<V, Floats>, float, double>;
template <class V>
using IntsLike = std::conditional_t<std::is_same_v<V, Floats>, Ints, Longs>;

template <class V = Doubles>
SHARDWISE_KERNEL V splat(double value) {
  return as<V>(IntsLike<V>{} + bit_cast<std::make_signed_t<BitsOf<LaneOf<V>>>>(static_cast<LaneOf<V>>(value)));
}

/// Each lane holds its own index.
SHARDWISE_KERNEL Uints lane_payload() {
  Uints numbers{};
  for (int lane = 0; lane < float_lanes; ++lane) numbers[lane] = lane;
  return numbers;
}

template <class V>
SHARDWISE_KERNEL V splat_variable(double value) {
  return splat<V>(value);
}

template <class V>
[[gnu::always_inline]] SHARDWISE_KERNEL V multiply_add(V a, V b, V c) {
  return a * b + c;
}

template <class V>
SHARDWISE_KERNEL V lane_max(V a, V b) {
  return a > b ? a : b;
}

// Shuffles are spelt as lists of lanes, because nvcc cannot expand a pack in __builtin_shufflevector.

template <std::size_t Gap, class V, std::size_t... Lane>
SHARDWISE_KERNEL V swapped_across(V vector, std::index_sequence<Lane...> /*lanes*/) {
  return V{vector[Lane ^ Gap]...};
}

/// Combines the lanes pairwise by `Fold::of`, leaving the result in all of them.
template <class Fold, std::size_t Gap = 1, class V>
[[gnu::always_inline]] SHARDWISE_KERNEL V fold_lanes(V vector) {
  constexpr std::size_t lanes = sizeof(V) / sizeof(vector[0]);
  if constexpr (Gap == lanes) {
    return vector;
  } else {
    return fold_lanes<Fold, 2 * Gap>(Fold::of(vector, swapped_across<Gap>(vector, std::make_index_sequence<lanes>{})));
  }
}

struct LaneMax {
  template <class V>
  SHARDWISE_KERNEL static V of(V a, V b) {
    return lane_max(a, b);
  }
};

struct LaneSum {
  template <class V>
  SHARDWISE_KERNEL static V of(V a, V b) {
    return a + b;
  }
};

SHARDWISE_KERNEL double lane_sum(Doubles vector) {
  TwoDoubles pairs[double_lanes / 2];
  __builtin_memcpy(pairs, &vector, sizeof vector);
  TwoDoubles sum = pairs[0];
  SHARDWISE_UNROLL
  for (int i = 1; i < double_lanes / 2; ++i) sum += pairs[i];
  return sum[0] + sum[1];
}

/// Rounds floats' bits to nearest even at bf16's precision, leaving the result in each upper half.
/// A NaN survives only if its lower half is zero.
SHARDWISE_KERNEL Uints round_to_upper_half(Uints bits) { return bits + 0x7fff + ((bits >> 16) & 1); }

/// Rounds two vectors to bf16 and interleaves them. Here too a NaN survives only if its lower half is zero.
SHARDWISE_KERNEL Uints round_to_pairs(Floats even, Floats odd) {
  return (round_to_upper_half(as<Uints>(even)) >> 16) | (round_to_upper_half(as<Uints>(odd)) & 0xffff0000);
}

/// Joins two halves in registers. In memory, the wide load would wait for both narrow stores to finish.
template <std::size_t... Lane>
SHARDWISE_KERNEL Floats joined(HalfFloats low, HalfFloats high, std::index_sequence<Lane...> /*lanes*/) {
  return Floats{low[Lane]..., high[Lane]...};
}

/// Rounds two vectors of doubles to one of floats. If `V` holds doubles, it returns the first.
template <class V>
SHARDWISE_KERNEL V narrowed(Doubles first, Doubles second) {
  if constexpr (std::is_same_v<V, Doubles>) {
    return first;
  } else {
    return joined(__builtin_convertvector(first, HalfFloats), __builtin_convertvector(second, HalfFloats),
                  std::make_index_sequence<double_lanes>{});
  }
}
