// The table of element types, and their conversions in integer arithmetic, which no floating-point mode affects.
#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

#include "bits.hpp"

namespace shardwise {

/// An element type as a value. Checkpoints may store it, so a new one goes last of its kind, with a row in the table
/// below. The floating-point types count from 0, so that they can index arrays.
enum class DType : std::uint8_t {
  f32,       ///< `float`.
  bf16,      ///< bfloat16, with 8 exponent bits and 7 fraction bits.
  f16,       ///< IEEE half precision.
  f64,       ///< `double`.
  i32 = 64,  ///< `std::int32_t`.
  i64,       ///< `std::int64_t`.
  boolean    ///< `bool`.
};

namespace detail {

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
  /// Magnitudes up to the first of these round to zero, and those from the second on round to infinity.
  static constexpr double underflow = power_of_two(-bias - FractionBits);
  static constexpr double overflow = power_of_two(bias + 1) - power_of_two(bias - FractionBits - 1);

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

struct DoubleFormat {
  static constexpr double underflow = 0;
  static constexpr double overflow = bit_cast<double>(infinity_bits);
  SHARDWISE_HD static constexpr std::uint64_t widen(std::uint64_t bits) { return bits; }
  SHARDWISE_HD static constexpr std::uint64_t narrow(std::uint64_t bits) { return bits; }
};

template <DType Type>
struct ElementRow {};

}  // namespace detail

/// The bfloat16 element type, with 8 exponent bits and 7 fraction bits. It is made from any number by rounding to
/// nearest, converts to `float`, and keeps its encoding in `bits`. `from_bits` makes one from an encoding.
using bf16 = detail::Float16<detail::Format<8, 7>>;
/// The IEEE half-precision element type, with 5 exponent bits and 10 fraction bits. It has the same members as `bf16`.
using f16 = detail::Float16<detail::Format<5, 10>>;

/// Gives the `DType` of a C++ type, in its member `dtype`. The library specialises it for each type that `DType` lists,
/// and cuda.cuh for `__half` and `__nv_bfloat16`. To use another library's 16-bit type as it is:
/// `template <> struct shardwise::element_traits<Half> { static constexpr DType dtype = DType::f16; };`
template <class T>
struct element_traits {};

#define SHARDWISE_ELEMENT(Enumerator, CppType, BinaryFormat) \
  template <>                                                \
  struct element_traits<CppType> {                           \
    static constexpr DType dtype = DType::Enumerator;        \
  };                                                         \
  template <>                                                \
  struct detail::ElementRow<DType::Enumerator> {             \
    using number = CppType;                                  \
    using format = BinaryFormat;                             \
    static constexpr const char* name = #Enumerator;         \
  };

// The table. After a row is added, the compiler reports each conversion that a kernel or an adapter lacks for it.
SHARDWISE_ELEMENT(f32, float, FloatFormat)
SHARDWISE_ELEMENT(bf16, bf16, bf16::format)
SHARDWISE_ELEMENT(f16, f16, f16::format)
SHARDWISE_ELEMENT(f64, double, DoubleFormat)
SHARDWISE_ELEMENT(i32, std::int32_t, void)
SHARDWISE_ELEMENT(i64, std::int64_t, void)
SHARDWISE_ELEMENT(boolean, bool, void)
#undef SHARDWISE_ELEMENT

/// Of `long` and `long long`, this is the one that `std::int64_t` does not name.
template <>
struct element_traits<std::conditional_t<std::is_same_v<std::int64_t, long>, long long, long>>
    : element_traits<std::int64_t> {};

/// The `DType` of a C++ type that has `element_traits`.
template <class T>
inline constexpr DType dtype_of = element_traits<std::remove_cv_t<T>>::dtype;

namespace detail {

/// The library's own C++ type for a `DType`.
template <DType Type>
using Number = typename ElementRow<Type>::number;

template <class T>
using FormatOf = typename ElementRow<dtype_of<T>>::format;

template <DType Type>
constexpr int first_without_row() {
  if constexpr (requires { typename Number<Type>; }) {
    return first_without_row<static_cast<DType>(static_cast<int>(Type) + 1)>();
  } else {
    // Compilers spell an enumerator here as `DType::name`, and any other value as a number.
    static_assert(std::string_view(__PRETTY_FUNCTION__).find("DType::") == std::string_view::npos,
                  "shardwise: a DType has no row in the table of element types; add one in core/element.hpp.");
    return static_cast<int>(Type);
  }
}

/// The number of floating-point types.
inline constexpr int dtype_count = first_without_row<DType{}>();

/// Returns `function(T{})` for the library's `T` of this type, which must be a floating-point one.
#if defined(__NVCC__)
#pragma nv_exec_check_disable  // host code may pass a function that only the host can call
#endif
template <int Row = 0, class Function>
SHARDWISE_HD constexpr auto with_number(DType type, Function function) {
  if constexpr (Row + 1 < dtype_count) {
    if (static_cast<int>(type) != Row) return with_number<Row + 1>(type, function);
  }
  return function(Number<static_cast<DType>(Row)>{});
}

/// The same for any type that a tensor can hold.
#if defined(__NVCC__)
#pragma nv_exec_check_disable
#endif
template <class Function>
SHARDWISE_HD constexpr auto with_any_number(DType type, Function function) {
  if (type < DType::i32) return with_number(type, function);
  if (type == DType::i32) return function(std::int32_t{});
  return type == DType::i64 ? function(std::int64_t{}) : function(bool{});
}

template <int Size>
struct UnsignedOfSize {
  static_assert(Size == 1 || Size == 2 || Size == 4 || Size == 8,
                "shardwise: add this element size here and in copy_elements.");
  using type = std::conditional_t<(Size > 2), std::conditional_t<Size == 8, std::uint64_t, std::uint32_t>,
                                  std::conditional_t<Size == 2, std::uint16_t, std::uint8_t>>;
};

template <class T>
using BitsOf = typename UnsignedOfSize<sizeof(T)>::type;

/// These two convert between the bits of a `T` and the bits of a double.
template <class T>
SHARDWISE_HD constexpr std::uint64_t widen_bits(BitsOf<T> bits) {
  return FormatOf<T>::widen(bits);
}

template <class T>
SHARDWISE_HD constexpr BitsOf<T> narrow_bits(std::uint64_t bits) {
  return static_cast<BitsOf<T>>(FormatOf<T>::narrow(bits));
}

}  // namespace detail

/// Returns the size of one element in bytes.
SHARDWISE_HD constexpr int size_of(DType type) {
  return detail::with_any_number(type, [](auto number) { return static_cast<int>(sizeof number); });
}

/// Returns the enumerator's name, such as "bf16".
constexpr const char* name_of(DType type) {
  return detail::with_any_number(type,
                                 [](auto number) { return detail::ElementRow<dtype_of<decltype(number)>>::name; });
}

/// A type that tensors can hold: one that has `element_traits`, and the size of the format that they name.
template <class T>
concept AnyElement = (size_of(element_traits<std::remove_cv_t<T>>::dtype) == sizeof(T));

/// A floating-point element type. Gradients, parameters and `Partial` tensors need one.
template <class T>
concept Element = AnyElement<T> && (dtype_of<T> < DType::i32);

/// A signed integer of 32 or 64 bits.
template <class T>
concept IntegerElement = AnyElement<T> && (dtype_of<T> == DType::i32 || dtype_of<T> == DType::i64);

}  // namespace shardwise
