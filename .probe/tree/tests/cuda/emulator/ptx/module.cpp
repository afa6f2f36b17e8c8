// Reads the top level of a PTX module, and leaves the bodies of its functions for their first launch.
#include "module.hpp"

#include <cstring>

namespace emulator::ptx {

Declaration parse_declaration(Lexer& lexer) {
  Declaration declaration;
  std::size_t lanes = 1;
  bool is_pointer = false;
  while (lexer.peek().starts_with('.')) {
    const std::string_view word = lexer.next();
    is_pointer |= word.starts_with(".ptr");
    if (word.ends_with(".align")) {
      // After .ptr, the alignment is that of what the variable points to.
      const std::size_t alignment = lexer.number();
      if (!is_pointer) declaration.alignment = alignment;
    } else if (word == ".v2" || word == ".v4") {
      lanes = word[2] - '0';
    } else if (word.size() > 2 && is_digit(word[2])) {
      declaration.element_bytes = std::stoul(std::string(word.substr(2))) / 8;
    } else if (!is_pointer) {
      throw Fault("unknown attribute " + std::string(word) + " of a variable");
    }
  }
  declaration.name = lexer.next();
  declaration.bytes = declaration.element_bytes * lanes;
  if (declaration.alignment == 0) declaration.alignment = declaration.bytes;
  while (lexer.accept("[")) {
    declaration.bytes *= lexer.peek() == "]" ? 0 : lexer.number();
    lexer.expect("]");
  }
  return declaration;
}

Module::Module(std::string_view text) {
  for (Lexer lexer(text); !lexer.done();) {
    const std::string_view word = lexer.peek();
    if (word == ".version" || word == ".target" || word == ".address_size" || word == ".file" || word == ".pragma") {
      lexer.skip_line();
      continue;
    }
    lexer.next();
    if (word == ".entry" || word == ".func") {
      add_function(lexer);
    } else if (word == ".global" || word == ".const") {
      add_global(lexer);
    } else if (word == ".shared") {
      const Declaration declaration = parse_declaration(lexer);
      shared[declaration.name] = declaration;
      lexer.expect(";");
    } else if (word == ".section") {
      lexer.next();
      lexer.skip_block();
    } else if (word != ".visible" && word != ".extern" && word != ".weak") {
      throw Fault("unknown directive " + std::string(word));
    }
  }
}

void Module::add_function(Lexer& lexer) {
  const auto begin = lexer.peek().begin();
  if (lexer.peek() == "(") lexer.take_through(")");
  const std::string_view name = lexer.next();
  while (!lexer.done() && lexer.peek() != "{" && lexer.peek() != ";") lexer.next();
  if (lexer.accept(";")) return;
  lexer.skip_block();
  functions[name] = {begin, lexer.peek().begin()};
}

void Module::add_global(Lexer& lexer) {
  const Declaration declaration = parse_declaration(lexer);
  // The gap keeps an overrun out of the next variable.
  std::size_t at = (initial_globals.size() / 256 + 2) * 256;
  globals[declaration.name] = {at, declaration.bytes};
  initial_globals.resize(at + declaration.bytes);
  if (lexer.accept("=")) {
    while (!lexer.done() && lexer.peek() != ";") {
      if (lexer.accept("{") || lexer.accept("}") || lexer.accept(",")) continue;
      std::uint64_t value = 0;
      if (lexer.peek() == "-" || is_digit(lexer.peek()[0])) {
        value = lexer.number();
      } else {
        if (lexer.accept("generic")) lexer.expect("(");
        // The address of a function stays null. Calls through pointers are unknown instructions anyway.
        const auto target = globals.find(lexer.next());
        lexer.accept(")");
        const std::uint64_t offset = lexer.accept("+") ? lexer.number() : 0;
        if (target != globals.end()) {
          value = target->second.offset + offset;
          pointers.push_back(at);
        }
      }
      if (at + declaration.element_bytes > initial_globals.size())
        throw Fault("unknown form of initialiser for " + std::string(declaration.name));
      std::memcpy(&initial_globals[at], &value, declaration.element_bytes);
      at += declaration.element_bytes;
    }
  }
  lexer.expect(";");
}

}  // namespace emulator::ptx
