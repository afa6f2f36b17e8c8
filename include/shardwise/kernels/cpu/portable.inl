// Conversions in plain vector arithmetic, for instruction sets that bring no better ones.

SHARDWISE_KERNEL Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return a * b + c; }

#if defined(__x86_64__)
// Under fast-math, compilers would replace these two with an estimate of the reciprocal.
SHARDWISE_KERNEL Floats rounded_quotient(Floats a, Floats b) {
  asm("divps {%1, %0|%0, %1}" : "+x"(a) : "x"(b));
  return a;
}

SHARDWISE_KERNEL Floats square_root(Floats values) {
  asm("sqrtps %0, %0" : "+x"(values));
  return values;
}
#endif

template <class V>
SHARDWISE_KERNEL V square_root(V values) {
  for (std::size_t lane = 0; lane < sizeof(V) / sizeof(LaneOf<V>); ++lane)
    values[lane] = scalar::square_root<LaneOf<V>>(values[lane]);
  return values;
}

template <class V>
SHARDWISE_KERNEL void store_uncached(void* to, V vector) {
  store(to, vector);
}

SHARDWISE_KERNEL Uints zero_extend(HalfUshorts halves) { return __builtin_convertvector(halves, Uints); }
SHARDWISE_KERNEL HalfUshorts upper_halves(Uints bits) { return __builtin_convertvector(bits >> 16, HalfUshorts); }

SHARDWISE_KERNEL Floats widen_f16(HalfUshorts halves) {
  const Uints bits = zero_extend(halves);
  const auto unsigned_bits = as<Ints>((bits & 0x7fff) << 13);
  const Ints normal = unsigned_bits + (unsigned_bits >= 0x0f800000 ? Ints{} + 0x70000000 : Ints{} + 0x38000000);
  // A subnormal is its bits times 2^-24. Going through an integer avoids slow arithmetic on subnormal floats.
  const Floats subnormal = __builtin_convertvector(unsigned_bits, Floats) * 0x1p-37F;
  return as<Floats>(as<Uints>(unsigned_bits < 0x00800000 ? as<Ints>(subnormal) : normal) | ((bits & 0x8000) << 16));
}

SHARDWISE_KERNEL HalfUshorts narrow_f16(Floats values) {
  const Ints size = as<Ints>(values) & INT32_MAX;
  const Ints normal = (size - 0x38000000 + 0xfff + ((size >> 13) & 1)) >> 13;
  // Floats near one half are 2^-24 apart, as f16's subnormals are, so the addition does the rounding.
  const Ints subnormal = as<Ints>(as<Floats>(size) + 0.5F) - 0x3f000000;
  const Ints too_large = size > 0x7f800000 ? Ints{} + 0x7e00 : Ints{} + 0x7c00;
  const Ints bits = size >= 0x47800000 ? too_large : (size < 0x38800000 ? subnormal : normal);
  return upper_halves((as<Uints>(bits) << 16) | (as<Uints>(values) & 0x80000000));
}
