// Conversions and products on elements' bits. On the device they are inline PTX, which --use_fast_math cannot flush.
#pragma once

#include <cstdint>
#include <type_traits>

#include "../../core/element.hpp"

namespace shardwise::detail::gpu {

/// For f32, bf16 and f16.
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
#if defined(__CUDA_ARCH__)
    double value;
    asm("cvt.f64.f32 %0, %1;" : "=d"(value) : "f"(to_float<T>(bits)));
    return value;
#else
    return to_float<T>(bits);
#endif
  }
}

SHARDWISE_HD inline float product(float a, float b) {
#if defined(__CUDA_ARCH__)
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a * b;
#endif
}

template <class T>
SHARDWISE_HD BitsOf<T> without_sign(BitsOf<T> bits) {
  return bits & (static_cast<BitsOf<T>>(-1) >> 1);
}

}  // namespace shardwise::detail::gpu
