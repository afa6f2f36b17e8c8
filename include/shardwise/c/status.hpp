// The border between C and C++: checks of pointers, and exceptions turned into statuses.
#pragma once

#include <cstring>
#include <exception>
#include <span>
#include <string_view>

#include "../core/error.hpp"
#include "../shardwise.h"

namespace shardwise::detail::c {

/// Keeping the exception keeps its text, and allocates nothing.
struct LastError {
  std::exception_ptr exception;
  const char* text = "";
};

inline thread_local LastError last_error;

template <class Body>
shardwise_status status_of(Body body) noexcept {
  try {
    body();
    return SHARDWISE_OK;
  } catch (const std::exception& error) {
    last_error = {std::current_exception(), error.what()};
    return dynamic_cast<const MeshFailure*>(&error) != nullptr ? SHARDWISE_MESH_FAILURE : SHARDWISE_ERROR;
  } catch (...) {
    last_error = {nullptr, "shardwise: a callback threw something that is not a std::exception"};
    return SHARDWISE_ERROR;
  }
}

template <class T>
T& not_null(T* pointer, const char* argument) {
  if (pointer == nullptr) fail({"the argument `", argument, "` is a null pointer"});
  return *pointer;
}

/// Sets `*out` to the new handle that `make` returns, or to null if it fails.
template <class Handle, class Make>
shardwise_status create(Handle** out, Make make) noexcept {
  return status_of([&] {
    if (out == nullptr) fail({"the pointer that is to receive the new handle is null"});
    *out = nullptr;
    *out = make();
  });
}

template <class T>
void give(T* out, const T& value) {
  if (out != nullptr) *out = value;
}

inline std::string_view text_or_empty(const char* text) { return text != nullptr ? text : ""; }

template <class T>
std::span<const T> list_or_empty(const T* first, std::size_t count) {
  return {first, first != nullptr ? count : 0};
}

/// C lets an enum hold any int, which C++ may not read as that enum. Returns 255 for a number that fits no byte.
template <class Enum>
std::uint8_t number_of(const Enum& value) {
  unsigned number = 0;
  static_assert(sizeof value == sizeof number, "shardwise: the C interface does not support -fshort-enums.");
  std::memcpy(&number, &value, sizeof number);
  return static_cast<std::uint8_t>(smaller(number, 255U));
}

}  // namespace shardwise::detail::c

const char* shardwise_last_error() { return shardwise::detail::c::last_error.text; }
