// Reads and rounds the floating-point formats with integer arithmetic, so that the host's mode does not matter.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "program.hpp"

namespace emulator::ptx {

struct Format {
  int exponent_bits;
  int fraction_bits;

  [[nodiscard]] int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  [[nodiscard]] std::uint64_t sign() const { return std::uint64_t{1} << (exponent_bits + fraction_bits); }
  [[nodiscard]] std::uint64_t infinity() const { return sign() - (std::uint64_t{1} << fraction_bits); }
};

inline Format format_of(Type type) {
  if (type == Type::f16 || type == Type::f16x2) return {5, 10};
  if (type == Type::bf16 || type == Type::bf16x2) return {8, 7};
  return type == Type::f32 ? Format{8, 23} : Format{11, 52};
}

template <class T>
T flush_subnormal(T value) {
  return std::fabs(value) < std::numeric_limits<T>::min() ? std::copysign(T{0}, value) : value;
}

/// This is exact.
inline double to_double(std::uint64_t bits, Type type) {
  if (type == Type::f64) return std::bit_cast<double>(bits);
  if (type != Type::f16) return std::bit_cast<float>(static_cast<std::uint32_t>(type == Type::f32 ? bits : bits << 16));
  const std::uint64_t magnitude = bits & 0x7fff;
  const double finite = std::bit_cast<double>(magnitude << 42) * 0x1p1008;
  const double special = magnitude == 0x7c00 ? HUGE_VAL : std::numeric_limits<double>::quiet_NaN();
  return std::copysign(magnitude < 0x7c00 ? finite : special, (bits & 0x8000) != 0 ? -1.0 : 1.0);
}

/// Rounds `significand` times 2 to the `exponent`.
inline std::uint64_t round_to(Format format, Rounding rounding, bool negative, std::uint64_t significand,
                              int exponent) {
  const std::uint64_t sign = negative ? format.sign() : 0;
  if (significand == 0) return sign;
  const int top = std::max(exponent + static_cast<int>(std::bit_width(significand)) - 1, 1 - format.bias());
  const int dropped = std::min(top - format.fraction_bits - exponent, 100);
  const bool away = rounding == (negative ? Rounding::down : Rounding::up);
  if (top > format.bias()) return sign | (format.infinity() - (away || rounding == Rounding::nearest ? 0 : 1));
  __uint128_t kept = significand;
  if (dropped <= 0) {
    kept <<= -dropped;
  } else {
    const __uint128_t unit = __uint128_t{1} << dropped;
    if (away) kept += unit - 1;
    if (rounding == Rounding::nearest) kept += unit / 2 - 1 + (kept >> dropped & 1);
    kept >>= dropped;
  }
  // The leading bit, and any carry from the rounding, add to the exponent field.
  const auto field = static_cast<std::uint64_t>(top + format.bias() - 1);
  return sign | ((field << format.fraction_bits) + static_cast<std::uint64_t>(kept));
}

/// A GPU makes one NaN in each of the narrow formats.
inline std::uint64_t round_to(Format format, Rounding rounding, double value) {
  const auto bits = std::bit_cast<std::uint64_t>(value);
  if (format.fraction_bits == 52) return bits;
  if (std::isnan(value)) return format.sign() - 1;
  if (std::isinf(value)) return (value < 0 ? format.sign() : 0) | format.infinity();
  const auto field = static_cast<int>(bits >> 52 & 0x7ff);
  const std::uint64_t leading = std::uint64_t{1} << 52;
  return round_to(format, rounding, std::signbit(value), (bits & (leading - 1)) | (field != 0 ? leading : 0),
                  std::max(field, 1) - 1075);
}

}  // namespace emulator::ptx
