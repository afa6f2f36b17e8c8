// The four element types, and conversions between them in integer arithmetic, which no floating-point mode affects.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "bits.hpp"

namespace shardwise {

enum class DType : std::uint8_t { f32, bf16, f16, f64 };

namespace detail {

inline constexpr int dtype_count = 4;

/// Internal types that are part of public ones live here, where there are no functions. Argument-dependent lookup on a
/// view or an expression would otherwise find all of `detail`, and might prefer it to the user's own functions.
namespace exposed {

/// An IEEE-style binary format narrower than double.
template <int ExponentBits, int FractionBits>
struct Format {
  static constexpr int bias = (1 << (ExponentBits - 1)) - 1;
  static constexpr int dropped = 52 - FractionBits;
  static constexpr std::uint32_t sign = std::uint32_t{1} << (ExponentBits + FractionBits);
  static constexpr std::uint32_t implicit_one = std::uint32_t{1} << FractionBits;
  static constexpr std::uint32_t infinity = sign - implicit_one;

  /// The bits of the equal double.
  SHARDWISE_HD static constexpr std::uint64_t widen(std::uint32_t bits) {
    const std::uint64_t wide_sign = (bits & sign) != 0 ? sign_bit : 0;
    const std::uint64_t magnitude = bits & (sign - 1);
    if (magnitude >= infinity) return wide_sign | infinity_bits | (magnitude << dropped);
    if (magnitude == 0) return wide_sign;
    const int shift = magnitude >= implicit_one ? 0 : FractionBits - top_bit(magnitude);
    return wide_sign | ((magnitude << (dropped + shift)) + (static_cast<std::uint64_t>(1023 - bias - shift) << 52));
  }

  /// The nearest value to the double with these bits, ties to even.
  SHARDWISE_HD static constexpr std::uint32_t narrow(std::uint64_t bits) {
    const std::uint32_t narrow_sign = (bits & sign_bit) != 0 ? sign : 0;
    const std::uint64_t magnitude = bits & ~sign_bit;
    if (magnitude > infinity_bits) return narrow_sign | infinity | (implicit_one >> 1);
    const int exponent = static_cast<int>(magnitude >> 52) - 1023;
    if (exponent > bias) return narrow_sign | infinity;
    const int below_normal = larger(0, 1 - bias - exponent);
    const int shift = dropped + below_normal;
    if (shift > 53) return narrow_sign;
    const std::uint64_t significand = (magnitude & fraction_bits) | (fraction_bits + 1);
    const std::uint64_t half = std::uint64_t{1} << (shift - 1);
    const std::uint64_t rounded = (significand + half - 1 + ((significand >> shift) & 1)) >> shift;
    // Adding the significand with its leading one carries into the exponent when it rounds up.
    const auto field = static_cast<std::uint64_t>(exponent + below_normal + bias - 1);
    return narrow_sign | static_cast<std::uint32_t>((field << FractionBits) + rounded);
  }
};

using FloatFormat = Format<8, 23>;

/// A 16-bit float: storage and conversions. Arithmetic happens in `float`.
template <class F>
struct Float16 {
  using format = F;
  std::uint16_t bits;

  Float16() = default;
  SHARDWISE_HD constexpr explicit Float16(const double& value)
      : bits(static_cast<std::uint16_t>(F::narrow(bit_cast<std::uint64_t>(value)))) {}
  SHARDWISE_HD constexpr explicit Float16(const float& value)
      : bits(static_cast<std::uint16_t>(F::narrow(FloatFormat::widen(bit_cast<std::uint32_t>(value))))) {}
  template <class Integer>
    requires std::is_integral_v<Integer>
  SHARDWISE_HD constexpr explicit Float16(Integer value) : Float16(static_cast<double>(value)) {}

  SHARDWISE_HD constexpr operator float() const { return bit_cast<float>(FloatFormat::narrow(F::widen(bits))); }

  SHARDWISE_HD static constexpr Float16 from_bits(std::uint16_t pattern) { return bit_cast<Float16>(pattern); }
};

}  // namespace exposed

using exposed::Float16, exposed::FloatFormat, exposed::Format;

}  // namespace detail

using bf16 = detail::Float16<detail::Format<8, 7>>;
using f16 = detail::Float16<detail::Format<5, 10>>;

/// Says which format a type has. To use another library's 16-bit type as it is:
/// `template <> struct shardwise::element_traits<Half> { static constexpr DType dtype = DType::f16; };`
template <class T>
struct element_traits {};

template <>
struct element_traits<float> {
  static constexpr DType dtype = DType::f32;
};
template <>
struct element_traits<bf16> {
  static constexpr DType dtype = DType::bf16;
};
template <>
struct element_traits<f16> {
  static constexpr DType dtype = DType::f16;
};
template <>
struct element_traits<double> {
  static constexpr DType dtype = DType::f64;
};

template <class T>
inline constexpr DType dtype_of = element_traits<std::remove_cv_t<T>>::dtype;

SHARDWISE_HD constexpr int size_of(DType type) {
  if (type == DType::f64) return 8;
  return type == DType::f32 ? 4 : 2;
}

constexpr const char* name_of(DType type) {
  constexpr const char* names[] = {"f32", "bf16", "f16", "f64"};
  return names[static_cast<int>(type)];
}

template <class T>
concept Element = (size_of(element_traits<std::remove_cv_t<T>>::dtype) == sizeof(T));

namespace detail {

/// The library's own type for a format, and the unsigned integer of its size.
template <DType Type>
using Number = std::conditional_t<
    Type == DType::f32, float,
    std::conditional_t<Type == DType::f64, double, std::conditional_t<Type == DType::bf16, bf16, f16>>>;

template <class T>
using BitsOf =
    std::conditional_t<sizeof(T) == 8, std::uint64_t, std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint16_t>>;

template <class T>
using FormatOf = typename std::conditional_t<sizeof(T) == 2, T, Float16<FloatFormat>>::format;

/// Converts between the bits of a `T` and the bits of a double.
template <class T>
SHARDWISE_HD constexpr std::uint64_t widen_bits(BitsOf<T> bits) {
  if constexpr (sizeof(T) == 8) {
    return bits;
  } else {
    return FormatOf<T>::widen(bits);
  }
}

template <class T>
SHARDWISE_HD constexpr BitsOf<T> narrow_bits(std::uint64_t bits) {
  if constexpr (sizeof(T) == 8) {
    return bits;
  } else {
    return static_cast<BitsOf<T>>(FormatOf<T>::narrow(bits));
  }
}

/// Calls `function(T{})` for the `T` that has this format.
template <class Function>
SHARDWISE_HD constexpr auto with_number(DType type, Function function) {
  if (type == DType::f32) return function(float{});
  if (type == DType::bf16) return function(bf16{});
  if (type == DType::f16) return function(f16{});
  return function(double{});
}

}  // namespace detail
}  // namespace shardwise
