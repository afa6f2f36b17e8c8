// Errors for bad input.
#pragma once

#include <sstream>
#include <stdexcept>

namespace llama {

/// Throws an error whose message is the parts, joined.
template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

}  // namespace llama
