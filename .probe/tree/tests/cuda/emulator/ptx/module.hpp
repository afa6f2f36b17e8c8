// An index of one PTX module: where its functions are, and what its variables start as.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "lexer.hpp"

namespace emulator::ptx {

/// A variable's declaration, from after its state space to before its initialiser.
struct Declaration {
  std::string_view name;
  std::size_t element_bytes = 0;
  std::size_t bytes = 0;  // 0 for an array with no length
  std::size_t alignment = 0;
};

Declaration parse_declaration(Lexer& lexer);

struct Module {
  struct Global {
    std::size_t offset;
    std::size_t bytes;
  };

  /// The text must outlive the module.
  explicit Module(std::string_view text);

  std::unordered_map<std::string_view, std::string_view> functions;  // each from after .entry or .func
  std::unordered_map<std::string_view, Declaration> shared;
  std::unordered_map<std::string_view, Global> globals;  // both .global and .const
  std::vector<std::byte> initial_globals;
  std::vector<std::size_t> pointers;  // where `initial_globals` holds an offset that must become an address

 private:
  void add_function(Lexer& lexer);
  void add_global(Lexer& lexer);
};

}  // namespace emulator::ptx
