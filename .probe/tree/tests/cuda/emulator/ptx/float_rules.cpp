// The arithmetic and comparisons of f32 and f64. A launch puts the host in its default floating-point mode.
#include <cfenv>

#include "decoder.hpp"
#include "floats.hpp"

namespace emulator::ptx {
namespace {

template <class T>
T input(const Instruction& in, U64 bits) {
  return in.flushes ? flush_subnormal(from_bits<T>(bits)) : from_bits<T>(bits);
}

/// A GPU makes one NaN in f32.
template <class T>
U64 output(T value) {
  return std::is_same_v<T, float> && std::isnan(value) ? 0x7fffffff : to_bits(value);
}

/// Changes the last bit, so that code which needs the correctly rounded result fails. Like a GPU, it spares
/// powers of two.
template <class T>
T make_inexact(T value) {
  const U64 fraction = to_bits(value) & ((U64{1} << (std::numeric_limits<T>::digits - 1)) - 1);
  return std::isfinite(value) && fraction != 0 ? from_bits<T>(to_bits(value) ^ 1) : value;
}

template <class T, int Inputs, class Function>
T apply(T a, T b, T c) {
  if constexpr (Inputs == 1) return Function{}(a);
  if constexpr (Inputs == 2) return Function{}(a, b);
  if constexpr (Inputs == 3) return Function{}(a, b, c);
}

template <class T, int Inputs, class Function>
const Instruction* run_plain(const Instruction& in, Thread& thread) {
  const auto get = [&](int i) { return thread.get<T>(in.operands[i]); };
  thread.set(in.operands[0], output(apply<T, Inputs, Function>(get(1), get(2), get(3))));
  return &in + 1;
}

template <class T, int Inputs, class Function>
const Instruction* run_with_modifiers(const Instruction& in, Thread& thread) {
  constexpr int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  const auto get = [&](int i) { return input<T>(in, thread.get(in.operands[i])); };
  // They are volatile so that the arithmetic stays between the two changes of mode.
  const volatile T a = get(1), b = get(2), c = get(3);
  if (in.rounding != Rounding::nearest) std::fesetround(modes[static_cast<int>(in.rounding)]);
  const volatile T rounded = apply<T, Inputs, Function>(a, b, c);
  if (in.rounding != Rounding::nearest) std::fesetround(FE_TONEAREST);
  T result = rounded;
  if (in.approximate) result = make_inexact(result);
  if (in.flushes) result = flush_subnormal(result);
  if (in.saturates) result = result > 0 ? std::min(result, T{1}) : 0;
  thread.set(in.operands[0], output(result));
  return &in + 1;
}

template <class TypedRule>
Handler on_floats(Decoder& d, TypedRule rule) {
  if (!d.is_float()) return nullptr;
  d.instruction.uses_fp64 = d.ends_with("f64");
  d.instruction.flushes = d.take("ftz");
  return d.with_type<float, double>(rule);
}

template <int Inputs, class Function>
Handler arithmetic(Decoder& d, Function /*function*/) {
  return on_floats(d, [&]<class T>(T /*type*/) -> Handler {
    Instruction& in = d.instruction;
    d.require_operands(1 + Inputs);
    in.rounding = static_cast<Rounding>(d.take_any({"rn", "rz", "rm", "rp"}).value_or(0));
    in.approximate |= d.take_any({"approx", "full"}).has_value();
    in.saturates = d.take("sat");
    if (in.flushes || in.approximate || in.saturates || in.rounding != Rounding::nearest)
      return run_with_modifiers<T, Inputs, Function>;
    return run_plain<T, Inputs, Function>;
  });
}

template <bool Largest, class T>
T extreme(T a, T b) {
  if (std::isnan(a) || std::isnan(b)) return std::isnan(a) ? b : a;
  if (a == b) return std::signbit(a) == Largest ? b : a;
  return (a > b) == Largest ? a : b;
}

template <bool Largest>
Handler minimum_or_maximum(Decoder& d) {
  if (d.is_float() && d.take("NaN"))
    return arithmetic<2>(d, [](auto a, auto b) { return std::isunordered(a, b) ? a + b : extreme<Largest>(a, b); });
  return arithmetic<2>(d, [](auto a, auto b) { return extreme<Largest>(a, b); });
}

Handler divide(Decoder& d) {
  if (!d.ends_with("f32") || !d.take("approx")) return arithmetic<2>(d, [](auto a, auto b) { return a / b; });
  d.instruction.approximate = true;
  // It multiplies by a reciprocal, which is zero for the largest divisors.
  return arithmetic<2>(d,
                       []<class T>(T a, T b) { return std::fabs(b) > 0x1p126F ? a * std::copysign(T{0}, b) : a / b; });
}

Handler compare(Decoder& d) {
  return on_floats(d, [&]<class T>(T /*type*/) {
    return comparison(d, [](const Instruction& in, U64 first, U64 second) {
      const T a = input<T>(in, first);
      const T b = input<T>(in, second);
      return a < b ? 0 : a == b ? 1 : a > b ? 2 : 3;
    });
  });
}

Handler classify(Decoder& d) {
  return on_floats(d, [&]<class T>(T /*type*/) {
    if (d.take("finite")) return d.compute([](T a) { return std::isfinite(a); });
    if (d.take("infinite")) return d.compute([](T a) { return std::isinf(a); });
    d.take_one({"notanumber"});
    return d.compute([](T a) { return std::isnan(a); });
  });
}

Handler copy_sign(Decoder& d) {
  return d.with_type<float, double>(
      [&]<class T>(T /*type*/) { return d.compute([](T sign, T value) { return std::copysign(value, sign); }); });
}

}  // namespace

// It makes a rule from the number of inputs, and from the parameters and the body of a function.
#define FLOATS(inputs, ...) [](Decoder& d) { return arithmetic<inputs>(d, [] __VA_ARGS__); }

Rules float_rules() {
  return {
      {"setp", compare},
      {"testp", classify},
      {"copysign", copy_sign},
      {"div", divide},
      {"min", minimum_or_maximum<false>},
      {"max", minimum_or_maximum<true>},
      {"add", FLOATS(
                  2, (auto a, auto b) { return a + b; })},
      {"sub", FLOATS(
                  2, (auto a, auto b) { return a - b; })},
      {"mul", FLOATS(
                  2, (auto a, auto b) { return a * b; })},
      {"fma", FLOATS(
                  3, (auto a, auto b, auto c) { return std::fma(a, b, c); })},
      {"mad", FLOATS(
                  3, (auto a, auto b, auto c) { return std::fma(a, b, c); })},
      {"neg", FLOATS(
                  1, (auto a) { return -a; })},
      {"abs", FLOATS(
                  1, (auto a) { return std::fabs(a); })},
      {"rcp", FLOATS(
                  1, (auto a) { return 1 / a; })},
      {"sqrt", FLOATS(
                   1, (auto a) { return std::sqrt(a); })},
      {"rsqrt", FLOATS(
                    1, (auto a) { return 1 / std::sqrt(a); })},
      {"ex2", FLOATS(
                  1, (auto a) { return std::exp2(a); })},
      {"lg2", FLOATS(
                  1, (auto a) { return std::log2(a); })},
      {"sin", FLOATS(
                  1, (auto a) { return std::sin(a); })},
      {"cos", FLOATS(
                  1, (auto a) { return std::cos(a); })},
      {"tanh", FLOATS(
                   1, (auto a) { return std::tanh(a); })},
  };
}

}  // namespace emulator::ptx
