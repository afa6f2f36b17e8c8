// The kernels for 64-bit Arm.
#pragma once

#include "prelude.hpp"

#if defined(__aarch64__)
namespace shardwise::detail::neon {

#define SHARDWISE_KERNEL inline
inline constexpr int vector_bytes = 16;
#include "vectors.inl"

template <class V>
SHARDWISE_KERNEL V opaque(V vector) {
  asm("" : "+w"(vector));
  return vector;
}

SHARDWISE_KERNEL Doubles multiply_add(Doubles a, Doubles b, Doubles c) {
  return as<Doubles>(vfmaq_f64(as<float64x2_t>(c), as<float64x2_t>(a), as<float64x2_t>(b)));
}

SHARDWISE_KERNEL Floats square_root(Floats values) { return as<Floats>(vsqrtq_f32(as<float32x4_t>(values))); }
SHARDWISE_KERNEL Doubles square_root(Doubles values) { return as<Doubles>(vsqrtq_f64(as<float64x2_t>(values))); }

template <class V>
SHARDWISE_KERNEL void store_uncached(void* to, V vector) {
  store(to, vector);
}

SHARDWISE_KERNEL Uints zero_extend(HalfUshorts halves) { return as<Uints>(vmovl_u16(as<uint16x4_t>(halves))); }
SHARDWISE_KERNEL HalfUshorts upper_halves(Uints bits) { return as<HalfUshorts>(vshrn_n_u32(as<uint32x4_t>(bits), 16)); }
SHARDWISE_KERNEL Floats widen_f16(HalfUshorts halves) { return as<Floats>(vcvt_f32_f16(as<float16x4_t>(halves))); }
SHARDWISE_KERNEL HalfUshorts narrow_f16(Floats values) {
  return as<HalfUshorts>(vcvt_f16_f32(as<float32x4_t>(values)));
}

SHARDWISE_KERNEL Doubles load_doubles(const float* from) { return as<Doubles>(vcvt_f64_f32(load<float32x2_t>(from))); }

SHARDWISE_KERNEL Doubles load_doubles(const bf16* from) {
  const uint32x4_t bits = vshll_n_u16(vcreate_u16(load<std::uint32_t>(from)), 16);
  return as<Doubles>(vcvt_f64_f32(vget_low_f32(vreinterpretq_f32_u32(bits))));
}

SHARDWISE_KERNEL Doubles load_doubles(const f16* from) {
  return as<Doubles>(vcvt_f64_f32(vget_low_f32(vcvt_f32_f16(vcreate_f16(load<std::uint32_t>(from))))));
}

#include "kernels.inl"
#undef SHARDWISE_KERNEL

}  // namespace shardwise::detail::neon
#endif
