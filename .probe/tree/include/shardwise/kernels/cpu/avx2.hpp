// The kernels for AVX2 with FMA and F16C.
#pragma once

#include "prelude.hpp"

#if defined(__x86_64__)
namespace shardwise::detail::avx2 {

#define SHARDWISE_KERNEL __attribute__((target("avx2,fma,f16c"))) inline
inline constexpr int vector_bytes = 32;
#include "vectors.inl"
#include "x86.inl"

#include "kernels.inl"
#undef SHARDWISE_KERNEL

}  // namespace shardwise::detail::avx2
#endif
