// Splits an opcode into its modifiers, and finds the rule that decodes it.
#include "decoder.hpp"

namespace emulator::ptx {

Decoder::Decoder(std::string_view word, Instruction& target)
    : opcode(word.substr(0, word.find('.'))), instruction(target) {
  for (word.remove_prefix(opcode.size()); !word.empty(); word.remove_prefix(modifiers_.back().size() + 1))
    modifiers_.push_back(word.substr(1, word.find('.', 1) - 1));
}

void Decoder::decode() {
  // It is never destroyed, as a static object's destructor may still launch a kernel.
  static const Rules* const rules = [] {
    auto* all = new Rules;
    for (const auto table : {integer_rules, float_rules, conversion_rules, memory_rules, control_rules})
      all->merge(table());
    return all;
  }();
  for (auto [rule, end] = rules->equal_range(opcode); rule != end && instruction.run == nullptr; ++rule)
    instruction.run = rule->second(*this);
  if (instruction.run == nullptr) unknown();
  if (!modifiers_.empty()) throw Fault("unknown modifier ." + std::string(modifiers_[0]));
}

bool Decoder::take(std::string_view modifier) {
  const auto found = std::ranges::find(modifiers_, modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

std::optional<std::uint8_t> Decoder::take_any(std::initializer_list<std::string_view> choices) {
  for (std::size_t i = 0; i < choices.size(); ++i) {
    if (take(choices.begin()[i])) return static_cast<std::uint8_t>(i);
  }
  return std::nullopt;
}

std::uint8_t Decoder::take_one(std::initializer_list<std::string_view> choices) {
  const auto choice = take_any(choices);
  if (!choice) unknown();
  return *choice;
}

Type Decoder::take_type() {
  static constexpr std::pair<std::string_view, Type> types[] = {
      {"pred", Type::pred}, {"b8", Type::u8},     {"b16", Type::u16},     {"b32", Type::u32},      {"b64", Type::u64},
      {"u8", Type::u8},     {"u16", Type::u16},   {"u32", Type::u32},     {"u64", Type::u64},      {"s8", Type::s8},
      {"s16", Type::s16},   {"s32", Type::s32},   {"s64", Type::s64},     {"f16", Type::f16},      {"f32", Type::f32},
      {"f64", Type::f64},   {"bf16", Type::bf16}, {"f16x2", Type::f16x2}, {"bf16x2", Type::bf16x2}};
  for (const std::string_view modifier : modifiers_) {
    for (const auto& [name, type] : types) {
      if (name != modifier) continue;
      take(name);
      return type;
    }
  }
  unknown();
}

Space Decoder::take_space() {
  if (take("global")) return Space::global;
  if (take("const")) return Space::constant;
  if (take_any({"shared", "shared::cta"})) return Space::shared;
  if (take("local")) return Space::local;
  return take_any({"param", "param::entry", "param::func"}) ? Space::param : Space::generic;
}

bool Decoder::ends_with(std::string_view modifier) const {
  return !modifiers_.empty() && modifiers_.back() == modifier;
}

void Decoder::require_operands(std::size_t count) const {
  if (operand_count != count) throw Fault("unknown instruction with " + std::to_string(operand_count) + " operands");
}

}  // namespace emulator::ptx
