// The right answers, in integer arithmetic that shares nothing with the library.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <compare>
#include <cstdint>
#include <random>
#include <shardwise/core/element.hpp>
#include <vector>

namespace oracle {

using shardwise::DType;
__extension__ using Wide = unsigned __int128;

/// digits * 2^exponent.
struct Exact {
  Wide digits = 0;
  int exponent = 0;
};

struct Format {
  int exponent_bits;
  int fraction_bits;

  static constexpr Format of(DType type) {
    constexpr Format formats[] = {{8, 23}, {8, 7}, {5, 10}, {11, 52}};
    return formats[static_cast<int>(type)];
  }

  [[nodiscard]] std::uint64_t sign() const { return std::uint64_t{1} << (exponent_bits + fraction_bits); }
  [[nodiscard]] std::uint64_t one() const { return std::uint64_t{1} << fraction_bits; }
  [[nodiscard]] std::uint64_t overflow() const { return sign() - one(); }
  [[nodiscard]] int bias() const { return (1 << (exponent_bits - 1)) - 1; }

  /// Without its sign. Infinity reads as the next power of two, which is what rounding needs.
  [[nodiscard]] Exact value(std::uint64_t bits) const {
    const int field = static_cast<int>((bits % sign()) >> fraction_bits);
    return {bits % one() + (field > 0 ? one() : 0), std::max(field, 1) - bias() - fraction_bits};
  }

  [[nodiscard]] Exact midpoint_above(std::uint64_t bits) const {
    return {2 * value(bits).digits + 1, value(bits).exponent - 1};
  }

  /// The nearest value, ties to even, found by bisection. `compare(x)` orders the wanted number against x.
  template <class Compare>
  [[nodiscard]] std::uint64_t nearest(Compare compare) const {
    std::uint64_t low = 0;
    for (std::uint64_t high = overflow(); low < high;) {
      const std::uint64_t middle = low + (high - low) / 2;
      const std::strong_ordering side = compare(midpoint_above(middle));
      if (std::is_gt(side) || (std::is_eq(side) && middle % 2 == 1)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

inline int width(Wide x) {
  const auto high = static_cast<std::uint64_t>(x >> 64);
  return static_cast<int>(high != 0 ? 64 + std::bit_width(high) : std::bit_width(static_cast<std::uint64_t>(x)));
}

inline std::strong_ordering compare(Exact a, Exact b) {
  if (a.digits == 0 || b.digits == 0) return a.digits <=> b.digits;
  if (const auto sizes = width(a.digits) + a.exponent <=> width(b.digits) + b.exponent; std::is_neq(sizes))
    return sizes;
  return a.digits << (128 - width(a.digits)) <=> b.digits << (128 - width(b.digits));
}

inline Exact times(Exact a, Exact b) { return {a.digits * b.digits, a.exponent + b.exponent}; }

inline std::uint64_t round_to(DType type, Exact x) {
  return Format::of(type).nearest([&](Exact other) { return compare(x, other); });
}

/// A non-negative number in base 2^16, most significant digit first, with its point 320 bits from the end.
class Big {
 public:
  void add(Exact x) {
    const int position = x.exponent + 320;
    Wide carry = x.digits << (position % 16);
    for (std::size_t at = digits_.size() - 1 - position / 16; carry != 0; --at, carry >>= 16) {
      carry += digits_.at(at);
      digits_[at] = static_cast<std::uint16_t>(carry);
    }
  }

  auto operator<=>(const Big&) const = default;

 private:
  std::array<std::uint16_t, 48> digits_{};
};

/// The true norm of what is added, for p = 1, 2 or 0 (infinity), rounded once to a float.
class Norm {
 public:
  explicit Norm(int p) : p_(p) {}

  void add(DType type, std::uint64_t bits) {
    const Big term = p_ == 0 ? power(Format::of(type).value(bits)) : Big{};
    if (p_ == 0) total_ = std::max(total_, term);
    if (p_ != 0) total_.add(raised(Format::of(type).value(bits)));
  }

  /// Of the norm divided by a small whole number.
  [[nodiscard]] std::uint32_t bits(unsigned divisor = 1) const {
    return static_cast<std::uint32_t>(
        Format::of(DType::f32).nearest([&](Exact x) { return total_ <=> power(times(x, {divisor, 0})); }));
  }

 private:
  [[nodiscard]] Exact raised(Exact x) const { return p_ == 2 ? times(x, x) : x; }

  [[nodiscard]] Big power(Exact x) const {
    Big result;
    result.add(raised(x));
    return result;
  }

  int p_;
  Big total_;
};

/// An element times a positive scale, as the clip takes it: through a float, or a double where one is needed.
inline std::uint64_t scaled(DType type, std::uint64_t bits, double scale) {
  const Format format = Format::of(type);
  const Exact factor = Format::of(DType::f64).value(std::bit_cast<std::uint64_t>(scale));
  const std::uint64_t as_float = round_to(DType::f32, factor);
  const Format single = Format::of(DType::f32);
  const bool in_float =
      type != DType::f64 && as_float >= single.one() && std::is_eq(compare(single.value(as_float), factor));
  const DType through = in_float ? DType::f32 : DType::f64;
  const std::uint64_t product = round_to(through, times(format.value(bits), factor));
  return (bits & format.sign()) | round_to(type, Format::of(through).value(product));
}

enum class Data : std::uint8_t { bell, any_exponent, subnormal, constant, small_integers, mostly_zero, count };

/// The bits of `count` finite elements.
inline std::vector<std::uint64_t> generate(std::mt19937_64& random, DType type, Data kind, std::size_t count) {
  const Format format = Format::of(type);
  const auto around_one = [&] {
    return (format.bias() - 6 + random() % 4 + random() % 4) * format.one() + random() % format.one();
  };
  const std::uint64_t constant = around_one();
  std::vector<std::uint64_t> values(count);
  for (std::uint64_t& value : values) {
    if (kind == Data::bell || (kind == Data::mostly_zero && random() % 50 == 0)) value = around_one();
    if (kind == Data::any_exponent) value = random() % format.overflow();
    if (kind == Data::subnormal) value = random() % format.one();
    if (kind == Data::constant) value = constant;
    if (kind == Data::small_integers)
      value = (format.bias() + random() % 4) * format.one() + random() % 2 * format.one() / 2;
    if (random() % 2 == 0) value |= format.sign();
  }
  return values;
}

template <class T>
std::uint64_t bits_of(const T& value) {
  std::uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  return bits;
}

template <class T>
T from_bits(std::uint64_t bits) {
  T value;
  __builtin_memcpy(static_cast<void*>(&value), &bits, sizeof value);
  return value;
}

}  // namespace oracle
