// Chooses the handler of an instruction from its opcode and modifiers.
//
// To add an instruction, add a rule to the table of its kind. A rule takes the modifiers that it implements and
// returns a handler. Any modifier that is left over makes the instruction unknown.
#pragma once

#include <initializer_list>
#include <optional>
#include <utility>

#include "machine.hpp"

namespace emulator::ptx {

class Decoder;

/// Returns null for an instruction that belongs to another rule with the same opcode.
using Rule = Handler (*)(Decoder&);
using Rules = std::unordered_multimap<std::string_view, Rule>;

Rules integer_rules();
Rules float_rules();
Rules conversion_rules();
Rules memory_rules();
Rules control_rules();

class Decoder {
 public:
  Decoder(std::string_view word, Instruction& target);

  /// Sets the instruction's handler, or throws a `Fault`.
  void decode();

  bool take(std::string_view modifier);
  /// Takes the first of `choices` that is present, and returns its position among them.
  std::optional<std::uint8_t> take_any(std::initializer_list<std::string_view> choices);
  /// As `take_any`, but one must be present.
  std::uint8_t take_one(std::initializer_list<std::string_view> choices);
  /// Takes the first type that is left. The untyped .b types are read as unsigned.
  Type take_type();
  Space take_space();

  [[nodiscard]] bool ends_with(std::string_view modifier) const;
  [[nodiscard]] bool is_float() const { return ends_with("f32") || ends_with("f64"); }
  void require_operands(std::size_t count) const;
  [[noreturn]] static void unknown() { throw Fault("unknown instruction"); }

  /// Makes a handler that stores `function` of the other operands in the first. Its parameters give their types.
  template <class Function>
  [[nodiscard]] Handler compute(Function /*function*/) const {
    return handler_of<Function>(&Function::operator());
  }

  /// Takes the type, which must be one of `Types`, and passes a value of it to `rule`.
  template <class... Types, class TypedRule>
  Handler with_type(TypedRule rule) {
    const Type type = instruction.type = take_type();
    Handler handler = nullptr;
    ((handler = type == type_of<Types>() ? rule(Types{}) : handler), ...);
    if (handler == nullptr) unknown();
    return handler;
  }

  std::string_view opcode;
  Instruction& instruction;
  std::size_t operand_count = 0;
  std::optional<std::size_t> first_in_braces;
  bool has_second_result = false;  // as in `value|predicate`

 private:
  template <class T>
  static constexpr Type type_of() {
    if (std::is_same_v<T, bool>) return Type::pred;
    if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? Type::f32 : Type::f64;
    return static_cast<Type>(static_cast<int>(std::is_signed_v<T> ? Type::s8 : Type::u8) + std::countr_zero(sizeof(T)));
  }

  template <class Function, class Result, class... Arguments>
  [[nodiscard]] Handler handler_of(Result (Function::* /*call*/)(Arguments...) const) const {
    require_operands(1 + sizeof...(Arguments));
    return [](const Instruction& in, Thread& thread) {
      [&]<std::size_t... I>(std::index_sequence<I...> /*positions*/) {
        thread.set(in.operands[0], Function{}(thread.get<Arguments>(in.operands[1 + I])...));
      }(std::index_sequence_for<Arguments...>{});
      return &in + 1;
    };
  }

  std::vector<std::string_view> modifiers_;
};

using U8 = std::uint8_t;
using U16 = std::uint16_t;
using U32 = std::uint32_t;
using U64 = std::uint64_t;
using S8 = std::int8_t;
using S16 = std::int16_t;
using S32 = std::int32_t;
using S64 = std::int64_t;

/// Makes the handler of `setp`. Its `variant` has a bit for each outcome that makes it true, and `Compare` returns
/// the outcome: 0 for less, 1 for equal, 2 for greater and 3 for unordered.
template <class Compare>
Handler comparison(Decoder& decoder, Compare /*compare*/) {
  Instruction& instruction = decoder.instruction;
  constexpr U8 outcomes[] = {2, 5, 1, 3, 4, 6, 1, 3, 4, 6, 10, 13, 9, 11, 12, 14, 7, 8};
  instruction.variant = outcomes[decoder.take_one({"eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs", "equ",
                                                   "neu", "ltu", "leu", "gtu", "geu", "num", "nan"})];
  const auto combination = decoder.take_any({"and", "or", "xor"});
  if (!combination && !decoder.has_second_result) {
    decoder.require_operands(3);
    return [](const Instruction& in, Thread& thread) {
      const int outcome = Compare{}(in, thread.get(in.operands[1]), thread.get(in.operands[2]));
      thread.set(in.operands[0], in.variant >> outcome & 1);
      return &in + 1;
    };
  }
  auto& operands = instruction.operands;
  if (!decoder.has_second_result) operands = {operands[0], {fixed::discard}, operands[1], operands[2], operands[3]};
  // With no third input, the result is combined with false by "or".
  operands[5].constant = combination.value_or(1);
  return [](const Instruction& in, Thread& thread) {
    const U64 holds = in.variant >> Compare{}(in, thread.get(in.operands[2]), thread.get(in.operands[3]));
    const U64 other = thread.get(in.operands[4]);
    const U64 how = in.operands[5].constant;
    for (const U64 i : {0, 1}) {
      const U64 value = holds ^ i;
      thread.set(in.operands[i], how == 0 ? value & other : how == 1 ? value | other : value ^ other);
    }
    return &in + 1;
  };
}

}  // namespace emulator::ptx
