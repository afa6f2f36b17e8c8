// Lets views of the library's own memory find out that its owner is gone.
#pragma once

#include <memory>
#include <utility>

#include "error.hpp"

namespace shardwise::detail {

/// What an owner shares with the views of its memory.
struct OwnerState {
  bool alive = true;
  /// Plans in flight that use the memory. If the owner goes first, the last of them frees it.
  int plans = 0;
  std::shared_ptr<void> left_behind;
};

/// What a view keeps. One that was made from the trainer's memory watches nothing, and never expires.
class OwnerWatch {
 public:
  OwnerWatch() = default;
  explicit OwnerWatch(std::shared_ptr<OwnerState> state) : state_(std::move(state)), watches_(true) {}

  [[nodiscard]] bool watches() const { return watches_; }

  /// It also expires when it is moved from, as it is in a tensor that was.
  [[nodiscard]] bool expired() const { return watches_ && (!state_ || !state_->alive); }

  /// The memory is not freed between these two.
  void hold() const {
    if (state_) ++state_->plans;
  }

  void let_go() const {
    if (state_ && --state_->plans == 0) state_->left_behind.reset();
  }

 private:
  std::shared_ptr<OwnerState> state_;
  bool watches_ = false;
};

/// What an owner keeps. It moves with the memory.
class Lifetime {
 public:
  Lifetime() = default;
  static Lifetime begin() { return Lifetime(std::make_shared<OwnerState>()); }

  Lifetime(Lifetime&&) noexcept = default;

  Lifetime& operator=(Lifetime&& other) noexcept {
    Lifetime taken(std::move(other));
    std::swap(state_, taken.state_);
    return *this;
  }

  ~Lifetime() {
    if (state_) state_->alive = false;
  }

  [[nodiscard]] OwnerWatch watch() const { return OwnerWatch(state_); }

  [[nodiscard]] bool is_held() const { return state_ && state_->plans > 0; }
  void leave_behind(std::shared_ptr<void> memory) const { state_->left_behind = std::move(memory); }

 private:
  explicit Lifetime(std::shared_ptr<OwnerState> state) : state_(std::move(state)) {}

  std::shared_ptr<OwnerState> state_;
};

/// A smart pointer to an object's state, which throws if it is used after the object has been moved from.
template <class Pointer>
class Unmoved {
 public:
  explicit Unmoved(Pointer pointer) : pointer_(std::move(pointer)) {}

  [[nodiscard]] const Pointer& get() const {
    if (!pointer_) fail({"this set, stream, optimizer, DataParallel or plan has been moved from"});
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
