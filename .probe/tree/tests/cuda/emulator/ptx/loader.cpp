// Parses the bodies of a kernel and its callees, and resolves their registers, variables and labels.
#include <bit>
#include <utility>

#include "decoder.hpp"

namespace emulator::ptx {
namespace {

/// What a pair of braces declares.
struct Scope {
  struct LabelUse {
    std::string_view name;
    std::size_t instruction;
    std::size_t operand;
  };

  std::unordered_map<std::string_view, Operand> names;
  std::unordered_map<std::string_view, std::uint64_t> register_ranges;
  std::unordered_map<std::string_view, std::size_t> labels;
  std::vector<LabelUse> label_uses;
};

Scope built_in_names() {
  Scope scope;
  scope.names = {{"_", {fixed::discard}},
                 {"WARP_SZ", {fixed::zero, 32}},
                 {"%laneid", {fixed::lane}},
                 {"%warpid", {fixed::warp}},
                 {"%dynamic_smem_size", {fixed::dynamic_shared_bytes}}};
  std::uint32_t slot = fixed::thread_index;
  for (const char* name : {"%tid.x", "%tid.y", "%tid.z", "%ntid.x", "%ntid.y", "%ntid.z", "%ctaid.x", "%ctaid.y",
                           "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z"})
    scope.names[name] = {slot++};
  return scope;
}

class Loader {
 public:
  explicit Loader(const Module& module) : module_(module) {}

  Program load(std::string_view kernel) {
    function_index(kernel);
    // A call appends its callee to the list.
    for (current_ = 0; current_ < program_.functions.size(); ++current_) parse_function();
    return std::move(program_);
  }

 private:
  Function& function() { return program_.functions[current_]; }

  std::size_t function_index(std::string_view name) {
    for (std::size_t i = 0; i < program_.functions.size(); ++i) {
      if (program_.functions[i].name == name) return i;
    }
    if (name == "__assertfail") throw Fault("an assertion failed");
    if (!module_.functions.contains(name)) throw Fault("unknown function " + std::string(name));
    program_.functions.push_back({name});
    return program_.functions.size() - 1;
  }

  std::size_t declare(const Declaration& declaration, Space space, Scope& scope) {
    const std::size_t index = program_.variables.size();
    if (index >> (32 - variable_address_bits) != 0) throw Fault("the kernel has too many variables");
    std::size_t& used = space == Space::shared  ? program_.shared_bytes
                        : space == Space::param ? program_.parameter_bytes
                                                : program_.local_bytes;
    const std::size_t offset = (used + declaration.alignment - 1) / declaration.alignment * declaration.alignment;
    used = offset + declaration.bytes;
    // It gets no more alignment than it asks for, so that code which assumes more fails.
    const std::uint64_t address = (index << variable_address_bits) + declaration.alignment;
    program_.variables.push_back({declaration.name, space, address, declaration.bytes, offset});
    scope.names[declaration.name] = {fixed::zero, address};
    return index;
  }

  std::size_t declare_parameter(Lexer& lexer, Space space) {
    Declaration declaration = parse_declaration(lexer);
    // The arguments of a call really travel in registers, where alignment means nothing.
    if (space == Space::local) declaration.alignment = std::max<std::size_t>(declaration.alignment, 16);
    return declare(declaration, space, scopes_.back());
  }

  std::vector<std::size_t> parse_parameters(Lexer& lexer) {
    std::vector<std::size_t> parameters;
    if (!lexer.accept("(")) return parameters;
    for (; !lexer.accept(")"); lexer.accept(",")) {
      lexer.expect(".param");
      parameters.push_back(declare_parameter(lexer, current_ == 0 ? Space::param : Space::local));
    }
    return parameters;
  }

  void parse_function() {
    Lexer lexer(module_.functions.at(function().name));
    scopes_.emplace_back();
    function().entry = program_.code.size();
    function().results = parse_parameters(lexer);
    lexer.next();
    function().parameters = parse_parameters(lexer);
    while (!lexer.accept("{")) {
      if (lexer.next() != ".maxntid") continue;
      for (program_.max_threads = lexer.number(); lexer.accept(",");) program_.max_threads *= lexer.number();
    }
    while (scopes_.size() > 1) parse_statement(lexer);
    add_instruction("ret;");
    for (const Scope::LabelUse& use : std::exchange(scopes_[0].label_uses, {}))
      reject(use.instruction, "unknown name " + std::string(use.name));
  }

  void parse_statement(Lexer& lexer) {
    if (lexer.done()) throw Fault("a function has no end");
    if (lexer.accept("{")) {
      scopes_.emplace_back();
    } else if (lexer.accept("}")) {
      close_scope();
    } else if (lexer.peek() == ".loc") {
      lexer.skip_line();
    } else if (lexer.peek() == ".pragma" || lexer.peek() == ".callprototype" || lexer.peek() == ";") {
      lexer.take_through(";");
    } else if (lexer.peek().starts_with(".reg")) {
      declare_registers(lexer);
    } else if (lexer.accept(".param")) {
      declare_parameter(lexer, Space::local);
    } else if (lexer.accept(".local")) {
      function().locals.push_back(declare(parse_declaration(lexer), Space::local, scopes_.back()));
    } else if (lexer.accept(".shared")) {
      declare(parse_declaration(lexer), Space::shared, scopes_.back());
    } else if (lexer.accept(".branchtargets")) {
      add_branch_table(lexer);
    } else if (Lexer ahead = lexer; ahead.next(), ahead.accept(":")) {
      scopes_.back().labels[lexer.peek()] = program_.code.size();
      lexer = ahead;
    } else {
      add_instruction(lexer.take_through(";"));
    }
  }

  void close_scope() {
    const Scope scope = std::move(scopes_.back());
    scopes_.pop_back();
    for (const Scope::LabelUse& use : scope.label_uses) {
      const auto label = scope.labels.find(use.name);
      if (label == scope.labels.end()) {
        scopes_.back().label_uses.push_back(use);
      } else {
        program_.code[use.instruction].operands[use.operand].constant = label->second;
      }
    }
  }

  void declare_registers(Lexer& lexer) {
    while (lexer.peek().starts_with('.')) lexer.next();
    do {
      const std::string_view name = lexer.next();
      if (lexer.accept("<")) {
        scopes_.back().register_ranges[name] = lexer.number();
        lexer.expect(">");
      } else {
        scopes_.back().names[name] = {program_.registers++};
      }
    } while (lexer.accept(","));
  }

  /// The table is a jump over itself, which also holds its length, and then one jump for each target.
  void add_branch_table(Lexer& lexer) {
    const std::size_t head = program_.code.size();
    add_instruction("bra 0;");
    do {
      scopes_.back().label_uses.push_back({lexer.next(), program_.code.size(), 0});
      add_instruction("bra 0;");
    } while (lexer.accept(","));
    program_.code[head].operands[0].constant = program_.code.size();
    program_.code[head].operands[1].constant = program_.code.size() - head - 1;
  }

  std::optional<Operand> look_up(std::string_view name) {
    const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (std::size_t depth = scopes_.size(); depth-- > 0;) {
      Scope& scope = scopes_[depth];
      if (const auto found = scope.names.find(name); found != scope.names.end()) return found->second;
      const auto range = scope.register_ranges.find(stem);
      if (range != scope.register_ranges.end() && stem != name &&
          std::stoull(std::string(name.substr(stem.size()))) < range->second)
        return scope.names[name] = {program_.registers++};
    }
    if (const auto global = module_.globals.find(name); global != module_.globals.end())
      return Operand{fixed::globals, global->second.offset};
    const auto shared = module_.shared.find(name);
    if (shared == module_.shared.end()) return std::nullopt;
    const bool dynamic = shared->second.bytes == 0;
    if (dynamic && program_.dynamic_shared == 0)
      program_.dynamic_shared = declare({name, 1, 0, 16}, Space::shared, scopes_[0]);
    const std::size_t index = dynamic ? program_.dynamic_shared : declare(shared->second, Space::shared, scopes_[0]);
    return Operand{fixed::zero, program_.variables[index].address};
  }

  Operand parse_operand(Lexer& lexer, std::size_t position, bool is_f32) {
    if (lexer.done()) throw Fault("an operand is missing");
    if (lexer.peek() == "-" || is_digit(lexer.peek()[0])) {
      const bool narrows = is_f32 && (lexer.peek().starts_with("0d") || lexer.peek().starts_with("0D"));
      const std::uint64_t bits = lexer.number();
      return {fixed::zero, narrows ? to_bits(static_cast<float>(std::bit_cast<double>(bits))) : bits};
    }
    const bool negated = lexer.accept("!");
    const std::string_view name = lexer.next();
    const std::optional<Operand> known = look_up(name);
    if (!known) scopes_.back().label_uses.push_back({name, program_.code.size() - 1, position});
    Operand operand = known.value_or(Operand{});
    if (lexer.accept("+")) operand.constant += lexer.number();
    operand.constant += negated ? 1 : 0;
    return operand;
  }

  void parse_operands(Lexer& lexer, Decoder& decoder) {
    Instruction& instruction = decoder.instruction;
    while (!lexer.accept(";")) {
      if (lexer.accept("{")) {
        decoder.first_in_braces = decoder.operand_count;
      } else if (lexer.accept("|")) {
        decoder.has_second_result = true;
      } else if (!lexer.accept(",") && !lexer.accept("}") && !lexer.accept("[") && !lexer.accept("]")) {
        const std::size_t position = decoder.operand_count++;
        if (position == instruction.operands.size()) throw Fault("unknown instruction with too many operands");
        instruction.operands[position] = parse_operand(lexer, position, decoder.ends_with("f32"));
      }
    }
  }

  std::vector<std::size_t> parse_arguments(Lexer& lexer) {
    std::vector<std::size_t> variables;
    if (!lexer.accept("(")) return variables;
    for (; !lexer.accept(")"); lexer.accept(",")) {
      const std::size_t index = look_up(lexer.next()).value_or(Operand{}).constant >> variable_address_bits;
      if (index == 0) throw Fault("unknown form of argument");
      variables.push_back(index);
    }
    lexer.accept(",");
    return variables;
  }

  void parse_call(Lexer& lexer, Decoder& decoder) {
    Call call;
    call.results = parse_arguments(lexer);
    call.function = function_index(lexer.next());
    lexer.accept(",");
    call.arguments = parse_arguments(lexer);
    decoder.instruction.operands[decoder.operand_count++].constant = program_.calls.size();
    program_.calls.push_back(std::move(call));
  }

  void add_instruction(std::string_view text) {
    Instruction& instruction = program_.code.emplace_back();
    program_.texts.push_back(text);
    try {
      Lexer lexer(text);
      if (lexer.accept("@")) instruction.guard = parse_operand(lexer, 0, false);
      Decoder decoder(lexer.next(), instruction);
      decoder.opcode == "call" ? parse_call(lexer, decoder) : parse_operands(lexer, decoder);
      decoder.decode();
    } catch (const Fault& fault) {
      reject(program_.code.size() - 1, fault.what());
    }
  }

  void reject(std::size_t index, std::string problem) {
    Instruction& instruction = program_.code[index];
    instruction.operands.back().constant = program_.problems.size();
    instruction.run = [](const Instruction& in, Thread& thread) -> const Instruction* {
      throw Fault(thread.block->program.problems[in.operands.back().constant]);
    };
    program_.problems.push_back(std::move(problem));
  }

  const Module& module_;
  Program program_;
  std::vector<Scope> scopes_{built_in_names()};
  std::size_t current_ = 0;
};

}  // namespace

Program load(const Module& module, std::string_view kernel) { return Loader(module).load(kernel); }

}  // namespace emulator::ptx
