// Loads and stores of each element type as vectors of floats or doubles.

SHARDWISE_KERNEL Doubles load_doubles(const double* from) { return load<Doubles>(from); }

SHARDWISE_KERNEL Floats load_floats(const float* from) { return load<Floats>(from); }
SHARDWISE_KERNEL Floats load_floats(const f16* from) { return widen_f16(load<HalfUshorts>(from)); }
SHARDWISE_KERNEL Floats load_floats(const bf16* from) { return as<Floats>(zero_extend(load<HalfUshorts>(from)) << 16); }

SHARDWISE_KERNEL void store_floats(float* to, Floats values) { store(to, values); }
SHARDWISE_KERNEL void store_floats(f16* to, Floats values) { store(to, narrow_f16(values)); }

SHARDWISE_KERNEL void store_floats(bf16* to, Floats values) {
  const auto bits = as<Uints>(values);
  const auto is_nan = (as<Ints>(values) & INT32_MAX) > 0x7f800000;
  store(to, upper_halves(is_nan ? bits | 0x00400000 : round_to_upper_half(bits)));
}

/// Stores two vectors, each value rounded once.
template <class T>
SHARDWISE_KERNEL void store_doubles(T* to, Doubles first, Doubles second) {
  Doubles halves[2] = {first, second};
  if constexpr (sizeof(T) == 8) {
    store(to, first);
    store(to + double_lanes, second);
  } else {
    if constexpr (sizeof(T) == 2) {
      // Rounding to odd at 16 bits fits a float exactly and keeps what the last rounding needs to know.
      constexpr std::int64_t dropped = (std::int64_t{1} << 37) - 1;
      SHARDWISE_UNROLL
      for (Doubles& half : halves) {
        const auto bits = as<Longs>(half);
        half = as<Doubles>((bits | ((bits & dropped) + dropped)) & ~dropped);
      }
    }
    store_floats(to, narrowed<Floats>(halves[0], halves[1]));
  }
}

template <class V>
[[gnu::always_inline]] SHARDWISE_KERNEL V rounded_product(V a, V b) {
  return opaque(a * b);
}

template <class V>
[[gnu::always_inline]] SHARDWISE_KERNEL V rounded_quotient(V a, V b) {
  return opaque(a / b);
}

template <class V, class T>
SHARDWISE_KERNEL V load_as(const T* from) {
  if constexpr (std::is_same_v<V, Floats>) {
    return load_floats(from);
  } else {
    return load_doubles(from);
  }
}

template <class V, class Function, class... Lanes>
SHARDWISE_KERNEL V each_lane_of(const Function& function, const Lanes&... lanes) {
  constexpr int count = sizeof(V) / sizeof(LaneOf<V>);
  LaneOf<V> result[count];
  for (int i = 0; i < count; ++i) result[i] = static_cast<LaneOf<V>>(function(lanes.value[i]...));
  return load<V>(result);
}

/// Calls a scalar function for each lane. Where it can, the compiler makes vector code of that again.
template <class V, class Function, class... Vectors>
SHARDWISE_KERNEL V each_lane(const Function& function, Vectors... vectors) {
  struct Lanes {
    LaneOf<V> value[sizeof(V) / sizeof(LaneOf<V>)];
  };
  return each_lane_of<V>(function, as<Lanes>(vectors)...);
}

/// The last few elements of a block, followed by zeros, so that vector code can finish the job.
template <class T, int Length>
struct PaddedTail {
  T value[Length];

  SHARDWISE_KERNEL PaddedTail(const T* from, std::int64_t count) : value{} {
    __builtin_memcpy(value, from, count * sizeof(T));
  }
};
