// Splits PTX text into words and punctuation.
#pragma once

#include <algorithm>
#include <cctype>
#include <cstdint>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>

namespace emulator::ptx {

/// Anything that stops a kernel: PTX that the interpreter does not know, or a rule that the kernel breaks.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }

/// A word keeps its dots, so an opcode with its modifiers is one word. The token after the last is empty.
class Lexer {
 public:
  explicit Lexer(std::string_view text) : text_(text) { next(); }

  [[nodiscard]] std::string_view peek() const { return token_; }
  [[nodiscard]] bool done() const { return token_.empty(); }

  std::string_view next() {
    const std::string_view current = token_;
    skip_blanks();
    const std::size_t begin = at_;
    if (looking_at("\"")) {
      ++at_;
      skip_past("\"");
    }
    while (at_ < text_.size() && (is_word_character(text_[at_]) || looking_at("::"))) at_ += text_[at_] == ':' ? 2 : 1;
    if (at_ == begin && at_ < text_.size()) ++at_;
    token_ = text_.substr(begin, at_ - begin);
    return current;
  }

  bool accept(std::string_view token) {
    if (token_ != token) return false;
    next();
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) throw Fault("expected '" + std::string(token) + "', but found '" + std::string(token_) + "'");
  }

  /// Reads an integer, or the bits of a float in hexadecimal.
  std::uint64_t number() {
    const bool negative = accept("-");
    const std::string word(next());
    if (!is_digit(word[0])) throw Fault("expected a number, but found '" + word + "'");
    const bool is_float = word.size() > 2 && word[0] == '0' && std::string_view("fFdD").find(word[1]) < 4;
    char* end = nullptr;
    const std::uint64_t value = std::strtoull(word.c_str() + (is_float ? 2 : 0), &end, is_float ? 16 : 0);
    if ((*end != '\0' && *end != 'U') || (is_float && negative)) throw Fault("unknown form of number '" + word + "'");
    return negative ? -value : value;
  }

  /// Drops the current token and the rest of its line.
  void skip_line() {
    skip_past("\n");
    next();
  }

  /// Drops everything up to and including the next `token`, and returns it.
  std::string_view take_through(std::string_view token) {
    const char* begin = token_.data();
    while (!done() && token_ != token) next();
    const char* end = token_.data() + token_.size();
    next();
    return {begin, end};
  }

  /// Drops the block that the current brace opens. It makes no tokens, as most functions are never run.
  void skip_block() {
    for (int depth = 1; depth > 0 && at_ < text_.size(); ++at_) {
      if (text_[at_] == '/') skip_blanks();
      if (at_ < text_.size()) depth += static_cast<int>(text_[at_] == '{') - static_cast<int>(text_[at_] == '}');
    }
    at_ = std::min(at_, text_.size());
    next();
  }

 private:
  static bool is_word_character(char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '$' || c == '%' || c == '.';
  }

  [[nodiscard]] bool looking_at(std::string_view start) const { return text_.substr(at_).starts_with(start); }

  void skip_past(std::string_view end) {
    const std::size_t found = text_.find(end, at_);
    at_ = found == std::string_view::npos ? text_.size() : found + end.size();
  }

  void skip_blanks() {
    while (at_ < text_.size()) {
      if (text_[at_] <= ' ') {
        ++at_;
      } else if (looking_at("//") || looking_at("/*")) {
        skip_past(looking_at("//") ? "\n" : "*/");
      } else {
        return;
      }
    }
  }

  std::string_view text_;
  std::string_view token_;
  std::size_t at_ = 0;
};

}  // namespace emulator::ptx
