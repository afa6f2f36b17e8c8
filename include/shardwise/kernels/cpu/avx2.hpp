// The kernels for AVX2 with FMA and F16C.
#pragma once

#include "prelude.hpp"

#if defined(__x86_64__)
namespace shardwise::detail::avx2 {

#define SHARDWISE_KERNEL __attribute__((target("avx2,fma,f16c"))) inline
inline constexpr int vector_bytes = 32;
#include "vectors.inl"

SHARDWISE_KERNEL Doubles pinned(Doubles vector) {
  asm("" : "+x"(vector));
  return vector;
}

SHARDWISE_KERNEL Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }

SHARDWISE_KERNEL Uints zero_extend(HalfUshorts halves) { return as<Uints>(_mm256_cvtepu16_epi32(as<__m128i>(halves))); }

SHARDWISE_KERNEL HalfUshorts upper_halves(Uints bits) {
  const auto low = as<__m256i>(bits >> 16);
  return as<HalfUshorts>(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

SHARDWISE_KERNEL Floats widen_f16(HalfUshorts halves) { return _mm256_cvtph_ps(as<__m128i>(halves)); }

SHARDWISE_KERNEL HalfUshorts narrow_f16(Floats values) {
  return as<HalfUshorts>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

SHARDWISE_KERNEL Doubles load_doubles(const float* from) { return _mm256_cvtps_pd(load<__m128>(from)); }

SHARDWISE_KERNEL Doubles load_doubles(const bf16* from) {
  return _mm256_cvtps_pd(_mm_castsi128_ps(_mm_unpacklo_epi16(_mm_setzero_si128(), _mm_loadu_si64(from))));
}

SHARDWISE_KERNEL Doubles load_doubles(const f16* from) { return _mm256_cvtps_pd(_mm_cvtph_ps(_mm_loadu_si64(from))); }

#include "kernels.inl"
#undef SHARDWISE_KERNEL

}  // namespace shardwise::detail::avx2
#endif
