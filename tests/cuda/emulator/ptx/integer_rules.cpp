// The instructions on integers, bits and predicates.
#include "decoder.hpp"

namespace emulator::ptx {
namespace {

template <class T>
constexpr U32 width = 8 * sizeof(T);

/// Floats have their own rules for some of the same opcodes.
template <class TypedRule>
Handler on_integers(Decoder& d, TypedRule rule) {
  return d.is_float() ? nullptr : d.with_type<U16, U32, U64, S16, S32, S64>(rule);
}

/// For an operation whose low bits depend only on the low bits of its inputs, so that one handler serves every width.
template <class Function>
Handler on_any_width(Decoder& d, Function function) {
  if (d.is_float()) return nullptr;
  return d.with_type<bool, U16, U32, U64, S16, S32, S64>([&](auto /*type*/) { return d.compute(function); });
}

template <class T>
U64 high_product(T a, T b) {
  using Wide = std::conditional_t<std::is_signed_v<T>, __int128_t, __uint128_t>;
  return static_cast<U64>(static_cast<Wide>(a) * static_cast<Wide>(b) >> width<T>);
}

/// `mul` is decoded as `mad` with an addend of zero.
Handler multiply_add(Decoder& d) {
  return on_integers(d, [&]<class T>(T /*type*/) {
    if (d.opcode == "mul") ++d.operand_count;
    if (d.take("hi")) return d.compute([](T a, T b, U64 c) { return high_product(a, b) + c; });
    d.take_one({"lo", "wide"});
    return d.compute([](T a, T b, U64 c) { return to_bits(a) * to_bits(b) + c; });
  });
}

// A GPU does not trap on a division by zero, and the compiler may divide before it knows that it needs the result.
template <class T>
U64 quotient(T a, T b) {
  if (b == 0) return ~U64{0};
  return std::is_signed_v<T> && b == static_cast<T>(-1) ? -to_bits(a) : to_bits(a / b);
}

template <class T>
T shift_right(T a, U32 count) {
  return static_cast<T>(std::is_signed_v<T> || count < width<T> ? a >> std::min(count, width<T> - 1) : 0);
}

U64 low_bits(U32 count) { return count >= 64 ? ~U64{0} : (U64{1} << count) - 1; }

template <class T>
U64 extract_field(T a, U8 position, U8 length) {
  const U64 field = to_bits(shift_right(a, position)) & low_bits(length);
  const bool negative = std::is_signed_v<T> && length > 0 && (shift_right(a, position + length - 1) & 1) != 0;
  return negative ? field | ~low_bits(length) : field;
}

U64 insert_field(U64 field, U64 base, U8 position, U8 length) {
  if (position >= 64) return base;
  const U64 mask = low_bits(length) << position;
  return (base & ~mask) | (field << position & mask);
}

U32 permute(U32 low, U32 high, U32 selector) {
  U32 result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const U32 byte = (U64{high} << 32 | low) >> 8 * (selector & 7) & 0xff;
    result |= ((selector & 8) != 0 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

U32 look_up_bits(U32 a, U32 b, U32 c, U32 table) {
  U32 result = 0;
  for (int row = 0; row < 8; ++row) {
    if ((table >> row & 1) != 0)
      result |= ((row & 4) != 0 ? a : ~a) & ((row & 2) != 0 ? b : ~b) & ((row & 1) != 0 ? c : ~c);
  }
  return result;
}

Handler funnel_shift(Decoder& d) {
  d.take_one({"b32"});
  d.require_operands(4);
  d.instruction.variant = d.take_one({"l", "r"});
  d.instruction.saturates = d.take_one({"wrap", "clamp"}) == 1;
  return [](const Instruction& in, Thread& thread) {
    const U64 both = thread.get(in.operands[2]) << 32 | thread.get<U32>(in.operands[1]);
    const U32 asked = thread.get<U32>(in.operands[3]);
    const U32 count = in.saturates ? std::min(asked, 32U) : asked % 32;
    thread.set(in.operands[0], both >> (in.variant == 0 ? 32 - count : count));
    return &in + 1;
  };
}

Handler find_top_bit(Decoder& d) {
  return d.with_type<U32, U64>([&]<class T>(T /*type*/) {
    if (d.take("shiftamt")) return d.compute([](T a) { return a == 0 ? -1 : std::countl_zero(a); });
    return d.compute([](T a) { return static_cast<int>(std::bit_width(a)) - 1; });
  });
}

template <class T>
T reverse_bits(T a) {
  T result = 0;
  for (U32 i = 0; i < width<T>; ++i) result |= (a >> i & 1) << (width<T> - 1 - i);
  return result;
}

/// Braces pack several registers into one, or unpack one into several.
Handler move(Decoder& d) {
  const Type type = d.take_type();
  if (!d.first_in_braces || d.operand_count == 2) return d.compute([](U64 a) { return a; });
  if (type != Type::u16 && type != Type::u32 && type != Type::u64) Decoder::unknown();
  d.instruction.variant = static_cast<U8>(d.operand_count - 1);
  d.instruction.operands[5].constant = (type == Type::u16 ? 16 : type == Type::u32 ? 32 : 64) / d.instruction.variant;
  if (d.first_in_braces == 0) {
    return [](const Instruction& in, Thread& thread) {
      const U64 whole = thread.get(in.operands[in.variant]);
      for (U64 i = 0; i < in.variant; ++i) thread.set(in.operands[i], whole >> i * in.operands[5].constant);
      return &in + 1;
    };
  }
  return [](const Instruction& in, Thread& thread) {
    const auto bits = static_cast<U32>(in.operands[5].constant);
    U64 whole = 0;
    for (U32 i = in.variant; i > 0; --i) whole = whole << bits % 64 | (thread.get(in.operands[i]) & low_bits(bits));
    thread.set(in.operands[0], whole);
    return &in + 1;
  };
}

Handler select(Decoder& d) {
  d.take_type();
  return d.compute([](U64 a, U64 b, bool first) { return first ? a : b; });
}

Handler compare_integers(Decoder& d) {
  return on_integers(d, [&]<class T>(T /*type*/) {
    return comparison(d, [](const Instruction& /*in*/, U64 a, U64 b) {
      return static_cast<int>(from_bits<T>(a) >= from_bits<T>(b)) + static_cast<int>(from_bits<T>(a) > from_bits<T>(b));
    });
  });
}

}  // namespace

// Each macro makes a rule from the parameters and the body of a function, in which T is the instruction's type.
#define ANY_WIDTH(...) [](Decoder& d) { return on_any_width(d, [] __VA_ARGS__); }
#define INTEGERS(...) [](Decoder& d) { return on_integers(d, [&]<class T>(T) { return d.compute([] __VA_ARGS__); }); }
#define WORDS(...) \
  [](Decoder& d) { return d.with_type<U32, U64>([&]<class T>(T) { return d.compute([] __VA_ARGS__); }); }

Rules integer_rules() {
  return {
      {"mov", move},
      {"selp", select},
      {"setp", compare_integers},
      {"mul", multiply_add},
      {"mad", multiply_add},
      {"shf", funnel_shift},
      {"bfind", find_top_bit},
      {"add", ANY_WIDTH((U64 a, U64 b) { return a + b; })},
      {"sub", ANY_WIDTH((U64 a, U64 b) { return a - b; })},
      {"neg", ANY_WIDTH((U64 a) { return -a; })},
      {"and", ANY_WIDTH((U64 a, U64 b) { return a & b; })},
      {"or", ANY_WIDTH((U64 a, U64 b) { return a | b; })},
      {"xor", ANY_WIDTH((U64 a, U64 b) { return a ^ b; })},
      {"not", ANY_WIDTH((U64 a) { return ~a; })},
      {"shl", ANY_WIDTH((U64 a, U32 count) { return count < 64 ? a << count : 0; })},
      {"bfi", ANY_WIDTH((U64 field, U64 base, U8 at, U8 length) { return insert_field(field, base, at, length); })},
      {"prmt", ANY_WIDTH((U32 low, U32 high, U32 selector) { return permute(low, high, selector); })},
      {"lop3", ANY_WIDTH((U32 a, U32 b, U32 c, U32 table) { return look_up_bits(a, b, c, table); })},
      {"shr", INTEGERS((T a, U32 count) { return shift_right(a, count); })},
      {"div", INTEGERS((T a, T b) { return quotient(a, b); })},
      {"rem", INTEGERS((T a, T b) { return to_bits(a) - quotient(a, b) * to_bits(b); })},
      {"min", INTEGERS((T a, T b) { return std::min(a, b); })},
      {"max", INTEGERS((T a, T b) { return std::max(a, b); })},
      {"abs", INTEGERS((T a) { return a > 0 ? to_bits(a) : -to_bits(a); })},
      {"bfe", INTEGERS((T a, U8 at, U8 length) { return extract_field(a, at, length); })},
      {"clz", WORDS((T a) { return std::countl_zero(a); })},
      {"popc", WORDS((T a) { return std::popcount(a); })},
      {"brev", WORDS((T a) { return reverse_bits(a); })},
  };
}

}  // namespace emulator::ptx
