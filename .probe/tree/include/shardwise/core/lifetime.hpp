// Lets views of the library's own memory find out that its owner is gone.
#pragma once

#include <memory>
#include <utility>

#include "error.hpp"

namespace shardwise::detail {

/// What a view keeps. One that was made from the trainer's memory watches nothing, and never expires.
class OwnerWatch {
 public:
  OwnerWatch() = default;
  explicit OwnerWatch(std::shared_ptr<const bool> alive) : alive_(std::move(alive)), watches_(true) {}

  [[nodiscard]] bool watches() const { return watches_; }

  /// It also expires when it is moved from, as it is in a tensor that was.
  [[nodiscard]] bool expired() const { return watches_ && (!alive_ || !*alive_); }

 private:
  std::shared_ptr<const bool> alive_;
  bool watches_ = false;
};

/// What an owner keeps. It moves with the memory.
class Lifetime {
 public:
  Lifetime() = default;
  static Lifetime begin() { return Lifetime(std::make_shared<bool>(true)); }

  Lifetime(Lifetime&&) noexcept = default;

  Lifetime& operator=(Lifetime&& other) noexcept {
    Lifetime taken(std::move(other));
    std::swap(alive_, taken.alive_);
    return *this;
  }

  ~Lifetime() {
    if (alive_) *alive_ = false;
  }

  [[nodiscard]] OwnerWatch watch() const { return OwnerWatch(alive_); }

 private:
  explicit Lifetime(std::shared_ptr<bool> alive) : alive_(std::move(alive)) {}

  std::shared_ptr<bool> alive_;
};

/// A smart pointer to an object's state, which throws if it is used after the object has been moved from.
template <class Pointer>
class Unmoved {
 public:
  explicit Unmoved(Pointer pointer) : pointer_(std::move(pointer)) {}

  [[nodiscard]] const Pointer& get() const {
    if (!pointer_) fail({"this set, stream or optimizer has been moved from"});
    return pointer_;
  }

  auto* operator->() const { return get().get(); }
  auto& operator*() const { return *get(); }

 private:
  Pointer pointer_;
};

inline constexpr const char* owner_is_gone =
    "refers to a tensor that has been destroyed, moved from or assigned another; to change a tensor's elements, use "
    "sw::assign";

}  // namespace shardwise::detail
