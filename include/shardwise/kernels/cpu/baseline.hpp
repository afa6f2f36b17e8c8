// The kernels for any processor, in 16-byte vectors.
#pragma once

#include "prelude.hpp"

namespace shardwise::detail::baseline {

#define SHARDWISE_KERNEL inline
inline constexpr int vector_bytes = 16;
#include "vectors.inl"
// This comes second, because it uses the vector types.
#include "portable.inl"

template <class V>
SHARDWISE_KERNEL V opaque(V vector) {
#if defined(__x86_64__)
  asm("" : "+x"(vector));
#else
  asm("" : "+m"(vector));
#endif
  return vector;
}

SHARDWISE_KERNEL Doubles load_doubles(const float* from) {
#if defined(__x86_64__) && !defined(__AVX__)
  // g++ 12 would convert one element at a time.
  auto vector = as<Doubles>(Longs{load<std::int64_t>(from), 0});
  asm("cvtps2pd %0, %0" : "+x"(vector));
  return vector;
#else
  return __builtin_convertvector(load<HalfFloats>(from), Doubles);
#endif
}

SHARDWISE_KERNEL Doubles load_doubles(const bf16* from) {
  const Uints bits = zero_extend(as<HalfUshorts>(std::uint64_t{load<std::uint32_t>(from)})) << 16;
  return load_doubles(reinterpret_cast<const float*>(&bits));
}

SHARDWISE_KERNEL Doubles load_doubles(const f16* from) {
  const Floats values = widen_f16(as<HalfUshorts>(std::uint64_t{load<std::uint32_t>(from)}));
  return load_doubles(reinterpret_cast<const float*>(&values));
}

#include "kernels.inl"
#undef SHARDWISE_KERNEL

}  // namespace shardwise::detail::baseline
