// Conversions for AVX2 and AVX-512, whose instructions differ only in the width of their registers.
// They are inline assembly because <immintrin.h> alone would add a quarter to the time that a user's file takes to
// build.

template <class V>
SHARDWISE_KERNEL V opaque(V vector) {
  asm("" : "+x"(vector));
  return vector;
}

SHARDWISE_KERNEL Doubles multiply_add(Doubles a, Doubles b, Doubles c) {
  asm("vfmadd231pd {%2, %1, %0|%0, %1, %2}" : "+x"(c) : "x"(a), "x"(b));
  return c;
}

// Under fast-math, compilers would replace these two with an estimate of the reciprocal.
SHARDWISE_KERNEL Floats rounded_quotient(Floats a, Floats b) {
  asm("vdivps {%1, %0, %0|%0, %0, %1}" : "+x"(a) : "x"(b));
  return a;
}

SHARDWISE_KERNEL Floats square_root(Floats values) {
  asm("vsqrtps %0, %0" : "+x"(values));
  return values;
}

SHARDWISE_KERNEL Doubles square_root(Doubles values) {
  asm("vsqrtpd %0, %0" : "+x"(values));
  return values;
}

/// The store goes straight to memory. `to` is aligned to the vector.
template <class V>
SHARDWISE_KERNEL void store_uncached(void* to, V vector) {
  asm volatile("vmovntps {%1, %0|%0, %1}" : "=m"(*static_cast<V*>(to)) : "x"(vector));
}

SHARDWISE_KERNEL Uints zero_extend(HalfUshorts halves) {
  Uints wide;
  asm("vpmovzxwd {%1, %0|%0, %1}" : "=x"(wide) : "x"(halves));
  return wide;
}

SHARDWISE_KERNEL HalfUshorts upper_halves(Uints bits) {
  if constexpr (vector_bytes == 64) return __builtin_convertvector(bits >> 16, HalfUshorts);
  // AVX2 has no narrowing move, and compilers do not see that packing cannot saturate here.
  HalfUshorts packed{};
  if constexpr (vector_bytes == 32) {
    asm("vextracti128 {$1, %t1, %x0|%x0, %t1, 1}\n\tvpackusdw {%x0, %x1, %x0|%x0, %x1, %x0}"
        : "=&x"(packed)
        : "x"(bits >> 16));
  }
  return packed;
}

SHARDWISE_KERNEL Floats widen_f16(HalfUshorts halves) {
  Floats wide;
  asm("vcvtph2ps {%1, %0|%0, %1}" : "=x"(wide) : "x"(halves));
  return wide;
}

SHARDWISE_KERNEL HalfUshorts narrow_f16(Floats values) {
  HalfUshorts narrow;
  asm("vcvtps2ph {$0, %1, %0|%0, %1, 0}" : "=x"(narrow) : "x"(values));  // 0 rounds to nearest even
  return narrow;
}

SHARDWISE_KERNEL Doubles widen_floats(HalfFloats values) {
#if defined(__clang__)
  return __builtin_convertvector(values, Doubles);
#else
  // g++ 12 would convert in two halves.
  Doubles wide;
  asm("vcvtps2pd {%1, %0|%0, %1}" : "=x"(wide) : "xm"(values));
  return wide;
#endif
}

/// Loads as many 16-bit elements as a vector has doubles, into the low end of a 16-byte register.
SHARDWISE_KERNEL TwoLongs load_quarter(const void* from) {
  return vector_bytes == 64 ? load<TwoLongs>(from) : TwoLongs{load<std::int64_t>(from), 0};
}

SHARDWISE_KERNEL Doubles load_doubles(const float* from) { return widen_floats(load<HalfFloats>(from)); }

SHARDWISE_KERNEL Doubles load_doubles(const bf16* from) {
  HalfUints bits{};
  if constexpr (vector_bytes == 32) {
    asm("vpunpcklwd {%2, %1, %0|%0, %1, %2}" : "=x"(bits) : "x"(bits), "x"(load_quarter(from)));
  } else {
    asm("vpmovzxwd {%1, %0|%0, %1}" : "=x"(bits) : "x"(load_quarter(from)));
    bits <<= 16;
  }
  return widen_floats(as<HalfFloats>(bits));
}

SHARDWISE_KERNEL Doubles load_doubles(const f16* from) {
  HalfFloats values;
  asm("vcvtph2ps {%1, %0|%0, %1}" : "=x"(values) : "x"(load_quarter(from)));
  return widen_floats(values);
}
