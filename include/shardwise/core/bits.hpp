// Bit-level helpers whose results no compiler flag can change, for host and device.
#pragma once

#include <cstdint>

#if defined(__CUDACC__)
/// Put this before a function, such as an update rule's `at_step`, that must run on both the host and the GPU.
#define SHARDWISE_HD __host__ __device__
#else
#define SHARDWISE_HD
#endif

#if defined(__CUDA_ARCH__)
#define SHARDWISE_DEVICE_UNROLL _Pragma("unroll")
#define SHARDWISE_DEVICE_ROLLED _Pragma("unroll 1")
#else
#define SHARDWISE_DEVICE_UNROLL
#define SHARDWISE_DEVICE_ROLLED
#endif

// For code off the hot path. Compiled once and for size, it adds little to a user's build.
#define SHARDWISE_COLD [[gnu::cold, gnu::noinline]]

namespace shardwise::detail {

/// Unlike `std::bit_cast`, device code may call this.
template <class To, class From>
SHARDWISE_HD constexpr To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

/// Hides where an integer came from. Under fast-math clang otherwise folds a test for NaN's bits to false.
SHARDWISE_HD inline std::uint64_t opaque(std::uint64_t value) {
#if !defined(__CUDA_ARCH__)
  asm("" : "+r"(value));
#endif
  return value;
}

/// Hides a rounded intermediate, so that fast-math cannot reassociate or fuse across it.
SHARDWISE_HD inline double opaque(double value) {
#if defined(__CUDA_ARCH__)
  asm("" : "+d"(value));
#elif defined(__x86_64__)
  asm("" : "+x"(value));
#elif defined(__aarch64__)
  asm("" : "+w"(value));
#else
  asm("" : "+m"(value));
#endif
  return value;
}

inline constexpr std::uint64_t sign_bit = std::uint64_t{1} << 63;
inline constexpr std::uint64_t infinity_bits = std::uint64_t{0x7ff} << 52;
inline constexpr std::uint64_t fraction_bits = (std::uint64_t{1} << 52) - 1;

// These take references because under fast-math clang assumes that a `double` parameter is finite.
SHARDWISE_HD inline std::uint64_t bits_of(const double& value) { return opaque(bit_cast<std::uint64_t>(value)); }
SHARDWISE_HD inline std::uint64_t magnitude_bits(const double& value) { return bits_of(value) & ~sign_bit; }
SHARDWISE_HD inline bool is_finite(const double& value) { return magnitude_bits(value) < infinity_bits; }
SHARDWISE_HD inline bool is_nan(const double& value) { return magnitude_bits(value) > infinity_bits; }
SHARDWISE_HD inline bool is_zero(const double& value) { return magnitude_bits(value) == 0; }
SHARDWISE_HD inline bool is_negative(const double& value) { return bits_of(value) > sign_bit; }

/// 2^exponent, for a normal exponent.
SHARDWISE_HD constexpr double power_of_two(int exponent) {
  return bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52);
}

/// The position of the highest set bit of a nonzero value.
SHARDWISE_HD constexpr int top_bit(std::uint64_t value) {
#if defined(__CUDA_ARCH__)
  if (!__builtin_is_constant_evaluated()) return 63 - __clzll(static_cast<long long>(value));
  return value > 1 ? 1 + top_bit(value >> 1) : 0;
#else
  return 63 - __builtin_clzll(value);
#endif
}

template <class T>
SHARDWISE_HD constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SHARDWISE_HD constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

/// Divides a non-negative `count` and rounds up, without overflow.
SHARDWISE_HD constexpr std::int64_t ceil_div(std::int64_t count, std::int64_t parts) {
  return count / parts + (count % parts != 0 ? 1 : 0);
}

/// Returns the index of the last piece that starts at or before `position`.
template <class P>
SHARDWISE_HD int index_at(const P* pieces, int count, std::int64_t position) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    (pieces[middle].start <= position ? low : high) = middle;
  }
  return low;
}

/// The golden ratio's fraction in fixed point. Its multiples are spread evenly over all values.
inline constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15;
inline constexpr std::uint32_t golden_ratio_32 = golden_ratio >> 32;

/// Folds `value` into a running, order-dependent hash.
SHARDWISE_HD constexpr std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  std::uint64_t x = (hash + 1) * golden_ratio + value;
  x = (x ^ (x >> 32)) * golden_ratio;
  x = (x ^ (x >> 29)) * golden_ratio;
  return x ^ (x >> 32);
}

template <class... Integers>
SHARDWISE_HD constexpr std::uint64_t hash_of(Integers... values) {
  std::uint64_t hash = 0;
  ((hash = mix(hash, static_cast<std::uint64_t>(values))), ...);
  return hash;
}

}  // namespace shardwise::detail
