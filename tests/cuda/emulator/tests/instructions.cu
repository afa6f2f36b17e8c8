// The instructions give the results that PTX defines for them.
#include <cfenv>
#include <cmath>
#include <cstring>

#include "support.hpp"

namespace {

using Bits = unsigned long long;

// It declares a kernel that runs `code` on a, b and c. The code may use them, and the result r, at each width:
// a16, a32 and a64 for example. `result` moves the one that it wrote to r64.
#define KERNEL(name, result, code)                                                                          \
  struct name {                                                                                             \
    static __device__ Bits run(Bits a, Bits b, Bits c) {                                                    \
      Bits r = 0;                                                                                           \
      asm("{ .reg .b16 a16, r16; .reg .b32 a32, b32, c32, r32; .reg .b64 a64, b64, r64; .reg .pred p, q;\n" \
          "cvt.u16.u64 a16, %1; cvt.u32.u64 a32, %1; cvt.u32.u64 b32, %2; cvt.u32.u64 c32, %3;\n"           \
          "mov.b64 a64, %1; mov.b64 b64, %2;\n" code ";\n" result "\nmov.b64 %0, r64; }"                    \
          : "=l"(r)                                                                                         \
          : "l"(a), "l"(b), "l"(c));                                                                        \
      return r;                                                                                             \
    }                                                                                                       \
  }
#define KERNEL16(name, code) KERNEL(name, "cvt.u64.u16 r64, r16;", code)
#define KERNEL32(name, code) KERNEL(name, "cvt.u64.u32 r64, r32;", code)
#define KERNEL64(name, code) KERNEL(name, "", code)

KERNEL32(Permute, "prmt.b32 r32, a32, b32, c32");
KERNEL32(SignedField, "bfe.s32 r32, a32, b32, c32");
KERNEL32(Insert, "bfi.b32 r32, a32, b32, c32, 8");
KERNEL32(FunnelLeft, "shf.l.wrap.b32 r32, a32, b32, c32");
KERNEL32(FunnelRight, "shf.r.clamp.b32 r32, a32, b32, c32");
KERNEL32(Choose, "lop3.b32 r32, a32, b32, c32, 0xca");
KERNEL32(CountBits, "clz.b64 r32, a64; popc.b32 c32, b32; mad.lo.u32 r32, r32, 100, c32");
KERNEL64(HighProduct, "mul.hi.s64 r64, a64, b64");
KERNEL64(WideProduct, "mul.wide.s32 r64, a32, b32");
KERNEL32(Remainder, "rem.s32 r32, a32, b32");
KERNEL32(ShiftRight, "shr.s32 r32, a32, b32");
KERNEL64(SwapHalves, "mov.b64 {a32, b32}, a64; mov.b64 r64, {b32, a32}");
KERNEL32(Unordered, "setp.ltu.f32 p|q, a32, b32; setp.eq.and.u32 p, c32, 0, !q; selp.u32 r32, 1, 0, p");
KERNEL32(Jump,
         "table: .branchtargets first, second; mov.b32 r32, 5; brx.idx a32, table;\n"
         "first: add.u32 r32, r32, 10; second: add.u32 r32, r32, 100");
KERNEL32(Product, "mul.rn.f32 r32, a32, b32");
KERNEL32(FlushedProduct, "mul.rn.ftz.f32 r32, a32, b32");
KERNEL32(SumUp, "add.rp.f32 r32, a32, b32");
KERNEL32(Quotient, "div.rn.f32 r32, a32, b32");
KERNEL32(RoughQuotient, "div.approx.f32 r32, a32, b32");
KERNEL32(Maximum, "max.f32 r32, a32, b32");
KERNEL32(CopySign, "copysign.f32 r32, a32, b32");
KERNEL32(Narrow, "cvt.rn.f32.f64 r32, a64");
KERNEL32(NarrowToZero, "cvt.rz.f32.f64 r32, a64");
KERNEL32(NarrowDown, "cvt.rm.f32.f64 r32, a64");
KERNEL16(ToHalf, "cvt.rn.f16.f64 r16, a64");
KERNEL32(FromHalf, "cvt.f32.f16 r32, a16");
KERNEL32(ToPair, "cvt.rn.bf16x2.f32 r32, a32, b32");
KERNEL32(ToInteger, "cvt.rni.s32.f32 r32, a32");
KERNEL32(FromInteger, "cvt.rn.f32.s64 r32, a64");

template <class Code>
__global__ void apply(Bits* out, Bits a, Bits b, Bits c) {
  *out = Code::run(a, b, c);
}

template <class T>
Bits bits(T value) {
  Bits result = 0;
  std::memcpy(&result, &value, sizeof value);
  return result;
}

template <class Code, class A, class B = int, class C = int>
Bits run(A a, B b = 0, C c = 0) {
  const Buffer<Bits> out(1);
  apply<Code><<<1, 1>>>(out.data(), bits(a), bits(b), bits(c));
  return out.read()[0];
}

struct Sums {
  double total;
  float largest;
  short count;
};

struct Weights {
  double values[64];
};

__constant__ double offsets[2] = {0.5, 100};

__device__ __noinline__ Sums add_up(Sums own, const Weights& weights) {
  __shared__ double terms[64];
  terms[threadIdx.x] = own.total * weights.values[threadIdx.x];
  __syncthreads();
  Sums all{offsets[own.count], own.largest, static_cast<short>(__syncthreads_count(own.count))};
  for (const double term : terms) all.total += term;
  __syncthreads();
  return all;
}

__global__ void call_twice(const __grid_constant__ Weights weights, Sums* out) {
  const Sums first = add_up({1, 7, 0}, weights);
  out[threadIdx.x] = add_up({first.total, first.largest, static_cast<short>(threadIdx.x % 2)}, weights);
}

__global__ void cooperate(unsigned* out) {
  const unsigned own = threadIdx.x;
  out += 7 * own;
  out[0] = __shfl_down_sync(~0U, own, 3, 8);
  out[1] = __shfl_up_sync(~0U, own, 3);
  out[2] = __shfl_sync(~0U, own, 5, 16);
  out[3] = __ballot_sync(~0U, own % 4 == 0 ? 1 : 0);
  out[4] = 2 * __any_sync(~0U, own == 40 ? 1 : 0) + __all_sync(~0U, own > 0 ? 1 : 0);
  out[5] = __syncthreads_or(own == 40 ? 1 : 0);
  out[6] = __reduce_max_sync(~0U, own);
}

}  // namespace

TEST_CASE("integer and bit instructions") {
  CHECK(run<Permute>(0x33221180, 0x77665544, 0x8710) == 0xff771180);
  CHECK(run<SignedField>(0x00000a50, 8, 4) == 0xfffffffa);
  CHECK(run<SignedField>(0x80000000, 28, 8) == 0xfffffff8);
  CHECK(run<Insert>(0x1ab, 0x11111111, 4) == 0x11111ab1);
  CHECK(run<FunnelLeft>(0xa0000000, 1, 36) == 0x1a);
  CHECK(run<FunnelRight>(1, 2, 40) == 2);
  CHECK(run<Choose>(0xff00, 0x1234, 0x5678) == 0x1278);
  CHECK(run<CountBits>(1, 0xf0f) == 6308);
  CHECK(run<HighProduct>(-(1LL << 40), 1LL << 30) == bits(-64LL));
  CHECK(run<WideProduct>(-100000, 100000) == bits(-10000000000LL));
  CHECK(run<Remainder>(-7, 3) == bits(-1));
  CHECK(run<Remainder>(INT32_MIN, -1) == 0);
  CHECK(run<ShiftRight>(-8, 99) == bits(-1));
  CHECK(run<SwapHalves>(0x100000002LL) == 0x200000001);
  CHECK(run<Jump>(0) == 115);
  CHECK(run<Jump>(1) == 105);
}

TEST_CASE("floating-point instructions round, flush and compare as they say") {
  CHECK(run<Product>(0x1p-140F, 0x1p100F) == bits(0x1p-40F));
  CHECK(run<FlushedProduct>(0x1p-140F, 0x1p100F) == 0);
  CHECK(run<FlushedProduct>(-0x1p-100F, 0x1p-40F) == bits(-0.0F));
  CHECK(run<SumUp>(1.0F, 0x1p-60F) == bits(1.0F) + 1);
  CHECK(run<Quotient>(1.0F, 3.0F) == bits(1.0F / 3));
  emulator::reset_kernel_counts();
  CHECK(run<RoughQuotient>(1.0F, 3.0F) == (bits(1.0F / 3) ^ 1));
  CHECK(emulator::kernel_total().inexact_instructions == 1);
  CHECK(run<Maximum>(NAN, 2.0F) == bits(2.0F));
  CHECK(run<Maximum>(-0.0F, 0.0F) == 0);
  CHECK(run<CopySign>(-1.0F, 2.0F) == bits(-2.0F));
  CHECK(run<Unordered>(NAN, 1.0F) == 1);
  CHECK(run<Unordered>(2.0F, 1.0F) == 0);
  CHECK(run<Unordered>(NAN, 1.0F, 1) == 0);
}

TEST_CASE("conversions round once, in every mode") {
  for (int exponent = -155; exponent < 132; ++exponent) {
    for (const double significand : {1.0, 1 + 0x1p-24, -1 - 0x3p-24, 2 - 0x1p-25, 1.5 + 0x1p-40}) {
      const double value = std::ldexp(significand, exponent);
      CHECK(run<Narrow>(value) == bits(static_cast<float>(value)));
    }
  }
  CHECK(run<NarrowToZero>(1e300) == 0x7f7fffff);
  CHECK(run<NarrowToZero>(-2 + 0x1p-40) == bits(-2.0F) - 1);
  CHECK(run<NarrowDown>(-1e-300) == 0x80000001);
  CHECK(run<NarrowDown>(1e-300) == 0);
  CHECK(run<ToHalf>(1 + 0x1p-11) == 0x3c00);
  CHECK(run<ToHalf>(1 + 0x1p-11 + 0x1p-40) == 0x3c01);
  CHECK(run<ToHalf>(65520.0) == 0x7c00);
  CHECK(run<ToHalf>(0x1p-24) == 1);
  CHECK(run<ToHalf>(std::nan("")) == 0x7fff);
  CHECK(run<FromHalf>(0x8001) == bits(-0x1p-24F));
  CHECK(run<FromHalf>(0x7c00) == bits(INFINITY));
  CHECK(run<ToPair>(1.0F, -2 - 0x3p-7F) == 0x3f80c002);
  CHECK(run<ToInteger>(2.5F) == 2);
  CHECK(run<ToInteger>(-1e20F) == 0x80000000);
  CHECK(run<ToInteger>(NAN) == 0);
  CHECK(run<FromInteger>((1LL << 60) + (1LL << 36) + 1) == bits(0x1p60F) + 1);
}

TEST_CASE("a kernel neither uses nor changes the host's floating-point mode") {
  std::feclearexcept(FE_ALL_EXCEPT);
  std::fesetround(FE_DOWNWARD);
  const Bits third = run<Quotient>(1.0F, 3.0F);
  const bool unchanged = std::fegetround() == FE_DOWNWARD && std::fetestexcept(FE_ALL_EXCEPT) == 0;
  std::fesetround(FE_TONEAREST);
  CHECK(third == 0x3eaaaaab);
  CHECK(unchanged);
}

TEST_CASE("a device function has its own structs, shared memory and barriers") {
  Weights weights{};
  for (double& weight : weights.values) weight = 2;
  const Buffer<Sums> out(64);
  call_twice<<<1, 64>>>(weights, out.data());
  const Sums last = out.read()[63];
  CHECK(last.total == 100 + 128 * 128.5);
  CHECK(last.largest == 7);
  CHECK(last.count == 32);
}

TEST_CASE("shuffles, votes and reductions") {
  const Buffer<unsigned> out(7 * 64);
  cooperate<<<1, 64>>>(out.data());
  const std::vector<unsigned> all = out.read();
  const auto of = [&](std::ptrdiff_t thread) { return std::vector(&all[7 * thread], &all[7 * thread + 7]); };
  CHECK(of(2) == std::vector<unsigned>{5, 2, 5, 0x11111111, 0, 1, 31});
  CHECK(of(54) == std::vector<unsigned>{54, 51, 53, 0x11111111, 3, 1, 63});
}
