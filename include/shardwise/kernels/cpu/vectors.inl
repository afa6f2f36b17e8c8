// Vector types and their plainest operations, for the including namespace's `vector_bytes` and SHARDWISE_KERNEL.

using Doubles [[gnu::vector_size(vector_bytes)]] = double;
using Longs [[gnu::vector_size(vector_bytes)]] = std::int64_t;
using Ulongs [[gnu::vector_size(vector_bytes)]] = std::uint64_t;
using Floats [[gnu::vector_size(vector_bytes)]] = float;
using Ints [[gnu::vector_size(vector_bytes)]] = std::int32_t;
using Uints [[gnu::vector_size(vector_bytes)]] = std::uint32_t;
using Shorts [[gnu::vector_size(vector_bytes)]] = std::int16_t;
using HalfFloats [[gnu::vector_size(vector_bytes / 2)]] = float;
using HalfUshorts [[gnu::vector_size(vector_bytes / 2)]] = std::uint16_t;

inline constexpr int double_lanes = vector_bytes / 8;
inline constexpr int float_lanes = vector_bytes / 4;

// Through memcpy, because the memory is unaligned and may hold another library's 16-bit type.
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

template <class V>
SHARDWISE_KERNEL V lane_max(V a, V b) {
  return a > b ? a : b;
}

SHARDWISE_KERNEL double lane_sum(Doubles vector) {
  using Pair [[gnu::vector_size(16)]] = double;
  Pair pairs[double_lanes / 2];
  __builtin_memcpy(pairs, &vector, sizeof vector);
  Pair sum = pairs[0];
  SHARDWISE_UNROLL
  for (int i = 1; i < double_lanes / 2; ++i) sum += pairs[i];
  return sum[0] + sum[1];
}

/// Rounds floats' bits to nearest even at bf16's precision, leaving the result in each upper half.
/// A NaN survives only if its lower half is zero.
SHARDWISE_KERNEL Uints round_to_upper_half(Uints bits) { return bits + 0x7fff + ((bits >> 16) & 1); }
