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

#include "bits.hpp"

namespace shardwise {

/// The base of all exceptions that the library throws. Unless it is a `MeshFailure`, nothing was written and the mesh
/// stays usable.
class Error : public std::runtime_error {
 public:
  /// Makes an error whose message is "shardwise: " and then `reason`.
  SHARDWISE_COLD explicit Error(std::string_view reason) : std::runtime_error(std::string(prefix).append(reason)) {}

  /// Returns the message without the library's name.
  [[nodiscard]] std::string_view reason() const noexcept { return what() + prefix.size(); }

 private:
  static constexpr std::string_view prefix = "shardwise: ";
};

/// Thrown for a dead peer, a time-out or a device fault. The mesh then refuses all further calls.
class MeshFailure : public Error {
 public:
  /// Takes the reason, as `Error` does.
  using Error::Error;
};

namespace detail {

/// One part of a message. It formats late, which keeps the code at each call site small.
class MessagePart {
 public:
  MessagePart(std::string_view text) : pointer_(text.data()), number_(static_cast<std::int64_t>(text.size())) {}
  MessagePart(const char* text) : MessagePart(std::string_view(text)) {}
  MessagePart(const std::string& text) : MessagePart(std::string_view(text)) {}
  MessagePart(const double& number) : pointer_(&number), kind_(Kind::real) {}
  MessagePart(std::span<const std::int64_t> list)
      : pointer_(list.data()), number_(static_cast<std::int64_t>(list.size())), kind_(Kind::list) {}
  template <std::integral Integer>
  MessagePart(Integer number) : number_(static_cast<std::int64_t>(number)), kind_(Kind::integer) {}

  SHARDWISE_COLD void append_to(std::string& out) const {
    if (kind_ == Kind::list) {
      MessagePart("[").append_to(out);
      for (std::int64_t i = 0; i < number_; ++i) {
        MessagePart(i == 0 ? "" : ", ").append_to(out);
        MessagePart(static_cast<const std::int64_t*>(pointer_)[i]).append_to(out);
      }
      return MessagePart("]").append_to(out);
    }
    char digits[32];
    const char* characters = digits;
    std::int64_t length = number_;
    if (kind_ == Kind::text) characters = static_cast<const char*>(pointer_);
    if (kind_ == Kind::real)
      length = std::snprintf(digits, sizeof digits, "%.9g", *static_cast<const double*>(pointer_));
    if (kind_ == Kind::integer) length = std::snprintf(digits, sizeof digits, "%lld", static_cast<long long>(number_));
    out.append(characters, length);
  }

 private:
  enum class Kind : std::uint8_t { text, real, integer, list };
  const void* pointer_ = nullptr;
  std::int64_t number_ = 0;  // the integer, or a length
  Kind kind_ = Kind::text;
};

SHARDWISE_COLD inline void append(std::string& out, std::initializer_list<MessagePart> parts) {
  for (const MessagePart& part : parts) part.append_to(out);
}

SHARDWISE_COLD inline std::string text(std::initializer_list<MessagePart> parts) {
  std::string out;
  append(out, parts);
  return out;
}

template <class Exception = Error>
[[noreturn]] SHARDWISE_COLD void fail(std::initializer_list<MessagePart> parts) {
  throw Exception(text(parts));
}

inline std::string_view reason_of(const std::exception& error) {
  const auto* ours = dynamic_cast<const Error*>(&error);
  return ours != nullptr ? ours->reason() : error.what();
}

/// What one rank has found wrong, a line each. Past a limit it only counts, so that messages stay readable.
class Problems {
 public:
  static constexpr std::int64_t usual_lines = 32;
  std::int64_t most_lines = usual_lines;

  SHARDWISE_COLD void add(std::initializer_list<MessagePart> parts) {
    if (++count_ > most_lines) return;
    append(lines_, parts);
    lines_ += '\n';
  }

  void add_all_of(const Problems& other) {
    if (other.empty()) return;
    lines_ += other.lines();
    ++count_;
  }

  [[nodiscard]] bool empty() const { return count_ == 0; }

  void clear() {
    lines_.clear();
    count_ = 0;
  }

  [[nodiscard]] SHARDWISE_COLD std::string lines() const {
    return count_ > most_lines ? text({lines_, "and ", count_ - most_lines, " more\n"}) : lines_;
  }

 private:
  std::string lines_;
  std::int64_t count_ = 0;
};

/// Runs work on this rank alone. What it throws becomes a problem, so that all ranks can be told. A `MeshFailure`
/// passes through, since the ranks can then no longer communicate.
template <class Work>
void catch_into(Problems& problems, const Work& work, const char* prefix = "") {
  try {
    work();
  } catch (const MeshFailure&) {
    throw;
  } catch (const std::exception& error) {
    problems.add({prefix, reason_of(error)});
  }
}

}  // namespace detail
}  // namespace shardwise
