// The shared arithmetic for single numbers, which is what a GPU thread runs. Conversions on the device are inline PTX,
// which --use_fast_math cannot flush.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "../../core/element.hpp"
#include "../arguments/formula.hpp"
#include "../arguments/move.hpp"
#include "../arguments/update.hpp"
#include "../arguments/value_kind.hpp"
#include "ieee_float.hpp"

namespace shardwise::detail::scalar {

template <class T>
SHARDWISE_HD float to_float(BitsOf<T> bits) {
  if constexpr (std::is_same_v<T, f16>) {
#if defined(__CUDA_ARCH__)
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    return f16::from_bits(bits);
#endif
  } else {
    static_assert(std::is_same_v<T, bf16> || std::is_same_v<T, float>,
                  "shardwise: add this element type's conversion here.");
    return bit_cast<float>(static_cast<std::uint32_t>(bits) << (32 - 8 * sizeof(T)));
  }
}

template <class T>
SHARDWISE_HD BitsOf<T> from_float(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return bit_cast<std::uint32_t>(value);
  } else {
#if defined(__CUDA_ARCH__)
    std::uint16_t bits;
    if constexpr (std::is_same_v<T, f16>) {
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    } else {
      static_assert(std::is_same_v<T, bf16>, "shardwise: add this element type's conversion here.");
      asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    }
    return bits;
#else
    return T{value}.bits;
#endif
  }
}

template <class T>
SHARDWISE_HD double to_double(BitsOf<T> bits) {
  if constexpr (std::is_same_v<T, double>) {
    return bit_cast<double>(bits);
  } else {
    return static_cast<double>(IeeeFloat{to_float<T>(bits)});
  }
}

/// Rounds once, to nearest even.
template <class T>
SHARDWISE_HD BitsOf<T> from_double(double value) {
#if defined(__CUDA_ARCH__)
  if constexpr (std::is_same_v<T, double>) {
    return bit_cast<std::uint64_t>(value);
  } else if constexpr (std::is_same_v<T, float>) {
    float narrow;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(narrow) : "d"(value));
    return bit_cast<std::uint32_t>(narrow);
  } else if constexpr (std::is_same_v<T, f16>) {
    std::uint16_t bits;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(value));
    return bits;
  } else {
    static_assert(std::is_same_v<T, bf16>, "shardwise: add this element type's conversion here.");
#if __CUDA_ARCH__ >= 900
    std::uint16_t bits;
    asm("cvt.rn.bf16.f64 %0, %1;" : "=h"(bits) : "d"(value));
    return bits;
#else
    // A float that is cut off, and made odd if that lost anything, rounds to bf16 as the double itself would.
    IeeeFloat cut;
    asm("cvt.rz.f32.f64 %0, %1;" : "=f"(cut.value) : "d"(value));
    const std::uint32_t lost = static_cast<double>(cut) != value ? 1 : 0;
    return from_float<T>(bit_cast<float>(bit_cast<std::uint32_t>(cut) | lost));
#endif
  }
#else
  return narrow_bits<T>(bit_cast<std::uint64_t>(value));
#endif
}

/// The element with these bits, as an `IeeeFloat`, a float or a double, or an integer element as an integer.
template <class V, class T>
SHARDWISE_HD V value_of(BitsOf<T> bits) {
  if constexpr (std::is_same_v<T, bool>) {
    return bits != 0 ? 1 : 0;
  } else if constexpr (IntegerElement<T>) {
    return static_cast<T>(bits);
  } else if constexpr (sizeof(V) == 4) {
    return V{to_float<T>(bits)};
  } else {
    return to_double<T>(bits);
  }
}

/// The bits of the element that is nearest to such a value.
template <class T, class V>
SHARDWISE_HD BitsOf<T> rounded_bits(V value) {
  if constexpr (std::is_integral_v<V>) {
    return static_cast<BitsOf<T>>(value);
  } else if constexpr (sizeof(V) == 4 && sizeof(T) <= 4) {
    return from_float<T>(bit_cast<float>(value));
  } else {
    return from_double<T>(static_cast<double>(value));
  }
}

template <class T>
SHARDWISE_HD BitsOf<T> without_sign(BitsOf<T> bits) {
  return bits & (static_cast<BitsOf<T>>(-1) >> 1);
}

// What the shared sources expect of a namespace, for vectors of one lane.

using Floats = IeeeFloat;
using Doubles = double;
using Uints = std::uint32_t;
using Longs = std::int64_t;
using Ulongs = std::uint64_t;
template <class V>
using LaneOf = std::conditional_t<std::is_same_v<V, IeeeFloat>, float, V>;
template <class V>
using IntsLike = std::make_signed_t<BitsOf<V>>;

template <class To, class From>
SHARDWISE_HD To as(From value) {
  return bit_cast<To>(value);
}

/// Use this for literal constants, which the compiler converts.
template <class V = double>
SHARDWISE_HD V splat(double value) {
  return V{static_cast<LaneOf<V>>(value)};
}

/// Use this for numbers that are known only at run time, since they may round to a subnormal float.
template <class V>
SHARDWISE_HD V splat_variable(double value) {
  return as<V>(from_double<LaneOf<V>>(value));
}

template <class V>
SHARDWISE_HD V narrowed(double first, double /*second*/) {
  return splat_variable<V>(first);
}

// One lane has no halves, so these only convert.

inline constexpr int second_half = 0;
SHARDWISE_HD inline std::int32_t packed(Longs first, Longs /*second*/) { return static_cast<std::int32_t>(first); }
SHARDWISE_HD inline Longs half_of(std::int32_t value, std::int64_t /*first_lane*/) { return value; }
SHARDWISE_HD inline Doubles half_of(Floats value, std::int64_t /*first_lane*/) { return static_cast<double>(value); }
SHARDWISE_HD inline Doubles to_doubles(Longs value) { return static_cast<double>(value); }
SHARDWISE_HD inline Floats to_floats(Longs first, Longs /*second*/) { return {static_cast<float>(first)}; }
SHARDWISE_HD inline Floats to_floats(std::int32_t value) { return {static_cast<float>(value)}; }
template <class Integer>
SHARDWISE_HD Longs to_longs(Doubles value) {
  return static_cast<Integer>(value);
}
SHARDWISE_HD inline bool any_lane(Longs mask) { return mask != 0; }

SHARDWISE_HD inline double multiply_add(double a, double b, double c) { return a * b + c; }

template <class V>
SHARDWISE_HD V opaque(V value) {
  if constexpr (std::is_same_v<V, double>) {
    return detail::opaque(value);
  } else {
    return bit_cast<V>(static_cast<BitsOf<V>>(detail::opaque(std::uint64_t{bit_cast<BitsOf<V>>(value)})));
  }
}

/// A product that is never fused with a sum. ptxas would fuse across `opaque`, unless the instruction names its
/// rounding.
template <class V>
SHARDWISE_HD V rounded_product(V a, V b) {
#if defined(__CUDA_ARCH__)
  if constexpr (std::is_same_v<V, double>) return __dmul_rn(a, b);
#endif
  return opaque(opaque(a) * b);
}

template <class V>
SHARDWISE_HD V rounded_quotient(V a, V b) {
  return opaque(a / b);
}

template <class V>
SHARDWISE_HD V square_root(V value) {
  if constexpr (sizeof(V) == 4) {
    return __builtin_sqrtf(value);
  } else {
    return __builtin_sqrt(value);
  }
}

SHARDWISE_HD inline std::uint16_t narrow_f16(IeeeFloat value) { return from_float<f16>(value.value); }
SHARDWISE_HD inline IeeeFloat widen_f16(std::uint16_t bits) { return {to_float<f16>(bits)}; }

// On the host the memory may hold another library's 16-bit type. On the device, copying would go byte by byte.
template <class V>
SHARDWISE_HD V load(const void* from) {
#if defined(__CUDA_ARCH__)
  return *static_cast<const V*>(from);
#else
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
#endif
}

template <class V, class T>
SHARDWISE_HD V load_as(const T* from) {
  return value_of<V, T>(load<BitsOf<T>>(from));
}

template <class V, class T>
SHARDWISE_HD V load_integers(const T* from) {
  return load_as<V>(from);
}

template <class T, class V>
SHARDWISE_HD void store_as(T* to, V value) {
  const BitsOf<T> bits = rounded_bits<T>(value);
#if defined(__CUDA_ARCH__)
  *reinterpret_cast<BitsOf<T>*>(to) = bits;
#else
  __builtin_memcpy(static_cast<void*>(to), &bits, sizeof bits);
#endif
}

template <class V, class Function, class... Values>
SHARDWISE_HD V each_lane(const Function& function, Values... values) {
  return V{static_cast<LaneOf<V>>(function(as<LaneOf<V>>(values)...))};
}

template <std::size_t Bytes>
SHARDWISE_HD void prefetch_ahead(const void* /*at*/, int /*bytes*/) {}

#define SHARDWISE_KERNEL SHARDWISE_HD inline
// clang-format off: each part uses those above it
#include "powers.inl"
#include "copy_hash.inl"
#include "functions.inl"
#include "sine.inl"
#include "pow.inl"
#include "integers.inl"
#include "evaluate.inl"
#include "rule_values.inl"
#include "update.inl"
// clang-format on
#undef SHARDWISE_KERNEL

}  // namespace shardwise::detail::scalar
