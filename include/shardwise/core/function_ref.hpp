// A reference to any callable, for plain functions that take a callback.
#pragma once

#include <type_traits>

namespace shardwise {

template <class Signature>
class FunctionRef;

/// It neither copies the callable nor allocates, so the callable must outlive it. A default one refers to nothing.
template <class Result, class... Arguments>
class FunctionRef<Result(Arguments...)> {
 public:
  FunctionRef() = default;

  template <class Callable>
    requires(!std::is_same_v<Callable, FunctionRef>)
  FunctionRef(const Callable& callable)
      : call_([](const void* target, Arguments... arguments) -> Result {
          return (*static_cast<const Callable*>(target))(arguments...);
        }),
        callable_(&callable) {}

  Result operator()(Arguments... arguments) const { return call_(callable_, arguments...); }
  explicit operator bool() const { return call_ != nullptr; }

 private:
  Result (*call_)(const void*, Arguments...) = nullptr;
  const void* callable_ = nullptr;
};

}  // namespace shardwise
