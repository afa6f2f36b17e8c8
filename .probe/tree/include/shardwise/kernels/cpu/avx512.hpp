// The kernels for AVX-512 (F, BW, DQ and VL).
#pragma once

#include "prelude.hpp"

#if defined(__x86_64__)
namespace shardwise::detail::avx512 {

#define SHARDWISE_KERNEL __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c"))) inline
inline constexpr int vector_bytes = 64;
#include "vectors.inl"
#include "x86.inl"

#include "kernels.inl"
#undef SHARDWISE_KERNEL

}  // namespace shardwise::detail::avx512
#endif
