// The library's exceptions, and the text that goes into them.
#pragma once

#include <concepts>
#include <cstdint>
#include <cstdio>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

namespace shardwise {

/// Everything that the library throws. Unless it is a `MeshFailure`, nothing was written and the mesh stays usable.
class Error : public std::runtime_error {
 public:
  explicit Error(std::string_view reason) : std::runtime_error(std::string(prefix).append(reason)) {}

  /// The message without the library's name.
  [[nodiscard]] std::string_view reason() const noexcept { return what() + prefix.size(); }

 private:
  static constexpr std::string_view prefix = "shardwise: ";
};

/// A dead peer, a time-out or a device fault. The mesh refuses all further calls.
class MeshFailure : public Error {
 public:
  using Error::Error;
};

namespace detail {

/// One part of a message. It formats late, which keeps the code at each call site small.
class Word {
 public:
  Word(std::string_view text) : text_(text) {}
  Word(const char* text) : text_(text) {}
  Word(const std::string& text) : text_(text) {}
  Word(const double& number) : real_(&number) {}
  Word(std::span<const std::int64_t> list) : list_(list), kind_(Kind::list) {}
  template <std::integral Integer>
  Word(Integer number) : integer_(static_cast<std::int64_t>(number)), kind_(Kind::integer) {}

  void append_to(std::string& out) const {
    char digits[32];
    if (real_ != nullptr) {
      out.append(digits, std::snprintf(digits, sizeof digits, "%.9g", *real_));
    } else if (kind_ == Kind::integer) {
      out.append(digits, std::snprintf(digits, sizeof digits, "%lld", static_cast<long long>(integer_)));
    } else if (kind_ == Kind::list) {
      out += '[';
      for (const std::int64_t& item : list_) {
        out.append(digits, std::snprintf(digits, sizeof digits, &item == list_.data() ? "%lld" : ", %lld",
                                         static_cast<long long>(item)));
      }
      out += ']';
    } else {
      out += text_;
    }
  }

 private:
  enum class Kind : std::uint8_t { other, integer, list };
  std::string_view text_;
  std::span<const std::int64_t> list_;
  const double* real_ = nullptr;
  std::int64_t integer_ = 0;
  Kind kind_ = Kind::other;
};

[[gnu::cold]] inline void append(std::string& out, std::initializer_list<Word> words) {
  for (const Word& word : words) word.append_to(out);
}

[[gnu::cold]] inline std::string text(std::initializer_list<Word> words) {
  std::string out;
  append(out, words);
  return out;
}

template <class Exception = Error>
[[noreturn, gnu::cold]] void fail(std::initializer_list<Word> words) {
  throw Exception(text(words));
}

inline std::string_view reason_of(const std::exception& error) {
  const auto* ours = dynamic_cast<const Error*>(&error);
  return ours != nullptr ? ours->reason() : error.what();
}

/// What one rank has found wrong, a line each. Past a limit it only counts, so that messages stay readable.
class Problems {
 public:
  [[gnu::cold]] void add(std::initializer_list<Word> words) {
    if (++count_ > most_lines) return;
    append(lines_, words);
    lines_ += '\n';
  }

  [[nodiscard]] bool empty() const { return count_ == 0; }

  void clear() {
    lines_.clear();
    count_ = 0;
  }

  [[nodiscard, gnu::cold]] std::string lines() const {
    return count_ > most_lines ? text({lines_, "and ", count_ - most_lines, " more\n"}) : lines_;
  }

 private:
  static constexpr std::int64_t most_lines = 32;
  std::string lines_;
  std::int64_t count_ = 0;
};

}  // namespace detail
}  // namespace shardwise
