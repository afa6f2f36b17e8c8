// A reference to any callable, for plain functions that take a callback.
#pragma once

#include <type_traits>

namespace shardwise {

/// A reference to a callable. `Signature` must be a function type, such as `void(int)`.
template <class Signature>
class FunctionRef;

/// A reference to a callable with this signature. It neither copies the callable nor allocates, so the callable must
/// outlive it. A default one refers to nothing.
template <class Result, class... Arguments>
class FunctionRef<Result(Arguments...)> {
 public:
  FunctionRef() = default;

  /// Refers to `callable`.
  template <class Callable>
    requires(!std::is_same_v<Callable, FunctionRef>)
  FunctionRef(const Callable& callable)
      : call_([](const void* target, Arguments... arguments) -> Result {
          return static_cast<Result>((*static_cast<const Callable*>(target))(arguments...));
        }),
        callable_(&callable) {}

  /// Calls the callable, which must be set, and returns its result.
  Result operator()(Arguments... arguments) const { return call_(callable_, arguments...); }
  /// Returns whether it refers to a callable.
  explicit operator bool() const { return call_ != nullptr; }

 private:
  Result (*call_)(const void*, Arguments...) = nullptr;
  const void* callable_ = nullptr;
};

}  // namespace shardwise
