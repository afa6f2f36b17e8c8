// The `cvt` instruction, between any two of the integer and floating-point types.
#include "decoder.hpp"
#include "floats.hpp"

namespace emulator::ptx {
namespace {

bool is_integer(Type type) { return type >= Type::u8 && type <= Type::s64; }
bool is_signed(Type type) { return type >= Type::s8 && type <= Type::s64; }
int width_of(Type integer) { return 8 << (static_cast<int>(integer) - static_cast<int>(Type::u8)) % 4; }

U64 extend(U64 bits, Type type) {
  const int unused = 64 - width_of(type);
  return is_signed(type) ? to_bits(static_cast<S64>(bits << unused) >> unused) : bits << unused >> unused;
}

U64 clamp_to(Type type, __int128_t value) {
  const __int128_t end = __int128_t{1} << (width_of(type) - (is_signed(type) ? 1 : 0));
  return static_cast<U64>(std::clamp(value, is_signed(type) ? -end : 0, end - 1));
}

double round_to_integer(double value, Rounding rounding) {
  if (rounding == Rounding::nearest) return std::nearbyint(value);
  if (rounding == Rounding::zero) return std::trunc(value);
  return rounding == Rounding::down ? std::floor(value) : std::ceil(value);
}

/// The .ftz modifier affects only f32, whether it is the source or the result.
double float_source(const Instruction& in, U64 bits) {
  if (in.flushes && in.source_type == Type::f32) return flush_subnormal(from_bits<float>(bits));
  return to_double(bits, in.source_type);
}

U64 integer_to_integer(const Instruction& in, U64 bits) {
  const U64 value = extend(bits, in.source_type);
  if (!in.saturates) return extend(value, in.type);
  return clamp_to(in.type, is_signed(in.source_type) ? __int128_t{static_cast<S64>(value)} : __int128_t{value});
}

U64 integer_to_float(const Instruction& in, U64 bits) {
  const U64 value = extend(bits, in.source_type);
  const bool negative = is_signed(in.source_type) && static_cast<S64>(value) < 0;
  return round_to(format_of(in.type), in.rounding, negative, negative ? -value : value, 0);
}

U64 float_to_integer(const Instruction& in, U64 bits) {
  const double value = round_to_integer(float_source(in, bits), in.rounding);
  if (std::isnan(value)) {
    const bool involves_64_bits = in.source_type == Type::f64 || width_of(in.type) == 64;
    return involves_64_bits ? extend(U64{1} << (width_of(in.type) - 1), in.type) : 0;
  }
  return clamp_to(in.type, static_cast<__int128_t>(std::clamp(value, -0x1p65, 0x1p65)));
}

U64 float_to_float(const Instruction& in, U64 bits) {
  double value = float_source(in, bits);
  if (in.variant != 0) value = round_to_integer(value, in.rounding);
  if (in.saturates) value = value > 0 ? std::min(value, 1.0) : 0;
  const U64 result = round_to(format_of(in.type), in.rounding, value);
  return in.flushes && in.type == Type::f32 ? to_bits(flush_subnormal(from_bits<float>(result))) : result;
}

template <U64 (*Convert)(const Instruction&, U64)>
const Instruction* run_conversion(const Instruction& in, Thread& thread) {
  thread.set(in.operands[0], Convert(in, thread.get(in.operands[1])));
  return &in + 1;
}

const Instruction* run_pair(const Instruction& in, Thread& thread) {
  const U64 high = float_to_float(in, thread.get(in.operands[1]));
  thread.set(in.operands[0], high << 16 | float_to_float(in, thread.get(in.operands[2])));
  return &in + 1;
}

Handler convert(Decoder& d) {
  Instruction& in = d.instruction;
  in.type = d.take_type();
  in.source_type = d.take_type();
  in.uses_fp64 = in.type == Type::f64 || in.source_type == Type::f64;
  in.flushes = d.take("ftz");
  const auto to_integer = d.take_any({"rni", "rzi", "rmi", "rpi"});
  in.variant = to_integer ? 1 : 0;
  in.rounding = static_cast<Rounding>(to_integer ? *to_integer : d.take_any({"rn", "rz", "rm", "rp"}).value_or(0));
  const bool makes_pair = in.type == Type::f16x2 || in.type == Type::bf16x2;
  d.require_operands(makes_pair ? 3 : 2);
  if (is_integer(in.source_type) && !is_integer(in.type)) return run_conversion<integer_to_float>;
  in.saturates = d.take("sat");
  if (makes_pair) return run_pair;
  if (is_integer(in.source_type)) return run_conversion<integer_to_integer>;
  return is_integer(in.type) ? run_conversion<float_to_integer> : run_conversion<float_to_float>;
}

}  // namespace

Rules conversion_rules() { return {{"cvt", convert}}; }

}  // namespace emulator::ptx
