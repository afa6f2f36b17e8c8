// Reaches the constructors of public types that only the library may call.
#pragma once

#include <utility>

namespace shardwise::detail {

struct Factory {
  template <class T, class... Arguments>
  static T make(Arguments&&... arguments) {
    return T(std::forward<Arguments>(arguments)...);
  }
};

}  // namespace shardwise::detail
