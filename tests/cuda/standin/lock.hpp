// The one lock under which the stand-ins keep their state and run their streams.
#pragma once

#include <mutex>

namespace standin {

inline std::recursive_mutex& mutex() {
  static std::recursive_mutex one;
  return one;
}

}  // namespace standin
