// A float whose arithmetic on a GPU follows IEEE 754 under any compiler flags.
#pragma once

#include "../../core/bits.hpp"

namespace shardwise::detail {

/// Under --use_fast_math, nvcc flushes subnormal floats to zero, and approximates quotients and square roots. It leaves
/// inline PTX alone, so every operation on the device is written in PTX. The explicit rounding mode also keeps ptxas
/// from fusing a product with a sum.
struct IeeeFloat {
  float value = 0;

  SHARDWISE_HD explicit operator double() const {
#if defined(__CUDA_ARCH__)
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
#else
    return value;
#endif
  }

#if defined(__CUDA_ARCH__)
#define SHARDWISE_OPERATOR(symbol, instruction)                                        \
  SHARDWISE_HD friend IeeeFloat operator symbol(IeeeFloat a, IeeeFloat b) {            \
    IeeeFloat result;                                                                  \
    asm(instruction " %0, %1, %2;" : "=f"(result.value) : "f"(a.value), "f"(b.value)); \
    return result;                                                                     \
  }
#else
#define SHARDWISE_OPERATOR(symbol, instruction) \
  SHARDWISE_HD friend IeeeFloat operator symbol(IeeeFloat a, IeeeFloat b) { return {a.value symbol b.value}; }
#endif
  SHARDWISE_OPERATOR(+, "add.rn.f32")
  SHARDWISE_OPERATOR(-, "sub.rn.f32")
  SHARDWISE_OPERATOR(*, "mul.rn.f32")
  SHARDWISE_OPERATOR(/, "div.rn.f32")
#undef SHARDWISE_OPERATOR

  SHARDWISE_HD IeeeFloat& operator+=(IeeeFloat other) { return *this = *this + other; }

  SHARDWISE_HD friend IeeeFloat operator-(IeeeFloat x) {
#if defined(__CUDA_ARCH__)
    asm("neg.f32 %0, %0;" : "+f"(x.value));
    return x;
#else
    return {-x.value};
#endif
  }

  SHARDWISE_HD friend bool operator<(IeeeFloat a, IeeeFloat b) {
#if defined(__CUDA_ARCH__)
    unsigned less;
    asm("{ .reg .pred less; setp.lt.f32 less, %1, %2; selp.u32 %0, 1, 0, less; }"
        : "=r"(less)
        : "f"(a.value), "f"(b.value));
    return less != 0;
#else
    return a.value < b.value;
#endif
  }

  SHARDWISE_HD friend bool operator>(IeeeFloat a, IeeeFloat b) { return b < a; }

  /// a * b + c. On the device it is rounded once.
  SHARDWISE_HD friend IeeeFloat multiply_add(IeeeFloat a, IeeeFloat b, IeeeFloat c) {
#if defined(__CUDA_ARCH__)
    IeeeFloat result;
    asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(result.value) : "f"(a.value), "f"(b.value), "f"(c.value));
    return result;
#else
    return {a.value * b.value + c.value};
#endif
  }

  SHARDWISE_HD friend IeeeFloat square_root(IeeeFloat x) {
#if defined(__CUDA_ARCH__)
    asm("sqrt.rn.f32 %0, %0;" : "+f"(x.value));
    return x;
#else
    return {__builtin_sqrtf(x.value)};
#endif
  }
};

}  // namespace shardwise::detail
