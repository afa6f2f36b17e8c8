// The kernels for AVX-512 (F, BW, DQ and VL).
#pragma once

#include "prelude.hpp"

#if defined(__x86_64__)
namespace shardwise::detail::avx512 {

#define SHARDWISE_KERNEL __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c"))) inline
inline constexpr int vector_bytes = 64;
#include "vectors.inl"

SHARDWISE_KERNEL Doubles pinned(Doubles vector) {
  asm("" : "+v"(vector));
  return vector;
}

SHARDWISE_KERNEL Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }

// The conversions use full masks: they compile to the same instructions, without g++ 12's false warnings.

SHARDWISE_KERNEL Uints zero_extend(HalfUshorts halves) {
  return as<Uints>(_mm512_maskz_cvtepu16_epi32(0xffff, as<__m256i>(halves)));
}

SHARDWISE_KERNEL HalfUshorts upper_halves(Uints bits) {
  return as<HalfUshorts>(_mm512_maskz_cvtepi32_epi16(0xffff, as<__m512i>(bits >> 16)));
}

SHARDWISE_KERNEL Floats widen_f16(HalfUshorts halves) { return _mm512_maskz_cvtph_ps(0xffff, as<__m256i>(halves)); }

SHARDWISE_KERNEL HalfUshorts narrow_f16(Floats values) {
  return as<HalfUshorts>(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
}

SHARDWISE_KERNEL Doubles load_doubles(const float* from) { return _mm512_maskz_cvtps_pd(0xff, load<__m256>(from)); }

SHARDWISE_KERNEL Doubles load_doubles(const bf16* from) {
  const __m256i bits = _mm256_slli_epi32(_mm256_cvtepu16_epi32(load<__m128i>(from)), 16);
  return _mm512_maskz_cvtps_pd(0xff, _mm256_castsi256_ps(bits));
}

SHARDWISE_KERNEL Doubles load_doubles(const f16* from) {
  return _mm512_maskz_cvtps_pd(0xff, _mm256_cvtph_ps(load<__m128i>(from)));
}

#include "kernels.inl"
#undef SHARDWISE_KERNEL

}  // namespace shardwise::detail::avx512
#endif
